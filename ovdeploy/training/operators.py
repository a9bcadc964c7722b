"""What a torch model's operators say of how to quantize it.

`calibration.planning` asks the same of a graph, which a model in the user's own loop does not have yet.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ovdeploy.calibration.planning import target_rules
from ovdeploy.calibration.quantizer import Recipe
from ovdeploy.checkpoints.conventions import Arguments
from ovdeploy.errors import InputError, gist
from ovdeploy.training.layers import forward

_ATTENTION = (
    {"scaled_dot_product_attention"},
    {"multi_head_attention_forward"},
    {"softmax", "matmul"},
    {"softmax", "bmm"},
)
_SKEWED_ACTIVATIONS = {"silu", "hardswish", "gelu", "erf", "mish", "elu", "selu", "prelu", "leaky_relu"}


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.operators: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators.add(getattr(func, "__name__", "").partition(".")[0].strip("_"))
        return func(*args, **(kwargs or {}))


def operators_of(module: nn.Module, call: Arguments) -> set[str]:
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


def recipe_for(operators: set[str], target: str | None) -> Recipe:
    half_range, rules = target_rules(target, "CPU")
    transformer = any(needed <= operators for needed in _ATTENTION)
    return Recipe(transformer, transformer or bool(operators & _SKEWED_ACTIVATIONS), half_range, target=rules)


def decodes_boxes(operators: set[str]) -> bool:
    return bool(operators & {"sigmoid", "exp"} and operators & {"cat", "stack"}) or "nms" in operators
