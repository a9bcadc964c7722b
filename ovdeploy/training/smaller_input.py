"""Trains a model for a smaller input, while its teacher still sees the whole one."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.training.layers import forward
from ovdeploy.training.policies import Policy, Step
from ovdeploy.training.trainable import TrainableModel


class SmallerInput(Policy):
    """Scales the images down as the model is called. The call has been noted by then, for the teacher to repeat."""

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self.size, self._hooks = size, contextlib.ExitStack()

    def suits(self, trainable: TrainableModel) -> bool:
        """Whether the torch model takes the size. A vision transformer's graph may, where its module does not."""
        if getattr(trainable.source.manifest.preprocessing, "layout", None) != "NCHW":
            return False
        try:
            with torch.no_grad():
                forward(trainable.module, Arguments(*self._scaled(trainable.module, *trainable.example_call)))
        # Models refuse a size with whatever error their author chose.
        except Exception:
            return False
        return True

    def batch_begin(self, step: Step) -> None:
        self._hooks.close()
        self._hooks.enter_context(step.model.register_forward_pre_hook(self._scaled, with_kwargs=True))

    def batch_end(self, step: Step) -> None:
        self._hooks.close()

    def _scaled(self, _: nn.Module, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def smaller(value: Any) -> Any:
            is_image = isinstance(value, Tensor) and value.ndim == 4
            return functional.interpolate(value, self.size, mode="bicubic", antialias=True) if is_image else value

        return tuple(map(smaller, args)), {name: smaller(value) for name, value in kwargs.items()}
