"""The API of Hugging Face's Text Embeddings Inference: rerank and embed."""

from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from pydantic import Field

from ovdeploy.serving.body import Body
from ovdeploy.serving.cutting import Cutting
from ovdeploy.serving.messages import ImitatedRequest, documented_body, json_response, truncation
from ovdeploy.serving.ranking import ranked, ranks
from ovdeploy.serving.service import Service
from ovdeploy.serving.vectors import embedded, embeds

_TAG = "Text Embeddings Inference"


class _TeiRequest(ImitatedRequest):
    truncate: bool = Field(True, description="If false, a text that is too long is refused.")
    truncation_direction: Literal["left", "Left", "right", "Right"] | None = None

    @property
    def cutting(self) -> Cutting:
        return Cutting(self.truncate, self.truncation_direction and self.truncation_direction.lower())


class TeiRerankRequest(_TeiRequest):
    query: str
    texts: list[str] = Field(fail_fast=True, examples=[["a text", "another"]])
    raw_scores: bool = Field(False, description="Give the model's own scores, and not ones from 0 to 1.")
    return_text: bool = False


class TeiEmbedRequest(_TeiRequest):
    inputs: Any = Field(description="A text or a list of them.", examples=[["a text"]])
    normalize: bool | None = Field(None, description="Whether vectors are scaled to length one.")
    prompt_name: str | None = Field(None, description="The name of one of the model's prompts, such as `query`.")
    dimensions: int | None = Field(None, description="It must be the model's own.")


def add_tei_routes(app: FastAPI, service: Service) -> None:
    @app.post("/rerank", tags=[_TAG], openapi_extra=documented_body(TeiRerankRequest))
    async def tei_rerank(request: Request) -> Response:
        """Order the texts by their relevance to the query, best first."""

        async def respond(body: Body) -> Response:
            asked = await body.message(TeiRerankRequest)
            model = service.model(request, asked.model, ranks)
            model.limits.check_batch(len(asked.texts), are_texts=True)
            found = await ranked(model, asked.query, asked.texts, cutting=asked.cutting, raw_scores=asked.raw_scores)
            results: list[dict[str, Any]] = []
            for one in found:
                results.append({"index": one.index, "score": one.score, **truncation(one.truncated)})
                if asked.return_text:
                    results[-1]["text"] = asked.texts[one.index]
            return json_response(results)

        return await service.answer(request, respond)

    # Hugging Face's own client, which LangChain uses, posts to the address as it was given.
    @app.post("/", include_in_schema=False)
    @app.post("/embed", tags=[_TAG], openapi_extra=documented_body(TeiEmbedRequest))
    async def tei_embed(request: Request) -> Response:
        """Embed texts."""

        async def respond(body: Body) -> Response:
            asked = await body.message(TeiEmbedRequest)
            results = await embedded(
                service.model(request, asked.model, embeds),
                body,
                asked.inputs if isinstance(asked.inputs, list) else [asked.inputs],
                cutting=asked.cutting,
                prompt=asked.prompt_name,
                dimensions=asked.dimensions,
                normalize=asked.normalize,
            )
            return json_response([one.vector for one in results])

        return await service.answer(request, respond)
