"""Finds the streams, threads and pinning at which a model is fastest here, and saves them for the Predictor."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from ovdeploy import journal
from ovdeploy.benchmarking.results import TunedSettings, Tuning
from ovdeploy.bundle.folder import Bundle
from ovdeploy.errors import InputError
from ovdeploy.evaluation.speed import speedup_of
from ovdeploy.runtime.devices import Settings, usable_cpus
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.loading import Loader
from ovdeploy.runtime.timing import settled, time_in_turns, turn_for
from ovdeploy.signature import Tensors

_Facts = tuple[int | None, int | None, bool | None]
_GPU_STREAMS = (1, 2, 4)
_MOST_SIZES = 5


def tune(bundle: Bundle, settings: Settings, feeds: Sequence[Tensors], *, seconds: float = 3.0) -> Tuning:
    """Find the fastest streams, threads and pinning for a bundle on this machine, and save them.

    The candidates are timed briefly, and then the best against OpenVINO's own choice, for `seconds` each. The best of
    many noisy timings always looks good, so it is kept only if it clearly wins the second timing.
    """
    batch = len(next(iter(feeds[0].values()))) if bundle.signature.batched else 1
    bundle.require_one_graph("--tune")
    loader = Loader(bundle, batch, use_tuning=False)
    settings = dataclasses.replace(settings, device=loader.engine(settings).device)
    file = loader.tuning_file(settings.device, settings)
    if file is None:
        raise InputError(f"{bundle} keeps its weights in other files, so a tuning cannot be tied to it. Export it.")
    tried: dict[_Facts, tuple[Settings, Engine]] = {}
    for candidate in journal.track(_candidates(settings), "Compiling candidates"):
        engine = loader.engine(candidate)
        tried.setdefault(_facts(engine), (candidate, engine))
    turns = [settled(turn_for(engine, feeds, settings.mode)) for _, engine in tried.values()]
    timings = time_in_turns(turns, seconds / 2, rounds=4)
    rows = [
        TunedSettings(*facts, timing.calls_per_second * batch) for facts, timing in zip(tried, timings, strict=True)
    ]
    best = max(range(len(rows)), key=lambda index: rows[index].throughput)
    speedup = 1.0
    if best:
        default, challenger = time_in_turns([turns[0], turns[best]], seconds, rounds=10)
        measured, (low, _) = speedup_of(challenger, default)
        if low > 1:
            speedup = measured
        else:
            best = 0
    file.save(list(tried.values())[best][0])
    chosen = rows[best] if best else None
    return Tuning(
        model=str(bundle),
        device=settings.device,
        mode=settings.mode,
        batch=batch,
        chosen=chosen,
        speedup=speedup,
        candidates=tuple(rows),
        file=str(file.path),
    )


def _candidates(default: Settings) -> list[Settings]:
    """Return the settings to try on a device, with OpenVINO's own choice first."""
    if default.device != "CPU":
        counts = _GPU_STREAMS if default.device.startswith("GPU") and default.mode == "throughput" else ()
        return [default, *(dataclasses.replace(default, streams=count) for count in counts)]
    cpus = usable_cpus()
    # All, half, a quarter and so on: threads for one call in latency mode, and streams otherwise.
    sizes = sorted({1, *(max(cpus >> halvings, 1) for halvings in range(_MOST_SIZES))}, reverse=True)
    shapes = [(1, size) if default.mode == "latency" else (size, cpus) for size in sizes]
    return [default] + [
        dataclasses.replace(default, streams=streams, threads=threads, pinning=pinning)
        for (streams, threads), pinning in itertools.product(shapes, (True, False))
    ]


def _facts(engine: Engine) -> _Facts:
    """Return the streams, threads and pinning that a compiled model really got."""
    build = engine.build
    return build.streams, build.threads, build.pinning
