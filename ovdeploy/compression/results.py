"""What the verbs with a budget report: the verdict, the measured speed, what changed, and what to try after a miss."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle, Manifest, file_hash
from ovdeploy.calibration.search import Trial
from ovdeploy.compression.select import EvaluatedModel
from ovdeploy.evaluation.budget import Budget, Verdict, format_drop, format_value
from ovdeploy.results import NOT_JSON, Result
from ovdeploy.runtime import onnx_layers
from ovdeploy.runtime.devices import Settings, capabilities, saturates
from ovdeploy.runtime.kernels import KernelTime, Layer, ModuleTime, profile, runs_int8
from ovdeploy.runtime.onnx_session import OnnxSession
from ovdeploy.signature import Tensors
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import AnswerImages, Changes, SampleChange

if TYPE_CHECKING:
    from ovdeploy.training.run_folder import Epoch

_NOTHING_QUANTIZED = (
    "No layer of the model runs in INT8, so there is no quantized model to publish. It needs a convolution, a linear "
    "or a recurrent layer that is not ignored."
)
_WORTHWHILE_SPEEDUP, _TOO_SMALL_MS, _PROFILED_RUNS = 1.05, 0.5, 20
_CONVERSIONS = ("Reorder", "FakeQuantize", "Quantize", "Convert", "QuantizeLinear", "DequantizeLinear")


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
    # Where the bundle went, or would have gone. The paths in `recipe` and `changes` start from there.
    destination: Path
    changes: Changes | None = dataclasses.field(repr=False)
    float_costs: tuple[ModuleTime, ...] = dataclasses.field(repr=False)
    # Where the result is no faster than the float model: why, and what would help.
    not_faster: str | None = dataclasses.field(repr=False)
    machine: Mapping[str, str] = dataclasses.field(repr=False)
    # For the report, and in no JSON: the first of the changed samples, with both models' answers.
    answer_images: tuple[AnswerImages | None, ...] = dataclasses.field(repr=False, compare=False, metadata=NOT_JSON)

    # What a bundle's manifest leaves out: paths, and what its graph tells anyway.
    not_stored: ClassVar = ("bundle", "layers", "checkpoint", "study", "recipe_file", "tuning", "destination")


@dataclass(frozen=True)
class TrainedResult(QuantizeResult):
    # The torch weights that the bundle was exported from.
    checkpoint: Path | None
    history: tuple[Epoch, ...] = dataclasses.field(repr=False)


def explain_if_slow(
    speed: Speed, result: EvaluatedModel, device: str, kernel_times: Callable[[], list[KernelTime]]
) -> str | None:
    """Why a compressed model is no faster than the float one, and what would help. It is given as a warning too."""
    precision = result.bundle.manifest.precision
    if speed.speedup >= _WORTHWHILE_SPEEDUP:
        return None
    remedies = ["INT8"] * (precision == "fp32")
    if precision == "int8" and result.float_layers:
        remedies += ["a larger --drop, or --finetune --train-data PATH, to keep more layers in INT8"]
    if precision.endswith("-weights"):
        remedies += ["INT8 activations too, without --weights-only"]
    if precision == "int8" and device == "CPU" and saturates(device):
        remedies += ["a CPU with VNNI, where INT8 gains far more"]
    if precision != "bf16" and "BF16" in capabilities(device):
        remedies += ["--precision bf16"]
    remedies += ["larger batches" if speed.latency_ms < _TOO_SMALL_MS else "'ovdeploy optimize', which can shrink it"]
    told = (
        f"{_why_slow(kernel_times(), speed.latency_ms)}. For speed, keep the float model, or try {'; '.join(remedies)}."
    )
    journal.warn(f"The result is not faster here ({speed.speedup:.2f}×): {told}")
    return told[0].upper() + told[1:]


def _why_slow(times: list[KernelTime], latency_ms: float) -> str:
    total = sum(time.seconds for time in times) or 1.0
    int8 = sum(time.seconds for time in times if time.kernel.computes and time.kernel.precision == "int8")
    in_float = sum(time.seconds for time in times if time.kernel.computes) - int8
    converting = sum(time.seconds for time in times if time.kernel.kind in _CONVERSIONS)
    other = max(total - int8 - in_float - converting, 0.0)
    shares = (
        f"of its kernels' time, {int8 / total:.0%} is in INT8 layers, {in_float / total:.0%} in float layers, "
        f"{converting / total:.0%} in conversions and {other / total:.0%} in other operators"
    )
    return (
        f"a call takes only {latency_ms:.2f} ms, so the model is too small to gain; {shares}"
        if latency_ms < _TOO_SMALL_MS
        else shares
    )


def explain_nothing_quantized(result: QuantizeResult) -> str:
    if result.backend != "openvino" or result.precision != "int8" or runs_int8(result.device):
        return _NOTHING_QUANTIZED
    return (
        f"This {result.device} runs quantized layers in float, as older GPUs and some Arm CPUs do, so there is no INT8 "
        "model to publish. Try --precision fp16 or --weights-only, or quantize on a device that has INT8."
    )


def explain_miss(result: QuantizeResult, stopped: str | None, remedies: Sequence[str] = ()) -> str:
    drop, allowed, low, high = (
        format_drop(value, result.is_share) for value in (result.drop, result.allowed_drop, *result.drop_interval)
    )
    baseline, achieved = (format_value(value, result.is_share) for value in (result.baseline, result.achieved))
    missed = (
        f"No candidate met the budget of {allowed}" if math.isfinite(result.allowed_drop) else "No model was finished"
    )
    lines = [
        f"{missed}, so no bundle was written. The best, {result.method}, scores "
        f"{achieved} against {baseline}: a drop of {drop}, and up to {high} at 95%."
    ]
    if math.isnan(result.achieved):
        lines = [f"{missed}, so no bundle was written. The best is {result.method}."]
    if result.faults:
        lines.append(f"It is rejected because {'; '.join(result.faults)}.")
    advice = [*["a larger --drop"] * (not math.isnan(result.achieved)), *(remedies or _usual_remedies(result))]
    needed = f"about {result.samples_needed:,} held-out samples" if result.samples_needed else "more data"
    lacks_samples = result.budget.confidence and not result.faults and result.drop <= result.allowed_drop
    if lacks_samples:
        advice = [f"{needed}, so that the upper bound can fit", "a lower --confidence", advice[0]]
    if stopped:
        lines.append(f"It stopped because {stopped}.")
        advice = [f"a higher {stopped.split()[0]}"] * stopped.startswith("--") + advice
    if not lacks_samples and not result.certain and result.drop > result.allowed_drop:
        # Further tries on the same few samples would pass or fail by luck, so this comes before them.
        lines.append(f"On {result.samples:,} samples the miss may be chance: the true drop may be as low as {low}.")
        advice.insert(0, "more --data" + f" ({needed} would settle it)" * bool(result.samples_needed))
    return "\n".join([*lines, f"Try {'; '.join(advice)}."])


def _usual_remedies(result: QuantizeResult) -> list[str]:
    closer, ignoring = "--calibration-data that is closer to real use", "--ignore for the layers that matter most"
    if isinstance(result, TrainedResult):
        return ["more --train-data", "another --lr", ignoring]
    if result.backend == "onnxruntime":
        return [closer, "--format ir, whose search can also repair outliers and train"]
    if result.precision == "int8":
        return [closer, "training, with --finetune --train-data PATH", "--weights-only, for size rather than speed"]
    return [ignoring, *["--weights-only int8"] * (result.precision == "int4-weights")]


def changes_of(
    model: EvaluatedModel, manifest: Manifest, relative: Callable[[str], str | None]
) -> tuple[Changes | None, list[int]]:
    """From the verdict's own pass over the data, with each changed sample's place in the data.

    Its paths are relative, as it is kept in the bundle.
    """
    if model.scores is None or not model.scores.answers:
        return None, []
    task, answers = Task.of(manifest), model.scores.answers
    if model.verdict.met is not False:
        task.check_changes(answers)
    # By number, since the samples of one batch share a name.
    changes = task.changes([(dataclasses.replace(old, sample=str(n)), new) for n, (old, new) in enumerate(answers)])
    rows = [int(sample.name) for sample in changes.samples]
    named = (dataclasses.replace(one, name=answers[int(one.name)][0].sample) for one in changes.samples)
    located = tuple(_located(sample, relative) for sample in named)
    return dataclasses.replace(changes, samples=located), [model.scores.indices[row] for row in rows]


def _located(sample: SampleChange, relative: Callable[[str], str | None]) -> SampleChange:
    path = Path(sample.name)
    if os.path.isfile(path):  # noqa: PTH113
        return dataclasses.replace(sample, name=path.name, path=relative(sample.name), sha256=file_hash(path))
    # Such as "line 3 of /data/texts.csv".
    place, of, file = sample.name.partition(" of ")
    return dataclasses.replace(sample, name=place + of + Path(file).name if of else path.name)


def profile_bundle(bundle: Bundle, feed: Tensors, settings: Settings) -> list[KernelTime]:
    if bundle.backend == "onnxruntime":
        return onnx_layers.kernel_times(OnnxSession.of(bundle), onnx_layers.wiring_of(bundle), feed, _PROFILED_RUNS)
    return profile(bundle.read_model(), bundle.signature, feed, settings, _PROFILED_RUNS)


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
