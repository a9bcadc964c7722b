"""Refuses a report's file name before the long work that would fill it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ovdeploy.bundle.folder import StrPath, is_bundle
from ovdeploy.bundle.publishing import staging
from ovdeploy.errors import InputError


def check_destinations(csv: StrPath | None, plot: StrPath | None, data: Any) -> None:
    """`data` is what the verb reads, which a report must not replace."""
    for flag, suffix, destination in (("--csv", ".csv", csv), ("--plot", ".png", plot)):
        if destination is None:
            continue
        path = Path(destination)
        if path.suffix.lower() != suffix:
            raise InputError(f"{flag} writes a {suffix} file; got '{path}'. Give a name such as report{suffix}.")
        if (
            isinstance(data, str | os.PathLike)
            and path.exists()
            and path.resolve().is_relative_to(Path(data).resolve())
        ):
            raise InputError(f"{flag} would replace {path}, which is part of the data. Give another name.")
        if is_bundle(path.parent):
            raise InputError(f"{flag} names a file inside the bundle {path.parent}. Put it beside the bundle.")
        with staging(path, single_file=True):
            pass
