"""Which OpenVINO device a name means, and what that device is."""

from __future__ import annotations

import functools
import os
import re

import numpy as np
import openvino as ov

from ovdeploy.errors import InputError
from ovdeploy.runtime import lifecycle

DRIVER_HINTS = {
    "GPU": "An Intel GPU needs Intel's graphics driver; on Linux that is intel-opencl-icd, and a user in the render "
    "group. A container needs --device /dev/dri.",
    "NPU": "An Intel NPU needs Intel's NPU driver; on Linux that is intel-level-zero-npu, and a user in the render "
    "group. A container needs --device /dev/accel.",
}
_NAME = re.compile(r"CPU|IGPU|(GPU|NPU)(\.\w+)?")


@functools.cache
def core() -> ov.Core:
    return lifecycle.kept_after_fork(ov.Core())


def present_devices() -> list[str]:
    return list(core().available_devices)


def device_choices(name: str) -> list[str]:
    """The devices here that `name` allows, best first. Only AUTO allows more than one.

    AUTO is settled here and not by OpenVINO's plugin, which starts on the CPU and moves over later, and fails
    if its list names a device without a driver.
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
    if known and (found := [device for part in parts if (device := _find(part, present))]):
        return list(dict.fromkeys(found))
    hints = [hint for kind, hint in DRIVER_HINTS.items() if kind in wanted and not _of_kind(kind, present)]
    advice = hints if known else ["The names are CPU, GPU, GPU.n, iGPU, NPU, AUTO and lists such as AUTO:GPU,CPU."]
    missing = "integrated GPU" if wanted == "IGPU" else f"device '{name}'"
    listed = ", ".join(f"{device} ({device_name(device)})" for device in present)
    raise InputError(" ".join([f"There is no {missing} here; OpenVINO sees {listed}.", *advice]))


def resolve_device(name: str) -> str:
    return device_choices(name)[0]


def or_cpu(name: str) -> str:
    """The name for `name` with the CPU to fall back on."""
    wanted = name.strip().upper()
    return wanted if wanted in ("AUTO", "CPU") else f"AUTO:{wanted.removeprefix('AUTO:')},CPU"


def _find(wanted: str, present: list[str]) -> str | None:
    if wanted == "IGPU":
        # Not GPU.0: that is the discrete card wherever the integrated one is absent or switched off.
        return next(filter(is_integrated, _of_kind("GPU", present)), None)
    # OpenVINO numbers devices only where there are several of a kind.
    spellings = (wanted, wanted.removesuffix(".0"))
    return next((device for device in present if device in spellings or device.startswith(f"{wanted}.")), None)


def _of_kind(kind: str, present: list[str]) -> list[str]:
    return [device for device in present if device.partition(".")[0] == kind]


def _is_intel(device: str) -> bool:
    """OpenVINO lists any card that has an OpenCL driver, but is made for these."""
    return "intel" in device_name(device).lower()


def is_integrated(device: str) -> bool:
    return bool(core().get_property(device, "DEVICE_TYPE") == ov.properties.device.Type.INTEGRATED)


def device_name(device: str) -> str:
    return str(core().get_property(device, "FULL_DEVICE_NAME")).strip()


def capabilities(device: str) -> list[str]:
    """The precisions that a device computes in, such as FP32, BF16 and INT8."""
    return list(core().get_property(device, "OPTIMIZATION_CAPABILITIES"))


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def hardware_of(device: str) -> dict[str, str]:
    """What must be the same for a compiled model, or a tuning, to carry over."""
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
