"""What `ovdeploy init` writes: a commented settings file, filled in with what was given or lies in the folder."""

from __future__ import annotations

import os
import re
import string
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import tomli_w

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle, is_bundle
from ovdeploy.config.defaults import find_data, float_bundles
from ovdeploy.config.recipes import relocated
from ovdeploy.config.settings_file import DEFAULT_FILE
from ovdeploy.errors import InputError, first_few
from ovdeploy.evaluation.budget import Budget
from ovdeploy.exporting.shapes import parse_shapes
from ovdeploy.settings.catalog import SETTINGS

_MODEL_SUFFIXES = (".pth", ".pt", ".pt2", ".th", ".ckpt", ".safetensors", ".onnx")
_DATA_FOLDERS = {"data": ("data", "val", "valid", "validation", "test"), "train-data": ("train", "training")}


def write_template(given: Mapping[str, Any]) -> dict[str, Any]:
    """Write ovdeploy.toml in the current folder, and return the settings that were filled in."""
    path = Path(DEFAULT_FILE)
    if os.path.lexists(path):
        raise InputError(f"{path} exists already, and is left as it is. Edit it, or move it away and run init again.")
    values = {key: value for key, value in given.items() if value is not None}
    _check(values)
    if "model" not in values and (model := _only_model()):
        values["model"] = model.name
    values = _data_for(values.get("model")) | values
    text = _template()
    for key, value in values.items():
        line = tomli_w.dumps({key: value}).strip()
        text = re.sub(rf"(?m)^(# )?{key} = .*$", line.replace("\\", "\\\\"), text, count=1)
    try:
        content = text.encode()
    except UnicodeEncodeError:
        raise InputError(f"A name is not valid UTF-8, which TOML needs: {first_few(values.values())}.") from None
    with path.open("xb") as file:
        file.write(content)
    return values


def _template() -> str:
    """Return the commented settings file, with the declared default in the place of each $name."""
    text = resources.files("ovdeploy.config").joinpath("template.txt").read_text(encoding="utf-8")
    return string.Template(text).substitute({declared.name: declared.default for declared in SETTINGS})


def _check(values: Mapping[str, Any]) -> None:
    """Refuse a path that does not exist, a malformed shape or a negative budget, before the file is written."""

    def require(path: str) -> str:
        if not Path(path).exists():
            raise InputError(f"{path} does not exist. Name one that does, or leave it out and edit the file later.")
        return path

    for key in ("model", "arch", "data", "train-data"):
        if key in values:
            relocated(key, values[key], require)
    parse_shapes(values.get("input-shape"))
    Budget(values.get("drop", 0))


def _only_model() -> Path | None:
    """Return the only model in the working folder, if there is just one.

    Float bundles are preferred to checkpoints, since they need no further settings.
    """
    entries = sorted(Path().iterdir())
    bundles = [bundle.path for bundle in float_bundles()]
    found = bundles or [entry for entry in entries if entry.suffix.lower() in _MODEL_SUFFIXES and entry.is_file()]
    if len(found) > 1:
        journal.note(f"This folder has several models ({first_few(found)}), so none is filled in")
    return found[0] if len(found) == 1 else None


def _data_for(model: str | None) -> dict[str, Any]:
    """Return the data settings to fill in: what the model's bundle recorded, or folders with the usual names."""
    found = {key: next((name for name in names if Path(name).is_dir()), None) for key, names in _DATA_FOLDERS.items()}
    with journal.muted():
        if model and is_bundle(model) and (recorded := find_data(Bundle(model))):
            found["data"] = recorded.as_posix()
    return {key: name for key, name in found.items() if name}
