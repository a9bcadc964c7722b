"""The Open Inference Protocol's tensors, as JSON and in its binary extension."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import ConfigDict, Field
from starlette.responses import Response

from ovdeploy.errors import InputError, first_few
from ovdeploy.serving.messages import Message, parse, to_json
from ovdeploy.signature import Array, Tensors, TensorSpec, format_shape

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
Size = Annotated[int, Field(ge=0, lt=1 << 63)]


class TensorParameters(Message):
    # Any other, such as shared memory or classification, would change what the request means.
    model_config = ConfigDict(extra="forbid")

    binary_data_size: Size | None = None
    binary_data: bool | None = None


class InputTensor(Message):
    name: str
    shape: list[Size] = Field(max_length=_MOST_AXES, fail_fast=True)
    datatype: str = Field(examples=["FP32"])
    data: list[Any] | None = Field(None, description="The values in row-major order, flat or nested.")
    parameters: TensorParameters | None = None


class RequestedOutput(Message):
    name: str
    parameters: TensorParameters | None = None


class InferParameters(Message):
    binary_data_output: bool = False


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


def read_inference(body: bytes, length: int, outputs: Sequence[TensorSpec]) -> Inference:
    """Parse an inference request: `length` bytes of JSON, and then the raw tensors in the order that it lists."""
    request = parse(InferRequest, body[:length])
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
    return Inference(request.id, inputs, _wanted(request, [spec.name for spec in outputs]))


def inference_response(model: str, version: str, request: Inference, outputs: Tensors) -> Response:
    entries = []
    raw = []
    for name, is_binary in request.outputs.items():
        array = outputs[name]
        entry: dict[str, Any] = {"name": name, "datatype": _NAMES[array.dtype], "shape": array.shape}
        if is_binary:
            raw.append(array.tobytes())
            entry["parameters"] = {"binary_data_size": array.nbytes}
        else:
            entry["data"] = array.ravel().tolist()
        entries.append(entry)
    echoed = {} if request.id is None else {"id": request.id}
    text = to_json({"model_name": model, "model_version": version, **echoed, "outputs": entries})
    if not raw:
        return Response(text, media_type="application/json")
    return Response(b"".join([text, *raw]), 200, {JSON_LENGTH: str(len(text))}, "application/octet-stream")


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
    values = tensor.data or []
    sizes = [len(values)]
    while (types := set(map(type, values))) == {list}:
        if len(lengths := set(map(len, values))) > 1:
            raise InputError(f"Input '{tensor.name}' has rows of different lengths.")
        sizes.append(lengths.pop())
        values = list(itertools.chain.from_iterable(values))
    if sizes not in (tensor.shape, [math.prod(tensor.shape)]):
        raise InputError(
            f"Input '{tensor.name}' has the shape {format_shape(tensor.shape)}, but its data is {format_shape(sizes)}."
        )
    if not types <= _JSON_TYPES[dtype.kind]:
        stray = next(value for value in values if type(value) not in _JSON_TYPES[dtype.kind])
        raise InputError(f"Input '{tensor.name}' is {tensor.datatype}, but holds {to_json(stray).decode():.40}.")
    try:
        with np.errstate(over="raise"):
            return np.array(values, dtype).reshape(tensor.shape)
    except (OverflowError, FloatingPointError):
        raise InputError(f"Input '{tensor.name}' holds a number that does not fit {tensor.datatype}.") from None
