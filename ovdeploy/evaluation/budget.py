"""How much accuracy may be lost, and the verdict on whether it was. docs/quantization.md has the method."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from ovdeploy.errors import InputError
from ovdeploy.evaluation.drops import PairedScores

# Each look at the held-out samples is another chance to pass by luck, so the looks share one error
# rate. The first has half of it: at 95%, that is one tail of the usual two-sided interval.
LOOK_SHARES = (1 / 2, 1 / 4, 1 / 8, 1 / 8)
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Verdict:
    met: bool | None
    metric: str | None
    baseline: float
    achieved: float
    drop: float
    drop_interval: tuple[float, float]
    allowed_drop: float
    samples: int
    looks: int
    # Whether the whole interval lies on one side of the budget; if not, about how many samples would tell.
    certain: bool
    samples_needed: int | None
    is_share: bool

    @classmethod
    def unjudged(cls) -> Verdict:
        """For a result that needed no data, and had none."""
        return cls(None, None, math.nan, math.nan, math.nan, (math.nan, math.nan), math.nan, 0, 0, False, None, False)


@dataclass(frozen=True)
class Budget:
    drop: float = 0.01
    relative: bool = False
    confidence: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.drop < math.inf:
            raise InputError(f"The budget is {self.drop}; it must be zero or more. 0.01 is one point.")
        if self.confidence is not None and not 0.5 <= self.confidence < 1:
            raise InputError(f"The confidence is {self.confidence}; it must be from 0.5 to below 1, such as 0.95.")

    def allowed(self, baseline: float) -> float:
        if not math.isfinite(baseline):
            raise InputError(
                f"The float model's metric is {baseline}, so no drop can be measured. "
                "Look for NaN in the labels and the model's outputs, or for too few samples of some class."
            )
        if self.relative and baseline == 0:
            raise InputError("The float model's metric is 0, so a relative budget means nothing. Leave out --relative.")
        return self.drop * abs(baseline) if self.relative else self.drop

    def aim(self, scores: PairedScores) -> float:
        """What a search should reach: one that stops at the budget's edge misses half the time on new data."""
        allowed = self.allowed(scores.baseline)
        return allowed - min(allowed / 2, scores.standard_error) + _ROUNDING

    def judge(self, scores: PairedScores, look: int = 0) -> Verdict:
        allowed = self.allowed(scores.baseline)
        interval = scores.interval(0.05 * LOOK_SHARES[look])
        low, high = scores.interval((1 - self.confidence) * LOOK_SHARES[look]) if self.confidence else interval
        # NaN compares false, so it is a certain miss.
        certain = not low <= allowed < high
        margin, gap = (high if scores.drop <= allowed else low) - scores.drop, allowed - scores.drop
        needed = len(scores) * (margin / gap) ** 2 if not certain and abs(gap) > _ROUNDING else math.inf
        return Verdict(
            met=(high if self.confidence else scores.drop) <= allowed + _ROUNDING,
            metric=scores.metric.name,
            baseline=scores.baseline,
            achieved=scores.achieved,
            drop=scores.drop,
            drop_interval=interval,
            allowed_drop=allowed,
            samples=len(scores),
            looks=look + 1,
            certain=certain,
            samples_needed=_round_up(needed) if math.isfinite(needed) else None,
            is_share=scores.metric.is_share,
        )


@dataclass(frozen=True)
class NoBudget(Budget):
    """The drop is measured, and decides nothing."""

    drop: float = math.inf

    def __post_init__(self) -> None:
        pass

    def aim(self, scores: PairedScores) -> float:
        return math.inf

    def judge(self, scores: PairedScores, look: int = 0) -> Verdict:
        return dataclasses.replace(super().judge(scores, look), met=None, certain=True, samples_needed=None)


def _round_up(count: float) -> int:
    step = 10 ** max(len(str(int(count))) - 2, 0)
    return int(math.ceil(count / step) * step)


def format_metric(name: str) -> str:
    return {"agreement": "agreement with the float model", "map": "mAP", "miou": "mIoU"}.get(name, name)


def format_value(value: float, is_share: bool) -> str:
    return f"{value:.2%}" if is_share else f"{value:.4g}"


def format_drop(drop: float, is_share: bool) -> str:
    if not is_share:
        return f"{drop:.3g}"
    return f"{drop * 100:.2g} points" if 0 < abs(drop) < 1e-4 else f"{drop * 100:.2f} points"
