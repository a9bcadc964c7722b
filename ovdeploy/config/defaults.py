"""The model, data and output that a verb works on. What is not named is looked for, and each such choice is printed."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle, StrPath, is_bundle, is_graph
from ovdeploy.bundle.local_record import LocalRecord
from ovdeploy.bundle.work_folders import scratch_folder
from ovdeploy.data.options import DataOptions
from ovdeploy.errors import InputError, first_few, nearest
from ovdeploy.exporting.default_outputs import require_same_model
from ovdeploy.exporting.options import ModelOptions
from ovdeploy.exporting.origins import MODEL_SUFFIXES, require_current
from ovdeploy.imports import HUBS
from ovdeploy.settings.export import ConversionSettings
from ovdeploy.tasks.choosing import choose_task

# The options of export that say how to read the outputs, and so apply to a bundle as it is.
FOR_ANY_BUNDLE = ("task", "exit_thresholds")
FLOAT_PRECISIONS = ("fp32", "fp16")


@contextlib.contextmanager
def as_bundle(model: Any, options: ModelOptions, *, as_it_is: bool = False) -> Iterator[Bundle]:
    """Yield `model` as a Bundle, exporting it into a temporary folder first if it is a torch model.

    None means the only float bundle in the working folder. A plain IR or ONNX file is exported only if export options
    are given, or, without `as_it_is`, if its metadata or its task brings a preprocessing.
    """
    check_options(options)
    model = only_float_bundle() if model is None else model
    switches = {"postprocess": ConversionSettings.postprocess}
    given = (name for name, value in options.items() if value is not None and value is not switches.get(name, False))
    for_export = [name for name in given if name not in (*DataOptions.__annotations__, *FOR_ANY_BUNDLE)]
    bundle = Bundle(model) if is_graph(model) and not for_export else None
    if bundle and (bundle.is_folder or as_it_is or not _needs_export(bundle, options)):
        if task := options.get("task"):
            bundle = bundle.with_task(task)
        elif not bundle.is_folder:
            choose_task(bundle.signature, None)
        thresholds = options.get("exit_thresholds")
        yield bundle if thresholds is None else bundle.with_exits(thresholds)
        return
    if is_graph(model) and is_bundle(model):
        flag = "--" + for_export[0].replace("_", "-")
        raise InputError(f"{flag} is an option of export, and {model} is exported already. Export again with it.")
    from ovdeploy.exporting.pipeline import export_bundle

    with scratch_folder() as folder:
        journal.note(f"Exporting {display_name(model)} first")
        yield export_bundle(model, folder / "model.ov", options, options.get("example"), may_reuse=True)


def _needs_export(file: Bundle, options: ModelOptions) -> bool:
    """Return whether a plain IR or ONNX file has Ultralytics' metadata, or is known to be a text recogniser."""
    from ovdeploy.checkpoints.ultralytics_metadata import recorded_in
    from ovdeploy.exporting.text_lines import is_named_recogniser, recogniser_metadata

    return bool(recorded_in(file)) or is_named_recogniser(recogniser_metadata(file), options)


def display_name(model: Any) -> str:
    """Return what messages call a model: its path, or the class of an object in memory."""
    return str(model) if isinstance(model, str | os.PathLike) else type(model).__name__


def float_bundles() -> list[Bundle]:
    """Return the bundles in the working folder that are not compressed."""
    found = []
    for folder in sorted(Path().iterdir()):
        with contextlib.suppress(InputError, OSError):
            if is_bundle(folder) and not is_compressed(bundle := Bundle(folder)):
                found.append(bundle)
    return found


def only_float_bundle() -> Bundle:
    """Return the only uncompressed bundle in the working folder. Raise InputError if there is none, or several."""
    found = float_bundles()
    if not found:
        raise InputError("No model was named, and this folder has no float bundle. Run: ovdeploy export MODEL")
    if len(found) > 1:
        raise InputError(f"No model was named, and this folder has several: {first_few(found, 10)}. Name one.")
    require_current(found[0])
    journal.note(f"Using {found[0]}, the only float bundle in this folder")
    return found[0]


def is_compressed(bundle: Bundle) -> bool:
    """Return whether a bundle was quantized, or has another precision than FP32 or FP16."""
    quantized = any(step["name"] == "quantize" for step in bundle.manifest.steps)
    return quantized or bundle.manifest.precision not in FLOAT_PRECISIONS


def find_data(bundle: Bundle | None) -> Path | None:
    """Return the data that the bundle was made with on this machine, or else ./data."""
    if bundle and (path := LocalRecord.of(bundle).data):
        if path.exists():
            path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
            journal.note(f"Using the data that {bundle} recorded: {path}")
            return path
        journal.note(f"The data that {bundle} recorded is no longer at {path}")
    if Path("data").is_dir():
        journal.note("Using the data in ./data")
        return Path("data")
    return None


def output_for(model: Any, suffix: str) -> Path:
    """Return the default path of what is made from a model: its name with `suffix`.

    That is beside the model if it is a bundle, and otherwise in the working folder.
    """
    if not isinstance(model, str | os.PathLike):
        return Path(f"model{suffix}")
    if str(model).startswith(HUBS):
        return Path(re.sub(r"[^\w.-]", "_", re.split("[:/]", str(model))[-1]) + suffix)
    path = Path(model)
    if path.name in ("", ".."):
        path = path.resolve()
    name = (MODEL_SUFFIXES.sub("", path.name) or "model") + suffix
    return path.with_name(name) if is_bundle(path) else Path(name)


def beside(destination: Path, suffix: str) -> Path:
    """Return the path `destination` with `suffix` in the place of its .ov, so that "a/m.ov" may give "a/m.html"."""
    destination = destination.resolve() if destination.name in ("", "..") else destination
    return destination.with_name(destination.name.removesuffix(".ov") + suffix)


def destination_for(model: Any, output: StrPath | None, kind: str) -> Path:
    """Return where to publish a result: `output`, or else NAME.KIND.ov. Refuse to replace the float model."""
    destination = output_for(model, f".{kind}.ov") if output is None else Path(output)
    if is_graph(model) and destination.resolve() in (Path(model).resolve(), Path(model).resolve().parent):
        raise InputError(f"The output would replace the float model, {model}. Choose another with -o.")
    if output is None:
        require_same_model(model, destination)
    return destination


def check_options(options: Mapping[str, Any], known: Mapping[str, Any] = ModelOptions.__annotations__) -> None:
    """Raise TypeError for a keyword in a verb's `**options` that is not among `known`."""
    unknown = [name for name in options if name not in known]
    if unknown:
        raise TypeError(f"Unexpected keyword argument '{unknown[0]}'.{nearest(unknown[0], known)}")
