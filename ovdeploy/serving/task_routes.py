"""The routes that take files and texts: `predict`, OpenAI's embeddings, and reranking."""

import base64
import dataclasses
import io
import time
from typing import Any, Literal

import numpy as np
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ovdeploy.errors import InputError
from ovdeploy.modalities.abilities import Tokenizing
from ovdeploy.modalities.base import Encoded
from ovdeploy.results import SCHEMA_VERSION
from ovdeploy.serving.items import PredictRequest, is_form, items_from, values_in_body, values_in_form
from ovdeploy.serving.messages import (
    SMALL_BYTES,
    Message,
    documented_body,
    documented_parameters,
    first_problem,
    json_response,
    parsed,
)
from ovdeploy.serving.models import ServedModel
from ovdeploy.serving.service import Service
from ovdeploy.signature import Tensors
from ovdeploy.tasks.answers import embedder_of
from ovdeploy.tasks.pictures import as_image, save_png

_TAG = "Tasks"
_FILE = {"type": "string", "format": "binary"}
_PREDICT_BODY = documented_body(
    PredictRequest,
    {
        "application/octet-stream": {"schema": _FILE},
        "multipart/form-data": {
            "schema": {"type": "object", "properties": {"file": {"type": "array", "items": _FILE}}}
        },
        "text/plain": {"schema": {"type": "string"}},
    },
)
_WHICH_MODEL = "It may be left out where one model is served."


class PredictOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    top_k: int = Field(5, ge=1, description="The number of classes.")
    threshold: float | None = Field(None, ge=0, le=1, description="The least score of a box or a label.")
    nms_threshold: float | None = Field(None, ge=0, le=1, description="The IoU over which NMS drops a box.")
    mask: bool = Field(False, description="Add a segmenter's mask as `image`, a PNG in a data URL.")


class EmbeddingsRequest(Message):
    model: str | None = Field(None, description=_WHICH_MODEL)
    input: Any = Field(description="A text or a list of them; for an image model, base64.", examples=[["a text"]])
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, description="It must be the model's own.")
    prompt: str | None = Field(None, description="The name of one of the model's prompts, such as `query`.")


class RerankRequest(Message):
    model: str | None = Field(None, description=_WHICH_MODEL)
    query: str
    documents: list[Any] = Field(description="Texts, or objects with a `text`.", examples=[["a text", "another"]])
    top_n: int | None = Field(None, ge=1)
    return_documents: bool | None = None


def add_task_routes(app: FastAPI, service: Service) -> None:
    @app.post(
        "/v2/models/{model}/predict",
        tags=[_TAG],
        openapi_extra=_PREDICT_BODY | documented_parameters(["model"], PredictOptions),
    )
    @app.post("/predict", tags=[_TAG], openapi_extra=_PREDICT_BODY | documented_parameters([], PredictOptions))
    async def predict(request: Request) -> Response:
        """Answer for images, audio, texts or rows, with the JSON of `ovdeploy predict --json`."""
        options = _options_in(request)
        model = service.model(request, request.path_params.get("model"))
        model.require_room()
        return await service.answer(request, lambda body: _predictions(model, request, body, options))

    @app.post("/v1/embeddings", tags=[_TAG], openapi_extra=documented_body(EmbeddingsRequest))
    async def embeddings(request: Request) -> Response:
        """Embed texts or images, as OpenAI's embeddings API does."""

        async def respond(body: bytes) -> Response:
            asked = await parsed(EmbeddingsRequest, body)
            return await _embeddings(service.model(request, asked.model), asked)

        service.require_some_room()
        return await service.answer(request, respond)

    @app.post("/v1/rerank", tags=[_TAG], openapi_extra=documented_body(RerankRequest))
    async def rerank(request: Request) -> Response:
        """Order the documents by their relevance to the query, best first."""

        async def respond(body: bytes) -> Response:
            asked = await parsed(RerankRequest, body)
            return await _ranking(service.model(request, asked.model), asked)

        service.require_some_room()
        return await service.answer(request, respond)

    started = int(time.time())

    @app.get("/v1/models", tags=[_TAG])
    async def list_models() -> Response:
        shared = {"object": "model", "created": started, "owned_by": "ovdeploy"}
        models = [{"id": name, **shared, "task": model.task.name} for name, model in service.models.items()]
        return json_response({"object": "list", "data": models})


def _options_in(request: Request) -> PredictOptions:
    """Return the options in a request's query, or raise InputError with their first problem."""
    try:
        return PredictOptions.model_validate(dict(request.query_params))
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(first_problem([{**problem, "loc": ("query", *problem["loc"])}])) from None


