"""Looks through a .pt2 archive for what torch.export.load would run as Python or native code.

That loader unpickles some entries, evaluates size expressions, writes names into generated source, and
opens compiled libraries. An ordinary program needs none of this, so whatever is not plainly data is refused.
"""

from __future__ import annotations

import ast
import io
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ovdeploy.errors import InputError, gist

_NEVER_RUN = ("metadata", "guards_code", "as_string", "as_strings", "torch_version")
_PLAIN_TEXT = re.compile(r"[\w.\-]*")
_OPERATORS = re.compile(
    r"torch\.ops\.\w+\.\w+(\.\w+)?|torch\.sym_\w+|math\.\w+|_operator\.(?!call|\w*getter|method)\w+"
)
_RAW_DATA = re.compile(r"(weight|tensor)_\d+|version|byteorder|archive_\w+|serialization_id|\.\w+")


def find_code(path: Path) -> str | None:
    """Return a description of the first thing in a .pt2 archive that loading could run as code, or None."""
    try:
        with zipfile.ZipFile(path) as archive:
            return next((found for name in archive.namelist() for found in _in_entry(archive, name)), None)
    except (ValueError, zipfile.BadZipFile, RecursionError) as error:
        raise InputError(f"{path} is damaged: {gist(error)}.") from error


def _in_entry(archive: zipfile.ZipFile, name: str) -> Iterator[str]:
    file = name.rpartition("/")[2]
    if "aotinductor" in name:
        yield "a compiled library"
    elif file.endswith(".json"):
        yield from _in_json(json.loads(archive.read(name)), "")
    elif not _RAW_DATA.fullmatch(file) and "/extra/" not in name and (content := archive.read(name)):
        try:
            torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except Exception:
            yield f"pickled objects ({file})"


def _in_json(value: Any, key: str) -> Iterator[str]:
    if key in _NEVER_RUN:
        return
    if (key == "use_pickle" and value) or key in ("default_factory_module", "__enum__"):
        yield "pickled objects"
    elif isinstance(value, dict):
        for name, item in value.items():
            if not _is_arithmetic(name):
                yield from _in_json(name, "")
            yield from _in_json(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _in_json(item, key)
    elif isinstance(value, str):
        if key in ("in_spec", "out_spec", "context") and value.startswith(("[", "{")):
            yield from _in_json(json.loads(value), "")
        elif not _is_harmless(value, key):
            yield f"the text {value[:60]!r}"


def _is_harmless(text: str, key: str) -> bool:
    """Return whether the loader would take `text`, stored under this JSON `key`, as data and not as code."""
    if key == "expr_str":
        return _is_arithmetic(text)
    allowed = _OPERATORS if key == "target" else _PLAIN_TEXT
    return allowed.fullmatch(text) is not None


def _is_arithmetic(text: str) -> bool:
    """Return whether `text` is an expression that only combines numbers and symbols through SymPy's own classes."""
    try:
        nodes = list(ast.walk(ast.parse(text, mode="eval")))
    except SyntaxError:
        return False
    harmless = (ast.Expression, ast.Name, ast.Load, ast.keyword, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop)

    def is_allowed(node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            return isinstance(node.func, ast.Name) and (
                node.func.id[0].isupper() or node.func.id in ("floor", "ceiling")
            )
        if isinstance(node, ast.Constant):
            return bool(_PLAIN_TEXT.fullmatch(str(node.value)))
        return isinstance(node, harmless)

    return all(map(is_allowed, nodes))
