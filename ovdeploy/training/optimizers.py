"""Makes the optimizer and the learning-rate schedule, and averages the weights over an epoch."""

from __future__ import annotations

import inspect
import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from ovdeploy.checkpoints.nncf_internals import HOOKS, quantizers, range_parameters
from ovdeploy.errors import InputError, choose, gist
from ovdeploy.imports import import_named
from ovdeploy.settings.training import OPTIMIZERS, SCHEDULERS
from ovdeploy.training.config import TrainingConfig

# Adam moves every weight by about its rate, so the right rate goes with the weights' size. These are shares of it.
# For SGD they are the rates themselves.
QAT_LR_SCALE = 1e-3
# The same, for a model that recovers from pruning.
RECOVERY_LR_SCALE = 5e-3
# A range is stretched by this share of itself in a step, since ranges differ by orders of magnitude.
_RANGE_RATE = 1e-2
# How far back the average of the weights reaches, as a share of an epoch.
_AVERAGED_SHARE = 0.3
# The warm-up takes this share of all steps...
_WARMUP_SHARE = 0.05
# ...but no more steps than this.
_LONGEST_WARMUP = 100


def make_optimizer(module: nn.Module, config: TrainingConfig, lr_scale: float) -> Optimizer:
    """Return the optimizer that `config` names, with one parameter group for weights and one for quantizer ranges.

    If `config` has no learning rate, a built-in optimizer gets the one that `usual_rate` derives from `lr_scale`.
    """
    ranges = list(dict.fromkeys(p for quantizer in quantizers(module).values() for p in range_parameters(quantizer)))
    taken = set(ranges)
    weights = [parameter for parameter in module.parameters() if parameter.requires_grad and parameter not in taken]
    if not weights:
        raise InputError("The model has no weights to train.")
    groups: list[dict[str, Any]] = [{"params": weights}]
    if ranges:
        groups.append({"params": ranges, "weight_decay": 0})
    if not isinstance(config.optimizer, str) or ":" in config.optimizer:
        optimizer = _call("optimizer", config.optimizer, groups, **({"lr": config.lr} if config.lr else {}))
        if not isinstance(optimizer, Optimizer):
            raise InputError("The optimizer must be a function from parameter groups to a torch optimizer.")
        return optimizer
    if choose("optimizer", config.optimizer, OPTIMIZERS) == "sgd":
        return torch.optim.SGD(groups, config.lr or usual_rate(module, config, lr_scale), momentum=0.9, nesterov=True)
    for group in groups[1:]:
        group["lr"] = _RANGE_RATE
    optimizer = torch.optim.Adam(groups, config.lr or usual_rate(module, config, lr_scale), fused=True)
    _step_by_shares(optimizer, ranges)
    return optimizer


def usual_rate(module: nn.Module, config: TrainingConfig, lr_scale: float) -> float:
    """Return the default learning rate: `lr_scale` itself for SGD, or else that share of a typical weight's size."""
    if str(config.optimizer).lower() == "sgd":
        return lr_scale
    weights = (p.detach() for name, p in module.named_parameters() if p.ndim > 1 and HOOKS not in name)
    return lr_scale * (statistics.median([float(weight.square().mean().sqrt()) for weight in weights] or [0]) or 0.1)


def _step_by_shares(optimizer: Optimizer, ranges: list[nn.Parameter]) -> None:
    """Add hooks to `optimizer` that make its steps on the quantizer `ranges` relative instead of absolute.

    A step of 0.01 then changes a range by about 1%, so that large and small ranges learn equally fast.
    """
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


class WeightAverage:
    """Keeps a moving average of the optimizer's parameters during an epoch, and puts it in the model at the end.

    The next epoch goes on from the last step's values. Rounding keeps the gradients noisy however good the model is,
    and Adam's steps keep their size. So the weights circle around the best ones, further out at a higher rate, and
    their mean is better than any one of them.
    """

    def __init__(self, optimizer: Optimizer, steps: int) -> None:
        self._parameters = [parameter.detach() for group in optimizer.param_groups for parameter in group["params"]]
        self._span = max(steps * _AVERAGED_SHARE, 1)
        self._seen = 0
        self._means = list[torch.Tensor]()
        # How far the last step is ahead of the average. Going on from the average would lose that progress.
        self.lead: list[torch.Tensor] = []

    def begin(self) -> None:
        """Start an epoch: put back the weights that `apply` replaced by their average, and begin a new average."""
        for parameter, lead in zip(self._parameters, self.lead, strict=False):
            parameter.add_(lead.to(parameter.device))
        self._means = [parameter.clone() for parameter in self._parameters]
        self._seen = 0
        self.lead = []

    def update(self) -> None:
        """Add the present weights to the average."""
        self._seen += 1
        for mean, parameter in zip(self._means, self._parameters, strict=True):
            mean.lerp_(parameter, 1 / min(self._seen, self._span))

    def apply(self) -> None:
        """Replace the weights by their average, and remember the difference for `begin`."""
        for mean, parameter in zip(self._means, self._parameters, strict=True):
            self.lead.append((parameter - mean).cpu())
            parameter.copy_(mean)
        self._means = []

    def state_dict(self) -> dict[str, Any]:
        return {"lead": self.lead}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.lead = list(state["lead"])


def make_scheduler(optimizer: Optimizer, config: TrainingConfig, steps: int) -> Any:
    """Return the configured learning-rate schedule for a run of `steps` batches. It is stepped after every batch."""
    if not isinstance(config.scheduler, str) or ":" in config.scheduler:
        return _call("scheduler", config.scheduler, optimizer, steps)
    decays = choose("scheduler", config.scheduler, SCHEDULERS) == "cosine"
    warmup = min(int(steps * _WARMUP_SHARE), _LONGEST_WARMUP)

    def share(step: int) -> float:
        if step < warmup:
            return (step + 1) / (warmup + 1)
        return (1 + math.cos(math.pi * min((step - warmup) / max(steps - warmup, 1), 1))) / 2 if decays else 1.0

    return LambdaLR(optimizer, share)


def _call(what: str, given: Any, *args: Any, **kwargs: Any) -> Any:
    """Call the user's factory `given`, a function or a "module:name" to import, and return what it makes.

    Keywords that it does not accept are dropped. If it fails, raise an InputError that calls it `what`, which is
    "optimizer" or "scheduler".
    """
    factory: Callable[..., Any] = import_named(given) if isinstance(given, str) else given
    try:
        accepted = inspect.signature(factory).parameters
        return factory(*args, **{name: value for name, value in kwargs.items() if name in accepted})
    except Exception as error:
        takes = "the parameter groups" if what == "optimizer" else "the optimizer and the number of steps"
        raise InputError(
            f"Making the {what} failed with {type(error).__name__}: {gist(error)}. It must be a function of {takes}."
        ) from error
