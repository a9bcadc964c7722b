"""Checks whether the installed packages fit together. It reads only metadata, so a broken one is never imported."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

from packaging.requirements import InvalidRequirement, Requirement

REPORTED = ("openvino", "nncf", "torch", "torchvision", "onnx", "numpy", "Pillow")
# Each optional package, its extra, and what needs it.
OPTIONAL = {
    "timm": ("timm", "timm: models"),
    "transformers": ("transformers", "hf: models"),
    "peft": ("peft", "LoRA and other PEFT adapters"),
    "tokenizers": ("text", "predicting on text"),
    "av": ("audio", "reading audio"),
    "pyarrow": ("parquet", "reading Parquet"),
    "onnxruntime": ("onnxruntime", "--baseline onnxruntime"),
    "lightning": ("lightning", "the Lightning callback"),
    "ray": ("ray", "--launcher ray"),
    "uvicorn": ("serve", "ovdeploy serve"),
    "pycocotools": ("detection", "reading instance masks"),
}
_CLASHING = {
    "openvino-dev": "It ended with 2024.6 and pins that OpenVINO, on which NNCF fails. Run: pip uninstall openvino-dev",
    "ovdeploy-runtime": "It shares its files with ovdeploy. Uninstall both, then install one of them.",
}


@dataclass(frozen=True)
class Finding:
    """One line of the report of `doctor`.

    Attributes:
        topic: What was checked, such as "packages" or a device.
        status: "ok"; "note" if it limits what can be done; or "problem" if it breaks something.
        detail: What was found.
        advice: What to do about it. Every note and problem has some.
    """

    topic: str
    status: Literal["ok", "note", "problem"]
    detail: str
    advice: str | None = None


def installed_version(name: str) -> str | None:
    """Return the version of an installed package, or None if it is not installed."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def check_packages() -> Iterator[Finding]:
    """Yield the findings about packages that are missing, clash, or have the wrong version."""
    misfits = [finding for name in ("ovdeploy", *REPORTED, *OPTIONAL) for finding in _unmet_requirements(name)]
    for name, advice in _CLASHING.items():
        version = installed_version(name)
        if version:
            misfits.append(Finding("packages", "problem", f"{name} {version} is installed beside ovdeploy", advice))
    yield from misfits
    if installed_version("ovdeploy") is None:
        detail = "ovdeploy is run without being installed, so its requirements are unknown"
        yield Finding("packages", "note", detail, "Run: pip install . in the ovdeploy checkout.")
    elif not misfits:
        yield Finding("packages", "ok", "the versions fit together")
    for name, (extra, purpose) in OPTIONAL.items():
        if installed_version(name) is None:
            advice = f'For {purpose}, run pip install ".[{extra}]" in the ovdeploy checkout.'
            yield Finding("extras", "note", f"{name} is not installed", advice)


def _unmet_requirements(owner: str) -> Iterator[Finding]:
    """Yield a problem for each requirement of the package `owner` that is missing or has the wrong version."""
    if installed_version(owner) is None:
        return
    for line in metadata.requires(owner) or ():
        try:
            wanted = Requirement(line)
        except InvalidRequirement:
            continue
        version = installed_version(wanted.name)
        is_needed = wanted.marker is None or wanted.marker.evaluate({"extra": ""})
        is_our_extra = owner == "ovdeploy" and wanted.name in OPTIONAL and version is not None
        if (is_needed or is_our_extra) and not (version and wanted.specifier.contains(version, prereleases=True)):
            spec = f"{wanted.name}{wanted.specifier}"
            found = f"{version} is" if version else "it is not"
            detail = f"{owner} needs {spec}, and {found} installed"
            yield Finding("packages", "problem", detail, f'Run: pip install "{spec}"')
