"""Imports what is needed only on request: the packages of optional extras, and code that the user names."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ovdeploy.errors import InputError, gist, nearest

# How the name of a library's model begins.
HUBS = ("timm:", "torchvision:", "hf:")


def is_slim_wheel() -> bool:
    """Return whether this is the ovdeploy-runtime wheel, which can run bundles but not make them."""
    return importlib.util.find_spec("ovdeploy.api") is None


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional package, or raise InputError saying that `purpose` needs `extra` and how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").split(".")[0] != module.split(".")[0]:
            raise
        project = "./slim" if is_slim_wheel() else "."
        raise InputError(
            f'{purpose} needs the {extra} extra: run pip install "{project}[{extra}]" in the ovdeploy checkout.'
        ) from error


def refuse_missing_package(error: BaseException, purpose: str) -> None:
    """Raise InputError with the line that installs a package, if another library's `error` came from its absence.

    `purpose` says what needs the package.
    """
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ImportError):
            # A library that checks for the package itself sets no name, but knows what the package is called.
            told = re.search(r"(?:pip install|need to install|requires the) ([A-Za-z][\w-]*)", str(cause))
            missing = told[1].lower() if told else cause.name if isinstance(cause, ModuleNotFoundError) else None
            if missing:
                package = missing.partition(".")[0]
                raise InputError(f"{purpose} needs the package {package}. Run: pip install {package}") from error
        cause = cause.__cause__ or cause.__context__


def import_named(spec: str) -> Any:
    """Import and return the object that `spec` names, as `path/file.py:name` or `package.module:name`."""
    where, _, name = spec.rpartition(":")
    if not where or not name or spec.endswith(".py"):
        raise InputError(f"'{spec}' names no code: write path/file.py:name or package.module:name.")
    if where.endswith(".py") and not Path(where).is_file():
        raise InputError(f"{where} does not exist; '{spec}' needs it.")
    try:
        found: Any = _import_file(Path(where).resolve()) if where.endswith(".py") else _import_module(where)
    except SystemExit as error:
        raise InputError(f"Importing {where} made it exit. Put its script under: if __name__ == '__main__'.") from error
    except Exception as error:
        raise InputError(f"Importing {where} failed with {type(error).__name__}: {gist(error)}.") from error
    for part in name.split("."):
        if not hasattr(found, part):
            raise InputError(f"{where} defines no '{name}'.{nearest(part, dir(found))}")
        found = getattr(found, part)
    return found


def call_named(spec: str) -> Any:
    """Import the user's function that `spec` names, call it without arguments, and return its result."""
    function = import_named(spec)
    try:
        return function()
    except Exception as error:
        raise InputError(f"Calling {spec}() failed with {type(error).__name__}: {gist(error)}.") from error


@contextlib.contextmanager
def searching(folder: Path) -> Iterator[None]:
    """Put `folder` first on `sys.path` inside the block, so that imports find the modules in it."""
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _import_module(name: str) -> ModuleType:
    with searching(Path.cwd()):
        return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    # Two files called model.py must not take each other's place in sys.modules.
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    with searching(Path.cwd()), searching(path.parent):
        spec.loader.exec_module(module)
    return module
