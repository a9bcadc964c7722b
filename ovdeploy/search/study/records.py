"""What a search knows of each model that it made, and what `optimize` reports."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ovdeploy.benchmarking.results import Tuning
from ovdeploy.compression.results import TrainedResult
from ovdeploy.evaluation.budget import Verdict


@dataclass(frozen=True)
class StudyTrial:
    """The metric and its drop are on the search samples, and the speed-up is against the float IR."""

    number: int
    title: str
    # "fixed" for a fixed candidate that is always tried, "searched" for one of Optuna's trials.
    kind: str
    # complete, stopped (early, as a poor trial), failed, or interrupted (by a kill; it is tried again).
    state: str
    parameters: Mapping[str, Any] = field(default_factory=dict)
    achieved: float = math.nan
    drop: float = math.nan
    # Whether its drop is far enough inside the budget for it to win.
    accepted: bool = False
    # Inside the budget, but not by enough: it wins only if the held-out samples make up the margin.
    borderline: bool = False
    speedup: float = math.nan
    latency_ms: float = math.nan
    throughput: float = math.nan
    size_bytes: int = 0
    float_layers: Sequence[str] = ()
    seconds: float = 0.0
    error: str | None = None
    history: Sequence[Mapping[str, Any]] = field(default=(), repr=False)
    # The share of the multiply-adds that its reductions leave.
    work: float = 1.0

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> StudyTrial:
        numbers = [name for name, spec in cls.__dataclass_fields__.items() if spec.type == "float"]
        known = {name: value for name, value in stored.items() if name in cls.__dataclass_fields__}
        known.update({name: math.nan for name in numbers if known.get(name, 0) is None})
        return cls(**known)

    @property
    def fixed_name(self) -> str | None:
        """The name by which a fixed candidate is stored, or None for a searched one."""
        return self.parameters.get("name") if self.kind == "fixed" else None

    def has_margin(self, verdict: Verdict, search_samples: int) -> bool:
        """Whether its drop over the search and held-out samples together is inside the budget by a standard error."""
        share = verdict.samples / (verdict.samples + search_samples)
        # From the interval's lower half, since the upper one also has room for damage that was not seen.
        error = (verdict.drop - verdict.drop_interval[0]) / 2 * math.sqrt(share)
        together = share * verdict.drop + (1 - share) * self.drop
        return not self.borderline or together <= verdict.allowed_drop - min(error, verdict.allowed_drop / 2)

    def score(self, objective: str) -> float:
        """Return the value of the size or accuracy objective. Higher is better."""
        return {"size": -self.size_bytes / 1e6, "accuracy": -self.drop}[objective]


@dataclass(frozen=True)
class OptimizeResult(TrainedResult):
    mode: str
    objective: str
    # The number of the candidate that was published.
    winner: int
    candidates: tuple[StudyTrial, ...] = field(repr=False)
    throughput: float
    tuning: Tuning | None = field(repr=False)
    study: Path
    recipe_file: Path | None
    # The height and width that the bundle takes, where that is smaller than the float model's.
    input_size: tuple[int, int] | None = None
