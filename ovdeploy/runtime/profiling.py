"""Where a model's time goes, kernel by kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

import openvino as ov

from ovdeploy.bundle.graph import module_of
from ovdeploy.bundle.signature import Signature, Tensors
from ovdeploy.runtime.engine import Engine, Settings
from ovdeploy.runtime.kernels import Kernel, kernels_of


@dataclass(frozen=True)
class KernelTime:
    kernel: Kernel
    seconds: float


def profile(
    model: ov.Model, signature: Signature, feed: Tensors, settings: Settings, runs: int = 8
) -> list[KernelTime]:
    compiled = Engine(model, signature, dataclasses.replace(settings, mode="latency", profile=True)).compiled
    request = compiled.create_infer_request()
    for _ in range(runs):
        request.infer(list(feed.values()))
    seconds = {entry.node_name: entry.real_time.total_seconds() for entry in request.profiling_info}
    return [KernelTime(kernel, seconds.get(kernel.name, 0.0)) for kernel in kernels_of(compiled)]


def seconds_by_layer(times: list[KernelTime], layers: Collection[str]) -> dict[str, float]:
    own_names, seconds = {name: name for name in layers}, dict.fromkeys(layers, 0.0)
    for time in times:
        for layer in {module_of(source, own_names) for source in time.kernel.sources}:
            if layer and time.kernel.computes:
                seconds[layer] += time.seconds
    return seconds
