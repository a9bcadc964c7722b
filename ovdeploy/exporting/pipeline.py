"""Runs a whole export: loads the model, converts it, checks it, and publishes the bundle."""

from __future__ import annotations

import dataclasses
import os
import time
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle, is_bundle, is_graph
from ovdeploy.bundle.local_record import LocalRecord
from ovdeploy.bundle.manifest import BIN_FILE, XML_FILE, Manifest, library_versions
from ovdeploy.bundle.originals import original_mark
from ovdeploy.bundle.publishing import publish_bundle, staging, write_manifest
from ovdeploy.checkpoints.factory_arguments import storable
from ovdeploy.data.sources import is_data_path
from ovdeploy.errors import InputError
from ovdeploy.evaluation.layout_guesses import check_guessed_target, check_learned_classes
from ovdeploy.exporting.default_outputs import hub_name_behind, require_same_model
from ovdeploy.exporting.job import Exported, Job
from ovdeploy.exporting.labelled_check import check_against_labels
from ovdeploy.exporting.options import ExportOptions
from ovdeploy.exporting.source_files import hashes_of, path_of
from ovdeploy.imports import HUBS
from ovdeploy.modalities.base import image_steps_of
from ovdeploy.results import jsonable


def export_bundle(
    model: Any,
    destination: Path,
    options: ExportOptions,
    example: Any = None,
    data: Any = None,
    *,
    onnx_only: bool = False,
    is_default_name: bool = False,
) -> Bundle:
    """Convert `model`, check that its outputs stay the same, write it as a bundle at `destination`, and return that.

    `onnx_only` writes an ONNX file and no IR. `is_default_name` says that the user did not choose `destination`;
    InputError is then raised if a bundle there was made from another model.
    """
    started = time.perf_counter()
    if is_data_path(data) and not Path(data).exists():
        raise InputError(f"The data {data} does not exist.")
    if is_default_name:
        require_same_model(model, destination)
    checkpoint = path_of(model)
    # Taken first: a checkpoint that is saved again during the export must count as changed.
    hashes = hashes_of(checkpoint) if checkpoint else {}
    with staging(destination) as stage, journal.recording() as messages:
        with journal.quiet_native(stage.root):
            exported, architecture, original = _convert(model, Job(example, data, options, stage.new_folder, onnx_only))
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
            source={"architecture": architecture, **hashes, **_loading(options)},
            original=original,
            versions=library_versions(["openvino", "torch", "onnx"]),
            steps=(jsonable(step),),
        )
        for name in manifest.modality.files:
            (conversion.folder / name).write_bytes(exported.files[name])
        if onnx_only:
            for name in (XML_FILE, BIN_FILE):
                (conversion.folder / name).unlink(missing_ok=True)
        if data is not None:
            _check_guesses(write_manifest(conversion.folder, manifest), data, options, onnx_only=onnx_only)
        data_path = Path(data).resolve() if is_data_path(data) else None
        record = LocalRecord(data_path, checkpoint, made_from=checkpoint, hub_name=hub_name_behind(model))
        thresholds = options.get("exit_thresholds")
        if thresholds is not None:
            with_exits = write_manifest(conversion.folder, manifest).with_exits(thresholds)
            manifest = dataclasses.replace(with_exits.manifest, steps=manifest.steps)
        if is_default_name:
            # Another run may have taken the name since this one began.
            require_same_model(model, destination)
        return publish_bundle(stage, conversion.folder, manifest, record)


def _check_guesses(bundle: Bundle, data: Any, options: ExportOptions, *, onnx_only: bool) -> None:
    """Test the preprocessing, target and classes that the export guessed, and raise an error if the data contradicts
    them.
    """
    if bundle.manifest.guessed:
        check_against_labels(bundle, data, options)
    if not onnx_only:
        check_guessed_target(bundle, data, options)
        if not options.get("labels"):
            check_learned_classes(bundle, data, options)


def _convert(model: Any, job: Job) -> tuple[Exported, str | None, str | None]:
    """Convert a graph or a torch model. Return the export, the architecture's name, and the original's fingerprint.

    The fingerprint is None unless a verb pruned or trained the model from another one.
    """
    if is_graph(model):
        from ovdeploy.exporting.from_graph import export_graph

        exported = export_graph(Path(model), job)
        folder = Path(model) if is_bundle(model) else Path(model).parent
        return exported, None, original_mark(Bundle(folder)) if is_bundle(folder) else None
    is_file = isinstance(model, str | os.PathLike) and not os.fspath(model).startswith(HUBS)
    if is_file and not Path(model).exists():
        # Said before the seconds that importing torch takes.
        raise InputError(f"{model} does not exist.")
    with journal.progress("Loading PyTorch"), journal.quiet():
        from ovdeploy.checkpoints.loading import load_model
        from ovdeploy.exporting.from_torch import export_torch
    loaded = load_model(model, job.options)
    return export_torch(loaded, job), loaded.architecture, loaded.metadata.original


def _as_saved(exported: Exported, options: ExportOptions) -> Manifest:
    graph = exported.conversion.saved
    preprocessing = exported.manifest.preprocessing
    images = image_steps_of(preprocessing)
    if options.get("embed_preprocessing") and images:
        preprocessing = dataclasses.replace(images, embedded=True, layout="NHWC")
    return dataclasses.replace(
        exported.manifest,
        task_known=exported.manifest.task_known or graph.task_known,
        signature=graph.signature,
        precision=graph.precision,
        full_range_weights=graph.full_range_weights,
        probabilities=graph.probabilities,
        preprocessing=preprocessing,
        modules=exported.conversion.modules,
    )


def _loading(options: ExportOptions) -> dict[str, Any]:
    """Return the loading options to record in the manifest, with which the same torch model can be loaded again."""
    known = {"key": options.get("key"), "arguments": storable(options.get("arch_args") or {})}
    return {name: value for name, value in known.items() if value}
