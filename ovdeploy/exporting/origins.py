"""Finds the checkpoint that a bundle was exported from, and tells whether it has changed since."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle, is_bundle
from ovdeploy.bundle.local_record import LocalRecord
from ovdeploy.checkpoints.factory_arguments import storable
from ovdeploy.errors import InputError
from ovdeploy.exporting.options import ModelOptions
from ovdeploy.exporting.source_files import is_unchanged
from ovdeploy.imports import HUBS
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.embedding import EMBEDDING, Embedding

MODEL_SUFFIXES = re.compile(r"(\.(pth|pt|pt2|th|ckpt|tar|bin|pkl|safetensors|jit|ts|onnx|xml|ov))+$", re.IGNORECASE)


@dataclass(frozen=True)
class Origin:
    """A checkpoint or a hub name, and the options that it was loaded with."""

    model: Path | str
    options: ModelOptions


def origin_of(bundle: Bundle, purpose: str) -> Origin | None:
    """Return the checkpoint or hub name, with its loading options, from which a bundle's torch model can be loaded
    again.

    Return None if the bundle came from neither. Raise InputError if the checkpoint has changed or cannot be found.
    `purpose` names what needs the model, for the message "<purpose> needs the checkpoint of ...".
    """
    recorded = bundle.manifest.source
    architecture = recorded.get("architecture")
    if not architecture:
        return None
    options: ModelOptions = {"key": recorded.get("key"), "arch_args": storable(recorded.get("arguments") or {})}
    # An encoder is loaded with or without pooling, as it was exported.
    options["task"] = Embedding.name if bundle.signature.outputs[-1].name == EMBEDDING else Task.name
    if not is_from_disk(bundle):
        return Origin(architecture, options) if architecture.startswith(HUBS) else None
    # Only a library's own name is taken from a manifest. The user must name any other code again.
    if architecture.startswith(("timm:", "torchvision:")) and architecture.count(":") == 1:
        options["arch"] = architecture
    return Origin(_checkpoint_of(bundle, purpose), options)


def is_from_disk(bundle: Bundle) -> bool:
    """Return whether the bundle's weights came from a file or a folder, and not from a hub or a module in memory."""
    has_hash = any(bundle.manifest.source.get(name) for name in ("sha256", "files_sha256"))
    return has_hash or LocalRecord.of(bundle).checkpoint is not None


def changed_checkpoint(bundle: Bundle) -> Path | None:
    """Return the bundle's checkpoint if it now holds other weights, as after more training; otherwise None."""
    places = _possible_checkpoints(bundle)
    if places and all(is_unchanged(place, bundle.manifest.source) is False for place in places):
        return places[0]
    record = LocalRecord.of(bundle)
    # A pruned or trained bundle has weights of its own, which are as old as those that they came from.
    started_from = record.made_from
    if started_from and started_from.exists() and is_unchanged(started_from, record.made_from_hashes) is False:
        return started_from
    return None


def require_current(bundle: Bundle) -> None:
    """Raise InputError if the bundle's checkpoint has changed since the bundle was made from it."""
    changed = changed_checkpoint(bundle)
    if changed:
        raise InputError(
            f"{changed} has changed since {bundle} was made from it, so the bundle has the old weights. Make it "
            f"again, or name a model: {changed} for the new weights, {bundle} for the old."
        )


def _possible_checkpoints(bundle: Bundle) -> list[Path]:
    """Return where the bundle's checkpoint may be: its recorded path, or else the files of the same name beside it."""
    if not is_from_disk(bundle):
        return []
    if recorded := LocalRecord.of(bundle).checkpoint:
        return [recorded] if recorded.exists() else []
    here = Path(bundle).resolve()
    stem = MODEL_SUFFIXES.sub("", here.name)
    namesakes = [path for path in sorted(here.parent.iterdir()) if MODEL_SUFFIXES.sub("", path.name) == stem]
    return [path for path in namesakes if not is_bundle(path)]


def _checkpoint_of(bundle: Bundle, purpose: str) -> Path:
    places = _possible_checkpoints(bundle)
    for path in places:
        if is_unchanged(path, bundle.manifest.source) is not False:
            journal.note(f"Using the checkpoint that {bundle} recorded: {path}")
            return path
    if places:
        raise InputError(
            f"{places[0]} has changed since {bundle} was exported from it. Export it again, or name it as MODEL."
        )
    recorded = LocalRecord.of(bundle).checkpoint
    where = f"which is no longer at {recorded}" if recorded else "and this machine has no record of where that is"
    raise InputError(f"{purpose} needs the checkpoint of {bundle}, {where}. Name it as MODEL.")
