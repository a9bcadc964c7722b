"""A bundle on disk, or a plain IR or ONNX file in its place. docs/formats.md describes the format."""

from __future__ import annotations

import copy
import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from ovdeploy.bundle.describing import describe_graph
from ovdeploy.bundle.hashes import HashedFiles
from ovdeploy.bundle.local_record import LocalRecord
from ovdeploy.bundle.manifest import (
    MANIFEST_FILE,
    ONLY_GRAPH,
    ONNX_FILE,
    XML_FILE,
    Manifest,
)
from ovdeploy.bundle.migration import task_rests_on_class_names
from ovdeploy.bundle.other_formats import OTHER_FORMATS, SAVED_MODEL, path_to_read, unread_error
from ovdeploy.errors import InputError, choose
from ovdeploy.graph.nodes import ends_in_probabilities
from ovdeploy.graph.port_types import with_numpy_types
from ovdeploy.graph.precision import has_full_range_weights
from ovdeploy.modalities.base import Modality
from ovdeploy.signature import Signature
from ovdeploy.tasks.answers import exit_outputs
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.choosing import choose_task
from ovdeploy.tasks.early_exits import exits_of

StrPath = str | os.PathLike[str]

# Ultralytics writes a folder with an IR and this file.
EXPORTER_METADATA = "metadata.yaml"
# The first IR version that OpenVINO still reads.
_OLDEST_IR = 10
# An IR's version is looked for in so many bytes at the start of its .xml.
_XML_HEAD_BYTES = 65536
# The key with which an ONNX file names a file of weights.
_ONNX_LOCATION_KEY = b"\x0a\x08location\x12"


