"""Compiles a graph for a device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy import journal
from ovdeploy.bundle.branch_safety import with_safe_branches
from ovdeploy.bundle.stream_safety import safe_for_streams
from ovdeploy.errors import InputError, gist
from ovdeploy.graph.nodes import producers
from ovdeploy.graph.shapes import with_sample_shape
from ovdeploy.graph.tables import with_rows_scaled_after_lookup
from ovdeploy.runtime import devices, lifecycle
from ovdeploy.runtime.devices import Settings
from ovdeploy.signature import format_shape

# The CPU fuses linear layers into one kernel up to this width.
_WIDEST_FUSED_MLP = 256


@dataclass(frozen=True)
class Build:
    """A compiled model, and how it came about.

    Attributes:
        compiled: OpenVINO's compiled model.
        device: The device that it was compiled for.
        fresh_copy: Makes a copy of `compiled` that has never run.
        cached: Whether it came from the compile cache.
        tuned: Whether it has the settings that tuning found.
        batch: The size at which a free batch axis was fixed for speed, if it was.
        for_any_batch: Builds the model with that axis free again, or gives None if it cannot.
        squeezed: The outputs that lost their batch axis to a squeeze().
        other_shapes: The model as compiled for each of its signature's other shapes.
        prelude: Where this is one step of a causal graph, the part of that graph which runs once for a sequence.
    """

    compiled: ov.CompiledModel
    device: str
    fresh_copy: Callable[[], ov.CompiledModel]
    cached: bool = False
    tuned: bool = False
    batch: int | None = None
    for_any_batch: Callable[[], Build | None] | None = None
    squeezed: frozenset[str] = frozenset()
    other_shapes: Mapping[tuple[int, ...], Build] = field(default_factory=dict)
    prelude: Build | None = None

    @property
    def inference_precision(self) -> str:
        """The precision that the model's float layers compute in, according to the device."""
        precision = self.compiled.get_property("INFERENCE_PRECISION_HINT")
        # A GPU's model from the cache gives its properties back as they were passed.
        return precision if isinstance(precision, str) else str(precision.get_type_name())

    @property
    def streams(self) -> int | None:
        return self._number("NUM_STREAMS")

    @property
    def threads(self) -> int | None:
        return self._number("INFERENCE_NUM_THREADS")

    @property
    def pinning(self) -> bool | None:
        return bool(self._number("ENABLE_CPU_PINNING")) if self.device == "CPU" else None

    def _number(self, name: str) -> int | None:
        supported = self.compiled.get_property("SUPPORTED_PROPERTIES")
        return int(self.compiled.get_property(name)) if name in supported else None


def on_first_device(name: str, build: Callable[[str], Build]) -> Build:
    """Return `build(device)` for the first device, of those that the device name `name` allows, where it succeeds.

    If it raises InputError, warn and try the next device. The last device's error is raised.
    """
    *preferred, last = devices.device_choices(name)
    for device in preferred:
        try:
            return build(device)
        except InputError as error:
            journal.warn_aloud(f"Skipping {device}: {error}")
    return build(last)


def at_other_shape(model: ov.Model, shape: tuple[int, ...]) -> ov.Model:
    """Return a copy of a graph for one of its signature's other shapes. Raise InputError if it cannot take that."""
    try:
        return with_sample_shape(model, shape)
    except RuntimeError as error:
        raise InputError(f"The model cannot take samples of shape {format_shape(shape)}: {gist(error)}.") from error


def compile_graph(model: ov.Model, device: str, settings: Settings) -> Build:
    """Compile a graph for one device with these settings. Raise InputError if OpenVINO refuses."""
    properties = settings.properties(device)
    free = [port for port in model.inputs if port.partial_shape.is_dynamic] if devices.kind_of(device) == "NPU" else []
    if free:
        raise InputError(
            f"An NPU needs fixed shapes, and the model has an input of shape {free[0].partial_shape}. "
            "Export it with a number for each axis in --input-shape."
        )
    if device == "CPU":
        model = with_safe_branches(with_rows_scaled_after_lookup(model))
    if device == "CPU" and _has_deep_narrow_mlp(model):
        # With a row for each thread, OpenVINO 2026.5 fuses its layers. That can fail, or end the process.
        properties = {"SNIPPETS_MODE": "DISABLE"} | properties
    if device == "CPU" and (settings.mode != "latency" or settings.streams not in (None, 1) or settings.extra):
        # Saved files are safe already, but earlier bundles, others' files and graphs in memory are not.
        model = safe_for_streams(model)
    try:
        with lifecycle.in_openvino():
            compiled = devices.core().compile_model(model, device, properties)
    except (RuntimeError, TypeError) as error:
        advice = f" Check the properties {', '.join(settings.extra)}." if settings.extra else ""
        raise InputError(f"OpenVINO cannot compile the model for {device}: {gist(error)}.{advice}") from error

    def fresh_copy() -> ov.CompiledModel:
        return devices.core().import_model(compiled.export_model(), device, properties)

    return Build(lifecycle.kept_after_fork(compiled), device, fresh_copy)


def _has_deep_narrow_mlp(model: ov.Model) -> bool:
    """Return whether three linear layers in a row work on a fixed number of narrow rows, as in a table's model."""
    layers_up_to: dict[str, int] = {}
    for node in model.get_ordered_ops():
        shapes = [port.partial_shape for port in node.outputs()]
        if all(shape.is_static and len(shape) == 2 and shape.to_shape()[1] <= _WIDEST_FUSED_MLP for shape in shapes):
            before = max((layers_up_to.get(source.get_name(), 0) for source in producers(node)), default=0)
            layers_up_to[node.get_name()] = before + (node.get_type_name() == "MatMul")
    return max(layers_up_to.values(), default=0) >= 3


def default_precision(device: str) -> str:
    """Return the precision that OpenVINO gives float layers on `device` when nobody names one, such as "bf16".

    It takes 16 bits only where they are faster. Some CPUs list BF16 that they can merely convert, so a compiled model
    is asked, and not the device's capabilities.
    """
    values = opset13.parameter([1, 8], np.float32)
    probe = ov.Model([opset13.relu(values)], [values])
    return compile_graph(probe, device, Settings(inference_precision="auto")).inference_precision
