"""Gives every verb a bundle, exporting first where it was handed something else."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle, is_bundle
from ovdeploy.bundle.work_folders import scratch_folder
from ovdeploy.data.options import DataOptions
from ovdeploy.errors import InputError, nearest
from ovdeploy.exporting.options import ExportOptions
from ovdeploy.tasks.base import choose_task
from ovdeploy.workflows.defaults import only_float_bundle


class ModelOptions(ExportOptions, total=False):
    example: Any


def check_options(options: Mapping[str, Any], known: Mapping[str, Any] = ModelOptions.__annotations__) -> None:
    for name in options.keys() - known.keys():
        raise TypeError(f"Unexpected keyword argument '{name}'.{nearest(name, known)}")


def is_graph(model: Any) -> bool:
    """Whether OpenVINO can open `model` as it is."""
    if not isinstance(model, str | os.PathLike):
        return False
    return is_bundle(model) or Path(model).suffix.lower() in (".xml", ".onnx", ".ov")


@contextlib.contextmanager
def as_bundle(model: Any, options: ModelOptions) -> Iterator[Bundle]:
    check_options(options)
    model = only_float_bundle() if model is None else model
    switches = {"postprocess": True}
    given = (name for name, value in options.items() if value is not None and value is not switches.get(name, False))
    for_export = [name for name in given if name not in (*DataOptions.__annotations__, "task")]
    if is_graph(model) and not for_export:
        bundle = Bundle(model)
        if options.get("task") or not bundle.is_folder:
            bundle = bundle.with_task(choose_task(bundle.signature, options.get("task")))
        yield bundle
        return
    if is_graph(model) and is_bundle(model):
        flag = "--" + for_export[0].replace("_", "-")
        raise InputError(f"{flag} is an option of export, and {model} is exported already. Export again with it.")
    from ovdeploy.workflows.export import export

    with scratch_folder() as folder:
        journal.note(f"Exporting {display_name(model)} first")
        yield export(model, output=folder / "model.ov", **options)


def display_name(model: Any) -> str:
    return str(model) if isinstance(model, str | os.PathLike) else type(model).__name__
