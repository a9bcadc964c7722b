"""Which OpenVINO device a name means."""

from __future__ import annotations

import functools

import openvino as ov

from ovdeploy.errors import InputError

_DRIVER_HINTS = {
    "GPU": " An Intel GPU needs its OpenCL driver (intel-opencl-icd on Linux), and a user in the render group.",
    "NPU": " An Intel NPU needs its driver (intel-level-zero-npu on Linux).",
}


@functools.cache
def core() -> ov.Core:
    return ov.Core()


def resolve_device(name: str) -> str:
    wanted = name.strip().upper()
    # Listing devices loads every plugin, which the CPU does not need.
    if wanted == "CPU":
        return wanted
    present = list(core().available_devices)
    if wanted == "AUTO" or wanted in present or any(device.startswith(f"{wanted}.") for device in present):
        return wanted
    hint = _DRIVER_HINTS.get(wanted.split(".")[0], "")
    raise InputError(f"There is no device '{name}' here; OpenVINO sees {', '.join(present)}.{hint}")


def device_name(device: str) -> str:
    return device if device == "AUTO" else str(core().get_property(device, "FULL_DEVICE_NAME")).strip()


def capabilities(device: str) -> list[str]:
    """The precisions that a device computes in, such as FP32, BF16 and INT8."""
    return list(core().get_property(device, "OPTIMIZATION_CAPABILITIES"))
