"""Keeps Python's cycle collector off the million objects that torch and NNCF make on import.

Walking them again and again, and once more at exit, takes a fifth of a short command. This changes the whole
process, so only the command line does it.
"""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def sparing_imports() -> Iterator[None]:
    """For the whole life of the process: what is left at the end is never collected."""
    modules = len(sys.modules)

    def age_what_was_imported(phase: str, _: dict[str, int]) -> None:
        nonlocal modules
        if phase == "stop" and len(sys.modules) != modules:
            modules = len(sys.modules)
            # Together these move everything to the oldest generation without a walk. It can still be collected.
            gc.freeze()
            gc.unfreeze()

    gc.callbacks.append(age_what_was_imported)
    try:
        yield
    finally:
        gc.callbacks.remove(age_what_was_imported)
        gc.freeze()
