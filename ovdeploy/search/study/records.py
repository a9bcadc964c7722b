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
from ovdeploy.transforms.model import Removal


@dataclass(frozen=True)
class StudyTrial:
    """The record of one candidate that `optimize` tried.

    Attributes:
        number: Its number in the study.
        title: How it was made, in words.
        kind: "fixed" for a candidate that every search tries, or "searched" for one of Optuna's trials.
        state: "complete"; "stopped" early as a poor trial; "failed"; or "interrupted" by a kill, and tried again.
        parameters: Its search parameters, or the `name` of a fixed candidate.
        achieved: Its metric on the search samples.
        drop: How far that is below the float model's.
        accepted: Whether its drop is far enough inside the budget for it to win.
        borderline: Whether it is inside the budget by so little that only the held-out samples can make it win.
        speedup: Its measured speed-up over the float IR.
        latency_ms: Its mean latency.
        throughput: Its calls a second.
        size_bytes: The size of its model's files.
        float_layers: Its layers that are not in INT8.
        seconds: How long it took to make and score.
        error: Why it failed or was stopped, or the faults that rule it out.
        history: Its epochs of training.
        work: The share of the estimated time in INT8 that its rewrites leave.
        distance: How far its outputs are from the float model's.
        estimate: Its drop on the search samples, by a classifier's margins where those can tell, and else `drop`.
        standard_error: The standard error of `estimate`.
        margin: How far the bound of a held-out test would lie above its drop.
        expected_drop: The drop that its `distance` predicts, by what all the trials up to it showed.
        removed: The heads and neurons that it lacks, and what it was fitted to, as the fields of a `Removal`.
    """

    number: int
    title: str
    kind: str
    state: str
    parameters: Mapping[str, Any] = field(default_factory=dict)
    achieved: float = math.nan
    drop: float = math.nan
    accepted: bool = False
    borderline: bool = False
    speedup: float = math.nan
    latency_ms: float = math.nan
    throughput: float = math.nan
    size_bytes: int = 0
    float_layers: Sequence[str] = ()
    seconds: float = 0.0
    error: str | None = None
    history: Sequence[Mapping[str, Any]] = field(default=(), repr=False)
    work: float = 1.0
    distance: float = math.nan
    estimate: float = math.nan
    standard_error: float = math.nan
    margin: float = math.nan
    expected_drop: float = math.nan
    removed: Mapping[str, Any] | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> StudyTrial:
        """Return the record that a study stored, where null stands for a number that is not known."""
        numbers = [name for name, spec in cls.__dataclass_fields__.items() if spec.type == "float"]
        known = {name: value for name, value in stored.items() if name in cls.__dataclass_fields__}
        known.update({name: math.nan for name in numbers if known.get(name, 0) is None})
        return cls(**known)

    @property
    def fixed_name(self) -> str | None:
        """The name by which a fixed candidate is stored, or None for a searched one."""
        return self.parameters.get("name") if self.kind == "fixed" else None

    @property
    def removal(self) -> Removal | None:
        """What was pruned from its model, if heads or neurons were."""
        if self.removed is None:
            return None
        counts = {name: tuple(self.removed[name]) for name in ("heads", "neurons", "branches")}
        return Removal(**counts, fitted_to=self.removed["fitted_to"])

    @property
    def likely_drop(self) -> float:
        """The best guess at its true drop: `expected_drop` where the search has one, and else `drop`."""
        return self.drop if math.isnan(self.expected_drop) else self.expected_drop

    def has_margin(self, verdict: Verdict, search_samples: int) -> bool:
        """Return whether this trial is far enough inside the budget to win, given its held-out `verdict`.

        Only a `borderline` trial can fail. Its drop over the search and held-out samples together must be about a
        standard error below the budget.
        """
        share = verdict.samples / (verdict.samples + search_samples)
        # From the interval's lower half, since the upper one also has room for damage that was not seen.
        error = (verdict.drop - verdict.drop_interval[0]) / 2 * math.sqrt(share)
        together = share * verdict.drop + (1 - share) * self.drop
        return not self.borderline or together <= verdict.allowed_drop - min(error, verdict.allowed_drop / 2)

    def score(self, objective: str) -> float:
        """Return the value of the size or accuracy objective. Higher is better."""
        return {"size": -self.size_bytes / 1e6, "accuracy": -self.drop}[objective]


@dataclass(frozen=True)
class Outlook:
    """What a larger budget would buy, as the search's forecast has it. No such model was tested.

    Attributes:
        drop: The larger budget, in the metric's units.
        speedup: The speed-up that is expected within it.
    """

    drop: float
    speedup: float


@dataclass(frozen=True)
class OptimizeResult(TrainedResult):
    """What `optimize` published, and all that it tried. It also has the fields of `TrainedResult`.

    Attributes:
        mode: Whether speed was measured as "latency" or as "throughput".
        objective: What ranked the candidates: "speed", "size" or "accuracy".
        winner: The number of the candidate that was published.
        candidates: The record of every candidate that was tried.
        throughput: The winner's calls a second.
        tuning: The runtime settings that were timed for the winner, or None if they were not.
        study: The folder of the study, which --resume continues.
        recipe_file: The settings file that makes the winner again.
        input_size: The height and width that the bundle takes, where that is smaller than the float model's.
        lengths: The numbers of tokens that a CPU compiles the model for, to answer single texts sooner.
        removed: The heads, neurons or blocks that were pruned, and the data that the rest was fitted to.
        outlook: What twice the budget would buy, where the search can tell.
    """

    mode: str
    objective: str
    winner: int
    candidates: tuple[StudyTrial, ...] = field(repr=False)
    throughput: float
    tuning: Tuning | None = field(repr=False)
    study: Path
    recipe_file: Path | None
    input_size: tuple[int, int] | None = None
    removed: Removal | None = None
    outlook: Outlook | None = None
    lengths: tuple[int, ...] = ()
