"""What `benchmark` returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ovdeploy.results import Result, jsonable
from ovdeploy.runtime.kernels import ModuleTime
from ovdeploy.runtime.timing import Latency


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What was run, and how. None is what the runtime does not tell."""

    model: str
    backend: str = "openvino"
    device: str
    device_name: str
    mode: str
    # What the model was made for; what its heavy kernels computed in; and what its float layers did.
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
    input_shapes: dict[str, tuple[int, ...]]
    latency_ms: Latency
    # The standard deviation of the rounds' speeds, as a share of their mean.
    spread: float
    # Samples a second, how many times the first row's speed that is, and the 95% interval of that.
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
    metric: str
    value: float
    samples: int
    is_share: bool
    higher_is_better: bool = True


@dataclass(frozen=True)
class TunedSettings:
    """Settings that tuning tried, as the device reports them, with their samples a second."""

    streams: int | None
    threads: int | None
    pinning: bool | None
    throughput: float


@dataclass(frozen=True)
class Tuning:
    """`chosen` is None where nothing was clearly faster than OpenVINO's choice, which is the first candidate."""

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
    """`failures` are the limits that were missed, as sentences; `met` is true where there are none."""

    results: tuple[Measurement, ...]
    met: bool = True
    failures: tuple[str, ...] = ()
    tunings: tuple[Tuning, ...] = ()
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    machine: Mapping[str, str] = field(default_factory=dict, repr=False)
    # The settings that run it again, with paths from the folder that it ran in.
    recipe: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def to_rows(self) -> list[dict[str, Any]]:
        """One flat row for each measurement, as in the CSV file."""
        rows = []
        for measurement in self.results:
            row = jsonable(measurement)
            latency, accuracy = row.pop("latency_ms"), row.pop("accuracy") or {}
            row["speedup_low"], row["speedup_high"] = row.pop("speedup_interval")
            row["input_shapes"] = " ".join("x".join(map(str, shape)) for shape in row["input_shapes"].values())
            del row["profile"]
            row |= {f"{name}_ms": value for name, value in latency.items()}
            rows.append(row | {"metric": accuracy.get("metric"), "accuracy": accuracy.get("value")})
        return rows
