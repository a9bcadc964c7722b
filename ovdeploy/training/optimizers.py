"""The optimizer and the learning-rate schedule: ours by name, or the user's."""

from __future__ import annotations

import inspect
import math
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from ovdeploy.checkpoints.nncf_internals import HOOKS, quantizers, range_parameters
from ovdeploy.errors import InputError, choose, gist
from ovdeploy.imports import import_named
from ovdeploy.training.config import TrainingConfig

# Adam moves every weight by about its rate, so the right rate goes with the weights' size. These are shares of it.
# For SGD they are the rates themselves.
QAT_LR_SCALE, RECOVERY_LR_SCALE = 1e-3, 5e-3
# A range is stretched by this share of itself in a step, since ranges differ by orders of magnitude.
_RANGE_RATE = 1e-2
_WARMUP_SHARE, _LONGEST_WARMUP = 0.05, 100


def make_optimizer(module: nn.Module, config: TrainingConfig, lr_scale: float) -> Optimizer:
    ranges = list(dict.fromkeys(p for quantizer in quantizers(module).values() for p in range_parameters(quantizer)))
    taken = set(ranges)
    weights = [parameter for parameter in module.parameters() if parameter.requires_grad and parameter not in taken]
    if not weights:
        raise InputError("The model has no weights to train.")
    groups: list[dict[str, Any]] = [{"params": weights}, *([{"params": ranges, "weight_decay": 0}] if ranges else [])]
    if not isinstance(config.optimizer, str) or ":" in config.optimizer:
        optimizer = _call("optimizer", config.optimizer, groups, **({"lr": config.lr} if config.lr else {}))
        if not isinstance(optimizer, Optimizer):
            raise InputError("The optimizer must be a function from parameter groups to a torch optimizer.")
        return optimizer
    if choose("optimizer", config.optimizer, ("adam", "sgd")) == "sgd":
        return torch.optim.SGD(groups, config.lr or usual_rate(module, config, lr_scale), momentum=0.9, nesterov=True)
    for group in groups[1:]:
        group["lr"] = _RANGE_RATE
    optimizer = torch.optim.Adam(groups, config.lr or usual_rate(module, config, lr_scale), fused=True)
    _step_by_shares(optimizer, ranges)
    return optimizer


def usual_rate(module: nn.Module, config: TrainingConfig, lr_scale: float) -> float:
    if str(config.optimizer).lower() == "sgd":
        return lr_scale
    weights = (p.detach() for name, p in module.named_parameters() if p.ndim > 1 and HOOKS not in name)
    return lr_scale * (statistics.median([float(weight.square().mean().sqrt()) for weight in weights] or [0]) or 0.1)


def _step_by_shares(optimizer: Optimizer, ranges: list[nn.Parameter]) -> None:
    before: list[torch.Tensor] = []

    def remember(*_: Any) -> None:
        # From zero, the step is not lost in the rounding of a large range.
        before[:] = [parameter.detach().clone() for parameter in ranges]
        for parameter in ranges:
            parameter.detach().zero_()

    def stretch(*_: Any) -> None:
        for parameter, old in zip(ranges, before, strict=True):
            parameter.detach().mul_(old.sign()).exp_().mul_(old)

    optimizer.register_step_pre_hook(remember)
    optimizer.register_step_post_hook(stretch)


def make_scheduler(optimizer: Optimizer, config: TrainingConfig, steps: int) -> Any:
    """It is stepped after every batch."""
    if not isinstance(config.scheduler, str) or ":" in config.scheduler:
        return _call("scheduler", config.scheduler, optimizer, steps)
    decays = choose("scheduler", config.scheduler, ("cosine", "constant")) == "cosine"
    warmup = min(int(steps * _WARMUP_SHARE), _LONGEST_WARMUP)

    def share(step: int) -> float:
        if step < warmup:
            return (step + 1) / (warmup + 1)
        return (1 + math.cos(math.pi * min((step - warmup) / max(steps - warmup, 1), 1))) / 2 if decays else 1.0

    return LambdaLR(optimizer, share)


def _call(what: str, given: Any, *args: Any, **kwargs: Any) -> Any:
    factory: Callable[..., Any] = import_named(given) if isinstance(given, str) else given
    try:
        accepted = inspect.signature(factory).parameters
        return factory(*args, **{name: value for name, value in kwargs.items() if name in accepted})
    except Exception as error:
        takes = "the parameter groups" if what == "optimizer" else "the optimizer and the number of steps"
        raise InputError(
            f"Making the {what} failed with {type(error).__name__}: {gist(error)}. It must be a function of {takes}."
        ) from error
