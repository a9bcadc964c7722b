"""Brings the manifests of earlier releases up to date as they are read. Nothing else knows what they lacked."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ovdeploy.imports import HUBS
from ovdeploy.tasks.classification import Classification

if TYPE_CHECKING:
    from ovdeploy.bundle.manifest import Manifest

# Stands for the original of a model that is known to come from another, but not from which.
UNKNOWN_ORIGINAL = "unknown"


def migrated(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored manifest with every field that an earlier release left out filled in.

    Fields were added within a format version too, so this goes by what is missing and not by the version.
    """
    manifest = {
        "exits": [],
        "decoder": None,
        "source": {},
        "steps": [],
        "labels": None,
        "original": None,
        # These bundles do not say which settings were stated, so none counts as stated.
        "guessed": ["mean", "std", "channel_order"],
        **stored,
    }
    manifest["signature"] = {"limits": [], "embedding_rows": [], **stored["signature"]}
    if "task_known" not in manifest:
        manifest["task_known"] = bool(manifest["labels"]) or _is_from_library(manifest["source"])
    # Up to 0.3.0, only the steps showed that a model was made from another.
    if not manifest["original"] and any(step["name"] != "export" for step in manifest["steps"]):
        manifest["original"] = UNKNOWN_ORIGINAL
    manifest["steps"] = [_migrated_step(step) for step in manifest["steps"]]
    return manifest


def _migrated_step(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a stored manifest step, with the verdict fields that earlier releases left out filled in.

    Those are `confidence`, `drop_bound`, `float_precision` and `higher_is_better`. A step without a verdict is copied
    unchanged.
    """
    step = dict(stored)
    if "met" not in step:
        return step
    if "confidence" not in step:
        # Up to 0.3.0, the measured drop alone decided unless a confidence was given.
        confidence = (step.get("budget") or {}).get("confidence")
        _, highest_drop = step.get("drop_interval") or (None, None)
        step["confidence"] = confidence or 0.5
        step["drop_bound"] = highest_drop if confidence else step.get("drop")
    # Speed-ups used to be against FP32 on every device.
    step.setdefault("float_precision", "FP32")
    if "higher_is_better" not in step:
        step["higher_is_better"] = _higher_was_better(step)
    return step


def _higher_was_better(step: Mapping[str, Any]) -> bool:
    """Work out the direction of a step's metric from the sign of its drop, or else from the metric's name."""
    if all(step.get(name) is not None for name in ("baseline", "achieved", "drop")) and step["drop"]:
        return bool((step["baseline"] - step["achieved"]) * step["drop"] > 0)
    return step.get("metric") not in ("mse", "mae")


def stored_paths(manifest: Manifest, folder: Path) -> dict[str, Any]:
    """Return the paths that a manifest up to 0.3.0 holds, made absolute, as the fields of a `LocalRecord`."""

    def located(path: Any) -> Path | None:
        return Path(os.path.normpath(folder / path)) if path and isinstance(path, str) else None

    last = manifest.steps[-1] if manifest.steps else {}
    checkpoint = manifest.source.get("path")
    started_from = last.get("recipe", {}).get("model") if "history" in last else checkpoint
    return {"data": located(manifest.data), "checkpoint": located(checkpoint), "made_from": located(started_from)}


def task_rests_on_class_names(manifest: Manifest) -> bool:
    """Return whether a manifest up to 0.3.0 may call its model a classifier only because it has class names."""
    is_old = manifest.id is None
    is_from_library = _is_from_library(manifest.source) or manifest.modality.files
    has_other_proof = manifest.probabilities or manifest.exits or is_from_library
    return bool(is_old and manifest.labels and manifest.task == Classification.name and not has_other_proof)


def _is_from_library(source: Mapping[str, Any]) -> bool:
    return str(source.get("architecture")).startswith(HUBS)