async def _predictions(model: ServedModel, request: Request, body: bytes, options: PredictOptions) -> Response:
    if not (modality := model.encoder.manifest.preprocessing):
        raise InputError(f"'{model.name}' has no preprocessing. Send tensors to /v2/models/{model.name}/infer.")
    # No answer holds the objects' masks, which would each take the image's size.
    chosen: dict[str, Any] = {
        "threshold": options.threshold,
        "nms_threshold": options.nms_threshold,
        "with_masks": False,
    }

    def row(encoded: Encoded, outputs: Tensors) -> dict[str, Any]:
        prediction = model.task.decode(outputs, encoded.context, top_k=options.top_k, **chosen)
        entry = dataclasses.replace(prediction, truncated=encoded.truncated).to_dict()
        if prediction.is_image or (options.mask and prediction.mask is not None):
            save_png(as_image(prediction, model.encoder.manifest.class_count), png := io.BytesIO())
            entry["image"] = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
        return entry

    with model.admitted():
        parts = await values_in_form(body, request.headers, model.limits) if is_form(request.headers) else None

        def read() -> list[Any]:
            values = values_in_body(body, request.headers, modality) if parts is None else [part for _, part in parts]
            return items_from(values, modality, model.limits)

        is_quick = len(body) <= SMALL_BYTES and not modality.suffixes
        items = read() if is_quick else await model.in_thread(read)
        names = [item if isinstance(item, str) else f"input {index}" for index, item in enumerate(items)]
        names = [file or name for (file, _), name in zip(parts, names, strict=True)] if parts else names
        rows = [{"input": name, **entry} for name, entry in zip(names, await model.each(items, row), strict=True)]
        return json_response({"schema_version": SCHEMA_VERSION, "predictions": rows, "device": model.predictor.device})


async def _embeddings(model: ServedModel, asked: EmbeddingsRequest) -> Response:
    modality = model.encoder.modality
    embedder = embedder_of(model.task)
    size = embedder.embedding_size()
    if asked.dimensions not in (None, size):
        raise InputError(f"'{model.name}' gives {size} dimensions, not {asked.dimensions}. Leave 'dimensions' out.")
    if asked.prompt is not None:
        modality.prompt_named(asked.prompt)

    def entry(encoded: Encoded, outputs: Tensors) -> tuple[dict[str, Any], int]:
        vector = embedder.embedding(outputs)
        value = base64.b64encode(vector.tobytes()).decode() if asked.encoding_format == "base64" else vector.tolist()
        return {"embedding": value, **_truncation(encoded)}, _tokens(model, encoded)

    with model.admitted():
        values = asked.input if isinstance(asked.input, list) else [asked.input]
        given = (values, modality, model.limits)
        items = await model.in_thread(items_from, *given) if modality.suffixes else items_from(*given)
        results = await model.each(items, entry, prompt=asked.prompt)
        data = [{"object": "embedding", "index": index, **one} for index, (one, _) in enumerate(results)]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(tokens for _, tokens in results))
        return json_response({"object": "list", "data": data, "model": model.name, "usage": usage})


async def _ranking(model: ServedModel, asked: RerankRequest) -> Response:
    modality = model.encoder.manifest.preprocessing
    if not isinstance(modality, Tokenizing):
        raise InputError(f"'{model.name}' takes no text, so it cannot rerank.")
    model.limits.check_batch(len(asked.documents))
    texts = [one.get("text") if isinstance(one, dict) else one for one in asked.documents]
    if strays := [index for index, text in enumerate(texts) if not isinstance(text, str)]:
        raise InputError(f"Document {strays[0]} is not a text, or an object with a 'text'.")

    def entry(encoded: Encoded, outputs: Tensors) -> tuple[dict[str, Any], int]:
        score = float(model.ranker.relevance(outputs)[0])
        return {"relevance_score": score, **_truncation(encoded)}, _tokens(model, encoded)

    with model.admitted():
        # A search that found nothing has nothing to order.
        pairs = items_from([[asked.query, text] for text in texts], modality, model.limits) if texts else []
        scored = await model.each(pairs, entry)
    order = np.argsort([-one["relevance_score"] for one, _ in scored], kind="stable")[: asked.top_n].tolist()
    results = [
        {"index": index, **scored[index][0], **({"document": {"text": texts[index]}} if asked.return_documents else {})}
        for index in order
    ]
    usage = {"total_tokens": sum(tokens for _, tokens in scored)}
    return json_response({"model": model.name, "results": results, "usage": usage})


def _truncation(encoded: Encoded) -> dict[str, int]:
    return {"truncated": encoded.truncated} if encoded.truncated else {}


def _tokens(model: ServedModel, encoded: Encoded) -> int:
    """Return how many tokens an item has, or 0 if it is no text."""
    modality = model.encoder.modality
    return modality.count_tokens(encoded.inputs) if isinstance(modality, Tokenizing) else 0
