"""Reads `--example`: a .npy, an .npz, a file saved by torch, or the user's own function."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from ovdeploy.data.sources import names_code
from ovdeploy.errors import InputError, gist
from ovdeploy.imports import call_named


def read_example(source: Any) -> Any:
    """Return the example input that `source` names: the contents of a file, or the result of calling
    `file.py:function`.

    A `source` that is neither a string nor a path is returned unchanged.
    """
    if not isinstance(source, str | os.PathLike):
        return source
    if names_code(str(source)):
        return call_named(str(source))
    path = Path(source)
    if path.suffix.lower() not in (".npy", ".npz"):
        from ovdeploy.checkpoints.reading import read_content

        return read_content(path)
    try:
        stored = np.load(path, allow_pickle=False)
        if isinstance(stored, np.ndarray):
            return stored
        with stored:
            arrays = dict(stored)
    except Exception as error:
        raise InputError(f"The example {path} cannot be read: {gist(error)}.") from error
    is_positional = len(arrays) == 1 or all(name.startswith("arr_") for name in arrays)
    return tuple(arrays.values()) if is_positional else arrays
