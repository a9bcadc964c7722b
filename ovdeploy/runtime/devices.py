"""Finds the device that a name means, tells what it can do, and holds the settings that a model runs with on it."""

from __future__ import annotations

import functools
import os
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.errors import InputError, choose
from ovdeploy.runtime import cpus, lifecycle
from ovdeploy.settings.runtime import MODES

DRIVER_HINTS = {
    "GPU": "An Intel GPU needs Intel's graphics driver; on Linux that is intel-opencl-icd, and a user in the render "
    "group. A container needs --device /dev/dri.",
    "NPU": "An Intel NPU needs Intel's NPU driver; on Linux that is intel-level-zero-npu, and a user in the render "
    "group. A container needs --device /dev/accel.",
}
_NAME = re.compile(r"CPU|IGPU|(GPU|NPU)(\.\w+)?")
_PRECISIONS = {"f32": "f32", "fp32": "f32", "f16": "f16", "fp16": "f16", "bf16": "bf16", "auto": "auto"}
_OWN_CACHE = ("CACHE_DIR", "CACHE_PATH")
# How many compiled kernels of each kind a stream keeps. OpenVINO's own 5,000 come to half a gigabyte.
_KEPT_KERNELS = 256
# The same for all streams of a text model together. Each length needs a kernel for each width of layer, a pruned model
# has dozens of widths, and making them again can take as long as a short text's call.
_KEPT_TEXT_KERNELS = 2048
_CHANNELS = 32
# The input of `int8_layer`.
BRIGHTEST = np.full((1, _CHANNELS, 4, 4), 255, np.float32)
# The least that it gives for that input where no sum saturates.
UNSATURATED = 0.99 * 255 * 127 * _CHANNELS


@functools.cache
def core() -> ov.Core:
    """Return the one OpenVINO Core that this process shares."""
    return lifecycle.kept_after_fork(ov.Core())


def present_devices() -> list[str]:
    """Return OpenVINO's names for the devices on this machine."""
    return list(core().available_devices)


def device_choices(name: str) -> list[str]:
    """Return OpenVINO's names of the devices on this machine that the user's device `name` can mean, best first.

    "AUTO" may give ["GPU.1", "GPU.0", "CPU"]; a name without AUTO gives one device. Raise InputError if there is none.
    OpenVINO's own AUTO plugin is not used, since it starts on the CPU and moves over later, and fails if its list names
    a device without a driver.
    """
    wanted = str(name).strip().upper()
    # Listing devices loads every plugin, which the CPU does not need.
    if wanted == "CPU":
        return [wanted]
    present = present_devices()
    if wanted == "AUTO":
        return [*sorted(filter(_is_intel, _of_kind("GPU", present)), key=is_integrated), "CPU"]
    parts = [part.strip() for part in wanted.removeprefix("AUTO:").split(",")] if "AUTO:" in wanted else [wanted]
    known = all(_NAME.fullmatch(part) or part in present for part in parts)
    found = [device for part in parts if (device := _find(part, present))] if known else []
    if found:
        return list(dict.fromkeys(found))
    hints = [hint for kind, hint in DRIVER_HINTS.items() if kind in wanted and not _of_kind(kind, present)]
    advice = hints if known else ["The names are CPU, GPU, GPU.n, iGPU, NPU, AUTO and lists such as AUTO:GPU,CPU."]
    missing = "integrated GPU" if wanted == "IGPU" else f"device '{name}'"
    listed = ", ".join(f"{device} ({device_name(device)})" for device in present)
    raise InputError(" ".join([f"There is no {missing} here; OpenVINO sees {listed}.", *advice]))


def resolve_device(name: str) -> str:
    """Return the best device here that `name` allows, such as "GPU.1" for "AUTO"."""
    return device_choices(name)[0]


def or_cpu(name: str) -> str:
    """Return the device name with the CPU added as a fallback: "GPU" gives "AUTO:GPU,CPU". AUTO and CPU stay as they
    are.
    """
    wanted = name.strip().upper()
    return wanted if wanted in ("AUTO", "CPU") else f"AUTO:{wanted.removeprefix('AUTO:')},CPU"


def _find(wanted: str, present: list[str]) -> str | None:
    if wanted == "IGPU":
        # Not GPU.0: that is the discrete card wherever the integrated one is absent or switched off.
        return next(filter(is_integrated, _of_kind("GPU", present)), None)
    # OpenVINO numbers devices only where there are several of a kind.
    spellings = (wanted, wanted.removesuffix(".0"))
    return next((device for device in present if device in spellings or device.startswith(f"{wanted}.")), None)


def kind_of(device: str) -> str:
    """Return a device's kind, which is CPU, GPU or NPU."""
    return device.partition(".")[0]


