"""OpenAI's API: embeddings, and the list of models."""

import time
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from pydantic import Field

from ovdeploy.errors import InputError
from ovdeploy.serving.body import Body
from ovdeploy.serving.cutting import Cutting
from ovdeploy.serving.messages import ImitatedRequest, documented_body, json_response, truncation
from ovdeploy.serving.service import Service
from ovdeploy.serving.vectors import embedded, embeds, prompt_for

_TAG = "OpenAI"


class EmbeddingsRequest(ImitatedRequest):
    input: Any = Field(description="A text or a list of them; for an image model, base64.", examples=[["a text"]])
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, description="It must be the model's own.")
    prompt: str | None = Field(None, description="The name of one of the model's prompts, such as `query`.")
    input_type: str | None = Field(None, description="`query` or `document`, for the model's prompt if it has one.")
    normalize: bool | None = Field(None, description="Whether vectors are scaled to length one.")


def add_openai_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/embeddings", tags=[_TAG], openapi_extra=documented_body(EmbeddingsRequest))
    async def embeddings(request: Request) -> Response:
        """Embed texts or images."""

        async def respond(body: Body) -> Response:
            asked = await body.message(EmbeddingsRequest)
            model = service.model(request, asked.model, embeds)
            if asked.prompt is not None and asked.input_type is not None:
                raise InputError("Both 'prompt' and 'input_type' choose a prompt. Leave one of them out.")
            results = await embedded(
                model,
                body,
                asked.input if isinstance(asked.input, list) else [asked.input],
                cutting=Cutting(),
                prompt=prompt_for(model, asked.input_type) or asked.prompt,
                dimensions=asked.dimensions,
                normalize=asked.normalize,
            )
            data = [
                {"object": "embedding", "index": index, "embedding": one.written_as(asked.encoding_format)}
                | truncation(one.truncated)
                for index, one in enumerate(results)
            ]
            usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(one.tokens for one in results))
            return json_response({"object": "list", "data": data, "model": model.name, "usage": usage})

        return await service.answer(request, respond)

    started = int(time.time())

    @app.get("/v1/models", tags=[_TAG])
    async def list_models() -> Response:
        shared = {"object": "model", "created": started, "owned_by": "ovdeploy"}
        models = [{"id": name, **shared, "task": model.task.name} for name, model in service.models.items()]
        return json_response({"object": "list", "data": models})
