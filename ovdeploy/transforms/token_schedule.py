"""Plans after which blocks a transformer merges tokens, and how many, from a few probes of its sensitivity."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import openvino as ov

from ovdeploy.errors import InputError
from ovdeploy.graph.multiply_adds import multiply_adds_by_node
from ovdeploy.graph.nodes import descendants
from ovdeploy.signature import Array, Tensors

# The percentage of the patches that is left after a block's attention, by the block's number from 1.
Schedule = Mapping[int, int]
NO_SCHEDULE = "none"

# The shares of the blocks' work that the levels leave.
_WORK_LEFT = (0.9, 0.82, 0.75, 0.69, 0.63, 0.57, 0.51, 0.45, 0.38)
_PERCENTAGES = np.arange(100, 7, -4)
_PROBES = 4
# A probe leaves this share, at which `_harm` is 1.
_PROBED_SHARE = 0.5
# The multiply-adds of INT8 layers that take as long as a merge spends on each channel of each pair of tokens.
_MERGING_COST = 5


def checked_schedule(flag: str, value: str) -> str:
    """Return `value` if it is a schedule in words, such as "70@4-50@7", and raise InputError otherwise."""
    if value != NO_SCHEDULE and not re.fullmatch(r"[1-9]\d?@[1-9]\d*(-[1-9]\d?@[1-9]\d*)*", value):
        raise InputError(
            f"'{flag.removeprefix('--')}' is none, or percentages of the patches with the blocks that leave them, as "
            f"in 70@4-50@7; got '{value}'."
        )
    return value


def parse_schedule(text: str) -> Schedule:
    """Return the schedule that a text such as "70@4-50@7" stands for."""
    steps = (step.split("@") for step in text.split("-"))
    return {int(block): int(percentage) for percentage, block in steps}


def format_schedule(schedule: Schedule) -> str:
    """Return a schedule as a text such as "70@4-50@7"."""
    return "-".join(f"{percentage}@{block}" for block, percentage in schedule.items())


def shares_after(schedule: Schedule, numbers: Sequence[int]) -> list[float]:
    """Return the share of the patches that is left after each of the blocks with these numbers.

    Where a block of the schedule is not among them, the next one merges in its place.
    """
    return [min((left for block, left in schedule.items() if block <= number), default=100) / 100 for number in numbers]


def probe_sensitivities(work: Array, error_of: Callable[[list[float]], float]) -> Array:
    """Return the error that merging half of the patches after each block alone would cause.

    A few blocks are measured. Tokens become more alike by a steady factor with depth, which gives the others.

    Args:
        work: The work that follows each block's attention, as `work_after_blocks` gives it.
        error_of: Measures the error in the outputs, given the share of patches that is left after each block.
    """
    blocks = np.arange(len(work))
    probed = np.unique(np.linspace(0, np.flatnonzero(work)[-1], _PROBES).round().astype(int))
    errors = [error_of(np.where(blocks < block, 1.0, _PROBED_SHARE).tolist()) for block in probed]
    sensitivities: Array = np.exp(np.interp(blocks, probed, np.log(np.clip(errors, 1e-12, 1e12))))
    return sensitivities


def work_after_blocks(model: ov.Model, ends: Sequence[ov.Node], feed: Tensors, *, reads_all_tokens: bool) -> Array:
    """Return one sample's multiply-adds from the end of each block's attention to the end of the next one's.

    Args:
        model: The graph.
        ends: The node at which each block's attention is added to the tokens.
        feed: The inputs of a typical call.
        reads_all_tokens: Whether the head reads all tokens. If not, exact rewrites save the work after the last block.
    """
    counts = multiply_adds_by_node(model, [array.shape for array in feed.values()])
    by_name = {node.get_name(): counts.get(node.get_friendly_name(), 0) for node in model.get_ops()}
    remaining = [sum(by_name[name] for name in descendants(model, end)) for end in ends]
    work: Array = -np.diff([*remaining, 0 if reads_all_tokens else remaining[-1]])
    return work / len(next(iter(feed.values())))


def plan_schedules(work: Array, sensitivities: Array, tokens: int, width: int) -> list[Schedule]:
    """Return schedules from mild to strong, each with the least expected error for the work that it leaves.

    Args:
        work: The work that follows each block's attention, as `work_after_blocks` gives it.
        sensitivities: The error of merging half of the patches after each block.
        tokens: The number of tokens before any merge.
        width: The number of channels of a token.
    """
    shares = _PERCENTAGES / 100
    # A merge takes time too, which is why a few large ones can beat many small ones.
    merging = _MERGING_COST * (tokens * shares) ** 2 * width / work.sum()
    plans: dict[float, Schedule] = {}
    for price in np.geomspace(sensitivities.min() / 100, sensitivities.max() * 1000, 400):
        schedule, left = _cheapest(work / work.sum(), sensitivities / price, merging)
        if schedule:
            plans[left] = schedule
    nearest = {min(plans, key=lambda left: abs(left - wanted)) for wanted in _WORK_LEFT} if plans else set()
    return [plans[left] for left in sorted(nearest, reverse=True)]


def _cheapest(work: Array, sensitivities: Array, merging: Array) -> tuple[Schedule, float]:
    """Return the schedule with the least sum of error and work, and that work, by dynamic programming over the blocks.

    `merging` is the work of a merge that starts from each of `_PERCENTAGES`.
    """
    shares = _PERCENTAGES / 100
    # Rows are the shares before a block, and columns those after it.
    merges = shares[:, None] > shares
    harm = np.where(shares[:, None] < shares, np.inf, _harm(shares) - _harm(shares)[:, None])
    totals = np.where(shares == 1, 0, np.inf)
    choices = []
    for block_work, sensitivity in zip(work, sensitivities, strict=True):
        options = totals[:, None] + sensitivity * harm + merges * merging[:, None] + block_work * shares
        choices.append(options.argmin(0))
        totals = options.min(0)
    steps = {}
    left = 0.0
    after = int(totals.argmin())
    for block in reversed(range(len(work))):
        before = int(choices[block][after])
        left += work[block] * shares[after]
        if before != after:
            steps[block + 1] = int(_PERCENTAGES[after])
            left += merging[before]
        after = before
    return dict(sorted(steps.items())), left


def _harm(shares: Array) -> Array:
    """Return how the error grows as fewer patches are left: with the square of the times that they are halved."""
    harm: Array = np.log2(shares) ** 2
    return harm
