"""Gives any learning-rate schedule one interface, so that the accuracy-aware controller can lower it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from ovdeploy.errors import InputError
from ovdeploy.training.scheduler_internals import first_milestone, parts_of, refresh_last_rates

_GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_LONGEST_WARMUP = 100_000


class AccuracyAwareLrUpdater:
    """Reads and changes the learning rates of a schedule, whichever framework it comes from.

    Args:
        schedule: A torch scheduler, a bare optimizer, a Lightning trainer, or an MMCV-style hook with `base_lr`.
        optimizer: With a hook, this makes a change show at once instead of at the hook's next update.
        host_steps: Whether your own loop steps the scheduler, as Lightning and MMCV do. `step` then does nothing.
    """

    def __init__(self, schedule: Any, *, optimizer: Optimizer | None = None, host_steps: bool = False) -> None:
        self._stepped = None
        self._parts: list[_Torch | _Hook]
        if hasattr(schedule, "lr_scheduler_configs"):
            schedulers = [config.scheduler for config in schedule.lr_scheduler_configs]
            self._parts = [_Torch(o, [s for s in schedulers if s.optimizer is o]) for o in schedule.optimizers]
        elif isinstance(schedule, Optimizer):
            self._parts = [_Torch(schedule, [])]
        elif hasattr(schedule, "base_lr") and hasattr(schedule, "warmup_iters"):
            self._parts = [_Hook(schedule, optimizer)]
        elif isinstance(getattr(schedule, "optimizer", None), Optimizer) and hasattr(schedule, "step"):
            self._parts = [_Torch(schedule.optimizer, [schedule])]
            self._stepped = None if host_steps else schedule
        else:
            raise InputError(
                f"A {type(schedule).__name__} is not a torch scheduler or optimizer, a Lightning trainer, or a hook "
                "with base_lr and warmup_iters."
            )
        if not self._parts:
            raise InputError("The trainer has no optimizer yet. Make the updater once fitting has begun.")

    @property
    def base_lrs(self) -> list[float]:
        """The rate that each parameter group's schedule starts from. Setting them scales the whole schedule."""
        return [rate for part in self._parts for rate in part.base_rates()]

    @base_lrs.setter
    def base_lrs(self, rates: float | Sequence[float]) -> None:
        count = len(self.base_lrs)
        wanted = [rates] * count if isinstance(rates, int | float) else list(rates)
        if len(wanted) != count or not all(rate >= 0 for rate in wanted):
            raise InputError(f"base_lrs takes {count} rate(s) of zero or more, one for each group; got {rates}.")
        feed = iter(wanted)
        for part in self._parts:
            part.rebase([next(feed) for _ in part.base_rates()])

    def disable_warmup(self) -> None:
        """End the warm-up, so that the full learning rate applies at once. What follows it keeps its timing."""
        for part in self._parts:
            part.disable_warmup()

    def step(self, *metrics: float) -> None:
        """Call the torch scheduler's `step` with these metrics.

        Do nothing if `host_steps` was set, or if the schedule is a bare optimizer, a Lightning trainer or a hook.
        """
        if self._stepped is not None:
            self._stepped.step(*metrics)


