"""Refuses a report's file name before the long work that would fill it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ovdeploy.bundle.folder import StrPath, is_bundle
from ovdeploy.bundle.publishing import staging
from ovdeploy.errors import InputError


def check_destinations(csv: StrPath | None, plot: StrPath | None, data: Any) -> None:
    """`data` is what the verb reads, which a report must not replace."""
    check_destination("--csv", csv, (".csv",), data)
    check_destination("--plot", plot, (".png",), data)


def check_destination(flag: str, destination: StrPath | None, suffixes: Sequence[str], data: Any = None) -> None:
    if destination is None:
        return
    path = Path(destination)
    if path.suffix.lower() not in suffixes:
        raise InputError(
            f"{flag} writes a {' or '.join(suffixes)} file; got '{path}'. Give a name such as report{suffixes[0]}."
        )
    if isinstance(data, str | os.PathLike) and path.exists() and path.resolve().is_relative_to(Path(data).resolve()):
        raise InputError(f"{flag} would replace {path}, which is part of the data. Give another name.")
    if is_bundle(path.parent):
        raise InputError(f"{flag} names a file inside the bundle {path.parent}. Put it beside the bundle.")
    with staging(path, single_file=True):
        pass
