"""What the verbs with a budget report: the verdict, the measured speed, what changed, and what to try after a miss."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ovdeploy.bundle.folder import Bundle
from ovdeploy.evaluation.budget import Budget, Verdict
from ovdeploy.results import Result
from ovdeploy.runtime.kernels import Layer, ModuleTime
from ovdeploy.tasks.changes import Changes

if TYPE_CHECKING:
    from ovdeploy.training.run_folder import Epoch


@dataclass(frozen=True)
class Trial:
    """One candidate's record. `drop` is None if it was not worth scoring.

    That is on search samples; for plain INT8, which no search chose, it may be the verdict's.
    """

    title: str
    divergence: float
    offset_share: float
    drop: float | None
    samples: int
    accepted: bool
    # Why it is not accepted whatever its drop.
    faults: tuple[str, ...] = ()


@dataclass(frozen=True)
class Speed:
    """Median latency on one real sample, against the float IR in the same run."""

    speedup: float
    latency_ms: float
    float_latency_ms: float


@dataclass(frozen=True)
class QuantizeResult(Speed, Verdict, Result):
    bundle: Bundle | None
    precision: str
    method: str
    float_layers: tuple[str, ...]
    layers: tuple[Layer, ...] = dataclasses.field(repr=False)
    size_bytes: int
    float_size_bytes: int
    device: str
    budget: Budget
    calibration_samples: int
    trials: tuple[Trial, ...] = dataclasses.field(repr=False)
    seconds: float
    # The settings that make it again, under the flags' names.
    recipe: Mapping[str, Any] = dataclasses.field(repr=False)
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]
    # The runtime that evaluated and timed it: openvino or onnxruntime.
    backend: str
    higher_is_better: bool
    # Where the bundle went, or would have gone. The paths in `recipe` start from there.
    destination: Path
    changes: Changes | None = dataclasses.field(repr=False)
    float_costs: tuple[ModuleTime, ...] = dataclasses.field(repr=False)
    # Where the result is no faster than the float model: why, and what would help.
    not_faster: str | None = dataclasses.field(repr=False)
    # A faster candidate that more samples might confirm.
    faster_unconfirmed: str | None = dataclasses.field(repr=False)
    machine: Mapping[str, str] = dataclasses.field(repr=False)


@dataclass(frozen=True)
class TrainedResult(QuantizeResult):
    # The torch weights that the bundle was exported from.
    checkpoint: Path | None
    history: tuple[Epoch, ...] = dataclasses.field(repr=False)


@dataclass(frozen=True)
class PruneResult(TrainedResult):
    # The shares that are really gone: of the channels that could be pruned, and of all multiply-adds.
    ratio: float
    macs_removed: float
    macs: int
    float_macs: int
    parameters: int
    float_parameters: int
    # The share of zeros in the weights that remain.
    sparsity: float
    # Each layer that changed, with its output width before and after.
    widths: Mapping[str, tuple[int, int]] = field(repr=False)
    # The layers whose channels could not be pruned, and why.
    left_alone: Mapping[str, str] = field(repr=False)
