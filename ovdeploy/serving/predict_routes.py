"""The route `predict`, which takes files, texts and table rows."""

import base64
import dataclasses
import io
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ovdeploy.errors import InputError
from ovdeploy.modalities.base import Encoded, Modality
from ovdeploy.results import SCHEMA_VERSION
from ovdeploy.serving.body import Body
from ovdeploy.serving.items import PredictRequest, holds_json, value_in_body, values_in_json
from ovdeploy.serving.messages import documented_body, documented_parameters, first_problem, json_response
from ovdeploy.serving.models import ServedModel
from ovdeploy.serving.service import Service
from ovdeploy.signature import Tensors
from ovdeploy.tasks.abilities import MatchesTexts
from ovdeploy.tasks.pictures import as_image, save_png
from ovdeploy.tasks.prediction import Prediction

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


class PredictOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    top_k: int = Field(5, ge=1, description="The number of classes.")
    threshold: float | None = Field(None, ge=0, le=1, description="The least score of a box or a label.")
    nms_threshold: float | None = Field(None, ge=0, le=1, description="The IoU over which NMS drops a box.")
    mask: bool = Field(False, description="Add a segmenter's mask as `image`, a PNG in a data URL.")
    candidates: list[str] = Field([], description="A text for an image and text model to score. Repeat it for each.")


def add_predict_routes(app: FastAPI, service: Service) -> None:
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
        return await service.answer(request, lambda body: _predictions(model, body, options), model)


def _options_in(request: Request) -> PredictOptions:
    """Return the options in a request's query, or raise InputError with their first problem."""
    try:
        query = request.query_params
        return PredictOptions.model_validate({**query, "candidates": query.getlist("candidates")})
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(first_problem([{**problem, "loc": ("query", *problem["loc"])}])) from None


async def _predictions(model: ServedModel, body: Body, options: PredictOptions) -> Response:
    if not (modality := model.encoder.manifest.preprocessing):
        raise InputError(f"'{model.name}' has no preprocessing. Send tensors to /v2/models/{model.name}/infer.")
    # No answer holds the objects' masks, which would each take the image's size.
    chosen: dict[str, Any] = {
        "threshold": options.threshold,
        "nms_threshold": options.nms_threshold,
        "with_masks": False,
    }

    match = await _matcher(model, options)

    def row(encoded: Encoded, outputs: Tensors) -> dict[str, Any]:
        if match:
            return match(outputs).to_dict()
        prediction = model.task.decode(outputs, encoded.context, top_k=options.top_k, **chosen)
        entry = dataclasses.replace(prediction, truncated=encoded.truncated).to_dict()
        if prediction.is_image or (options.mask and prediction.mask is not None):
            save_png(as_image(prediction, model.encoder.manifest.class_count), png := io.BytesIO())
            entry["image"] = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
        return entry

    with model.admitted():
        files, values = await _values_in(body, modality)
        items = await model.items_from(values, body.lane)
        names = [item if isinstance(item, str) else f"input {index}" for index, item in enumerate(items)]
        names = [file or name for file, name in zip(files, names, strict=True)] if files else names
        rows = [{"input": name, **entry} for name, entry in zip(names, await model.each(items, row), strict=True)]
        return json_response({"schema_version": SCHEMA_VERSION, "predictions": rows, "device": model.predictor.device})


async def _matcher(model: ServedModel, options: PredictOptions) -> Callable[[Tensors], Prediction] | None:
    """Return the function that scores an image against the request's candidates or the model's own; None for none."""
    task = model.task
    if not (model.text_tower and isinstance(task, MatchesTexts)):
        if options.candidates:
            raise InputError(f"Only an image and text model takes candidates, and '{model.name}' is none.")
        return None
    candidates = tuple(options.candidates or model.encoder.manifest.labels or ())
    if not candidates:
        return None
    vectors = await model.text_tower.vectors(candidates)
    return lambda outputs: task.match(outputs, candidates, vectors, options.top_k)


async def _values_in(body: Body, modality: Modality) -> tuple[list[str | None], list[Any]]:
    """Return the file names of a form's parts, or none for another body, and one value for each item to predict."""
    if body.is_form:
        parts = await body.form()
        return [part.file_name for part in parts], [part.value for part in parts]
    if holds_json(body.content, body.headers, modality):
        return [], values_in_json(await body.message(PredictRequest), modality)
    return [], [value_in_body(body.content, body.headers, modality)]
