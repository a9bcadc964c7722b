"""Reaches the private parts of torch's learning-rate schedulers that the updater relies on."""

from __future__ import annotations

from typing import Any

from torch.optim.lr_scheduler import ChainedScheduler, SequentialLR


def parts_of(scheduler: Any) -> list[Any]:
    """Return the schedulers inside a chained or sequential one; none for any other kind."""
    return list(scheduler._schedulers) if isinstance(scheduler, ChainedScheduler | SequentialLR) else []


def first_milestone(scheduler: SequentialLR) -> int:
    """Return the step at which a sequential scheduler hands over to its second part."""
    return int(scheduler._milestones[0])


def refresh_last_rates(scheduler: Any) -> None:
    """Make the scheduler's `get_last_lr()` report the optimizer's present rates."""
    scheduler._last_lr = [group["lr"] for group in scheduler.optimizer.param_groups]
