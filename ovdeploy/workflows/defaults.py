"""What is used when no model, data or output is named. Each such choice is reported."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle, is_bundle
from ovdeploy.errors import InputError, first_few
from ovdeploy.imports import HUBS, names_code

FLOAT_PRECISIONS = ("fp32", "fp16")
_SUFFIXES = re.compile(r"(\.(pth|pt|pt2|th|ckpt|tar|bin|pkl|safetensors|jit|ts|onnx|xml|ov))+$", re.IGNORECASE)


def only_float_bundle() -> Bundle:
    found = []
    for folder in sorted(Path().iterdir()):
        with contextlib.suppress(InputError, OSError):
            if is_bundle(folder) and not is_compressed(bundle := Bundle(folder)):
                found.append(bundle)
    if not found:
        raise InputError("No model was named, and this folder has no float bundle. Run: ovdeploy export MODEL")
    if len(found) > 1:
        raise InputError(f"No model was named, and this folder has several: {first_few(found, 10)}. Name one.")
    journal.note(f"Using {found[0]}, the only float bundle in this folder")
    return found[0]


def is_compressed(bundle: Bundle) -> bool:
    quantized = any(step["name"] == "quantize" for step in bundle.manifest.steps)
    return quantized or bundle.manifest.precision not in FLOAT_PRECISIONS


def is_data_path(data: Any) -> bool:
    """Only paths are recorded in a bundle: code is run only where the user names it."""
    return isinstance(data, str | os.PathLike) and not names_code(os.fspath(data))


def find_data(bundle: Bundle | None) -> Path | None:
    recorded = bundle.manifest.data if bundle else None
    if bundle and recorded:
        path = Path(os.path.normpath(bundle.path.resolve() / recorded))
        if path.exists():
            path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
            journal.note(f"Using the data that {bundle} recorded: {path}")
            return path
        journal.note(f"The data that {bundle} recorded is no longer at {path}")
    if Path("data").is_dir():
        journal.note("Using the data in ./data")
        return Path("data")
    return None


def output_for(model: Any, suffix: str) -> Path:
    """model.pth becomes model.ov in this folder; what is made from a bundle goes beside it."""
    if not isinstance(model, str | os.PathLike):
        return Path(f"model{suffix}")
    if str(model).startswith(HUBS):
        return Path(re.sub(r"[^\w.-]", "_", re.split("[:/]", str(model))[-1]) + suffix)
    path = Path(model)
    if path.name in ("", ".."):
        path = path.resolve()
    name = (_SUFFIXES.sub("", path.name) or "model") + suffix
    return path.with_name(name) if is_bundle(path) else Path(name)


def beside(destination: Path, suffix: str) -> Path:
    destination = destination.resolve() if destination.name in ("", "..") else destination
    return destination.with_name(destination.name.removesuffix(".ov") + suffix)
