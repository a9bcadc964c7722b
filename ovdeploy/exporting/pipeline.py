"""A whole export: load, convert, check, and publish the bundle."""

from __future__ import annotations

import dataclasses
import os
import time
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.folder import BIN_FILE, XML_FILE, Bundle, Manifest, file_hash, is_graph, library_versions
from ovdeploy.bundle.publishing import Staging, staging, write_manifest
from ovdeploy.checkpoints.factory_arguments import storable
from ovdeploy.data.sources import is_data_path
from ovdeploy.errors import InputError
from ovdeploy.exporting.job import Exported, Job
from ovdeploy.exporting.options import ExportOptions
from ovdeploy.imports import HUBS
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.results import jsonable


def export_bundle(
    model: Any,
    destination: Path,
    options: ExportOptions,
    example: Any = None,
    data: Any = None,
    *,
    onnx_only: bool = False,
) -> Bundle:
    started = time.perf_counter()
    if is_data_path(data) and not Path(data).exists():
        raise InputError(f"The data {data} does not exist.")
    with staging(destination) as stage, journal.recording() as messages:
        with journal.quiet_native(stage.root):
            exported, architecture = _convert(model, Job(example, data, options, stage.new_folder, onnx_only))
        conversion = exported.conversion
        step = {
            "name": "export",
            "route": conversion.attempts[-1].route,
            "parity": conversion.parity,
            "attempts": conversion.attempts,
            "seconds": round(time.perf_counter() - started, 2),
            **dataclasses.asdict(messages),
        }
        manifest = dataclasses.replace(
            _as_saved(exported, options),
            source={"architecture": architecture, **_source_file(model, stage), **_loading(options)},
            data=stage.relative(data) if is_data_path(data) else None,
            versions=library_versions(["openvino", "torch", "onnx"]),
            steps=(jsonable(step),),
        )
        for name in manifest.modality.files:
            (conversion.folder / name).write_bytes(exported.files[name])
        for name in (XML_FILE, BIN_FILE) if onnx_only else ():
            (conversion.folder / name).unlink(missing_ok=True)
        bundle = write_manifest(conversion.folder, manifest)
        if (thresholds := options.get("exit_thresholds")) is not None:
            write_manifest(conversion.folder, bundle.with_exits(thresholds).manifest)
        return stage.publish(conversion.folder)


def _convert(model: Any, job: Job) -> tuple[Exported, str | None]:
    if is_graph(model):
        from ovdeploy.exporting.from_graph import export_graph

        return export_graph(Path(model), job), None
    is_file = isinstance(model, str | os.PathLike) and not os.fspath(model).startswith(HUBS)
    if is_file and not Path(model).exists():
        # Said before the seconds that importing torch takes.
        raise InputError(f"{model} does not exist.")
    with journal.progress("Loading PyTorch"), journal.quiet():
        from ovdeploy.checkpoints.loading import load_model
        from ovdeploy.exporting.from_torch import export_torch
    loaded = load_model(model, job.options)
    return export_torch(loaded, job), loaded.architecture


def _as_saved(exported: Exported, options: ExportOptions) -> Manifest:
    graph = exported.conversion.saved
    preprocessing = exported.manifest.preprocessing
    if options.get("embed_preprocessing") and isinstance(preprocessing, ImagePreprocessing):
        preprocessing = dataclasses.replace(preprocessing, embedded=True, layout="NHWC")
    # Class names speak for classes that exclude each other, unless each score has a sigmoid of its own.
    has_classes = graph.task_known or (
        bool(exported.manifest.labels) and not (graph.probabilities and graph.signature.outputs[0].shape[1:2] != (1,))
    )
    return dataclasses.replace(
        exported.manifest,
        task_known=exported.manifest.task_known or has_classes,
        signature=graph.signature,
        precision=graph.precision,
        full_range_weights=graph.full_range_weights,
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
