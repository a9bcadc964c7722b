"""Checks which devices OpenVINO sees, what they can do, and why one may be missing."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ovdeploy.diagnosis.packages import Finding
from ovdeploy.errors import gist

# Where Linux lists graphics cards.
CARDS = Path("/sys/class/drm")
# The files through which the cards are used.
CARD_NODES = Path("/dev/dri")
# Intel's PCI vendor id.
_INTEL = "0x8086"
_PRECISIONS = ("FP32", "FP16", "BF16", "INT8")


@dataclass(frozen=True)
class DeviceFacts:
    """What one device can do.

    Attributes:
        device: OpenVINO's name for it, such as "GPU.0".
        name: Its product name.
        integrated: Whether a GPU is integrated; None for other devices.
        precisions: The precisions that it computes in.
        int8_saturates: Whether its INT8 sums can saturate; None where that was not tested.
    """

    device: str
    name: str
    integrated: bool | None
    precisions: tuple[str, ...]
    int8_saturates: bool | None


def check_devices() -> tuple[tuple[DeviceFacts, ...], list[Finding]]:
    """Return the facts of each device that OpenVINO sees, and the findings about those and the missing ones."""
    try:
        from ovdeploy.runtime import devices
        from ovdeploy.runtime.devices import saturates
        from ovdeploy.runtime.kernels import runs_int8

        present = devices.present_devices()
    # A broken installation can fail in any way, and saying so is the purpose here.
    except Exception as error:
        advice = "Run: pip install --force-reinstall openvino"
        return (), [Finding("OpenVINO", "problem", f"it cannot be loaded: {gist(error)}", advice)]
    facts = []
    findings = []
    for device in present:
        try:
            listed = [name for name in _PRECISIONS if name in devices.capabilities(device)]
            precisions = tuple(name for name in listed if name != "INT8" or runs_int8(device))
            integrated = devices.is_integrated(device) if device.startswith("GPU") else None
            saturating = saturates(device) if device == "CPU" else None
            facts.append(
                DeviceFacts(
                    device=device,
                    name=devices.device_name(device),
                    integrated=integrated,
                    precisions=precisions,
                    int8_saturates=saturating,
                )
            )
        except RuntimeError as error:
            advice = devices.DRIVER_HINTS.get(devices.kind_of(device), "Run: pip install --force-reinstall openvino")
            findings.append(Finding(device, "problem", f"it is listed, but fails: {gist(error)}", advice))
        else:
            findings += _about(facts[-1])
    if "CPU" not in present:
        findings.append(Finding("CPU", "problem", "OpenVINO has no CPU plugin", "Reinstall openvino with pip."))
    if not any(device.startswith("GPU") for device in present):
        findings.append(_missing_gpu(devices.DRIVER_HINTS["GPU"]))
    if not any(device.startswith("NPU") for device in present):
        findings.append(Finding("NPU", "note", "OpenVINO sees none", devices.DRIVER_HINTS["NPU"]))
    return tuple(facts), findings


def _about(facts: DeviceFacts) -> Iterator[Finding]:
    """Yield the findings about one device: what it computes in, and what that means for a bundle."""
    kind = {True: ", integrated", False: ", discrete", None: ""}[facts.integrated]
    yield Finding(facts.device, "ok", f"{facts.name}{kind}; computes in {', '.join(facts.precisions)}")
    narrower = [name for name in ("BF16", "FP16") if name in facts.precisions]
    if "FP32" not in facts.precisions:
        advice = f"To check a bundle here: ovdeploy evaluate --device {facts.device} --inference-precision f16"
        yield Finding(facts.device, "note", "it has no FP32, so a bundle needs --inference-precision f16", advice)
    elif narrower:
        flag = narrower[0].lower()
        yield Finding(
            facts.device,
            "note",
            f"{narrower[0]} is faster here, and is used only when asked for or when a bundle was evaluated at it",
            f"To hold it to a budget: ovdeploy quantize --precision {flag} --device {facts.device}",
        )
    if "INT8" not in facts.precisions:
        advice = "For a smaller model: ovdeploy quantize --weights-only"
        yield Finding(facts.device, "note", "quantized convolutions run in float here, and are no faster", advice)
    elif facts.int8_saturates:
        yield Finding(
            "INT8",
            "note",
            "sums can saturate on this CPU, which has no VNNI",
            "Default bundles are safe here. Those made with --target-device vnni, gpu or npu are not",
        )
    elif facts.int8_saturates is not None:
        yield Finding(
            "INT8", "ok", "sums do not saturate on this CPU", "For 8-bit weights: quantize --target-device vnni"
        )


def _missing_gpu(driver_hint: str) -> Finding:
    """Return the finding for a machine on which OpenVINO sees no GPU, with the likely cause if it has Intel's."""
    for vendor in CARDS.glob("renderD*/device/vendor"):
        if os.access(vendor, os.R_OK) and vendor.read_text().strip() == _INTEL:
            node = CARD_NODES / vendor.parents[1].name
            if not node.exists():
                advice = f"{node} is missing. In a container, pass --device {CARD_NODES}."
            elif not os.access(node, os.R_OK | os.W_OK):
                advice = f"You may not use {node}. Run: sudo usermod -aG render $USER, and log in again."
            else:
                advice = "Install its OpenCL driver: intel-opencl-icd on Debian and Ubuntu."
            return Finding("GPU", "note", "there is an Intel GPU, but OpenVINO does not see it", advice)
    return Finding("GPU", "note", "OpenVINO sees none", driver_hint)


def check_environment() -> Iterator[Finding]:
    """Yield the findings about the compile cache's folder and about limits on threads."""
    from ovdeploy.runtime.compile_cache import chosen_folder, entries_in
    from ovdeploy.runtime.cpus import cpu_quota

    folder = chosen_folder()
    advice = "Models are compiled at every start. Set OVDEPLOY_CACHE_DIR to another folder."
    try:
        if folder is None:
            raise OSError("there is no home folder")
        existing = next(place for place in (folder, *folder.absolute().parents) if place.exists())
        tempfile.TemporaryFile(dir=existing).close()
        sizes = [size for _, size in entries_in(folder)]
        yield Finding("cache", "ok", f"{folder} holds {len(sizes)} compiled model(s), {sum(sizes) / 1e6:,.0f} MB")
    except OSError as error:
        yield Finding("cache", "note", f"{folder or 'it'} cannot be written: {error.strerror or error}", advice)
    if quota := cpu_quota():
        yield Finding("CPU quota", "ok", f"{quota} processor(s), so models run on that many threads by default")
    threads = os.environ.get("OMP_NUM_THREADS")
    if threads:
        detail = f"OMP_NUM_THREADS={threads} limits torch, but not OpenVINO"
        yield Finding("threads", "note", detail, "To limit OpenVINO: Predictor(threads=N), or benchmark --threads N")
