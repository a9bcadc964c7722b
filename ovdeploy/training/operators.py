"""Lists the operators that a torch model runs, so that its quantizers can be planned before it has a graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.errors import InputError, gist
from ovdeploy.graph.operators import ATTENTION
from ovdeploy.training.layers import forward

_IN_OPENVINO = {
    **{name: name.capitalize() for name in ("gelu", "erf", "mish", "elu", "selu", "sigmoid", "exp")},
    **dict.fromkeys(("scaled_dot_product_attention", "multi_head_attention_forward"), ATTENTION),
    **dict.fromkeys(("mul", "rmul", "imul"), "Multiply"),
    **dict.fromkeys(("cat", "stack"), "Concat"),
    **dict.fromkeys(("prelu", "leaky_relu"), "PRelu"),
    "silu": "Swish",
    "hardswish": "HSwish",
    "nms": "NonMaxSuppression",
}


class _Recorder(TorchFunctionMode):
    """A torch function mode that notes the name of every operator that runs."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators.add(getattr(func, "__name__", "").partition(".")[0].strip("_"))
        return func(*args, **(kwargs or {}))


def operators_of(module: nn.Module, call: Arguments) -> set[str]:
    """Run `module` on `call`, and return the names of the torch operators that it used."""
    recorder = _Recorder()
    try:
        with torch.no_grad(), recorder:
            forward(module, call)
    except Exception as error:
        raise InputError(
            f"The model does not run on the first calibration batch: {gist(error)}. Each batch must hold what "
            "forward takes, with a batch axis, and may hold labels after that."
        ) from error
    return recorder.operators


def in_openvino_terms(operators: set[str]) -> set[str]:
    """Return a set of torch operator names with the known ones renamed to OpenVINO's, such as "silu" to "Swish".

    The attention operator is added if the set has both a softmax and a matrix product.
    """
    has_attention = "softmax" in operators and operators & {"matmul", "bmm"}
    return {_IN_OPENVINO.get(name, name) for name in operators} | ({ATTENTION} if has_attention else set())
