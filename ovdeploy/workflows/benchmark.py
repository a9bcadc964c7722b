"""`benchmark`: latency and throughput of several models on several devices, measured in turns."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from ovdeploy.bundle.signature import Tensors
from ovdeploy.errors import InputError, choose
from ovdeploy.results import Result
from ovdeploy.runtime.devices import device_name
from ovdeploy.runtime.engine import MODES, Engine, Settings
from ovdeploy.runtime.examples import example_inputs
from ovdeploy.runtime.timing import Latency, Turn, one_at_a_time, time_in_turns
from ovdeploy.workflows.models import ModelOptions, as_bundle, display_name


@dataclass(frozen=True)
class Measurement:
    model: str
    device: str
    device_name: str
    mode: str
    precision: str
    batch: int
    latency_ms: Latency
    # Samples a second, and how many times the first row's speed that is.
    throughput: float
    speedup: float
    size_bytes: int


@dataclass(frozen=True)
class BenchmarkResult(Result):
    results: tuple[Measurement, ...]


def benchmark(
    *models: Any,
    device: str | Sequence[str] = "CPU",
    mode: str = "latency",
    seconds: float = 3.0,
    **options: Unpack[ModelOptions],
) -> BenchmarkResult:
    """Time each model on each device for `seconds`, through the code that a Predictor runs."""
    mode = choose("mode", mode, MODES)
    if not 0 < seconds < float("inf"):
        raise InputError(f"--seconds is {seconds}; it must be above zero.")
    named = [one for model in models for one in (model if isinstance(model, list | tuple) else [model])]
    devices = device.split(",") if isinstance(device, str) else device
    rows, turns = [], []
    with contextlib.ExitStack() as scope:
        for model in named or [None]:
            bundle = scope.enter_context(as_bundle(model, options))
            feed = example_inputs(bundle.signature)
            for name in devices:
                settings = Settings(name, mode, bundle.manifest.inference_precision)
                engine = Engine(bundle.read_model(), bundle.signature, settings)
                turns.append(turn_for(engine, feed, mode))
                batch = len(next(iter(feed.values()))) if bundle.signature.batched else 1
                title = display_name(bundle if model is None else model)
                rows.append((title, engine.device, bundle.manifest.precision, batch, bundle.size_bytes))
    timings = time_in_turns(turns, seconds)
    rates = [timing.calls_per_second * row[3] for timing, row in zip(timings, rows, strict=True)]
    return BenchmarkResult(
        tuple(
            Measurement(
                title, on, device_name(on), mode, precision, batch, timing.latency_ms, rate, rate / rates[0], size
            )
            for (title, on, precision, batch, size), timing, rate in zip(rows, timings, rates, strict=True)
        )
    )


def turn_for(engine: Engine, feed: Tensors, mode: str) -> Turn:
    if mode == "latency":
        return one_at_a_time(lambda: engine(feed))

    def pipelined(seconds: float) -> tuple[list[float], float]:
        sent: deque[float] = deque()
        started = time.perf_counter()

        def feeds() -> Iterator[Tensors]:
            for count in itertools.count():
                if count > engine.parallel_requests and time.perf_counter() - started > seconds:
                    return
                sent.append(time.perf_counter())
                yield feed

        durations = [time.perf_counter() - sent.popleft() for _ in engine.map(feeds())]
        return durations, time.perf_counter() - started

    return pipelined