class Bundle:
    """An exported model on disk. It can be passed wherever a path is taken.

    Args:
        path: A bundle's folder, an IR (.xml), or a model in ONNX, TFLite, TensorFlow's or PaddlePaddle's format.

    Attributes:
        path: The folder or the file, as it was given.
        manifest: What is known of the model. For a plain file it is worked out from the graph.
        is_folder: False for a plain IR or ONNX file.
        tower: The name of the further tower that this is a view of, or None for a whole model.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = _graph_in(Path(path)) or Path(path)
        if not self.path.exists():
            raise InputError(f"{self.path} does not exist. Make a bundle with: ovdeploy export MODEL")
        # Absolute, so that a later change of directory does not lose the files.
        self._location = self.path.absolute()
        # A plain file is read to describe it; the first caller then gets that copy.
        self._graph: ov.Model | None = None
        # The weights that have been read, by their file's name, where `with_shared_weights` asked for that.
        self._shared_weights: dict[str, ov.Tensor] | None = None
        # The graph that the file names stand for, which `part` changes.
        self._graph_name = ONLY_GRAPH
        self.tower: str | None = None
        self.is_folder = self.path.is_dir()
        if self.is_folder:
            if not is_bundle(self.path):
                raise InputError(
                    f"{self.path} is not a bundle: it has no {MANIFEST_FILE}. "
                    "Name a folder written by 'ovdeploy export', or an .xml or .onnx file."
                )
            self.manifest = _with_local_steps(Manifest.read(self.path / MANIFEST_FILE), self._location)
            self._files = HashedFiles(self._location, self.path, self.manifest.hashes)
        elif self.path.suffix.lower() in (".xml", ".onnx", *OTHER_FORMATS):
            self._files = HashedFiles(self._location.parent, self.path, listed=None)
            self._graph = self._read_graph()
            self.manifest = describe_graph(self._graph)
        else:
            raise InputError(
                f"{self.path} is not a bundle, an IR (.xml) or an ONNX file. "
                f"If it is a checkpoint, run: ovdeploy export {self.path}"
            )
        if isinstance(path, Bundle) and path.tower:
            self._narrow_to(path.tower)
        self._overrides: dict[str, Any] = path._overrides if isinstance(path, Bundle) else {}
        self.manifest = dataclasses.replace(self.manifest, **self._overrides)

    def with_task(self, task: str) -> Bundle:
        """Return a copy of this Bundle that treats the model as doing the named task. The files do not change."""
        if task != self.manifest.task:
            task = choose_task(self.signature, task)
        return self._overridden(task=task, task_known=True, exits=())

    def without_task_from_class_names(self) -> Bundle:
        """Return a copy with `task_known` set to False, if this is an old bundle whose task may be a mere guess.

        Releases up to 0.3.0 took any model with class names for a classifier. Any other bundle returns itself.
        """
        return self._overridden(task_known=False) if task_rests_on_class_names(self.manifest) else self

    def with_exits(self, thresholds: float | Sequence[float]) -> Bundle:
        """Return a copy of this Bundle that treats the model as an early-exit classifier. The files do not change.

        Each classifying output is an exit, and the answer comes from the first exit whose top probability reaches its
        threshold in `thresholds`.
        """
        self.require_one_graph("--exit-thresholds")
        graph = self.read_model()
        names = [spec.name for spec in self.signature.outputs]
        probabilities = {name: ends_in_probabilities(graph, index) for index, name in enumerate(names)}
        probabilities[names[0]] = self.manifest.probabilities
        return self._overridden(
            exits=exits_of(self.signature.outputs, exit_outputs(Task.of(self.manifest)), thresholds, probabilities),
            task_known=True,
        )

    def with_preprocessing(self, preprocessing: Modality) -> Bundle:
        """Return a view of the same files whose items are prepared in another way."""
        return self._overridden(preprocessing=preprocessing)

    def with_inference_precision(self, precision: str) -> Bundle:
        """Return a view of the same files whose float layers run in `precision`, such as "bf16", on any device."""
        return self._overridden(inference_precision=precision, faster_precision=None)

    def with_faster_precision(self, precision: str | None) -> Bundle:
        """Return a view of the same files whose verdict also covers the float arithmetic `precision`, or no other."""
        return self._overridden(faster_precision=precision)

    def with_lengths(self, lengths: Sequence[int]) -> Bundle:
        """Return a view of the same files that a CPU also compiles for single texts of these numbers of tokens."""
        return self._overridden(lengths=tuple(lengths))

    def at_full_size(self) -> Bundle:
        """Return a view of the same files that takes only the graph's own input shape, and none of the others."""
        return self._overridden(signature=self.signature.at_full_size())

    def with_outputs_like(self, other: Bundle) -> Bundle:
        """Return a copy of this Bundle with the task, class names and other output settings of `other`.

        The outputs of both models are then interpreted in the same way. The files on disk do not change.
        """
        names = ("task", "task_known", "labels", "label_ids", "exits", "output_range", "decoder", "similarity")
        return self._overridden(**{name: getattr(other.manifest, name) for name in names})

    def with_shared_weights(self) -> Bundle:
        """Return a view that reads its weights only once, and keeps them in memory for all the graphs that it gives."""
        other = self._overridden()
        other._shared_weights = {}
        return other

    def _overridden(self, **fields: Any) -> Bundle:
        other = copy.copy(self)
        other._overrides = self._overrides | fields
        other._graph = None
        other.manifest = dataclasses.replace(self.manifest, **fields)
        return other

    def part(self, name: str) -> Bundle:
        """Return a view of the named graph or tower alone, as a bundle of one graph. An only graph gives the bundle."""
        if not (self.manifest.graphs or self.manifest.tower_named(name)):
            return self
        part = copy.copy(self)
        part._narrow_to(name)
        return part

    def _narrow_to(self, name: str) -> None:
        if self.manifest.tower_named(name):
            self.tower = name
            # Those were about the model's own graph.
            self._overrides = {}
        self._graph_name = name
        self.manifest = self.manifest.of_graph(name)

    def for_modality(self, kind: str | None) -> Bundle:
        """Return the model that takes this kind of item, such as "text": a view of a further tower, or else itself.

        None stands for the model's own kind. Raise InputError if no tower takes that kind.
        """
        if kind is None:
            return self
        own = [self.manifest.preprocessing.kind] if self.manifest.preprocessing else []
        if not own:
            raise InputError(f"{self} has no preprocessing, so it takes tensors and no {kind}.")
        kind = choose("modality", kind, [*own, *(tower.name for tower in self.manifest.towers)])
        return self if kind in own else self.part(kind)

    def require_one_graph(self, what: str) -> None:
        """Refuse a bundle of several graphs, in a message that names `what`, the command or option that needs one."""
        if self.manifest.graphs:
            raise InputError(
                f"{what} needs a model of one graph, and {self} has several ({', '.join(self.manifest.signatures)}). "
                "quantize and optimize take such a bundle without training, "
                "and so do evaluate, predict, serve, benchmark, inspect and report."
            )

    def properties(self) -> dict[str, str]:
        """Return the metadata that the exporter of a plain ONNX file noted in it."""
        if self._graph is None:
            self._graph = self.read_model()
        if not self._graph.has_rt_info(["framework"]):
            return {}
        names = self._graph.get_rt_info(["framework"]).astype(dict)
        return {name: self._graph.get_rt_info(["framework", name]).astype(str) for name in names}

    def modality_files(self) -> dict[str, bytes]:
        """Return the content of the files that the preprocessing needs, such as a tokenizer, by name."""
        return {name: self.read_file(name) for name in self.manifest.preprocessing_files}

    @property
    def signature(self) -> Signature:
        """The names, shapes and types of the model's inputs and outputs."""
        return self.manifest.signature

    @property
    def backend(self) -> str:
        """The runtime that the model is made for: "onnxruntime" if it is only QDQ ONNX, or else "openvino"."""
        is_onnx_only = self.is_folder and self.model_files()[0].name == ONNX_FILE
        return "onnxruntime" if is_onnx_only and self.manifest.precision == "int8" else "openvino"

    @property
    def has_full_range_weights(self) -> bool:
        """Whether some INT8 weights use all eight bits, so that their sums can saturate on x86 without VNNI."""
        if self.manifest.full_range_weights is not None:
            return self.manifest.full_range_weights
        return self.manifest.precision == "int8" and any(map(has_full_range_weights, self.read_graphs().values()))

    @property
    def size_bytes(self) -> int:
        """The size of the files that are needed to run the model."""
        files = [*self.model_files(), *(self._location / name for name in self._tower_names())]
        return sum(path.stat().st_size for path in files if path.exists())

    def model_files(self) -> list[Path]:
        """Return the path of each graph, followed by that of its weights where they are in a file of their own."""
        if not self.is_folder:
            is_ir = self._location.suffix.lower() == ".xml"
            return [self._location, self._location.with_suffix(".bin")] if is_ir else [self._location]
        if ONNX_FILE in self.manifest.hashes and XML_FILE not in self.manifest.hashes:
            return [self._location / ONNX_FILE]
        names = [graph.name for graph in self.manifest.graphs] or [self._graph_name]
        return [self._location / f"{name}{suffix}" for name in names for suffix in (".xml", ".bin")]

    @property
    def fingerprint(self) -> str | None:
        """A string that identifies the model: the hashes of its graph and weight files, joined by spaces.

        It is None for a plain file that may keep its weights in other files, since those are not hashed.
        """
        hashes = self._files.hashes
        return (
            " ".join(hashes.get(name, "") for name in (*self._model_names(), *self._tower_names())) if hashes else None
        )

    def verify(self) -> None:
        """Check a bundle's graphs and weights against the manifest, without holding them in memory."""
        if self.is_folder:
            for name in self._model_names():
                self._files.verify(name)

    def read_file(self, name: str) -> bytes:
        """Return the content of the named file, checked against the manifest."""
        return self._files.read(name)

    def _model_names(self) -> list[str]:
        names = [path.name for path in self.model_files()]
        if self.is_folder and names == [ONNX_FILE]:
            return sorted(name for name in self.manifest.hashes if name.startswith(ONNX_FILE))
        return names

    def _tower_names(self) -> list[str]:
        """Return the names of the further towers' graph and weight files."""
        return [name for tower in self.manifest.towers for name in tower.files]

    def read_graphs(self) -> dict[str, ov.Model]:
        """Return a new copy of each graph that the model's calls run, by its name. Further towers are left out."""
        return {name: self.part(name).read_model() for name in self.manifest.signatures}

    def read_model(self) -> ov.Model:
        """Return a new copy of the only graph, held in memory so that later changes on disk cannot reach it."""
        self.require_one_graph("This command")
        model = self._graph
        self._graph = None
        return self._read_graph() if model is None else model

    def _read_graph(self) -> ov.Model:
        graph, *weights = self.model_files()
        try:
            if weights:
                return with_numpy_types(self._read_ir(graph, weights[0]))
            is_onnx = graph.suffix.lower() == ".onnx"
            return with_numpy_types(self._read_onnx(graph) if is_onnx else self._read_from_path(graph))
        except RuntimeError as error:
            raise unread_error(graph, self.path, error) from error

    def _read_ir(self, graph: Path, weights: Path) -> ov.Model:
        text = self.read_file(graph.name)
        _require_readable_version(text, self.path)
        needs_weights = self.is_folder or b'type="Const"' in text
        held = {} if self._shared_weights is None else self._shared_weights
        if weights.name not in held:
            data = np.frombuffer(self.read_file(weights.name) if needs_weights else b"", np.uint8)
            held[weights.name] = ov.Tensor(ov.Type.u8, [data.size])
            held[weights.name].data[:] = data
        return ov.Core().read_model(text, held[weights.name])

    def _read_onnx(self, graph: Path) -> ov.Model:
        content = self.read_file(graph.name)
        if _ONNX_LOCATION_KEY not in content:
            return ov.Core().read_model(content)
        return self._read_from_path(graph)

    def _read_from_path(self, graph: Path) -> ov.Model:
        """Read a graph whose weights may be in other files, which OpenVINO finds only from a path."""
        self.verify()
        self._files.forget()
        core = ov.Core()
        core.set_property({"ENABLE_MMAP": False})
        return core.read_model(path_to_read(graph))

    def __fspath__(self) -> str:
        return str(self.path if self.path.absolute() == self._location else self._location)

    def __str__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Bundle({str(self.path)!r})"


