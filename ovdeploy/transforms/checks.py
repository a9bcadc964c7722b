"""The checks that the settings of several transforms share."""

from __future__ import annotations

from ovdeploy.errors import InputError


def share_below_one(flag: str, value: float) -> float:
    """Return `value` if it is below 1, and raise InputError otherwise."""
    if value >= 1:
        raise InputError(f"'{flag.removeprefix('--')}' is a share below 1; got {value}.")
    return value
