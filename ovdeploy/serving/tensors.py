"""The Open Inference Protocol's tensors, as JSON and in its binary extension."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field, SkipValidation
from starlette.responses import Response

from ovdeploy.errors import InputError, first_few
from ovdeploy.serving.json_reader import JsonReader
from ovdeploy.serving.long_answers import LongAnswer
from ovdeploy.serving.memory import Room
from ovdeploy.serving.messages import ClosedMessage, Message, to_json
from ovdeploy.signature import Array, Signature, Tensors, TensorSpec, format_shape

# The length of the JSON, where raw tensors follow it.
JSON_LENGTH = "Inference-Header-Content-Length"
DATATYPES = {
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{bits}": np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
}
_NAMES = {dtype: name for name, dtype in DATATYPES.items()}
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}}
_MOST_AXES = 16
# So many values are converted from JSON or to it at a time, so that the event loop is never held up for long.
_STEP_VALUES = 16_384
Size = Annotated[int, Field(ge=0, lt=1 << 63)]


class TensorParameters(ClosedMessage):
    binary_data_size: Size | None = None
    binary_data: bool | None = None
    content_type: str | None = Field(None, description="MLServer's codec. The datatype and the shape say all of it.")
    headers: Any = Field(None, description="MLServer's. It is not used.")


class InputTensor(Message):
    name: str
    shape: list[Size] = Field(max_length=_MOST_AXES, fail_fast=True)
    datatype: str = Field(examples=["FP32"])
    data: SkipValidation[list[Any] | None] = Field(None, description="The values in row-major order, flat or nested.")
    parameters: TensorParameters | None = None


class RequestedOutput(Message):
    name: str
    parameters: TensorParameters | None = None


class InferParameters(Message):
    binary_data_output: bool = False
    content_type: str | None = Field(None, description="With MLServer's `np`, a lone input may have any name.")


class InferRequest(Message):
    id: str | None = None
    inputs: list[InputTensor] = Field(fail_fast=True)
    outputs: Annotated[list[RequestedOutput], Field(fail_fast=True)] | None = None
    parameters: InferParameters | None = None


@dataclass(frozen=True)
class Inference:
    """A parsed request to the `infer` route.

    Attributes:
        id: The client's id for the request, which the response repeats.
        inputs: The input tensors by name.
        outputs: The name of each output to send back, with whether it goes as raw bytes and not as JSON.
    """

    id: str | None
    inputs: Tensors
    outputs: dict[str, bool]


def described(spec: TensorSpec) -> dict[str, Any]:
    shape = [-1 if size is None else size for size in spec.shape]
    for other in spec.other_shapes:
        shape[1:] = [size if size == own else -1 for size, own in zip(shape[1:], other, strict=True)]
    return {"name": spec.name, "datatype": _NAMES[np.dtype(spec.dtype)], "shape": shape}


def json_length(body: bytes, header: str | None) -> int:
    """Return how many bytes at the start of the body are JSON."""
    if header is None:
        return len(body)
    if not (header.isascii() and header.isdigit() and len(header) < 20 and int(header) <= len(body)):
        raise InputError(f"{JSON_LENGTH} is {header!r}, and must be a length within the body's {len(body):,} bytes.")
    return int(header)


def read_inference(reader: JsonReader, body: bytes, length: int, signature: Signature) -> Inference:
    """Parse an inference request: `length` bytes of JSON, and then the raw tensors in the order that it lists."""
    request = reader.message(InferRequest, body[:length])
    rest = memoryview(body)[length:]
    inputs = Tensors()
    for tensor in request.inputs:
        if tensor.name in inputs:
            raise InputError(f"Input '{tensor.name}' is given twice.")
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        if (size is None) == (tensor.data is None):
            raise InputError(f"Input '{tensor.name}' needs either 'data' or the parameter 'binary_data_size'.")
        if 0 in tensor.shape:
            raise InputError(f"Input '{tensor.name}' is empty: its shape is {format_shape(tensor.shape)}.")
        if size is None:
            inputs[tensor.name] = _from_json(tensor)
        else:
            inputs[tensor.name] = _from_bytes(tensor, size, rest)
            rest = rest[size:]
    if len(rest):
        raise InputError(f"The body has {len(rest):,} byte(s) after its last tensor.")
    codec = request.parameters.content_type if request.parameters else None
    names = [spec.name for spec in signature.inputs]
    if codec == "np" and len(inputs) == len(names) == 1:
        # MLServer's codec calls it input-0, whatever the model.
        inputs = dict(zip(names, inputs.values(), strict=True))
    if codec == "pd" and inputs.keys() != set(names):
        raise InputError(
            f"The model takes {first_few(names)}, and not one tensor for each column. Encode the frame's values with "
            "NumpyCodec, or send its rows to the model's predict route."
        )
    return Inference(request.id, inputs, _wanted(request, [spec.name for spec in signature.outputs]))


def inference_response(model: str, version: str, request: Inference, outputs: Tensors, room: Room) -> Response:
    """Return the outputs that were asked for. Many values in JSON are written only as they are sent, within `room`."""
    echoed = {} if request.id is None else {"id": request.id}
    text = _as_json({"model_name": model, "model_version": version, **echoed}, request.outputs, outputs)
    raw = [outputs[name] for name, is_binary in request.outputs.items() if is_binary]
    size = sum(outputs[name].nbytes for name in request.outputs)
    if raw:
        pieces = list(text)
        headers = {JSON_LENGTH: str(sum(map(len, pieces)))}
        body = b"".join([*pieces, *(np.ascontiguousarray(array).data for array in raw)])
        return Response(body, 200, headers, "application/octet-stream")
    if sum(outputs[name].size for name in request.outputs) <= _STEP_VALUES:
        return Response(b"".join(text), media_type="application/json")
    return LongAnswer(text, size, room, {"Content-Type": "application/json"})


def _as_json(fields: dict[str, str], wanted: dict[str, bool], outputs: Tensors) -> Iterator[bytes]:
    """Yield an answer's JSON in short pieces: the `fields`, and then the `wanted` outputs."""
    yield to_json(fields)[:-1] + b',"outputs":['
    for index, (name, is_binary) in enumerate(wanted.items()):
        array = outputs[name]
        entry = {"name": name, "datatype": _NAMES[array.dtype], "shape": array.shape}
        separator = b"," if index else b""
        if is_binary:
            yield separator + to_json({**entry, "parameters": {"binary_data_size": array.nbytes}})
            continue
        yield separator + to_json(entry)[:-1] + b',"data":['
        for start in range(0, array.size, _STEP_VALUES):
            yield (b"," if start else b"") + to_json(array.flat[start : start + _STEP_VALUES])[1:-1]
        yield b"]}"
    yield b"]}"


