"""Where ovdeploy keeps what may be deleted at any time, such as logs."""

from __future__ import annotations

import os
import sys
from pathlib import Path


def cache_folder() -> Path:
    if chosen := os.environ.get("OVDEPLOY_CACHE_DIR"):
        return Path(chosen)
    usual = {"win32": "~/AppData/Local", "darwin": "~/Library/Caches"}.get(sys.platform, "~/.cache")
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME") or usual
    return Path(base).expanduser() / "ovdeploy"
