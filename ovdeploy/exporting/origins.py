"""The way back from a bundle to the torch model that it was exported from."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle, file_hash
from ovdeploy.checkpoints.factory_arguments import storable
from ovdeploy.errors import InputError
from ovdeploy.exporting.options import ModelOptions
from ovdeploy.imports import HUBS
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.embedding import EMBEDDING, Embedding


@dataclass(frozen=True)
class Origin:
    """A checkpoint or a hub name, and the options that it was loaded with."""

    model: Path | str
    options: ModelOptions


def origin_of(bundle: Bundle, purpose: str) -> Origin | None:
    """None where the bundle records none. `purpose` is what needs it, and begins a sentence."""
    recorded = bundle.manifest.source
    architecture = recorded.get("architecture")
    if not architecture:
        return None
    options: ModelOptions = {"key": recorded.get("key"), "arch_args": storable(recorded.get("arguments") or {})}
    # An encoder is loaded with or without pooling, as it was exported.
    options["task"] = Embedding.name if bundle.signature.outputs[-1].name == EMBEDDING else Task.name
    if not recorded.get("path"):
        return Origin(architecture, options) if architecture.startswith(HUBS) else None
    # Only a library's own name is taken from a manifest. The user must name any other code again.
    if architecture.startswith(("timm:", "torchvision:")) and architecture.count(":") == 1:
        options["arch"] = architecture
    return Origin(_checkpoint_of(bundle, purpose), options)


def _checkpoint_of(bundle: Bundle, purpose: str) -> Path:
    recorded = bundle.manifest.source
    path = Path(os.path.normpath(bundle.path.resolve() / recorded["path"]))
    if not path.exists():
        raise InputError(f"{purpose} needs the checkpoint of {bundle}, which is no longer at {path}. Name it as MODEL.")
    if path.is_file() and file_hash(path) != recorded.get("sha256"):
        raise InputError(
            f"{path} has changed since {bundle} was exported from it. Export it again, or name it as MODEL."
        )
    journal.note(f"Using the checkpoint that {bundle} recorded: {path}")
    return path
