"""Keeps files that may be deleted at any time, such as logs and compiled models, in the user's cache folder."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import re
import sys
import tempfile
import time
from pathlib import Path

# A half-written entry that is older than this was left by a process that died.
_DRAFT_SECONDS = 600


def cache_folder() -> Path:
    """Return ovdeploy's cache folder: OVDEPLOY_CACHE_DIR if that is set, or else the platform's usual place."""
    if chosen := os.environ.get("OVDEPLOY_CACHE_DIR"):
        return Path(chosen)
    usual = {"win32": "~/AppData/Local", "darwin": "~/Library/Caches"}.get(sys.platform, "~/.cache")
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME") or usual
    return Path(base).expanduser() / "ovdeploy"


def entry_name(*facts: object) -> str:
    """Return a hash of `facts`, to be the name of their file in the cache."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:40]


def write_entry(path: Path, *pieces: bytes | memoryview) -> None:
    """Write `pieces` to a cache file atomically, so that other processes never see it half written."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    for abandoned in path.parent.glob(f"{'[0-9a-f]' * 40}.*{path.suffix}.draft"):
        with contextlib.suppress(OSError):
            if time.time() - abandoned.stat().st_mtime > _DRAFT_SECONDS:
                abandoned.unlink()
    handle, draft = tempfile.mkstemp(f"{path.suffix}.draft", f"{path.stem}.", path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.writelines(pieces)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


def entries_in(folder: Path, suffix: str) -> list[tuple[Path, int]]:
    """Return the path and size of each entry in `folder` whose name ends in `suffix`, the most recently used first."""
    ending = re.escape(suffix)
    own_file = re.compile(rf"[0-9a-f]{{40}}({ending}|\.\w+{ending}\.draft)")
    found = []
    for path in folder.glob(f"*{suffix}*"):
        with contextlib.suppress(FileNotFoundError):
            if own_file.fullmatch(path.name):
                found.append((path, path.stat()))
    return [(path, facts.st_size) for path, facts in sorted(found, key=lambda entry: -entry[1].st_mtime_ns)]


def trim(folder: Path, suffix: str, most_bytes: float, most_entries: float = math.inf) -> None:
    """Remove the least recently used entries until the rest are within both limits. The newest always stays."""
    total = 0
    for position, (path, size) in enumerate(entries_in(folder, suffix)):
        total += size
        if position and (total > most_bytes or position >= most_entries):
            path.unlink(missing_ok=True)