def _of_kind(kind: str, present: list[str]) -> list[str]:
    return [device for device in present if kind_of(device) == kind]


def is_arm(machine: str | None = None) -> bool:
    """Return whether a processor is an Arm. `machine` is as `platform.machine` gives it, and defaults to this one's."""
    return (machine or platform.machine()).lower().startswith(("arm", "aarch"))


def _is_intel(device: str) -> bool:
    """Return whether Intel made the device. OpenVINO lists any card with an OpenCL driver, but is made for Intel's."""
    return "intel" in device_name(device).lower()


def is_integrated(device: str) -> bool:
    """Return whether a GPU is part of the processor, and not a card of its own."""
    return bool(core().get_property(device, "DEVICE_TYPE") == ov.properties.device.Type.INTEGRATED)


def device_name(device: str) -> str:
    """Return the product name of a device."""
    return str(core().get_property(device, "FULL_DEVICE_NAME")).strip()


def capabilities(device: str) -> list[str]:
    """Return the precisions that a device computes in, such as FP32, BF16 and INT8."""
    return list(core().get_property(device, "OPTIMIZATION_CAPABILITIES"))


def usable_cpus() -> int:
    """Return the number of processors that this process can keep busy, within any CPU quota."""
    return cpus.cpu_quota() or cpus.allowed_cpus()


def hardware_of(device: str) -> dict[str, str]:
    """Return facts that identify a device's hardware, such as its name, precisions and instruction sets.

    A cached compiled model, or tuned settings, are reused only where these facts are the same.
    """
    facts = {"name": device_name(device), "capabilities": " ".join(capabilities(device))}
    supported = core().get_property(device, "SUPPORTED_PROPERTIES")
    for key in ("DEVICE_ARCHITECTURE", "GPU_EXECUTION_UNITS_COUNT", "NPU_DRIVER_VERSION"):
        if key in supported:
            facts[key.lower()] = str(core().get_property(device, key))
    if device == "CPU":
        # Virtual machines of different generations share a name.
        extensions = np.show_config(mode="dicts").get("SIMD Extensions", {})
        facts["instructions"] = " ".join([*extensions.get("found", ()), os.environ.get("ONEDNN_MAX_CPU_ISA", "")])
        facts["cpus"] = str(usable_cpus())
    return facts


def this_machine(device: str = "CPU") -> dict[str, str]:
    """Return the processor, device, core count, system and Python version of this machine, to be stored in a result.

    Nothing in it names the computer or its user.
    """
    return {
        "processor": device_name("CPU"),
        **({} if device == "CPU" else {"device": device_name(device)}),
        "usable cores": str(usable_cpus()),
        "system": f"{platform.system()} {platform.machine()}",
        "Python": platform.python_version(),
    }