class _Torch:
    """Changes the rates of one torch optimizer and its schedulers."""

    def __init__(self, optimizer: Optimizer, schedulers: list[Any]) -> None:
        self._optimizer = optimizer
        self._schedulers = schedulers

    def base_rates(self) -> list[float]:
        start = "initial_lr" if self._schedulers else "lr"
        return [float(group.get(start, group["lr"])) for group in self._optimizer.param_groups]

    def rebase(self, rates: list[float]) -> None:
        """Scale each parameter group's whole schedule, so that it starts from the given rate."""
        before = self.base_rates()
        for group, old, new in zip(self._optimizer.param_groups, before, rates, strict=True):
            group.update({key: group[key] / old * new if old else new for key in _GROUP_RATES if key in group})
        for scheduler in self._all(self._schedulers):
            if hasattr(scheduler, "max_lrs"):
                peaks = zip(scheduler.max_lrs, before, rates, strict=True)
                scheduler.max_lrs = [peak / old * new if old else peak for peak, old, new in peaks]
            if hasattr(scheduler, "base_lrs"):
                scheduler.base_lrs = list(rates)
            refresh_last_rates(scheduler)

    def disable_warmup(self) -> None:
        for scheduler in self._schedulers:
            self._flatten(scheduler, _LONGEST_WARMUP)
        for scheduler in self._all(self._schedulers):
            refresh_last_rates(scheduler)

    def _all(self, schedulers: list[Any]) -> Iterator[Any]:
        """Yield these schedulers and all that are nested in them."""
        for scheduler in schedulers:
            yield scheduler
            yield from self._all(parts_of(scheduler))

    def _flatten(self, scheduler: Any, length: int) -> None:
        """Remove the warm-up from one scheduler, looking at most `length` steps ahead for its end."""
        groups = self._optimizer.param_groups
        now = getattr(scheduler, "last_epoch", 0)
        if isinstance(scheduler, lr_scheduler.SequentialLR):
            if now < first_milestone(scheduler):
                self._flatten(parts_of(scheduler)[0], first_milestone(scheduler))
        elif isinstance(scheduler, lr_scheduler.ChainedScheduler):
            for part in parts_of(scheduler):
                self._flatten(part, length)
        elif isinstance(scheduler, lr_scheduler.LinearLR) and scheduler.start_factor < scheduler.end_factor:
            rise = scheduler.end_factor - scheduler.start_factor
            done = min(now / scheduler.total_iters, 1)
            self._scale(scheduler.end_factor / (scheduler.start_factor + rise * done))
            scheduler.start_factor = scheduler.end_factor
        elif isinstance(scheduler, lr_scheduler.ConstantLR) and scheduler.factor:
            self._scale(1 / scheduler.factor if now < scheduler.total_iters else 1)
            scheduler.factor = 1.0
        elif isinstance(scheduler, lr_scheduler.LambdaLR):
            scheduler.lr_lambdas = [_from_its_peak(curve, length) for curve in scheduler.lr_lambdas]
            for group, base, curve in zip(groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True):
                group["lr"] = base * curve(now)
        elif isinstance(scheduler, lr_scheduler.OneCycleLR):
            for group in groups:
                group["initial_lr"] = group["max_lr"]
            for group, rate in zip(groups, _quietly(scheduler), strict=True):
                group["lr"] = rate

    def _scale(self, factor: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = group["lr"] * factor


def _quietly(scheduler: Any) -> list[float]:
    """Return the scheduler's present rates, without torch's warning about asking outside a step."""
    # torch warns whenever get_lr is called outside a step.
    with warnings.catch_warnings(action="ignore"):
        return list(scheduler.get_lr())


def _from_its_peak(curve: Callable[[int], float], length: int) -> Callable[[int], float]:
    """Return the learning-rate function `curve` without its warm-up: steps before its first peak get the peak's value.

    The peak is looked for in the first `length` steps.
    """
    peak = next((step for step in range(length) if curve(step + 1) <= curve(step)), length)
    return (lambda step: curve(max(step, peak))) if peak else curve


class _Hook:
    """Changes the rates of an MMCV-style hook, which keeps a list of them or a dict of lists by optimizer."""

    def __init__(self, hook: Any, optimizer: Optimizer | None) -> None:
        self._hook = hook
        self._optimizer = optimizer

    def base_rates(self) -> list[float]:
        return _flat(self._hook.base_lr)

    def rebase(self, rates: list[float]) -> None:
        ratios = [new / old if old else 1.0 for new, old in zip(rates, self.base_rates(), strict=True)]
        self._hook.base_lr = _shaped_like(self._hook.base_lr, iter(rates))
        if regular := getattr(self._hook, "regular_lr", None):
            scaled = (rate * ratio for rate, ratio in zip(_flat(regular), ratios, strict=True))
            self._hook.regular_lr = _shaped_like(regular, scaled)
        for group, ratio, rate in zip(self._groups(), ratios, rates, strict=False):
            group.update(lr=group["lr"] * ratio, initial_lr=rate)

    def disable_warmup(self) -> None:
        self._hook.warmup_iters = 0
        self._hook.warmup = None
        if hasattr(self._hook, "warmup_epochs"):
            self._hook.warmup_epochs = 0
        regular = getattr(self._hook, "regular_lr", None) or self._hook.base_lr
        for group, rate in zip(self._groups(), _flat(regular), strict=False):
            group["lr"] = rate

    def _groups(self) -> list[dict[str, Any]]:
        return self._optimizer.param_groups if self._optimizer else []


def _flat(rates: Any) -> list[float]:
    """Return the numbers in a nest of lists and dicts as one list."""
    if isinstance(rates, int | float):
        return [rates]
    return [rate for part in (rates.values() if isinstance(rates, dict) else rates) for rate in _flat(part)]


def _shaped_like(rates: Any, feed: Iterator[float]) -> Any:
    """Return a nest of lists and dicts like `rates`, filled with the next numbers from `feed`."""
    if isinstance(rates, dict):
        return {name: _shaped_like(part, feed) for name, part in rates.items()}
    return next(feed) if isinstance(rates, int | float) else [_shaped_like(part, feed) for part in rates]
