"""`export`: a model in, a verified bundle out."""

from __future__ import annotations

import dataclasses
import os
import time
from pathlib import Path
from typing import Any, Unpack

from ovdeploy import journal
from ovdeploy.bundle.folder import BIN_FILE, XML_FILE, Bundle, StrPath, file_hash
from ovdeploy.bundle.manifest import Manifest, library_versions
from ovdeploy.bundle.publishing import Staging, seal, staging
from ovdeploy.checkpoints.factory_arguments import storable
from ovdeploy.errors import InputError, choose
from ovdeploy.exporting.job import Exported, Job
from ovdeploy.exporting.options import ExportOptions
from ovdeploy.imports import HUBS
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.results import jsonable
from ovdeploy.workflows.defaults import is_data_path, output_for
from ovdeploy.workflows.models import check_options, is_graph


def export(
    model: Any,
    example: Any = None,
    *,
    output: StrPath | None = None,
    data: Any = None,
    format: str = "ir",
    **options: Unpack[ExportOptions],
) -> Bundle:
    """Convert a module, a checkpoint or a hub model to a bundle, and check it against the original.

    `example` is what `forward` takes: a tensor, a tuple of arguments or a dict of keywords. `data` adds
    real samples to the check; a path is also recorded for later verbs. The options are the flags of
    `ovdeploy export`, described in docs/export.md.

    Raises ParityError if the saved model answers differently. Nothing is written unless it succeeds.
    """
    check_options(options, ExportOptions.__annotations__)
    started = time.perf_counter()
    onnx_only = choose("format", format, ("ir", "onnx")) == "onnx"
    destination = output_for(model, ".ov") if output is None else Path(output)
    if destination.suffix.lower() in (".onnx", ".xml"):
        raise InputError(
            f"The output is a folder that holds model{destination.suffix}; name it otherwise than {destination}."
        )
    if is_data_path(data) and not Path(data).exists():
        raise InputError(f"The data {data} does not exist.")
    with staging(destination) as stage, journal.recording() as remarks:
        exported, architecture = _convert(model, Job(example, data, options, stage.new_folder, onnx_only))
        conversion = exported.conversion
        step = {
            "name": "export",
            "route": conversion.attempts[-1].route,
            "parity": conversion.parity,
            "attempts": conversion.attempts,
            "seconds": round(time.perf_counter() - started, 2),
            **dataclasses.asdict(remarks),
        }
        manifest = dataclasses.replace(
            _as_saved(exported, options),
            source={"architecture": architecture, **_source_file(model, stage), **_loading(options)},
            data=stage.relative(data) if is_data_path(data) else None,
            versions=library_versions(["openvino", "torch", "onnx"]),
            steps=(jsonable(step),),
        )
        for name, content in exported.files.items():
            (conversion.folder / name).write_bytes(content)
        for name in (XML_FILE, BIN_FILE) if onnx_only else ():
            (conversion.folder / name).unlink(missing_ok=True)
        seal(conversion.folder, manifest)
        return stage.publish(conversion.folder)


def _convert(model: Any, job: Job) -> tuple[Exported, str | None]:
    if is_graph(model):
        from ovdeploy.exporting.from_graph import export_graph

        return export_graph(Path(model), job), None
    is_file = isinstance(model, str | os.PathLike) and not os.fspath(model).startswith(HUBS)
    if is_file and not Path(model).exists():
        # Said before the seconds that importing torch takes.
        raise InputError(f"{model} does not exist.")
    with journal.task("Loading PyTorch"), journal.quiet():
        from ovdeploy.checkpoints.loading import load_model
        from ovdeploy.exporting.from_torch import export_torch
    loaded = load_model(model, job.options)
    return export_torch(loaded, job), loaded.architecture


def _as_saved(exported: Exported, options: ExportOptions) -> Manifest:
    graph = exported.conversion.saved
    preprocessing = exported.manifest.preprocessing
    if options.get("embed_preprocessing") and isinstance(preprocessing, ImagePreprocessing):
        preprocessing = dataclasses.replace(preprocessing, embedded=True, layout="NHWC")
    return dataclasses.replace(
        exported.manifest,
        signature=graph.signature,
        precision=graph.precision,
        probabilities=graph.probabilities,
        preprocessing=preprocessing,
        modules=exported.conversion.modules,
    )


def _loading(options: ExportOptions) -> dict[str, Any]:
    """What the training verbs need in order to load the same model again."""
    known = {"key": options.get("key"), "arguments": storable(options.get("arch_args") or {})}
    return {name: value for name, value in known.items() if value}


def _source_file(model: Any, stage: Staging) -> dict[str, str | None]:
    path = Path(model) if isinstance(model, str | os.PathLike) else getattr(model, "path", None)
    if not isinstance(path, Path) or not path.exists():
        return {}
    return {"path": stage.relative(path), "sha256": file_hash(path) if path.is_file() else None}
