"""The results of the verbs with a budget: the verdict, the measured speed and what changed."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ovdeploy.bundle.folder import Bundle
from ovdeploy.evaluation.budget import Budget, Verdict
from ovdeploy.results import NOT_JSON, Result
from ovdeploy.runtime.cascade_speed import CascadeSpeed
from ovdeploy.runtime.kernels import Layer, ModuleTime
from ovdeploy.tasks.changes import Changes

if TYPE_CHECKING:
    from ovdeploy.training.run_folder import Epoch


@dataclass(frozen=True)
class Trial:
    """The record of one model that the calibration search tried.

    Attributes:
        title: How the model was made.
        divergence: The error in its outputs against the float model's.
        offset_share: The share of that error which is a constant shift, and not noise.
        drop: Its drop on the search samples, or None if it was not worth scoring. For plain INT8, which no search
            chose, it may be the verdict's drop.
        samples: How many samples that drop is on.
        accepted: Whether the search found it good enough for a held-out test.
        faults: Why it is not accepted whatever its drop.
    """

    title: str
    divergence: float
    offset_share: float
    drop: float | None
    samples: int
    accepted: bool
    faults: tuple[str, ...] = ()


@dataclass(frozen=True)
class Speed:
    """A model's speed on real samples, against that of the float IR under OpenVINO's default settings.

    Attributes:
        speedup: How many times as fast as the float model it is.
        latency_ms: The mean time of one call, in milliseconds.
        float_latency_ms: The float model's time for the same calls.
        float_precision: What OpenVINO runs the float model in on this device: "FP32", "BF16" or "FP16".
    """

    speedup: float
    latency_ms: float
    float_latency_ms: float
    float_precision: str


@dataclass(frozen=True)
class QuantizeResult(Speed, Verdict, Result):
    """A compressed model, with its verdict and its speed.

    `Verdict` describes fields such as `met` and `drop`, and `Speed` describes `speedup` and the latencies.

    Attributes:
        bundle: The published bundle, or None after a miss.
        precision: What the model was compressed to, such as "int8" or "int4-weights".
        inference_precisions: Each arithmetic of its float parts that the verdict covers, such as "f32" and "bf16".
        method: How the model was made, in words.
        float_layers: The layers that were left in float.
        layers: Every layer with weights, and the precision that it runs in.
        size_bytes: The size of the model's files.
        float_size_bytes: The size of the float model's files.
        device: The device that it was judged and timed on.
        budget: The budget that was asked for.
        calibration_samples: How many samples set the quantizers' ranges.
        trials: The models that the calibration search tried.
        seconds: How long the run took.
        recipe: The settings that make the model again, under the flags' names.
        assumptions: The guesses that were made, such as the preprocessing.
        warnings: The warnings that were given.
        backend: The runtime that judged and timed it: "openvino" or "onnxruntime".
        higher_is_better: Whether higher values of the metric are better.
        destination: Where the bundle went, or would have gone. The paths in `recipe` start from there.
        changes: How its answers differ from the float model's, or None without data.
        float_costs: The time that each layer in float takes.
        not_faster: If it is no faster than the float model: why, and what would help.
        faster_unconfirmed: A faster candidate that more samples might confirm, if there was one.
        machine: The hardware that it was measured on.
        cascade: If the model is a cascade, where its inputs leave and its worst case.
        float_towers: The towers of an image and text model that had no data and so stay in float, such as "text".
        verb: The name of the function that gave the result, such as "prune". The JSON leaves it out.
        untried: After `quantize`, what `optimize` would try on this model too. The JSON leaves it out.
    """

    bundle: Bundle | None
    precision: str
    inference_precisions: tuple[str, ...]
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
    recipe: Mapping[str, Any] = dataclasses.field(repr=False)
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]
    backend: str
    higher_is_better: bool
    destination: Path
    changes: Changes | None = dataclasses.field(repr=False)
    float_costs: tuple[ModuleTime, ...] = dataclasses.field(repr=False)
    not_faster: str | None = dataclasses.field(repr=False)
    faster_unconfirmed: str | None = dataclasses.field(repr=False)
    machine: Mapping[str, str] = dataclasses.field(repr=False)
    cascade: CascadeSpeed | None = dataclasses.field(default=None, kw_only=True, repr=False)
    float_towers: tuple[str, ...] = dataclasses.field(default=(), kw_only=True, repr=False)
    verb: str = dataclasses.field(repr=False, metadata=NOT_JSON)
    untried: tuple[str, ...] = dataclasses.field(default=(), kw_only=True, repr=False, metadata=NOT_JSON)


@dataclass(frozen=True)
class TrainedResult(QuantizeResult):
    """The result of a run that may have trained the model. It has all the fields of `QuantizeResult` too.

    Attributes:
        checkpoint: The torch weights that the bundle was exported from, if they are new.
        history: The record of each epoch of training.
    """

    checkpoint: Path | None
    history: tuple[Epoch, ...] = dataclasses.field(repr=False)


@dataclass(frozen=True)
class PruneResult(TrainedResult):
    """A pruned model, with what was removed from it. It has all the fields of `TrainedResult` too.

    Attributes:
        ratio: The share of the prunable channels that is gone.
        macs_removed: The share of all multiply-adds that is gone.
        macs: The multiply-adds that remain.
        float_macs: The multiply-adds before pruning.
        parameters: The number of parameters that remain.
        float_parameters: The number of parameters before pruning.
        sparsity: The share of zeros in the weights that remain.
        widths: Each layer that changed, with its output width before and after.
        removed_blocks: The names of the whole blocks that were removed.
        left_alone: The layers whose channels could not be pruned, and why.
    """

    ratio: float
    macs_removed: float
    macs: int
    float_macs: int
    parameters: int
    float_parameters: int
    sparsity: float
    widths: Mapping[str, tuple[int, int]] = field(repr=False)
    removed_blocks: tuple[str, ...] = field(repr=False)
    left_alone: Mapping[str, str] = field(repr=False)
