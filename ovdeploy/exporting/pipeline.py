"""Runs a whole export: loads the model, converts it, checks it, and publishes the bundle."""

from __future__ import annotations

import dataclasses
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
from ovdeploy.exporting.job import Conversion, Exported, Job
from ovdeploy.exporting.kept_exports import export_key, keep_export, restore_export
from ovdeploy.exporting.labelled_check import check_against_labels
from ovdeploy.exporting.options import ExportOptions
from ovdeploy.exporting.source_files import hashes_of, path_of
from ovdeploy.imports import HUBS
from ovdeploy.modalities.base import image_steps_of
from ovdeploy.results import jsonable

if TYPE_CHECKING:
    from ovdeploy.checkpoints.model import TorchModel


def export_bundle(
    model: Any,
    destination: Path,
    options: ExportOptions,
    example: Any = None,
    data: Any = None,
    *,
    onnx_only: bool = False,
    is_default_name: bool = False,
    may_reuse: bool = False,
) -> Bundle:
    """Convert `model`, check that its outputs stay the same, write it as a bundle at `destination`, and return that.

    `onnx_only` writes an ONNX file and no IR. `is_default_name` says that the user did not choose `destination`;
    InputError is then raised if a bundle there was made from another model. `may_reuse` allows an earlier run's
    export of the same model to be taken.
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
            loaded = None if is_graph(model) else _load(model, options)
        key = None
        if loaded and may_reuse and example is None and data is None and not onnx_only:
            key = export_key(model, loaded, options, hashes)
        folder = stage.new_folder()
        manifest = restore_export(key, folder) if key else None
        if manifest is None:
            with journal.quiet_native(stage.root):
                exported, original = _convert(model, loaded, Job(example, data, options, stage.new_folder, onnx_only))
            folder = _finished_folder(exported, onnx_only=onnx_only)
            manifest = dataclasses.replace(
                _as_saved(exported, options),
                source={"architecture": loaded.architecture if loaded else None, **hashes, **_loading(options)},
                original=original,
                versions=library_versions(["openvino", "torch", "onnx"]),
                steps=(_step(exported.conversion, messages, time.perf_counter() - started),),
            )
            if key:
                keep_export(key, folder, manifest)
        # The torch model's memory is not needed for the checks that follow.
        del loaded
        if data is not None:
            _check_guesses(write_manifest(folder, manifest), data, options, onnx_only=onnx_only)
        data_path = Path(data).resolve() if is_data_path(data) else None
        record = LocalRecord(data_path, checkpoint, made_from=checkpoint, hub_name=hub_name_behind(model))
        thresholds = options.get("exit_thresholds")
        if thresholds is not None:
            with_exits = write_manifest(folder, manifest).with_exits(thresholds)
            manifest = dataclasses.replace(with_exits.manifest, steps=manifest.steps)
        if is_default_name:
            # Another run may have taken the name since this one began.
            require_same_model(model, destination)
        return publish_bundle(stage, folder, manifest, record)


def _finished_folder(exported: Exported, *, onnx_only: bool) -> Path:
    """Put the preprocessing's files, such as a tokenizer, beside the converted model, and return their folder."""
    folder = exported.conversion.folder
    for name in exported.manifest.preprocessing_files:
        (folder / name).write_bytes(exported.files[name])
    if onnx_only:
        for name in (XML_FILE, BIN_FILE):
            (folder / name).unlink(missing_ok=True)
    return folder


def _step(conversion: Conversion, messages: journal.Messages, seconds: float) -> Any:
    """Return the manifest's record of the export."""
    step = {
        "name": "export",
        "route": conversion.attempts[-1].route,
        "parity": conversion.parity,
        "attempts": conversion.attempts,
        "seconds": round(seconds, 2),
        **dataclasses.asdict(messages),
    }
    return jsonable(step)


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


def _load(model: Any, options: ExportOptions) -> TorchModel:
    """Load a torch model from a module, a file or a hub."""
    is_file = isinstance(model, str | os.PathLike) and not os.fspath(model).startswith(HUBS)
    if is_file and not Path(model).exists():
        # Said before the seconds that importing torch takes.
        raise InputError(f"{model} does not exist.")
    with journal.progress("Loading PyTorch"), journal.quiet():
        from ovdeploy.checkpoints.loading import load_model
    return load_model(model, options)


def _convert(model: Any, loaded: TorchModel | None, job: Job) -> tuple[Exported, str | None]:
    """Convert the `loaded` torch model, or else the graph `model`. Return the export and the original's fingerprint.

    The fingerprint is None unless a verb pruned or trained the model from another one.
    """
    if loaded:
        from ovdeploy.exporting.from_whisper import export_whisper, is_whisper

        if is_whisper(loaded, job):
            return export_whisper(loaded, job), loaded.metadata.original
    if job.options.get("language"):
        raise InputError("--language is for Whisper models. Leave it out.")
    if loaded and loaded.towers:
        from ovdeploy.exporting.towers import export_towers

        return export_towers(loaded, job), None
    if loaded:
        from ovdeploy.exporting.from_torch import export_torch

        return export_torch(loaded, job), loaded.metadata.original
    from ovdeploy.exporting.from_graph import export_graph

    exported = export_graph(Path(model), job)
    folder = Path(model) if is_bundle(model) else Path(model).parent
    return exported, original_mark(Bundle(folder)) if is_bundle(folder) else None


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
