"""Hands freed memory back to the system."""

from __future__ import annotations

import ctypes
import platform

_USES_GLIBC = platform.libc_ver()[0] == "glibc"


def release_memory() -> None:
    """Hand back freed memory. glibc would keep it, so that each step's peak would add to the last one's."""
    if _USES_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
