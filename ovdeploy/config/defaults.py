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
from ovdeploy.bundle.publishing import scratch_folder
from ovdeploy.data.options import DataOptions
from ovdeploy.errors import InputError, first_few, nearest
from ovdeploy.exporting.default_outputs import require_same_model
from ovdeploy.exporting.options import ModelOptions
from ovdeploy.exporting.origins import MODEL_SUFFIXES, require_current
from ovdeploy.imports import HUBS
from ovdeploy.tasks.base import choose_task

# The options of export that say how to read the outputs, and so apply to a bundle as it is.
FOR_ANY_BUNDLE = ("task", "exit_thresholds")
FLOAT_PRECISIONS = ("fp32", "fp16")


@contextlib.contextmanager
def as_bundle(model: Any, options: ModelOptions, *, as_it_is: bool = False) -> Iterator[Bundle]:
    """`as_it_is` leaves a plain graph unexported even if its metadata tells how to use it."""
    check_options(options)
    model = only_float_bundle() if model is None else model
    switches = {"postprocess": True}
    given = (name for name, value in options.items() if value is not None and value is not switches.get(name, False))
    for_export = [name for name in given if name not in (*DataOptions.__annotations__, *FOR_ANY_BUNDLE)]
    bundle = Bundle(model) if is_graph(model) and not for_export else None
    if bundle and (bundle.is_folder or as_it_is or not _has_metadata(bundle)):
        if task := options.get("task"):
            bundle = bundle.with_task(task)
        elif not bundle.is_folder:
            choose_task(bundle.signature, None)
        yield bundle if (thresholds := options.get("exit_thresholds")) is None else bundle.with_exits(thresholds)
        return
    if is_graph(model) and is_bundle(model):
        flag = "--" + for_export[0].replace("_", "-")
        raise InputError(f"{flag} is an option of export, and {model} is exported already. Export again with it.")
    from ovdeploy.exporting.pipeline import export_bundle

    with scratch_folder() as folder:
        journal.note(f"Exporting {display_name(model)} first")
        yield export_bundle(model, folder / "model.ov", options, options.get("example"))


def _has_metadata(file: Bundle) -> bool:
    from ovdeploy.checkpoints.ultralytics_metadata import recorded_in

    return bool(recorded_in(file))


def display_name(model: Any) -> str:
    return str(model) if isinstance(model, str | os.PathLike) else type(model).__name__


def float_bundles() -> list[Bundle]:
    """In the working folder."""
    found = []
    for folder in sorted(Path().iterdir()):
        with contextlib.suppress(InputError, OSError):
            if is_bundle(folder) and not is_compressed(bundle := Bundle(folder)):
                found.append(bundle)
    return found


def only_float_bundle() -> Bundle:
    if not (found := float_bundles()):
        raise InputError("No model was named, and this folder has no float bundle. Run: ovdeploy export MODEL")
    if len(found) > 1:
        raise InputError(f"No model was named, and this folder has several: {first_few(found, 10)}. Name one.")
    require_current(found[0])
    journal.note(f"Using {found[0]}, the only float bundle in this folder")
    return found[0]


def is_compressed(bundle: Bundle) -> bool:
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
    """model.pth becomes model.ov in this folder; what is made from a bundle goes beside it."""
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
    destination = destination.resolve() if destination.name in ("", "..") else destination
    return destination.with_name(destination.name.removesuffix(".ov") + suffix)


def destination_for(model: Any, output: StrPath | None, kind: str) -> Path:
    destination = output_for(model, f".{kind}.ov") if output is None else Path(output)
    if is_graph(model) and destination.resolve() in (Path(model).resolve(), Path(model).resolve().parent):
        raise InputError(f"The output would replace the float model, {model}. Choose another with -o.")
    if output is None:
        require_same_model(model, destination)
    return destination


def check_options(options: Mapping[str, Any], known: Mapping[str, Any] = ModelOptions.__annotations__) -> None:
    for name in options.keys() - known.keys():
        raise TypeError(f"Unexpected keyword argument '{name}'.{nearest(name, known)}")
