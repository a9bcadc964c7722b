"""Opens a model that is a graph already, both to convert it and to run it as the reference of the check."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx
import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.manifest import ONNX_FILE
from ovdeploy.bundle.openvino_internals import fuse_operators
from ovdeploy.bundle.other_formats import OTHER_FORMATS, UnconvertedError, unread_error
from ovdeploy.errors import InputError, gist, reject_lfs_pointer
from ovdeploy.exporting.job import Job
from ovdeploy.exporting.module_names import graph_modules, onnx_modules
from ovdeploy.exporting.noise import NOISE_NOTE, Draw, draws_in, fix_noise_in_graph
from ovdeploy.exporting.onnx_edits import fix_sizes, has_bfloat16, input_names, widen_bfloat16
from ovdeploy.exporting.onnx_files import nudged_onnx_runner, onnx_runner, onnx_to_ir, tidy_onnx
from ovdeploy.exporting.probing import Run
from ovdeploy.exporting.shapes import pair_with_inputs, parse_shapes
from ovdeploy.exporting.verification import checked_engine
from ovdeploy.graph.names import renumber_new_nodes


@dataclass(frozen=True)
class OpenGraph:
    """A model's graph, ready to be converted and checked.

    Attributes:
        model: The graph as OpenVINO has read it.
        run: Runs the original, with any random numbers fixed.
        modules: The torch module behind each node.
        route: The name of the original's format, such as "onnx".
        draws: The random numbers that an ONNX file draws.
        nudged: Given a seed, returns a function that runs the original with its weights moved by a rounding error.
    """

    model: ov.Model
    run: Run
    modules: dict[str, str]
    route: str
    draws: tuple[Draw, ...] = ()
    nudged: Callable[[int], Run] | None = None


def read_source(path: Path, job: Job) -> Bundle:
    """Return the model at `path` as a Bundle.

    OpenVINO converts some ONNX files only if it knows their inputs' sizes. Such a file is read from a copy that has
    those of --input-shape.
    """
    if path.is_file():
        reject_lfs_pointer(path)
    shapes = parse_shapes(job.options.get("input_shape"))
    try:
        return Bundle(path)
    except UnconvertedError as error:
        if not shapes or path.suffix.lower() != ".onnx":
            raise
        failure = error
    proto = onnx.load(path, load_external_data=False)
    fix_sizes(proto, {name: wanted.shape for name, wanted in pair_with_inputs(shapes, input_names(proto)).items()})
    folder = job.new_folder()
    try:
        tidy_onnx(proto, path.parent, folder)
        return Bundle(folder / ONNX_FILE)
    except (UnconvertedError, onnx.checker.ValidationError):
        raise failure from None


def open_graph(source: Bundle, folder: Path) -> OpenGraph:
    """Open the source's graph. An ONNX source is also copied into `folder`, without its metadata."""
    file = source.model_files()[0]
    if file.suffix.lower() == ".onnx":
        return _open_onnx(source, file, folder)
    model = source.read_model()
    route = "ir"
    if name := OTHER_FORMATS.get(file.suffix.lower()):
        journal.note(f"The check compares the result with OpenVINO's own reading of the file, and not with {name}")
        route = name.lower()
        fuse_operators(model)
        renumber_new_nodes(model)
    run = checked_engine(fix_noise_in_graph(source.read_model(), ()), source.signature)
    return OpenGraph(model, run, dict(source.manifest.modules) or graph_modules(model, None), route)


def _open_onnx(source: Bundle, file: Path, folder: Path) -> OpenGraph:
    proto = onnx.load(file, load_external_data=False)
    names = onnx_modules(proto, None)
    if has_bfloat16(proto):
        journal.note("The model is in BF16, and is exported in FP32")
        onnx.load_external_data_for_model(proto, str(file.parent))
        widen_bfloat16(proto)
    draws = draws_in(proto)
    if draws:
        journal.note(NOISE_NOTE)
    tidy_onnx(proto, file.parent, folder)
    try:
        model = onnx_to_ir(folder / ONNX_FILE, proto)
    except OSError:
        raise
    except Exception as error:
        raise unread_error(file, source.path, error) from error
    try:
        run = onnx_runner(folder / ONNX_FILE)
    except OSError:
        raise
    except Exception as error:
        raise InputError(
            f"{source} cannot be run as ONNX, so its conversion cannot be checked: {gist(error)}. To go on without "
            "that check, convert it with OpenVINO's ovc, and export the .xml."
        ) from error
    nudged = functools.cache(functools.partial(nudged_onnx_runner, file))
    return OpenGraph(model, run, dict(source.manifest.modules) or graph_modules(model, names), "onnx", draws, nudged)
