"""Cohere's API, in its versions 1 and 2: rerank and embed."""

import uuid
from collections.abc import Sequence
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from pydantic import Field

from ovdeploy.errors import InputError, first_few
from ovdeploy.serving.body import Body
from ovdeploy.serving.cutting import Cutting
from ovdeploy.serving.messages import ImitatedRequest, documented_body, json_response, truncation
from ovdeploy.serving.ranking import ranked, ranks
from ovdeploy.serving.service import Service
from ovdeploy.serving.vectors import embedded, embeds, prompt_for

_TAG = "Cohere"
_SIDES = {"START": "left", "END": "right"}
_MOST_FIELDS = 100


class RerankRequest(ImitatedRequest):
    query: str
    documents: list[Any] = Field(description="Texts, or objects with a `text`.", examples=[["a text", "another"]])
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    rank_fields: list[str] = Field(
        ["text"], min_length=1, max_length=_MOST_FIELDS, fail_fast=True, description="The fields of an object to read."
    )
    max_tokens_per_doc: int | None = Field(None, ge=1)
    max_chunks_per_doc: Literal[1] = Field(1, description="A long document is cut, and not read in chunks.")
    raw_scores: bool = Field(False, description="Give the model's own scores, and not ones from 0 to 1.")


class EmbedRequest(ImitatedRequest):
    texts: list[Any] | None = Field(None, examples=[["a text"]])
    images: list[Any] | None = Field(None, description="Data URLs, for an image model.")
    input_type: str | None = Field(None, description="It chooses the model's prompt, if it has one for that type.")
    embedding_types: list[Literal["float", "base64"]] | None = Field(None, min_length=1, fail_fast=True)
    truncate: Literal["NONE", "START", "END"] | None = None
    max_tokens: int | None = Field(None, ge=1)
    output_dimension: int | None = Field(None, description="It must be the model's own.")


def add_cohere_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/rerank", tags=[_TAG], openapi_extra=documented_body(RerankRequest))
    @app.post("/v2/rerank", tags=[_TAG], openapi_extra=documented_body(RerankRequest))
    async def cohere_rerank(request: Request) -> Response:
        """Order the documents by their relevance to the query, best first."""

        async def respond(body: Body) -> Response:
            asked = await body.message(RerankRequest)
            model = service.model(request, asked.model, ranks)
            model.limits.check_batch(len(asked.documents), are_texts=True)
            fields = list(dict.fromkeys(asked.rank_fields))
            texts = [_text_of(document, index, fields) for index, document in enumerate(asked.documents)]
            cutting = Cutting(max_tokens=asked.max_tokens_per_doc)
            found = await ranked(model, asked.query, texts, cutting=cutting, raw_scores=asked.raw_scores)
            results: list[dict[str, Any]] = []
            for one in found[: asked.top_n]:
                results.append({"index": one.index, "relevance_score": one.score, **truncation(one.truncated)})
                if asked.return_documents:
                    results[-1]["document"] = _as_returned(asked.documents[one.index])
            usage = {"total_tokens": sum(one.tokens for one in found)}
            return json_response({"id": str(uuid.uuid4()), "model": model.name, "results": results, "usage": usage})

        return await service.answer(request, respond)

    @app.post("/v1/embed", tags=[_TAG], openapi_extra=documented_body(EmbedRequest))
    @app.post("/v2/embed", tags=[_TAG], openapi_extra=documented_body(EmbedRequest))
    async def cohere_embed(request: Request) -> Response:
        """Embed texts or images."""

        async def respond(body: Body) -> Response:
            asked = await body.message(EmbedRequest)
            model = service.model(request, asked.model, embeds)
            if asked.texts and asked.images:
                raise InputError("Send either 'texts' or 'images'.")
            if asked.images and not model.encoder.modality.image_steps:
                raise InputError(f"'{model.name}' takes no images.")
            results = await embedded(
                model,
                body,
                asked.texts or asked.images or [],
                cutting=Cutting(asked.truncate != "NONE", _SIDES.get(asked.truncate or ""), asked.max_tokens),
                prompt=prompt_for(model, asked.input_type),
                dimensions=asked.output_dimension,
            )
            forms = set(asked.embedding_types or ["float"])
            by_type = {form: [one.written_as(form) for one in results] for form in forms}
            is_bare = asked.embedding_types is None and request.scope["path"].startswith("/v1/")
            answer = {
                "id": str(uuid.uuid4()),
                "response_type": "embeddings_floats" if is_bare else "embeddings_by_type",
                "embeddings": by_type["float"] if is_bare else by_type,
                "texts": asked.texts or [],
                "meta": {"billed_units": {"input_tokens": sum(one.tokens for one in results)}},
            }
            return json_response(answer)

        return await service.answer(request, respond)


def _text_of(document: Any, index: int, fields: Sequence[str]) -> str:
    """Return what is ranked of a document: a text itself, or those of `fields` that an object has, one on each line."""
    if isinstance(document, str):
        return document
    texts = [document[field] for field in fields if field in document] if isinstance(document, dict) else []
    if not texts or not all(isinstance(text, str) for text in texts):
        raise InputError(f"Document {index} is not a text, or an object with a text in {first_few(map(repr, fields))}.")
    return "\n".join(texts)


def _as_returned(document: str | dict[str, Any]) -> dict[str, Any]:
    if isinstance(document, str):
        return {"text": document}
    return {field: value for field, value in document.items() if not isinstance(value, list | dict)}
