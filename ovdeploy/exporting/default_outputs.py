"""Keeps an output with a default name from replacing the output of another model.

For example, runs/a/best.pth and runs/b/best.pth get the same default name.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ovdeploy.bundle.folder import Bundle, is_bundle
from ovdeploy.bundle.hashes import file_hash
from ovdeploy.bundle.local_record import LocalRecord
from ovdeploy.errors import InputError
from ovdeploy.exporting.origins import is_from_disk
from ovdeploy.exporting.source_files import is_unchanged, path_of
from ovdeploy.imports import HUBS


def require_same_model(model: Any, destination: Path) -> None:
    """Raise InputError if writing to `destination` would replace a bundle or trained weights made from another model.

    A checkpoint that was overwritten at the same path, as by more training, still counts as the same model.
    """
    if is_bundle(destination):
        try:
            existing = Bundle(destination)
        except InputError:
            # Exporting again is how a damaged bundle is mended.
            return
        if not _was_made_from(existing, model):
            raise _taken(destination, LocalRecord.of(existing).made_from or hub_name_behind(existing))
    # Trained weights outlive their bundle.
    weights = destination.with_suffix(".safetensors")
    if weights.is_file() and weights.resolve() not in _places_of(model):
        made_from = LocalRecord.stored_under(file_hash(weights), weights.resolve()).made_from
        if made_from and made_from.resolve() not in _places_of(model):
            raise _taken(weights, made_from)


def checkpoint_behind(model: Any) -> Path | None:
    """Return the path of `model`, or for a bundle that of the checkpoint it was exported from, if that is known."""
    path = path_of(model)
    if path and is_bundle(path):
        return LocalRecord.of(Bundle(path)).checkpoint
    return path


def hub_name_behind(model: Any) -> str | None:
    """Return `model` itself if it is a hub name, such as "timm:resnet18". For a bundle, return the hub name that it was
    made from. Return None if there is no such name.
    """
    if not isinstance(model, str | os.PathLike):
        return None
    if os.fspath(model).startswith(HUBS):
        return os.fspath(model)
    if not is_bundle(model):
        return None
    bundle = Bundle(model)
    architecture = str(bundle.manifest.source.get("architecture"))
    is_from_hub = architecture.startswith(HUBS) and not is_from_disk(bundle)
    return LocalRecord.of(bundle).hub_name or (architecture if is_from_hub else None)


def _was_made_from(existing: Bundle, model: Any) -> bool:
    record = LocalRecord.of(existing)
    source = existing.manifest.source
    path = path_of(model)
    if record.made_from:
        if record.made_from.resolve() in _places_of(model):
            return True
    elif hub_name := hub_name_behind(existing):
        return hub_name == hub_name_behind(model)
    elif record.steps or not is_from_disk(existing):
        # It is from a module in memory, which has no name to tell it by.
        return True
    if path is None:
        return False
    # The model has moved, or the bundle is from another machine.
    if not is_bundle(path):
        return bool(is_unchanged(path, source))
    given = Bundle(path)
    has_same_source = is_from_disk(given) and given.manifest.source == source
    return has_same_source or existing.manifest.original == given.fingerprint


def _places_of(model: Any) -> set[Path]:
    return {path.resolve() for path in (path_of(model), checkpoint_behind(model)) if path}


def _taken(path: Path, other: Path | str | None) -> InputError:
    return InputError(
        f"{path} was made from {other or 'another model'}, so it is not replaced under this default name. Choose "
        "another output with -o, or give this one to replace it."
    )
