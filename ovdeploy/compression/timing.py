"""Times the models of a run against each other, and profiles one."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ovdeploy.bundle.folder import Bundle
from ovdeploy.runtime import onnx_layers
from ovdeploy.runtime.arithmetic import judged_precision
from ovdeploy.runtime.cascade_speed import CascadeSpeed
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.kernels import KernelTime, profile_graphs
from ovdeploy.runtime.lengths import FewLengths, for_single_calls
from ovdeploy.runtime.loading import Loader
from ovdeploy.runtime.onnx_session import OnnxSession
from ovdeploy.runtime.several_graphs import CascadeEngine, ModelEngine
from ovdeploy.runtime.timing import Timing, item_by_item, settled, time_in_turns, turn_for
from ovdeploy.signature import Tensors

_PROFILED_RUNS = 20
_ROUNDS = 4
# Where a model is timed on every sample, the rounds are long, and these are enough to show noise.
_LONG_ROUNDS = 2
# The fewest samples that a slow model is timed on, if they have one shape, and if they differ.
_FEWEST_ALIKE = 2
_FEWEST_UNLIKE = 8


def time_bundles(
    bundles: Sequence[Bundle],
    feeds: Sequence[Tensors],
    fitted: Callable[[Tensors, Bundle], Tensors],
    *,
    device: str,
    seconds: float,
    mode: str,
) -> list[Timing]:
    """Time the bundles in alternating turns on different samples, each compiled as a Predictor would compile it.

    They get as many of `feeds` as take about `seconds` in all rounds together. A model whose work may depend on the
    values in a sample, as a cascade's does, gets all of them. `fitted` gives a feed the size that a bundle takes.
    ONNX Runtime takes one call at a time, whatever the mode.
    """
    engines, single_calls = zip(*(_loaded(bundle, device, mode) for bundle in bundles), strict=True)
    (typical,) = spread_over_sizes(feeds, 1)
    slowest = max(_seconds_of(run, fitted(typical, bundle)) for bundle, run in zip(bundles, single_calls, strict=True))
    fewest = _FEWEST_ALIKE if len(set(map(_size_of, feeds))) == 1 else _FEWEST_UNLIKE
    some = spread_over_sizes(feeds, max(fewest, int(seconds / _ROUNDS / slowest)))
    depends_on_values = [isinstance(engine, CascadeEngine) for engine in engines]
    turns = []
    counts = []
    for bundle, engine, run, needs_all in zip(bundles, engines, single_calls, depends_on_values, strict=True):
        own = [fitted(feed, bundle) for feed in (feeds if needs_all else some)]
        if mode == "latency" or isinstance(engine, OnnxSession):
            turns.append(item_by_item(run, own))
            counts.append(len(own))
        else:
            turns.append(settled(turn_for(engine, own, mode)))
            counts.append(1)
    is_long = mode == "latency" and any(depends_on_values)
    timings = time_in_turns(turns, seconds, _LONG_ROUNDS if is_long else _ROUNDS)
    return [dataclasses.replace(timing, items=count) for timing, count in zip(timings, counts, strict=True)]


def cascade_speed(bundle: Bundle, feeds: Iterable[Tensors], device: str) -> CascadeSpeed | None:
    """Return where a cascade's inputs leave, and its worst case, on the real samples in `feeds`.

    It is None for a model that does the same work for every input.
    """
    if not bundle.manifest.is_cascade and not bundle.manifest.exits:
        return None
    _, run = _loaded(bundle, device, "latency")
    return CascadeSpeed.measure(run, list(feeds)) if isinstance(run, FewLengths) else None


def spread_over_sizes(feeds: Sequence[Tensors], count: int) -> list[Tensors]:
    """Return up to `count` of the feeds, in their own order, whose sizes are spread as those of all the feeds are."""
    count = min(count, len(feeds))
    by_size = sorted(range(len(feeds)), key=lambda index: _size_of(feeds[index]))
    return [feeds[index] for index in sorted(_nearest_to_mean(feeds, part) for part in np.array_split(by_size, count))]


def _nearest_to_mean(feeds: Sequence[Tensors], indices: np.ndarray) -> int:
    """Return the one of `indices` whose feed is nearest in size to the mean of those feeds."""
    sizes = np.array([_size_of(feeds[index]) for index in indices])
    return int(indices[np.abs(sizes - sizes.mean()).argmin()])


def _size_of(feed: Tensors) -> int:
    return sum(array.size for array in feed.values())


def _loaded(bundle: Bundle, device: str, mode: str) -> tuple[ModelEngine | OnnxSession, FewLengths | OnnxSession]:
    """Return a bundle's engine, and what runs one call at a time on it."""
    if bundle.backend == "onnxruntime":
        session = OnnxSession.of(bundle)
        return session, session
    loader = Loader(bundle, use_tuning=False, checks_ranges=False, avoids_saturation=False)
    settings = Settings(device, mode, judged_precision(bundle.manifest, device))
    engine = loader.model_engine(settings)
    return engine, for_single_calls(engine, loader, settings)


def _seconds_of(run: Callable[[Tensors], object], feed: Tensors) -> float:
    """Return the seconds of the second call on `feed`, since the first also prepares kernels."""
    run(feed)
    started = time.perf_counter()
    run(feed)
    return time.perf_counter() - started


def profile_bundle(bundle: Bundle, feed: Tensors, settings: Settings) -> list[KernelTime]:
    """Return the time that each of the bundle's kernels takes on `feed`."""
    if bundle.backend == "onnxruntime":
        return onnx_layers.kernel_times(OnnxSession.of(bundle), onnx_layers.wiring_of(bundle), feed, _PROFILED_RUNS)
    return profile_graphs(bundle.read_graphs(), bundle.manifest, feed, settings, _PROFILED_RUNS)
