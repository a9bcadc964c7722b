"""Runs and times the installed command."""

from __future__ import annotations

import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

COMMAND = str(shutil.which("ovdeploy", path=Path(sys.executable).parent))


def timed(arguments: list[Any], limit: float | None = None) -> tuple[float, str | None]:
    """The wall time from start to exit, and what was printed; None if it was stopped at `limit`."""
    started = time.perf_counter()
    try:
        finished = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, timeout=limit)
    except subprocess.TimeoutExpired:
        return time.perf_counter() - started, None
    if finished.returncode not in (0, 3, 4):
        raise SystemExit(finished.stderr)
    return time.perf_counter() - started, finished.stdout
