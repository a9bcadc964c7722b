"""Imports NNCF, if allowed without the frameworks that calibrating an OpenVINO graph never uses."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from ovdeploy import journal

_hidden: tuple[str, ...] = ()


def skip_other_frameworks() -> None:
    """Saves seconds, but leaves NNCF unable to handle torch or ONNX models: only for a process of our own."""
    global _hidden
    _hidden = ("torch", "onnx")


@contextlib.contextmanager
def using_nncf() -> Iterator[Any]:
    """NNCF, quiet. It looks for each framework again on every call, so they stay hidden throughout."""
    absent = [] if "torch" in sys.modules else [name for name in _hidden if name not in sys.modules]
    # None in sys.modules is Python's way to make an import fail.
    sys.modules.update(dict.fromkeys(absent))  # type: ignore[arg-type]
    try:
        with journal.quiet():
            import nncf
        # Its logger exists only now.
        with journal.quiet():
            yield nncf
    finally:
        for name in absent:
            del sys.modules[name]
