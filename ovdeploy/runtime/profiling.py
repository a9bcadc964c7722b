"""Where a model's time goes, kernel by kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import openvino as ov

from ovdeploy.bundle.graph import module_of
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.kernels import Kernel, kernels_of
from ovdeploy.runtime.settings import Settings
from ovdeploy.signature import Signature, Tensors


@dataclass(frozen=True)
class KernelTime:
    kernel: Kernel
    seconds: float


@dataclass(frozen=True)
class ModuleTime:
    """A torch module's kernels together. Where no module is known, `module` is the kind of kernel in brackets."""

    module: str
    kernels: tuple[str, ...]
    precision: str
    milliseconds: float
    share: float


def profile(
    model: ov.Model, signature: Signature, feed: Tensors, settings: Settings, runs: int = 8
) -> list[KernelTime]:
    compiled = Engine(model, signature, dataclasses.replace(settings, mode="latency", profile=True)).compiled
    request = compiled.create_infer_request()
    for _ in range(runs):
        request.infer(list(feed.values()))
    seconds = {entry.node_name: entry.real_time.total_seconds() for entry in request.profiling_info}
    return [KernelTime(kernel, seconds.get(kernel.name, 0.0)) for kernel in kernels_of(compiled)]


def time_by_module(times: list[KernelTime], modules: Mapping[str, str]) -> tuple[ModuleTime, ...]:
    """Slowest first. A fused kernel counts for the first module in it: a convolution, and not its ReLU."""
    grouped: dict[str, list[KernelTime]] = {}
    for time in (time for time in times if time.seconds > 0):
        kernel = time.kernel
        owners = (module_of(name, modules) for name in (*kernel.sources, kernel.name))
        unnamed = kernel.name if kernel.computes else f"({kernel.kind})"
        grouped.setdefault(next(filter(None, owners), unnamed), []).append(time)
    total, rows = sum(time.seconds for time in times), []
    for module, own in grouped.items():
        own.sort(key=lambda time: (not time.kernel.computes, -time.seconds))
        seconds, kinds = sum(time.seconds for time in own), tuple(dict.fromkeys(time.kernel.kind for time in own))
        rows.append(ModuleTime(module, kinds, own[0].kernel.precision, seconds * 1000, seconds / total))
    return tuple(sorted(rows, key=lambda row: -row.milliseconds))


def seconds_by_layer(times: list[KernelTime], layers: Collection[str]) -> dict[str, float]:
    own_names, seconds = {name: name for name in layers}, dict.fromkeys(layers, 0.0)
    for time in times:
        for layer in {module_of(source, own_names) for source in time.kernel.sources}:
            if layer and time.kernel.computes:
                seconds[layer] += time.seconds
    return seconds
