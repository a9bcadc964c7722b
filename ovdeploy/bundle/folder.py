"""A bundle and its manifest, or a plain IR or ONNX file in their place. docs/formats.md describes the format."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from ovdeploy.bundle.local_record import LocalRecord
from ovdeploy.errors import InputError, gist
from ovdeploy.graph.nodes import ends_in_probabilities, last_operator
from ovdeploy.graph.precision import graph_precision, has_full_range_weights
from ovdeploy.imports import HUBS
from ovdeploy.modalities.base import Modality, modality_from_json
from ovdeploy.results import jsonable, with_tuples
from ovdeploy.signature import Signature
from ovdeploy.tasks.base import VERSION_1_TASKS, Task, choose_task, guess_task
from ovdeploy.tasks.classification import Classification
from ovdeploy.tasks.decoders import Decoder
from ovdeploy.tasks.early_exits import Exit, exits_of
from ovdeploy.version import __version__

MANIFEST_FILE = "manifest.json"
FORMAT = "ovdeploy-bundle"
FORMAT_VERSION = 2
XML_FILE, BIN_FILE, ONNX_FILE = "model.xml", "model.bin", "model.onnx"
# Ultralytics writes a folder with an IR and this file.
EXPORTER_METADATA = "metadata.yaml"
GUESSABLE = ("mean", "std", "channel_order")
_OLDEST_IR = 10
_XML_HEAD_BYTES = 65536


@dataclass(frozen=True)
class Manifest:
    """Checked by hand: pydantic or jsonschema would add compiled packages to the slim wheel, and slow its import."""

    signature: Signature
    task: str = Task.name
    # What the weights and kernels were made for, and the float arithmetic at which they were evaluated.
    precision: str = "fp32"
    inference_precision: str = "f32"
    # Whether its INT8 sums can saturate on x86 without VNNI. None where only the graph can tell.
    full_range_weights: bool | None = None
    preprocessing: Modality | None = None
    labels: tuple[str, ...] | None = None
    # Other names of the same classes in the same order, such as WordNet ids.
    label_ids: tuple[str, ...] | None = None
    # Whether the first output has been through a softmax or a sigmoid.
    probabilities: bool = False
    # Whether more than the outputs' shapes speaks for the task: the user, the model's config, or class labels.
    task_known: bool = False
    # An early-exit classifier's exits, where thresholds were given.
    exits: tuple[Exit, ...] = ()
    # An image-to-image model's values for black and white; or "input" for the input's, or "depth".
    output_range: tuple[float, float] | str | None = None
    # How a detector's outputs become boxes, where their names do not tell.
    decoder: Decoder | None = None
    # How an embedding model's vectors are compared, where it names a way other than the cosine.
    similarity: str | None = None
    # The options of export whose values in an image's preprocessing are a guess, which labels can put to the test.
    guessed: tuple[str, ...] = ()
    source: Mapping[str, Any] = field(default_factory=dict)
    # The fingerprint of the float model that its accuracy counts from, where that is another model.
    original: str | None = None
    # A random name, under which the machine that made the bundle keeps its LocalRecord.
    id: str | None = None
    # Only bundles up to 0.3.0 have this, the relative path of their data.
    data: str | None = None
    hashes: Mapping[str, str] = field(default_factory=dict)
    versions: Mapping[str, str] = field(default_factory=dict)
    steps: tuple[Mapping[str, Any], ...] = ()
    modules: Mapping[str, str] = field(default_factory=dict)

    @property
    def class_count(self) -> int | None:
        return len(self.labels) if self.labels else Task.of(self).class_count

    @property
    def modality(self) -> Modality:
        """The preprocessing; for a model that takes only tensors, the base class with its defaults."""
        return self.preprocessing or Modality()

    @property
    def reads_in_windows(self) -> bool:
        return Task.of(self).reads_in_windows

    @property
    def takes_pairs(self) -> bool:
        return Task.of(self).takes_pairs

    def to_text(self) -> str:
        # The oldest version that is read rightly, so that older runtimes keep opening what they can.
        is_newer = self.exits or self.decoder or self.signature.limits or not self.modality.suits_version_1
        version = 2 if is_newer or self.task not in VERSION_1_TASKS or not Task.of(self).suits_version_1 else 1
        stored = {"format": FORMAT, "format_version": version, **jsonable(self)}
        return json.dumps(stored, indent=1, allow_nan=False) + "\n"

    @classmethod
    def read(cls, path: Path) -> Manifest:
        try:
            stored = json.loads(path.read_bytes())
            if stored.pop("format", None) != FORMAT:
                raise ValueError("it was not written by ovdeploy")
            version = stored.pop("format_version")
            if version <= FORMAT_VERSION:
                return cls._from_json(stored)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else gist(error)
            raise InputError(f"{path} cannot be read: {problem}. Export the model again.") from error
        raise InputError(
            f"{path} has format version {version}, and ovdeploy {__version__} reads up to "
            f"{FORMAT_VERSION}. Upgrade ovdeploy to open it."
        )

    @classmethod
    def _from_json(cls, stored: dict[str, Any]) -> Manifest:
        fields = {key: item for key, item in with_tuples(stored).items() if key in cls.__dataclass_fields__}
        fields["signature"] = Signature.from_json(stored["signature"])
        fields["exits"] = tuple(Exit(**one) for one in stored.get("exits", ()))
        fields["decoder"] = stored.get("decoder") and Decoder(**with_tuples(stored["decoder"]))
        # Earlier bundles do not say how their task was chosen.
        is_from_library = str(stored.get("source", {}).get("architecture")).startswith(HUBS)
        fields.setdefault("task_known", bool(stored.get("labels")) or is_from_library)
        fields.setdefault("guessed", GUESSABLE)
        if stored["preprocessing"]:
            fields["preprocessing"] = modality_from_json(stored["preprocessing"])
        if not all(re.fullmatch(r"\w[\w.-]*", name) for name in stored["hashes"]):
            raise ValueError("it lists a file outside the bundle")
        return cls(**fields)


def library_versions(names: Iterable[str]) -> dict[str, str]:
    from importlib import metadata

    return {"ovdeploy": __version__} | {name: metadata.version(name) for name in names}


StrPath = str | os.PathLike[str]


class Bundle:
    """An exported model on disk. It can be passed wherever a path is taken."""

    def __init__(self, path: StrPath) -> None:
        self.path = _ir_in(Path(path)) or Path(path)
        if not self.path.exists():
            raise InputError(f"{self.path} does not exist. Make a bundle with: ovdeploy export MODEL")
        # Absolute, so that a later change of directory does not lose the files.
        self._location = self.path.absolute()
        # A plain file is read to describe it; the first caller then gets that copy.
        self._graph: ov.Model | None = None
        self._hashes_as_read: dict[str, str] = {}
        self.is_folder = self.path.is_dir()
        if self.is_folder:
            if not (self.path / MANIFEST_FILE).is_file():
                raise InputError(
                    f"{self.path} is not a bundle: it has no {MANIFEST_FILE}. "
                    "Name a folder written by 'ovdeploy export', or an .xml or .onnx file."
                )
            self.manifest = _with_local_steps(Manifest.read(self.path / MANIFEST_FILE), self._location)
        elif self.path.suffix.lower() in (".xml", ".onnx"):
            self._graph = self.read_model()
            self.manifest = describe_graph(self._graph)
        else:
            raise InputError(
                f"{self.path} is not a bundle, an IR (.xml) or an ONNX file. "
                f"If it is a checkpoint, run: ovdeploy export {self.path}"
            )
        self._overrides: dict[str, Any] = path._overrides if isinstance(path, Bundle) else {}
        self.manifest = dataclasses.replace(self.manifest, **self._overrides)

    def with_task(self, task: str) -> Bundle:
        """The same files, with their outputs read as another task's."""
        is_same = task == self.manifest.task
        return self._overridden(task=task if is_same else choose_task(self.signature, task), task_known=True, exits=())

    def without_task_from_class_names(self) -> Bundle:
        """The same files, with the task as a guess where 0.3.0 may have taken class names as proof of it."""
        known = self.manifest
        is_from_library = str(known.source.get("architecture")).startswith(HUBS) or known.modality.files
        has_other_proof = known.probabilities or known.exits or is_from_library
        if known.id is None and known.labels and known.task == Classification.name and not has_other_proof:
            return self._overridden(task_known=False)
        return self

    def with_exits(self, thresholds: float | Sequence[float]) -> Bundle:
        """The same files, answering by the first output whose top probability reaches its threshold."""
        graph, names = self.read_model(), [spec.name for spec in self.signature.outputs]
        probabilities = {name: ends_in_probabilities(graph, index) for index, name in enumerate(names)}
        exits = exits_of(Task.of(self.manifest), thresholds, probabilities | {names[0]: self.manifest.probabilities})
        return self._overridden(exits=exits, task_known=True)

    def with_preprocessing(self, preprocessing: Modality) -> Bundle:
        return self._overridden(preprocessing=preprocessing)

    def with_outputs_like(self, other: Bundle) -> Bundle:
        """The same files, with their outputs read as those of `other` are."""
        names = ("task", "task_known", "labels", "label_ids", "exits", "output_range", "decoder", "similarity")
        return self._overridden(**{name: getattr(other.manifest, name) for name in names})

    def _overridden(self, **fields: Any) -> Bundle:
        other = copy.copy(self)
        other._overrides, other._graph = self._overrides | fields, None
        other.manifest = dataclasses.replace(self.manifest, **fields)
        return other

    def properties(self) -> dict[str, str]:
        """What the exporter of a plain ONNX file noted in it."""
        if self._graph is None:
            self._graph = self.read_model()
        names = self._graph.get_rt_info(["framework"]).astype(dict) if self._graph.has_rt_info(["framework"]) else {}
        return {name: self._graph.get_rt_info(["framework", name]).astype(str) for name in names}

    def modality_files(self) -> dict[str, bytes]:
        return {name: self.read_file(name) for name in self.manifest.modality.files}

    @property
    def signature(self) -> Signature:
        return self.manifest.signature

    @property
    def backend(self) -> str:
        """The runtime that it is made for: ONNX Runtime where it is QDQ ONNX and nothing else."""
        is_onnx_only = self.is_folder and self.model_files()[0].name == ONNX_FILE
        return "onnxruntime" if is_onnx_only and self.manifest.precision == "int8" else "openvino"

    @property
    def has_full_range_weights(self) -> bool:
        known = self.manifest.full_range_weights
        return (
            self.manifest.precision == "int8" and has_full_range_weights(self.read_model()) if known is None else known
        )

    @property
    def size_bytes(self) -> int:
        """The size of the files that are needed to run the model."""
        return sum(path.stat().st_size for path in self.model_files() if path.exists())

    def model_files(self) -> list[Path]:
        """The graph, then its weights where they are in a file of their own."""
        graph = self._location
        if self.is_folder:
            graph /= ONNX_FILE if self.manifest.hashes.keys() & {XML_FILE, ONNX_FILE} == {ONNX_FILE} else XML_FILE
        return [graph, graph.with_suffix(".bin")] if graph.suffix.lower() == ".xml" else [graph]

    @property
    def fingerprint(self) -> str | None:
        """Stands for the graph and its weights. None for an ONNX file whose weights are in other files."""
        hashes = self.manifest.hashes if self.is_folder else self._hashes_as_read
        return " ".join(hashes.get(name, "") for name in self._model_names()) if hashes else None

    def verify(self) -> None:
        """Check a bundle's graph and weights against the manifest, without holding them in memory."""
        for name in self._model_names() if self.is_folder else ():
            with self._reading(name) as path:
                self._require_hash(name, file_hash(path))

    def read_file(self, name: str) -> bytes:
        """A file's content, checked against the manifest: OpenVINO loads any .bin of the right size."""
        with self._reading(name) as path:
            content = path.read_bytes()
        self._require_hash(name, hashlib.sha256(content).hexdigest())
        return content

    def _model_names(self) -> list[str]:
        names = [path.name for path in self.model_files()]
        if self.is_folder and names == [ONNX_FILE]:
            return sorted(name for name in self.manifest.hashes if name.startswith(ONNX_FILE))
        return names

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        path = (self._location if self.is_folder else self._location.parent) / name
        try:
            yield path
        except OSError as error:
            self._require_same_version()
            raise InputError(f"{path} cannot be read: {error.strerror}. Copy or export it again.") from error

    def _require_hash(self, name: str, found: str) -> None:
        if not self.is_folder:
            self._hashes_as_read[name] = found
        elif found != self.manifest.hashes.get(name):
            self._require_same_version()
            raise InputError(
                f"{self.path / name} is not the file that this bundle was made with: its SHA-256 differs "
                "from the manifest's. It was damaged or swapped; copy or export the bundle again."
            )

    def _require_same_version(self) -> None:
        if is_bundle(self._location) and Manifest.read(self._location / MANIFEST_FILE).hashes != self.manifest.hashes:
            raise InputError(
                f"{self.path} was replaced by a newer bundle while it was in use. Nothing is damaged: start again to "
                "use the new one."
            )

    def read_model(self) -> ov.Model:
        """A new copy of the graph, held in memory so that later changes on disk cannot reach it."""
        if self._graph is not None:
            model, self._graph = self._graph, None
            return model
        graph, *weights = self.model_files()
        try:
            text = self.read_file(graph.name)
            if not weights:
                # The key with which ONNX names a file of weights; those are found only from a path.
                if b"\x0a\x08location\x12" not in text:
                    return ov.Core().read_model(text)
                self.verify()
                self._hashes_as_read.clear()
                return _read_onnx(graph)
            _require_readable_version(text, self.path)
            needed = self.is_folder or b'type="Const"' in text
            data = np.frombuffer(self.read_file(weights[0].name) if needed else b"", np.uint8)
            tensor = ov.Tensor(ov.Type.u8, [data.size])
            tensor.data[:] = data
            return ov.Core().read_model(text, tensor)
        except RuntimeError as error:
            raise InputError(
                f"OpenVINO cannot read {self.path}: it is damaged, or is not a model ({gist(error)})."
            ) from error

    def __fspath__(self) -> str:
        return str(self.path if self.path.absolute() == self._location else self._location)

    def __str__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Bundle({str(self.path)!r})"


