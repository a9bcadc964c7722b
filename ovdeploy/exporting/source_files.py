"""Hashes the files that a model was exported from, to tell later whether they are still the same."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ovdeploy.bundle.folder import Bundle, is_bundle, is_graph
from ovdeploy.bundle.hashes import file_hash
from ovdeploy.imports import HUBS

# What makes the model in a Hugging Face folder. Logs, results and a trainer's checkpoints there do not.
_IN_A_FOLDER = (
    *("model.safetensors", "model-*-of-*.safetensors", "pytorch_model*.bin", "adapter_model.*"),
    *("config.json", "adapter_config.json", "modules.json", "preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "vocab.*"),
)
# The same in the folder of an IR or of a SavedModel.
_OF_A_GRAPH = ("*.xml", "*.bin", "saved_model.pb", "variables/*")
_SENTENCE_MODULES = "[0-9]*_*"


def path_of(model: Any) -> Path | None:
    """Return the absolute path of a model's file or folder.

    Return None for a hub name, a module in memory, or a path that does not exist.
    """
    if isinstance(model, str | os.PathLike):
        path = None if os.fspath(model).startswith(HUBS) else Path(model)
    else:
        path = getattr(model, "path", None)
    # Not resolved: a link such as latest.pth stands for whatever it leads to later.
    return Path(os.path.abspath(path)) if isinstance(path, Path) and path.exists() else None  # noqa: PTH100


def hashes_of(path: Path) -> dict[str, str]:
    """Return a model's hashes: `sha256` of its file, and `files_sha256` of its folder or its separate weights."""
    hashes = {"sha256": file_hash(path)} if path.is_file() else {}
    parts = _parts_of(path)
    if parts:
        hashes["files_sha256"] = hashlib.sha256(" ".join(map(file_hash, parts)).encode()).hexdigest()
    return hashes


def is_unchanged(path: Path, source: Mapping[str, Any]) -> bool | None:
    """Return whether `path` still has the hashes in a manifest's `source`, or None if that holds no hash."""
    recorded = {name: source[name] for name in ("sha256", "files_sha256") if source.get(name)}
    return recorded.items() <= hashes_of(path).items() if recorded else None


def _parts_of(path: Path) -> list[Path]:
    if path.is_dir() and is_graph(path):
        files = Bundle(path).model_files() if is_bundle(path) else _matching(path, _OF_A_GRAPH)
    elif path.is_dir():
        folders = [path, *sorted(path.glob(_SENTENCE_MODULES))]
        files = [file for folder in folders for file in _matching(folder, _IN_A_FOLDER)]
    elif path.suffix.lower() == ".xml":
        files = [path.with_suffix(".bin")]
    elif path.suffix.lower() == ".pdmodel":
        files = [path.with_suffix(".pdiparams")]
    elif path.suffix.lower() == ".onnx":
        files = _external_weights(path)
    else:
        files = []
    return [file for file in files if file.is_file()]


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [file for pattern in patterns for file in sorted(folder.glob(pattern))]


def _external_weights(path: Path) -> list[Path]:
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    try:
        tensors = onnx.load(path, load_external_data=False).graph.initializer
    except DecodeError:
        # Its own hash shows that it has changed.
        return []
    names = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return [path.parent / name for name in sorted(names)]