@dataclass(frozen=True)
class Settings:
    """How OpenVINO is to compile and run a model.

    Attributes:
        device: The device's name, as the user may write it.
        mode: "latency" or "throughput".
        inference_precision: What float layers compute in. With "auto", newer Xeons pick bf16 and GPUs f16.
        threads: The number of CPU threads, or None for OpenVINO's choice within any CPU quota.
        profile: Whether each kernel is timed.
        streams: The number of calls that run at once, or None for OpenVINO's choice.
        pinning: Whether threads stay on their cores, or None for OpenVINO's choice.
        extra: Any other OpenVINO properties. They override the settings above.
        lengths_recur: Whether the inputs are tokens or lines of text, whose few hundred lengths come again and again.
    """

    device: str = "CPU"
    mode: str = "latency"
    inference_precision: str = "f32"
    threads: int | None = None
    profile: bool = False
    streams: int | None = None
    pinning: bool | None = None
    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)
    lengths_recur: bool = False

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
        """Whether the caller set threads, streams, pinning or other properties, which tuning would otherwise choose."""
        return (self.threads, self.streams, self.pinning) != (None, None, None) or bool(self.extra)

    def settled_on(self, device: str) -> Settings:
        """Return a copy of these settings that names `device`, the device that was actually chosen.

        If they asked for AUTO, the name becomes "AUTO:<device>", so that settings which the device lacks, such as
        `threads` on a GPU, are still ignored and not refused.
        """
        return replace(self, device=f"AUTO:{device}" if self._is_auto else device)

    @property
    def _is_auto(self) -> bool:
        return self.device.strip().upper().startswith("AUTO")

    @property
    def _kept_kernels(self) -> int:
        most_streams = self.streams or (1 if self.mode == "latency" else usable_cpus())
        return max(_KEPT_TEXT_KERNELS // most_streams, _KEPT_KERNELS) if self.lengths_recur else _KEPT_KERNELS

    def properties(self, device: str) -> dict[str, Any]:
        """Return the OpenVINO properties with which to compile for `device`. Refuse settings that it cannot honour."""
        properties: dict[str, Any] = {
            "PERFORMANCE_HINT": choose("mode", self.mode, MODES).upper(),
            "PERF_COUNT": self.profile,
        }
        if self.inference_precision != "auto":
            properties["INFERENCE_PRECISION_HINT"] = self.inference_precision
        if self.streams is not None and kind_of(device) != "NPU":
            properties["NUM_STREAMS"] = str(self.streams)
        elif self.streams is not None and not self._is_auto:
            raise InputError("An NPU's streams cannot be set. The throughput mode keeps several requests running.")
        if device == "CPU":
            # On Arm the cache of kernels is off, because OpenVINO does not trust its answers there.
            if not is_arm():
                properties["CPU_RUNTIME_CACHE_CAPACITY"] = str(self._kept_kernels)
            quota = cpus.cpu_quota()
            if threads := self.threads or quota:
                properties["INFERENCE_NUM_THREADS"] = int(threads)
            # Every container under a quota would pin its threads to the same first cores.
            if self.pinning is not None or quota:
                properties["ENABLE_CPU_PINNING"] = bool(self.pinning)
        elif (self.threads, self.pinning) != (None, None) and not self._is_auto:
            advice = " Set streams instead." if kind_of(device) == "GPU" else ""
            raise InputError(f"threads and pinning are for the CPU, and the device is {device}.{advice}")
        properties |= self.extra
        return _for_gpu(properties, device) if kind_of(device) == "GPU" else properties


def _for_gpu(properties: dict[str, Any], device: str) -> dict[str, Any]:
    """Return the properties with automatic batching off, and with the number of streams spelled out."""
    # OpenVINO's BATCH plugin makes a lone request wait a second for others, and cannot be cached.
    properties = {"ALLOW_AUTO_BATCHING": False} | properties
    # The GPU plugin turns a hint into streams only while it compiles, so a model from the cache would have one.
    by_hint = "AUTO" if "THROUGHPUT" in str(properties["PERFORMANCE_HINT"]) else None
    if properties.get("NUM_STREAMS", by_hint) in ("AUTO", ov.properties.streams.Num.AUTO):
        properties["NUM_STREAMS"] = str(core().get_property(device, "RANGE_FOR_STREAMS")[1])
    return properties


def precision_named(name: str) -> str:
    """Return OpenVINO's spelling of an inference precision, such as "f16" for "fp16"."""
    return _PRECISIONS[choose("inference precision", name, _PRECISIONS)]


def precision_title(inference_precision: str) -> str:
    """Return what messages call an inference precision, such as "FP32" for "f32"."""
    return {"f32": "FP32", "f16": "FP16"}.get(inference_precision, inference_precision.upper())


def require_count(name: str, value: object) -> None:
    """Raise InputError, naming the option `name`, unless `value` is None or a whole number of at least 1."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1):
        raise InputError(f"{name} must be a whole number, 1 or more; got {value!r}.")


def quantized(node: ov.Node, low: int, high: int) -> ov.Node:
    """Add a FakeQuantize node that rounds the output of `node` to the integers from `low` to `high`, and return it."""
    limits = [opset13.constant(np.float32(limit)) for limit in (low, high, low, high)]
    return opset13.fake_quantize(node, *limits, high - low + 1)


@functools.cache
def saturates(device: str) -> bool:
    """Return whether the device's INT8 sums saturate, by trying a small layer, since no OpenVINO property tells.

    Without VNNI, x86 adds pairs of 8-bit products in 16 bits, and two products of 255 and 127 do not fit.
    """
    with lifecycle.in_openvino():
        total = int8_convolution(device)(BRIGHTEST)[0].min()
    return bool(total < UNSATURATED)


def int8_layer(pixels: ov.Node) -> ov.Node:
    """Return the node of a small INT8 convolution of the graph input `pixels`, with every weight at 127.

    It is a probe: running it shows whether a device has INT8 kernels, and whether their sums saturate.
    """
    weights = opset13.constant(np.full((_CHANNELS, _CHANNELS, 1, 1), 127, np.float32))
    return opset13.convolution(quantized(pixels, 0, 255), quantized(weights, -127, 127), [1, 1], [0, 0], [0, 0], [1, 1])


def int8_convolution(device: str) -> ov.CompiledModel:
    """Compile a tiny model of one INT8 convolution for the device, to see how it runs such layers."""
    pixels = opset13.parameter(BRIGHTEST.shape, np.float32)
    model = ov.Model([int8_layer(pixels)], [pixels])
    with lifecycle.in_openvino():
        return core().compile_model(model, device, {"INFERENCE_PRECISION_HINT": "f32"})
