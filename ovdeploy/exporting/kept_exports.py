"""Reuses the export that an earlier run made of the same model for its own work.

That is done only for the models of torchvision, timm and transformers, whose code a version identifies. What the user's
own code computes may depend on anything, so it is exported every time.
"""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ovdeploy import journal, reuse
from ovdeploy.bundle.manifest import MANIFEST_FILE, Manifest, library_versions
from ovdeploy.exporting.options import ExportOptions
from ovdeploy.imports import HUBS

if TYPE_CHECKING:
    from ovdeploy.checkpoints.model import TorchModel

_LIBRARIES = frozenset({"torch", "torchvision", "timm", "transformers", "ovdeploy"})
_OWN_CODE = ("checkpoints", "exporting", "graph", "modalities", "tasks", "bundle")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def export_key(named: Any, model: TorchModel, options: ExportOptions, hashes: Mapping[str, str]) -> bytes | None:
    """Return the key of a loaded model's export, or None if something that shapes the export has no known content.

    `named` is the model as the user gave it, and `hashes` are those of its files.
    """
    libraries = {type(part).__module__.partition(".")[0] for part in model.module.modules()}
    if not reuse.size_limit() or not isinstance(named, str | os.PathLike) or not libraries <= _LIBRARIES:
        return None
    runs_own_code = not (options.get("arch") or HUBS[0]).startswith(HUBS) or ":" in str(options.get("decoder"))
    if runs_own_code or options.get("trust_pickle"):
        return None
    labels = options.get("labels")
    is_file = isinstance(labels, str | os.PathLike) and os.path.isfile(labels)  # noqa: PTH113
    facts = (
        library_versions(sorted({"torch", "onnx", "onnxscript"} | (libraries - {"ovdeploy"}))),
        reuse.code_of(*_OWN_CODE),
        {**options, "labels": (str(labels), Path(str(labels)).read_bytes()) if is_file else labels},
        hashes,
        model.architecture,
        model.arguments,
    )
    try:
        return reuse.content_key("export", facts, _with_arrays(vars(model.metadata)), _module_content(model))
    except TypeError as error:
        journal.log.info("The export is not kept: %s", error)
        return None


def _module_content(model: TorchModel) -> Iterator[object]:
    """Yield each module's class, settings and tensors. A hub's weights and config can change under the same name."""
    for name, part in model.module.named_modules():
        public = {key: value for key, value in vars(part).items() if not key.startswith("_")}
        yield name, type(part).__qualname__, {key: _described(value) for key, value in public.items()}
        yield _with_arrays(dict([*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]))
    for name, tower in model.towers.items():
        yield name, _with_arrays(vars(tower.metadata))
        yield from _module_content(tower)


def _described(value: Any) -> object:
    """Return a module's attribute as a fact: a set as it is, since its order varies, and the rest as text."""
    return value if isinstance(value, set | frozenset) else _ADDRESS.sub("", repr(value))


def _with_arrays(value: Any) -> Any:
    """Return `value` with the torch tensors in it as arrays."""
    if isinstance(value, sys.modules["torch"].Tensor):
        return value.detach().numpy()
    if isinstance(value, Mapping):
        return {name: _with_arrays(part) for name, part in value.items()}
    return [_with_arrays(part) for part in value] if isinstance(value, list | tuple) else value


def keep_export(key: bytes, folder: Path, manifest: Manifest) -> None:
    """Keep the files of a finished export, and its manifest with the messages that the export gave."""
    reuse.keep_files(key, [file for file in folder.iterdir() if file.name != MANIFEST_FILE], manifest.to_text())


def restore_export(key: bytes, folder: Path) -> Manifest | None:
    """Write a kept export's files into `folder`, repeat its messages, and return its manifest; None if none is kept."""
    manifest = reuse.restore_files(key, folder)
    if manifest is None:
        return None
    (folder / MANIFEST_FILE).write_text(manifest, encoding="utf-8")
    journal.note("Reusing the export of an earlier run")
    (step,) = json.loads((folder / MANIFEST_FILE).read_bytes())["steps"]
    for guess in step["assumptions"]:
        journal.assume(guess)
    for warning in step["warnings"]:
        journal.warn(warning)
    return Manifest.read(folder / MANIFEST_FILE)
