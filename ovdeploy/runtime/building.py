"""Compiling a graph on the first device that takes it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import openvino as ov

from ovdeploy import journal
from ovdeploy.errors import InputError, gist
from ovdeploy.runtime import devices, lifecycle
from ovdeploy.runtime.settings import Settings


@dataclass(frozen=True)
class Build:
    """A compiled model, and how it came about."""

    compiled: ov.CompiledModel
    device: str
    cached: bool = False
    tuned: bool = False
    # A free batch axis may be fixed at `batch` for speed. `for_any_batch` then builds the model as it was, if it can.
    batch: int | None = None
    for_any_batch: Callable[[], Build | None] | None = None
    # The outputs that lost their batch axis to a squeeze().
    squeezed: frozenset[str] = frozenset()

    @property
    def inference_precision(self) -> str:
        """What the float layers compute in, according to the device."""
        return str(self.compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name())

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
    *preferred, last = devices.device_choices(name)
    for device in preferred:
        try:
            return build(device)
        except InputError as error:
            journal.warn(f"Passing over {device}: {error}")
    return build(last)


def compile_graph(model: ov.Model, device: str, settings: Settings) -> Build:
    properties = settings.properties(device)
    try:
        with lifecycle.in_openvino():
            return Build(lifecycle.kept_after_fork(devices.core().compile_model(model, device, properties)), device)
    except (RuntimeError, TypeError) as error:
        advice = f" Check the properties {', '.join(settings.extra)}." if settings.extra else ""
        raise InputError(f"OpenVINO cannot compile the model for {device}: {gist(error)}.{advice}") from error
