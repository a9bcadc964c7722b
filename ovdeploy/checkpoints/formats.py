"""Tells a model file's format from its content, whatever its extension."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Literal

from ovdeploy.errors import InputError, reject_lfs_pointer

Format = Literal["pickle", "safetensors", "torchscript", "pt2"]
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model"


def detect_format(path: Path) -> Format:
    """Return the format of a torch model's file. Raise InputError if it is missing, empty, cut short or a folder."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if any(path.glob(f"{ADAPTER_WEIGHTS}.*")):
        raise InputError(
            f"{path} holds a LoRA or other PEFT adapter, but not its {ADAPTER_CONFIG}. Copy the whole folder."
        )
    if path.is_dir():
        raise InputError(
            f"{path} is a folder, but not a bundle (no manifest.json) or a Hugging Face model (no config.json)."
        )
    reject_lfs_pointer(path)
    with path.open("rb") as file:
        start = file.read(16)
    if not start:
        raise InputError(f"{path} is empty (0 bytes). Save or copy it again.")
    if start[8:9] == b"{" and not any(start[4:8]):
        return "safetensors"
    if not start.startswith(b"PK"):
        return "pickle"
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.partition("/")[2] for name in archive.namelist()} | set(archive.namelist())
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is cut short or damaged: its zip index is missing. Copy it again.") from error
    if names & {"archive_format", "serialized_exported_program.json"}:
        return "pt2"
    return "torchscript" if "constants.pkl" in names else "pickle"
