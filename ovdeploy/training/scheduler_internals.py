"""The private parts of torch's learning-rate schedulers that the LR updater relies on."""

from __future__ import annotations

from typing import Any

from torch.optim.lr_scheduler import ChainedScheduler, SequentialLR


def parts_of(scheduler: Any) -> list[Any]:
    return list(scheduler._schedulers) if isinstance(scheduler, ChainedScheduler | SequentialLR) else []


def first_milestone(scheduler: SequentialLR) -> int:
    return int(scheduler._milestones[0])


def refresh_last_rates(scheduler: Any) -> None:
    """Make get_last_lr() tell the optimizer's present rates."""
    scheduler._last_lr = [group["lr"] for group in scheduler.optimizer.param_groups]
