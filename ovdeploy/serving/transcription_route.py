"""OpenAI's API for speech: transcriptions."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from pydantic import Field, ValidationError

from ovdeploy.errors import InputError
from ovdeploy.modalities.abilities import Spoken
from ovdeploy.modalities.base import Encoded
from ovdeploy.serving.body import Body
from ovdeploy.serving.messages import FormPart, ImitatedRequest, first_problem, json_response
from ovdeploy.serving.models import ServedModel
from ovdeploy.serving.service import Service
from ovdeploy.signature import Tensors
from ovdeploy.tasks.prediction import Prediction
from ovdeploy.tasks.samples import Transcript
from ovdeploy.tasks.subtitles import SUBTITLES

# A list, which clients send as one field for each entry, with or without brackets after its name.
_GRANULARITIES = "timestamp_granularities"
_MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}


class TranscriptionForm(ImitatedRequest):
    language: str | None = Field(None, description="A code such as `en`. By default it is detected.")
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: float = Field(0, description="It must be 0, since decoding is greedy.")
    prompt: str = Field("", description="It must be empty.")
    stream: bool = Field(False, description="It must be false.")


def add_transcription_route(app: FastAPI, service: Service) -> None:
    form = TranscriptionForm.model_json_schema()
    form["properties"]["file"] = {"type": "string", "format": "binary"}
    documented = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": form}}}}

    @app.post("/v1/audio/transcriptions", tags=["OpenAI"], openapi_extra=documented)
    async def transcriptions(request: Request) -> Response:
        """Write down what is said in a sound file."""

        async def respond(body: Body) -> Response:
            if not body.is_form:
                raise InputError("Send a multipart form, with the sound as its part 'file'.")
            parts = await body.form()
            asked = _asked_in(parts)
            model = service.model(request, asked.model, _transcribes)
            options = _options_for(model, asked)

            def finish(encoded: Encoded, outputs: Tensors) -> Response:
                return _answer(model.task.decode(outputs, encoded.context), encoded.context, asked.response_format)

            with model.admitted():
                items = await model.items_from([_sound_in(parts)], body.lane)
                (response,) = await model.each(items, finish, **options)
                return response

        return await service.answer(request, respond)


def _transcribes(model: ServedModel) -> bool:
    modality = model.encoder.manifest.modality
    return model.task.label_type is Transcript and modality.image_steps is None and bool(modality.suffixes)


def _asked_in(parts: Sequence[FormPart]) -> TranscriptionForm:
    """Return the form's fields. Raise InputError if one is wrong, or asks for what greedy decoding cannot give."""
    fields = [(part.field, part.value) for part in parts if isinstance(part.value, str) and part.value]
    others = {name: value for name, value in fields if not name.startswith(_GRANULARITIES)}
    try:
        asked = TranscriptionForm.model_validate(others, strict=False)
    except ValidationError as error:
        raise InputError(first_problem(error.errors())) from None
    if asked.temperature or asked.prompt or asked.stream:
        raise InputError("This server decodes greedily and answers at once. Leave out temperature, prompt and stream.")
    if any(name.startswith(_GRANULARITIES) and value != "segment" for name, value in fields):
        raise InputError("There are times only for segments. Ask for the timestamp granularity 'segment'.")
    return asked


def _sound_in(parts: Sequence[FormPart]) -> bytes:
    files = [part.value for part in parts if part.field == "file"]
    if len(files) != 1 or not isinstance(files[0], bytes):
        raise InputError("Upload one sound file as the form's part 'file'.")
    return files[0]


def _options_for(model: ServedModel, asked: TranscriptionForm) -> dict[str, Any]:
    """Return the options of the model's preprocessing. Raise InputError if the model cannot answer as asked."""
    if not _transcribes(model):
        raise InputError(f"'{model.name}' does not transcribe speech; its task is '{model.task.name}'.")
    needs_times = asked.response_format not in ("json", "text")
    if isinstance(model.encoder.modality, Spoken):
        return {"language": asked.language, "timestamps": needs_times}
    if needs_times:
        raise InputError(f"'{model.name}' gives no times, as a Whisper model does. Ask for json or text.")
    return {}


def _answer(prediction: Prediction, seconds: Any, kind: str) -> Response:
    """Return a transcript in the response format `kind`. `seconds` is the recording's length, where it has times."""
    segments = prediction.segments or ()
    if kind == "json":
        return json_response({"text": prediction.text})
    if kind == "verbose_json":
        rows = [
            {"id": index, "start": one.start, "end": one.end, "text": one.text, "avg_logprob": math.log(one.score)}
            for index, one in enumerate(segments)
        ]
        facts = {"task": "transcribe", "language": prediction.language or "", "duration": seconds}
        return json_response({**facts, "text": prediction.text, "segments": rows})
    text = SUBTITLES[kind](segments) if kind in SUBTITLES else f"{prediction.text}\n"
    return Response(text, media_type=_MEDIA_TYPES[kind])
