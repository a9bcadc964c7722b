"""Brings what an earlier release stored in a study up to date as it is read. The journal itself is not rewritten."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ovdeploy.checkpoints.file_names import without_file_names


def migrated_identity(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the model, data and settings that a study's results hold for, in the form that is stored today."""
    # Up to 0.3.0 the names of files were stored themselves.
    identity = without_file_names(stored)
    # Null then stood for the default. No held-out test is stored, so such a study suits any confidence.
    if identity.get("confidence") is None:
        identity.pop("confidence", None)
    return identity


def migrated_record(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a candidate's record with every field that an earlier release left out filled in."""
    # Version 1 had no reductions, so each of its candidates does all of the work.
    return {"work": 1.0, **stored}
