"""Tells what `optimize` would try on a model beyond INT8, without trying any of it."""

from __future__ import annotations

import contextlib

from ovdeploy import journal
from ovdeploy.errors import InputError
from ovdeploy.transforms.base import Context, Stage
from ovdeploy.transforms.registry import registered


def prospects(context: Context) -> tuple[str, ...]:
    """Return the names, for the user, of the transforms that cut the float model's work and need no training."""
    fitting = []
    for kind in registered():
        if kind.stage > Stage.TORCH and kind.quantization is None:
            with journal.muted(), contextlib.suppress(InputError):
                if kind.applies_to(context.source, context) is None:
                    fitting.append(kind)
    usual = [kind for kind in fitting if not getattr(kind, "is_last_resort", False)]
    if all(getattr(kind, "changes_input", False) for kind in usual):
        usual = fitting
    return tuple(
        (getattr(kind, "plural", "") or kind.name)
        + (" (with --allow-resize)" if getattr(kind, "changes_input", False) else "")
        for kind in usual
    )