def _with_local_steps(manifest: Manifest, folder: Path) -> Manifest:
    """On the machine that made a bundle, give its steps their messages and their whole recipes again."""
    local = LocalRecord.stored_under(manifest.id, folder).steps if manifest.id else ()
    if len(local) != len(manifest.steps):
        return manifest
    steps = tuple({**step, **own} for step, own in zip(manifest.steps, local, strict=True))
    return dataclasses.replace(manifest, steps=steps)


def _require_readable_version(xml: bytes, path: Path) -> None:
    found = re.search(rb"""<net\b[^>]*?\sversion\s*=\s*["'](\d{1,4})["']""", xml[:_XML_HEAD_BYTES], re.IGNORECASE)
    if found and (version := int(found[1])) < _OLDEST_IR:
        raise InputError(
            f"{path} is an old IR, of version {version}. OpenVINO {ov.get_version().partition('-')[0]} reads only "
            f"version {_OLDEST_IR} (from release 2020.1) and later, and cannot upgrade a file. Export again from the "
            "original model, such as its checkpoint or ONNX file, or download a newer IR of it."
        )


def _read_onnx(path: Path) -> ov.Model:
    core = ov.Core()
    core.set_property({"ENABLE_MMAP": False})
    return core.read_model(path)


def _ir_in(folder: Path) -> Path | None:
    found = sorted(folder.glob("*.xml")) if (folder / EXPORTER_METADATA).is_file() and not is_bundle(folder) else []
    return found[0] if len(found) == 1 else None


def is_bundle(path: StrPath) -> bool:
    return (Path(path) / MANIFEST_FILE).is_file()


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_graph(model: Any) -> bool:
    """Whether OpenVINO can open `model` as it is."""
    if not isinstance(model, str | os.PathLike):
        return False
    return is_bundle(model) or Path(model).suffix.lower() in (".xml", ".onnx", ".ov") or bool(_ir_in(Path(model)))


def describe_graph(model: ov.Model) -> Manifest:
    """The manifest of a model that came without one."""
    signature = Signature.of(model)
    return Manifest(
        signature,
        task=guess_task(signature),
        precision=graph_precision(model),
        full_range_weights=has_full_range_weights(model),
        probabilities=ends_in_probabilities(model),
        task_known=last_operator(model) == "Softmax",
    )
