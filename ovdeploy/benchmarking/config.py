"""Holds what a benchmark was asked to do, and checks it before anything is loaded."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.errors import InputError, choose
from ovdeploy.runtime.arithmetic import judged_precision
from ovdeploy.runtime.devices import Settings, require_count
from ovdeploy.runtime.onnx_session import OnnxSettings

BASELINES = ("torch", "onnxruntime")
# Every row is held in memory at once, so that they can take turns.
MAX_VARIANTS = 64


@dataclass(frozen=True)
class BenchmarkConfig:
    """The settings of a benchmark. Each combination of them is one row, and None stands for the default.

    Attributes:
        devices: The devices to run on.
        mode: "latency" or "throughput".
        seconds: How long to time each row.
        batches: The batch sizes.
        streams: The numbers of streams.
        threads: The numbers of threads.
        inference_precision: The precision of the float layers, or None for each bundle's own.
        baselines: The other runtimes to time the models on.
        tune: Whether to search for the fastest streams and threads first.
        session: The settings of ONNX Runtime, if the models run there instead of on OpenVINO.
        preview: Whether one float model is timed in each precision.
    """

    devices: tuple[str, ...]
    mode: str
    seconds: float
    batches: tuple[int | None, ...]
    streams: tuple[int | None, ...]
    threads: tuple[int | None, ...]
    inference_precision: str | None
    baselines: tuple[str, ...]
    tune: bool
    session: OnnxSettings | None = None
    preview: bool = False

    def __post_init__(self) -> None:
        require_positive("--seconds", self.seconds)
        if self.tune and (self.streams, self.threads) != ((None,), (None,)):
            raise InputError("--tune chooses the streams and threads, so leave out --streams and --threads.")
        if self.preview and (self.tune or self.session or self.inference_precision or len(self.devices) > 1):
            raise InputError(
                "--preview times each precision under OpenVINO on one device. Leave out --tune, --backend and "
                "--inference-precision, and name one --device."
            )
        if self.session:
            self.session.refuse_device(",".join(self.devices))
            unfit = {
                "--mode throughput": self.mode != "latency",
                "--streams": self.streams != (None,),
                "--tune": self.tune,
                "--inference-precision": self.inference_precision,
                "--baseline onnxruntime": "onnxruntime" in self.baselines,
            }
            given = [flag for flag, is_given in unfit.items() if is_given]
            if given:
                raise InputError(
                    f"{given[0]} is for --backend openvino. Under ONNX Runtime, vary --batch and --threads."
                )
        count = math.prod(map(len, (self.devices, self.batches, self.streams, self.threads)))
        if count > MAX_VARIANTS:
            raise InputError(f"The sweep has {count} combinations, and the limit is {MAX_VARIANTS}. Run it in parts.")

    def variants(self, manifest: Manifest) -> list[Settings]:
        """Return the runtime's settings for a model, for each combination of device, streams and threads."""
        return [
            Settings(
                device,
                self.mode,
                self.inference_precision or judged_precision(manifest, device),
                threads,
                streams=streams,
            )
            for device, streams, threads in itertools.product(self.devices, self.streams, self.threads)
        ]


def require_positive(flag: str, value: float | None) -> None:
    """Raise InputError unless a flag's value is None, or finite and above zero."""
    if value is not None and not 0 < value < math.inf:
        raise InputError(f"{flag} is {value}; it must be above zero.")


def device_list(given: str | Iterable[str]) -> tuple[str, ...]:
    """Return the device names in `given`, which is a list or a text such as "CPU,GPU". Raise InputError if it is empty.

    In a text, "AUTO:GPU,CPU" counts as one device.
    """
    names = re.findall(r"(?i)\s*AUTO:.*|[^,]+", given) if isinstance(given, str) else list(given)
    if not names:
        raise InputError("--device names no device; try CPU.")
    return tuple(name.strip() for name in names)


def baseline_list(given: str | Iterable[str]) -> tuple[str, ...]:
    """Return the baselines in a list or in a text with commas, checked and without repeats."""
    names = filter(str.strip, given.split(",")) if isinstance(given, str) else given
    return tuple(dict.fromkeys(choose("baseline", name, BASELINES) for name in names))


def sweep(flag: str, given: Any) -> tuple[int | None, ...]:
    """Parse the value of a flag such as --batch into a tuple of distinct counts. (None,) stands for the default.

    `given` is None, a number, a list, or a text such as "1,4,8". Anything else raises InputError, which names `flag`.
    """
    if isinstance(given, str):
        if not re.fullmatch(r"\s*[0-9]{1,9}(\s*,\s*[0-9]{1,9})*\s*", given):
            raise InputError(f"{flag} takes whole numbers with commas between them, such as 1,2,4; got '{given}'.")
        given = map(int, given.split(","))
    values = list(given) if isinstance(given, Iterable) else [given]
    for value in values:
        require_count(flag, value)
    return tuple(dict.fromkeys(None if value is None else int(value) for value in values)) or (None,)
