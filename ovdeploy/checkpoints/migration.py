"""Brings the header of a checkpoint that an earlier release wrote up to date as it is read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ovdeploy.bundle.migration import UNKNOWN_ORIGINAL
from ovdeploy.checkpoints.file_names import without_file_names

# The fields of `inputs` that some release did not write, with the values that their absence meant.
_LATER_INPUTS: Mapping[str, Any] = {
    "labels": None,
    "label_ids": None,
    "task": None,
    "outputs": None,
    "input_names": None,
    "output_range": None,
    "original": None,
    "similarity": None,
    "decoder": None,
    "files": {},
    # Up to 0.3.0 the example was a real batch.
    "example_is_made_up": False,
}


def migrated(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored header with every field that an earlier release left out filled in."""
    header = {"extra_state": {}, **stored}
    header["inputs"] = {**_LATER_INPUTS, **stored["inputs"]}
    # Up to 0.3.0 a checkpoint told only which verb had written it, and not from which model.
    if "verb" in header["recipe"] and not header["inputs"]["original"]:
        header["inputs"]["original"] = UNKNOWN_ORIGINAL
    # Those releases also stored the names of files themselves.
    header["recipe"] = without_file_names(header["recipe"])
    return header
