"""Keeps each thing that the scoreboard builds with a key of what it was built from, so that nothing stale is reused."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import json
import shutil
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any


def key_of(*facts: Any) -> str:
    """Return a hash of some JSON data, in which a path stands for its file's content."""
    text = json.dumps(facts, sort_keys=True, default=lambda path: hashlib.sha256(path.read_bytes()).hexdigest())
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def key_of_source(packages: Iterable[Path]) -> str:
    """Return a hash of the packages' Python files, which sees uncommitted changes too."""
    return key_of([{str(file.relative_to(root)): file for file in root.rglob("*.py")} for root in packages])


def product_key() -> str:
    """Return a hash of the ovdeploy that the command would run now."""
    specs = map(importlib.util.find_spec, ("ovdeploy", "ovdeploy_cli"))
    return key_of_source(Path(spec.origin).parent for spec in specs)


@functools.cache
def library_versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in ("openvino", "nncf", "torch")}


def stored(file: Path, key: str) -> Any:
    """Return the value that `file` holds for `key`, or None if it holds none."""
    content = json.loads(file.read_bytes()) if file.exists() else {}
    return content["value"] if content.get("key") == key else None


def kept(file: Path, key: str, make: Callable[[], Any], *, again: bool = False) -> Any:
    """Return the value that `file` holds for `key`. Without one, or with `again`, make it and store it first."""
    if again or stored(file, key) is None:
        # Were `make` to stop halfway, the old record would vouch for files that it had begun to replace.
        file.unlink(missing_ok=True)
        file.parent.mkdir(parents=True, exist_ok=True)
        text = json.dumps({"key": key, "value": make()})
        draft = file.with_suffix(".draft")
        draft.write_text(text, encoding="utf-8")
        draft.replace(file)
    return stored(file, key)


def write_files(folder: Path, files: Mapping[str, str | Path]) -> int:
    """Replace `folder` by one with these texts and copies of these files, and return their number."""
    shutil.rmtree(folder, ignore_errors=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.read_bytes() if isinstance(content, Path) else content.encode())
    return len(files)
