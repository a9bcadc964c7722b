"""Chooses the precision that a bundle's float layers run in, from those that its verdict covers."""

from __future__ import annotations

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.runtime.builds import default_precision
from ovdeploy.runtime.devices import resolve_device


def judged_precision(manifest: Manifest, device: str) -> str:
    """Return the fastest float arithmetic on the named device, of those at which the model was evaluated."""
    faster = manifest.faster_precision
    if faster and resolve_device(device) == "CPU" and default_precision("CPU") == faster:
        return faster
    return manifest.inference_precision
