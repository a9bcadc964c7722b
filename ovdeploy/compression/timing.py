"""Times the models of a run against each other, and profiles one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from ovdeploy.bundle.folder import Bundle
from ovdeploy.runtime import onnx_layers
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.kernels import KernelTime, profile_graphs
from ovdeploy.runtime.loading import Loader
from ovdeploy.runtime.onnx_session import OnnxSession
from ovdeploy.runtime.timing import Timing, one_at_a_time, settled, time_in_turns, turn_for
from ovdeploy.signature import Tensors

_PROFILED_RUNS = 20


def time_bundles(
    bundles: Sequence[Bundle], feed_for: Callable[[Bundle], Tensors], device: str, seconds: float, mode: str
) -> list[Timing]:
    """Time the bundles in alternating turns, each compiled as a Predictor would compile it.

    ONNX Runtime takes one call at a time, whatever the mode.
    """
    turns = []
    for bundle in bundles:
        if bundle.backend == "onnxruntime":
            turns.append(settled(one_at_a_time(functools.partial(OnnxSession.of(bundle), feed_for(bundle)))))
            continue
        settings = Settings(device, mode, bundle.manifest.inference_precision)
        loader = Loader(bundle, use_tuning=False, checks_ranges=False, avoids_saturation=False)
        engine = loader.model_engine(settings)
        turns.append(settled(turn_for(engine, [feed_for(bundle)], mode)))
    return time_in_turns(turns, seconds, rounds=5 if seconds < 1 else 10)


def profile_bundle(bundle: Bundle, feed: Tensors, settings: Settings) -> list[KernelTime]:
    """Return the time that each of the bundle's kernels takes on `feed`."""
    if bundle.backend == "onnxruntime":
        return onnx_layers.kernel_times(OnnxSession.of(bundle), onnx_layers.wiring_of(bundle), feed, _PROFILED_RUNS)
    return profile_graphs(bundle.read_graphs(), bundle.manifest, feed, settings, _PROFILED_RUNS)
