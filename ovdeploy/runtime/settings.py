"""How a model is to run, and the OpenVINO properties that say so."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from ovdeploy.errors import InputError, choose

MODES = ("latency", "throughput")
_PRECISIONS = {"f32": "f32", "fp32": "f32", "f16": "f16", "fp16": "f16", "bf16": "bf16", "auto": "auto"}
_OWN_CACHE = ("CACHE_DIR", "CACHE_PATH")


@dataclass(frozen=True)
class Settings:
    device: str = "CPU"
    mode: str = "latency"
    # Named unless "auto": left alone, newer Xeons pick bf16 and GPUs f16, at which nothing was judged.
    inference_precision: str = "f32"
    threads: int | None = None
    profile: bool = False
    streams: int | None = None
    pinning: bool | None = None
    # Any other OpenVINO properties. They have the last word.
    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        require_count("threads", self.threads)
        require_count("streams", self.streams)
        if self.pinning not in (None, True, False):
            raise InputError(f"pinning must be True, False or None; got {self.pinning!r}.")
        for name in _OWN_CACHE:
            if name in self.extra:
                raise InputError(f"OpenVINO's {name} gives wrong answers from a damaged file. Use cache=FOLDER.")

    @property
    def is_adjusted(self) -> bool:
        """Whether the caller chose any of what tuning would."""
        return (self.threads, self.streams, self.pinning) != (None, None, None) or bool(self.extra)

    def properties(self, device: str) -> dict[str, Any]:
        properties: dict[str, Any] = {
            "PERFORMANCE_HINT": choose("mode", self.mode, MODES).upper(),
            "PERF_COUNT": self.profile,
        }
        if self.inference_precision != "auto":
            properties["INFERENCE_PRECISION_HINT"] = self.inference_precision
        if self.streams is not None:
            properties["NUM_STREAMS"] = str(self.streams)
        if device == "CPU":
            # The default keeps kernels for thousands of input shapes, half a gigabyte of them.
            properties["CPU_RUNTIME_CACHE_CAPACITY"] = "256"
            if self.threads is not None:
                properties["INFERENCE_NUM_THREADS"] = int(self.threads)
            if self.pinning is not None:
                properties["ENABLE_CPU_PINNING"] = bool(self.pinning)
        elif (self.threads, self.pinning) != (None, None) and not self.device.strip().upper().startswith("AUTO"):
            raise InputError(f"threads and pinning are for the CPU, and the device is {device}. Set streams instead.")
        return properties | dict(self.extra)


def precision_named(name: str) -> str:
    """OpenVINO's spelling of an inference precision."""
    return _PRECISIONS[choose("inference precision", name, _PRECISIONS)]


def require_count(name: str, value: object) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1):
        raise InputError(f"{name} must be a whole number, 1 or more; got {value!r}.")