def _wanted(request: InferRequest, names: Sequence[str]) -> dict[str, bool]:
    """Return the outputs that the request asks for, each with whether it goes back as raw bytes."""
    by_default = bool(request.parameters and request.parameters.binary_data_output)
    wanted = {}
    for output in request.outputs or ():
        if output.name not in names:
            raise InputError(f"The model's outputs are {first_few(names, 20)}: '{output.name}' is not one of them.")
        choice = output.parameters.binary_data if output.parameters else None
        wanted[output.name] = by_default if choice is None else choice
    return wanted or dict.fromkeys(names, by_default)


def _dtype(tensor: InputTensor) -> np.dtype[Any]:
    if tensor.datatype not in DATATYPES:
        advice = " Send files and texts to the model's predict route." if tensor.datatype == "BYTES" else ""
        raise InputError(
            f"Input '{tensor.name}' is {tensor.datatype}; the datatypes are {', '.join(DATATYPES)}.{advice}"
        )
    return DATATYPES[tensor.datatype]


def _from_bytes(tensor: InputTensor, size: int, rest: memoryview) -> Array:
    dtype = _dtype(tensor)
    needed = math.prod(tensor.shape) * dtype.itemsize
    if size != needed or len(rest) < needed:
        seen = f"its binary_data_size is {size:,}" if size != needed else f"only {len(rest):,} follow the JSON"
        raise InputError(
            f"Input '{tensor.name}' needs {needed:,} bytes as {format_shape(tensor.shape)} {tensor.datatype}, "
            f"but {seen}."
        )
    # A bool's byte must be 0 or 1.
    array = np.frombuffer(rest[:size], np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(rest[:size], dtype)
    return array.reshape(tensor.shape)


def _from_json(tensor: InputTensor) -> Array:
    """Return a tensor's JSON values as an array, checking their types and shape.

    NumPy alone would take "1" or 1.5 for an integer, and null for NaN.
    """
    dtype = _dtype(tensor)
    if not isinstance(tensor.data, list):
        raise InputError(f"Input '{tensor.name}' needs a list as its 'data'.")
    rows = [tensor.data]
    sizes = [len(tensor.data)]
    while rows[0] and isinstance(rows[0][0], list):
        if not all(isinstance(inner, list) for row in rows for inner in row):
            break
        rows = list(itertools.chain.from_iterable(rows))
        if len(lengths := set(map(len, rows))) > 1:
            raise InputError(f"Input '{tensor.name}' has rows of different lengths.")
        sizes.append(lengths.pop())
    if sizes not in (tensor.shape, [math.prod(tensor.shape)]):
        raise InputError(
            f"Input '{tensor.name}' has the shape {format_shape(tensor.shape)}, but its data is {format_shape(sizes)}."
        )
    array = np.empty(math.prod(sizes), dtype)
    unread = itertools.chain.from_iterable(rows)
    for start in range(0, len(array), _STEP_VALUES):
        values = list(itertools.islice(unread, _STEP_VALUES))
        if not set(map(type, values)) <= _JSON_TYPES[dtype.kind]:
            stray = next(value for value in values if type(value) not in _JSON_TYPES[dtype.kind])
            seen = "a list or an object" if isinstance(stray, list | dict) else to_json(stray).decode()
            raise InputError(f"Input '{tensor.name}' is {tensor.datatype}, but holds {seen:.40}.")
        try:
            with np.errstate(over="raise"):
                array[start : start + len(values)] = np.array(values, dtype)
        except (OverflowError, FloatingPointError):
            raise InputError(f"Input '{tensor.name}' holds a number that does not fit {tensor.datatype}.") from None
    return array.reshape(tensor.shape)
