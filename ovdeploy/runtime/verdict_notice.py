"""Says when a bundle runs on another device, or at another precision, than its verdict was taken on."""

from __future__ import annotations

import shlex
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.local_record import LocalRecord
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.runtime.builds import Build
from ovdeploy.runtime.devices import is_arm, kind_of

_said: set[tuple[object, ...]] = set()


def judged_step(manifest: Manifest) -> Mapping[str, Any] | None:
    """Return the last of the manifest's steps that has a verdict field (`met`), such as the record of a `quantize` run.

    Return None if there is no such step, or if that step did not measure the accuracy.
    """
    step = next((step for step in reversed(manifest.steps) if "met" in step), None)
    return step if step and (step["met"] is not None or step.get("metric")) else None


def warn_if_judged_elsewhere(bundle: Bundle, build: Build) -> None:
    """Warn if the bundle runs on another kind of device, or at another precision, than its accuracy was measured on.

    The warning comes once in a process for each bundle, kind of device and precision.
    """
    manifest = bundle.manifest
    step = judged_step(manifest)
    if step is None:
        return
    system = str(step.get("machine", {}).get("system", "")).rpartition(" ")[2]
    was_judged = build.inference_precision in manifest.inference_precisions
    precision = build.inference_precision if was_judged else " and ".join(manifest.inference_precisions)
    judged = _place(str(step.get("device", "CPU")), precision, system)
    if bundle.backend != "openvino":
        judged += " under ONNX Runtime"
    here = _place(build.device, build.inference_precision)
    key = (bundle.path.absolute(), bundle.fingerprint, here)
    if here == judged or key in _said:
        return
    _said.add(key)
    command = ["ovdeploy", "evaluate", str(bundle), "--device", build.device]
    command += ["--inference-precision", build.inference_precision]
    # evaluate finds the data that the bundle recorded, and needs labels in it.
    data = LocalRecord.of(bundle).data
    if not (data and data.exists()) or "agreement" in str(step.get("metric")):
        command += ["--data", "LABELLED_DATA"]
    typed = subprocess.list2cmdline(command) if sys.platform == "win32" else shlex.join(command)
    journal.warn_aloud(
        f"The accuracy of {bundle} was measured on {judged}, and it runs on {here}. Check it with: {typed}"
    )


def _place(device: str, precision: str, machine: str | None = None) -> str:
    """Return a device and a precision in words, such as "an x86 CPU at f32"."""
    names = {"CPU": "an Arm CPU" if is_arm(machine) else "an x86 CPU", "GPU": "a GPU", "NPU": "an NPU"}
    return f"{names.get(kind_of(device), device)} at {precision}"
