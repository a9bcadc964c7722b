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
    """A policy that scales the model's input images down to `size` during each training batch.

    The teacher of a distillation still gets the images at full size, since the arguments are recorded before that.
    """

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self.size = size
        self._hooks = contextlib.ExitStack()

    def suits(self, trainable: TrainableModel) -> bool:
        """Return whether the torch model takes NCHW images, and runs on its example at the smaller size.

        A vision transformer's module may fail at a size at which its exported graph works.
        """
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
        """Return a call's arguments with every batch of images scaled to the smaller size."""

        def smaller(value: Any) -> Any:
            is_image = isinstance(value, Tensor) and value.ndim == 4
            return functional.interpolate(value, self.size, mode="bicubic", antialias=True) if is_image else value

        return tuple(map(smaller, args)), {name: smaller(value) for name, value in kwargs.items()}