def is_bundle(path: StrPath) -> bool:
    """Return whether `path` is a folder with a manifest."""
    return (Path(path) / MANIFEST_FILE).is_file()


def is_graph(model: Any) -> bool:
    """Return whether `model` is the path of a bundle, or of a graph that OpenVINO reads, which needs no export."""
    if not isinstance(model, str | os.PathLike):
        return False
    suffixes = (".xml", ".onnx", ".ov", *OTHER_FORMATS)
    return is_bundle(model) or Path(model).suffix.lower() in suffixes or bool(_graph_in(Path(model)))


def _graph_in(folder: Path) -> Path | None:
    """Return the graph of a SavedModel, or the only IR in a folder that Ultralytics exported; else None."""
    if (folder / SAVED_MODEL).is_file() and not (folder / "config.json").exists():
        return folder / SAVED_MODEL
    if not (folder / EXPORTER_METADATA).is_file() or is_bundle(folder):
        return None
    found = list(folder.glob("*.xml"))
    return found[0] if len(found) == 1 else None


def _with_local_steps(manifest: Manifest, folder: Path) -> Manifest:
    """Return the manifest with the private parts of its steps (messages, full recipes) put back from the user's cache.

    `folder` is where the bundle is. If this machine has no matching record of it, the manifest is returned unchanged.
    """
    local = LocalRecord.stored_under(manifest.id, folder).steps if manifest.id else ()
    if len(local) != len(manifest.steps):
        return manifest
    steps = tuple({**step, **own} for step, own in zip(manifest.steps, local, strict=True))
    return dataclasses.replace(manifest, steps=steps)


def _require_readable_version(xml: bytes, path: Path) -> None:
    found = re.search(rb"""<net\b[^>]*?\sversion\s*=\s*["'](\d{1,4})["']""", xml[:_XML_HEAD_BYTES], re.IGNORECASE)
    if found and int(found[1]) < _OLDEST_IR:
        release = ov.get_version().partition("-")[0]
        raise InputError(
            f"{path} is an old IR, of version {int(found[1])}. OpenVINO {release} reads only "
            f"version {_OLDEST_IR} (from release 2020.1) and later, and cannot upgrade a file. Export again from the "
            "original model, such as its checkpoint or ONNX file, or download a newer IR of it."
        )
