"""Defines the results that `benchmark` returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ovdeploy.results import Result, jsonable
from ovdeploy.runtime.cascade_speed import CascadeSpeed
from ovdeploy.runtime.kernels import ModuleTime
from ovdeploy.runtime.timing import Latency


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What one row of a benchmark ran, and how. None stands for what the runtime does not tell.

    Attributes:
        model: The model's name.
        backend: The runtime: "openvino", "onnxruntime" or "torch".
        device: The device, such as "CPU".
        device_name: The device's product name.
        mode: "latency" or "throughput".
        precision: The precision that the model was made for.
        kernel_precision: The precisions that its layers computed in, such as "int8+fp32".
        inference_precision: The precision that its float layers computed in.
        batch: The number of samples in one call.
        streams: The number of calls that ran at once.
        threads: The number of threads.
        tuned: Whether the streams and threads came from a saved tuning.
        size_bytes: The size of the model's files.
    """

    model: str
    backend: str = "openvino"
    device: str
    device_name: str
    mode: str
    precision: str
    kernel_precision: str | None = None
    inference_precision: str | None = None
    batch: int
    streams: int | None = None
    threads: int | None = None
    tuned: bool = False
    size_bytes: int


@dataclass(frozen=True, kw_only=True)
class Measurement(Setup):
    """One row of a benchmark: the fields of its `Setup`, and what was measured.

    Attributes:
        input_shapes: The shape of each input, for a feed of typical size.
        latency_ms: The statistics of one call's time, in milliseconds.
        mean_ms: The mean time of one call, in milliseconds.
        cascade: For a cascade, where its inputs leave and its worst case.
        spread: The standard deviation of the rounds' speeds, as a share of their mean.
        throughput: The samples per second.
        speedup: How many times the first row's speed that is.
        speedup_interval: The 95% confidence interval of the speed-up.
        load_cold_ms: The time to load the model with an empty compile cache.
        load_cached_ms: The time to load it from the compile cache.
        first_inference_ms: The time of the first call after loading.
        peak_memory_bytes: The peak memory of a new process that loads and runs it.
        accuracy: Its score on the data, if that has labels.
        profile: The time of each module, slowest first, if that was asked for.
    """

    input_shapes: dict[str, tuple[int, ...]]
    latency_ms: Latency
    mean_ms: float
    cascade: CascadeSpeed | None
    spread: float
    throughput: float
    speedup: float
    speedup_interval: tuple[float, float]
    load_cold_ms: float | None
    load_cached_ms: float | None
    first_inference_ms: float | None
    peak_memory_bytes: int | None
    accuracy: Accuracy | None
    profile: tuple[ModuleTime, ...]


@dataclass(frozen=True)
class Accuracy:
    """A benchmarked model's score on the labelled data.

    Attributes:
        metric: The name of the metric.
        value: The score.
        samples: The number of samples that were scored.
        is_share: Whether the metric is a share from 0 to 1.
        higher_is_better: Whether a higher score is the better one.
    """

    metric: str
    value: float
    samples: int
    is_share: bool
    higher_is_better: bool = True


@dataclass(frozen=True)
class TunedSettings:
    """Settings that tuning tried, as the device reports them, and their speed.

    Attributes:
        streams: The number of calls that ran at once.
        threads: The number of threads.
        pinning: Whether the threads were pinned to cores.
        throughput: The samples per second.
    """

    streams: int | None
    threads: int | None
    pinning: bool | None
    throughput: float


@dataclass(frozen=True)
class Tuning:
    """The result of searching for the fastest streams, threads and pinning for one model.

    Attributes:
        model: The model's name.
        device: The device that it was tuned on.
        mode: "latency" or "throughput".
        batch: The batch size that it was tuned at.
        chosen: The fastest settings, or None if nothing was clearly faster than OpenVINO's own choice.
        speedup: How many times as fast as OpenVINO's own choice they are.
        candidates: All the settings that were tried, with OpenVINO's own choice first.
        file: The file in which the choice is saved for the Predictor.
    """

    model: str
    device: str
    mode: str
    batch: int
    chosen: TunedSettings | None
    speedup: float
    candidates: tuple[TunedSettings, ...]
    file: str


@dataclass(frozen=True)
class BenchmarkResult(Result):
    """The timings of a benchmark, and whether they meet its limits.

    Attributes:
        results: One row for each model and combination of settings, and then the baselines.
        met: Whether no limit on latency or throughput was missed.
        failures: The limits that were missed, as sentences.
        tunings: What tuning found, if it was asked for.
        assumptions: What was guessed on the way, as sentences.
        warnings: The warnings that were given, as sentences.
        machine: Facts about the machine that it ran on.
        recipe: The settings that run it again, with paths from the folder that it ran in.
    """

    results: tuple[Measurement, ...]
    met: bool = True
    failures: tuple[str, ...] = ()
    tunings: tuple[Tuning, ...] = ()
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    machine: Mapping[str, str] = field(default_factory=dict, repr=False)
    recipe: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def to_rows(self) -> list[dict[str, Any]]:
        """Return one flat row for each measurement, as in the CSV file."""
        rows = []
        for measurement in self.results:
            row = jsonable(measurement)
            latency = row.pop("latency_ms")
            accuracy = row.pop("accuracy") or {}
            row["speedup_low"], row["speedup_high"] = row.pop("speedup_interval")
            row["input_shapes"] = " ".join("x".join(map(str, shape)) for shape in row["input_shapes"].values())
            del row["profile"], row["cascade"]
            row["worst_case_ms"] = measurement.cascade.worst_case_ms if measurement.cascade else None
            row |= {f"{name}_ms": value for name, value in latency.items()}
            rows.append(row | {"metric": accuracy.get("metric"), "accuracy": accuracy.get("value")})
        return rows
