"""The config that OpenVINO Model Server or Triton reads, and the command that starts each."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.signature import Signature, TensorSpec

VERSION_FOLDER = "1"
_LOOPBACK = "127.0.0.1"
_TRITON_TYPES = {
    **{f"{sign}int{bits}": f"TYPE_{sign.upper()}INT{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "bool": "TYPE_BOOL",
    "float16": "TYPE_FP16",
    "float32": "TYPE_FP32",
}
# The back end has one key for the precision, and "YES" is its only value. The graph asks for f32 by itself.
_TRITON_PRECISIONS: dict[str, dict[str, str]] = {"f32": {}, "bf16": {"HINT_BF16": "YES"}}


@dataclass(frozen=True)
class Server:
    """A model server that a package can be made for.

    Attributes:
        title: Its name, as users read it.
        config: Gives the config's place in the package and its text, from the model's name, signature and precision.
        command: Gives the command that starts the server, from the package's folder.
        takes_bounds: Whether it accepts a free axis that has an upper bound.
    """

    title: str
    config: Callable[[str, Signature, str], tuple[str, str]]
    command: Callable[[str], list[str]]
    takes_bounds: bool = True


def _ovms_config(name: str, signature: Signature, precision: str) -> tuple[str, str]:
    properties = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": precision}
    # The path is relative to this file, so the folder may be moved or mounted anywhere.
    model = {"name": name, "base_path": name, "target_device": "CPU", "plugin_config": properties}
    return "config.json", json.dumps({"model_config_list": [{"config": model}]}, indent=2) + "\n"


def _ovms_command(folder: str) -> list[str]:
    return ["ovms", "--config_path", f"{folder}/config.json", "--rest_port", "8000", "--rest_bind_address", _LOOPBACK]


def _triton_config(name: str, signature: Signature, precision: str) -> tuple[str, str]:
    if precision not in _TRITON_PRECISIONS:
        raise InputError(
            f"The bundle was judged at {precision}, which Triton's OpenVINO back end cannot be set to. Make it again "
            "for the CPU, or use --for ovms."
        )
    parameters = {"PERFORMANCE_HINT": "LATENCY", **_TRITON_PRECISIONS[precision]}
    lines = [
        f"name: {_quoted(name)}",
        'backend: "openvino"',
        "# Above 0, the back end would fix the batch at that size. A free batch is the -1 in dims.",
        "max_batch_size: 0",
        *(_triton_tensor("input", spec) for spec in signature.inputs),
        *(_triton_tensor("output", spec) for spec in signature.outputs),
        "instance_group { count: 1 kind: KIND_CPU }",
        *(f'parameters {{ key: "{key}" value {{ string_value: "{text}" }} }}' for key, text in parameters.items()),
    ]
    return f"{name}/config.pbtxt", "\n".join(lines) + "\n"


def _triton_tensor(side: str, spec: TensorSpec) -> str:
    """Return the line of Triton's config for one input or output, or raise InputError if Triton cannot take it."""
    if not spec.shape or np.dtype(spec.dtype).name not in _TRITON_TYPES:
        lack = f"no {spec.dtype} tensors" if spec.shape else "no tensors without an axis"
        raise InputError(
            f"Triton's OpenVINO back end takes {lack}, and the model has the {side} {spec}. Change that in the "
            "model's forward() and export again, or use --for ovms."
        )
    dims = ", ".join(str(-1 if size is None else size) for size in spec.shape)
    return f"{side} {{ name: {_quoted(spec.name)} data_type: {_TRITON_TYPES[spec.dtype]} dims: [{dims}] }}"


def _quoted(text: str) -> str:
    """Quote a string for protobuf's text format, which escapes bytes in octal."""
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in text.encode()) + '"'


def _triton_command(folder: str) -> list[str]:
    addresses = (f"--{service}-address={_LOOPBACK}" for service in ("http", "grpc", "metrics"))
    return ["tritonserver", f"--model-repository={folder}", *addresses]


SERVERS = {
    "ovms": Server("OpenVINO Model Server", _ovms_config, _ovms_command),
    "triton": Server("Triton", _triton_config, _triton_command, takes_bounds=False),
}
