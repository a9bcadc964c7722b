"""A bundle's manifest, which says how to use the model and how it was made. docs/formats.md describes the format."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ovdeploy.bundle.migration import migrated
from ovdeploy.errors import InputError, gist
from ovdeploy.modalities.base import Modality, modality_from_json
from ovdeploy.results import added_field, jsonable, with_tuples
from ovdeploy.signature import Signature
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.decoders import Decoder
from ovdeploy.tasks.early_exits import Exit
from ovdeploy.tasks.embedding import Embedding
from ovdeploy.tasks.model_facts import Matching
from ovdeploy.tasks.transcription_rules import TranscriptionRules
from ovdeploy.version import __version__

MANIFEST_FILE = "manifest.json"
FORMAT = "ovdeploy-bundle"
# The newest version, which a bundle of several graphs or towers needs.
FORMAT_VERSION = 3
_VERSION_FOR_ONE_GRAPH = 2
# The name of the graph in a bundle that has only one. A graph's files are named after it.
ONLY_GRAPH = "model"
XML_FILE = f"{ONLY_GRAPH}.xml"
BIN_FILE = f"{ONLY_GRAPH}.bin"
ONNX_FILE = f"{ONLY_GRAPH}.onnx"
# The options of export that it guesses where nobody states them.
GUESSABLE = ("mean", "std", "channel_order")
# The flow in which each graph runs once, on the bundle's inputs and the outputs of the graphs before it.
IN_ORDER = "in-order"
# The flow in which each graph is a stage, which answers the rows that it marks in its output `LEAVES`.
CASCADE = "cascade"
LEAVES = "leaves"
# The flow in which an encoder hears each window of a recording, and a decoder writes its text token by token.
TRANSCRIBING = "transcribing"


@dataclass(frozen=True)
class GraphSpec:
    """One of the graphs of a bundle that has several.

    Attributes:
        name: The graph's name, which is also the stem of its .xml and .bin files.
        signature: What this graph takes and gives.
        share: For a stage of a cascade, the share of the search samples that reached it, weighed by their length.
    """

    name: str
    signature: Signature
    share: float = added_field(1.0)

    def __post_init__(self) -> None:
        _require_graph_name(self.name)


@dataclass(frozen=True)
class Tower:
    """A further graph of a model, which embeds another kind of item, as CLIP's text tower does beside its image tower.

    It is no part of the model's own calls, so transforms leave it alone, and it is compiled only when it is used.

    Attributes:
        name: The kind of item that it takes, which is also the stem of its .xml and .bin files.
        signature: What it takes and gives.
        preprocessing: How an item becomes its tensors.
        precision: What it was compressed to, such as "int8". None if it is in float, as it was exported.
        inference_precisions: The float arithmetics that its verdict covers, if it was compressed and judged alone.
            Empty where those are the model's.
    """

    name: str
    signature: Signature
    preprocessing: Modality
    precision: str | None = None
    inference_precisions: tuple[str, ...] = added_field(())

    def __post_init__(self) -> None:
        _require_graph_name(self.name)

    @property
    def files(self) -> tuple[str, str]:
        """The names of the files of its graph and its weights."""
        return f"{self.name}.xml", f"{self.name}.bin"


def _require_graph_name(name: str) -> None:
    # Lower case only, since some file systems would take two names for one.
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise InputError(f"'{name}' cannot name a graph: use lower-case letters, digits and underscores")


@dataclass(frozen=True)
class Manifest:
    """Everything that a bundle says about its model.

    It is checked by hand: pydantic or jsonschema would add compiled packages to the slim wheel, and slow its import.

    Attributes:
        signature: What the whole model takes and gives.
        task: The name of the task, which says what the outputs mean.
        precision: What the weights and kernels were made for, such as "int8".
        inference_precision: The float arithmetic at which the model was evaluated, such as "f32".
        full_range_weights: Whether its INT8 sums can saturate on x86 without VNNI. None where only the graph can tell.
        preprocessing: How an item becomes tensors. None for a model that takes only tensors.
        labels: The names of the classes.
        label_ids: Other names of the same classes in the same order, such as WordNet ids.
        probabilities: Whether the first output has been through a softmax or a sigmoid.
        task_known: Whether more than the outputs' shapes speaks for the task: the user, a config, or class labels.
        exits: An early-exit classifier's exits, where thresholds were given.
        output_range: An image output's values for black and white; or "input" for the input's, or "depth".
        decoder: How a detector's outputs become boxes, where their names do not tell.
        similarity: How an embedding model's vectors are compared, where that is not by the cosine.
        guessed: The options of export whose values in an image's preprocessing are a guess.
        source: The architecture, and the hashes of the checkpoint that the model came from.
        original: The fingerprint of the float model that its accuracy counts from, where that is another model.
        id: A random name, under which the machine that made the bundle keeps its LocalRecord.
        data: The relative path of the data. Only bundles up to 0.3.0 have it.
        hashes: The SHA-256 of every other file in the bundle.
        versions: The versions of ovdeploy and of the libraries that made the bundle.
        steps: Each verb that made the bundle, with its measurements and its recipe.
        modules: The torch module behind each node. With several graphs, a node is named `graph/node`.
        graphs: The graphs of a bundle that has several. Empty for a bundle of one.
        flow: The name of the way in which several graphs run together. None for a bundle of one.
        faster_precision: A second float arithmetic that the verdict covers, "bf16". It is used on CPUs that prefer it.
        transcription: How a Whisper model hears a recording and chooses its tokens.
        towers: The further graphs that embed other kinds of item, such as the texts of an image and text model.
        matching: How such a model scores an image against a text.
        lengths: The numbers of tokens for which a CPU compiles a text model separately, to answer single texts sooner.
    """

    signature: Signature
    task: str = Task.name
    precision: str = "fp32"
    inference_precision: str = "f32"
    full_range_weights: bool | None = None
    preprocessing: Modality | None = None
    labels: tuple[str, ...] | None = None
    label_ids: tuple[str, ...] | None = None
    probabilities: bool = False
    task_known: bool = False
    exits: tuple[Exit, ...] = ()
    output_range: tuple[float, float] | str | None = None
    decoder: Decoder | None = None
    similarity: str | None = None
    guessed: tuple[str, ...] = ()
    source: Mapping[str, Any] = field(default_factory=dict)
    original: str | None = None
    id: str | None = None
    data: str | None = None
    hashes: Mapping[str, str] = field(default_factory=dict)
    versions: Mapping[str, str] = field(default_factory=dict)
    steps: tuple[Mapping[str, Any], ...] = ()
    modules: Mapping[str, str] = field(default_factory=dict)
    graphs: tuple[GraphSpec, ...] = added_field(())
    flow: str | None = added_field(None)
    faster_precision: str | None = added_field(None)
    transcription: TranscriptionRules | None = added_field(None)  # noqa: RUF009
    towers: tuple[Tower, ...] = added_field(())
    matching: Matching | None = added_field(None)  # noqa: RUF009
    lengths: tuple[int, ...] = added_field(())

    @property
    def signatures(self) -> dict[str, Signature]:
        """The signature of each graph, by the graph's name."""
        return {graph.name: graph.signature for graph in self.graphs} or {ONLY_GRAPH: self.signature}

    @property
    def inference_precisions(self) -> tuple[str, ...]:
        """Each float arithmetic at which the model was evaluated, such as ("f32", "bf16")."""
        return (self.inference_precision, *filter(None, [self.faster_precision]))

    @property
    def class_count(self) -> int | None:
        """The number of classes that the model tells apart, or None if it has none."""
        return len(self.labels) if self.labels else Task.of(self).class_count

    @property
    def modality(self) -> Modality:
        """The model's preprocessing, or the base class with its defaults for a model that takes only tensors."""
        return self.preprocessing or Modality()

    @property
    def reads_in_windows(self) -> bool:
        return Task.of(self).reads_in_windows

    @property
    def takes_pairs(self) -> bool:
        return Task.of(self).takes_pairs

    @property
    def is_cascade(self) -> bool:
        """Whether the graphs are stages, of which easy inputs skip the later ones."""
        return self.flow == CASCADE

    @property
    def preprocessing_files(self) -> tuple[str, ...]:
        """The names of the files that the preprocessing needs, that of further towers included."""
        return (*self.modality.files, *(name for tower in self.towers for name in tower.preprocessing.files))

    def tower_named(self, name: str) -> Tower | None:
        """Return the further tower of this name, or None if the model has none."""
        return next((tower for tower in self.towers if tower.name == name), None)

    def with_compressed_towers(
        self, names: Collection[str], precision: str, inference_precisions: tuple[str, ...] = ()
    ) -> tuple[Tower, ...]:
        """Return the model's further towers, with these precisions recorded in those that are named."""
        recorded = functools.partial(replace, precision=precision, inference_precisions=inference_precisions)
        return tuple(recorded(tower) if tower.name in names else tower for tower in self.towers)

    def share_of(self, graph: str) -> float:
        """Return the share of the inputs that the named graph is expected to run on. It is 1 except in a cascade."""
        return next((own.share for own in self.graphs if own.name == graph), 1.0)

    def node_prefix(self, graph: str) -> str:
        """Return the prefix of the named graph's node names in `modules` and in results, such as "encoder/".

        It is "" for a model's only graph, even if the model has further towers.
        """
        return f"{graph}/" if self.graphs or self.tower_named(graph) else ""

    def of_graph(self, name: str) -> Manifest:
        """Return a manifest for one of the graphs alone, which takes and gives plain tensors.

        For a further tower, it is that of an embedding model, which takes that tower's kind of item.
        """
        tower = self.tower_named(name)
        if not (self.graphs or tower):
            return self
        prefix = self.node_prefix(name)
        modules = {node.removeprefix(prefix): own for node, own in self.modules.items() if node.startswith(prefix)}
        alone = Manifest(
            tower.signature if tower else self.signatures[name],
            precision=self.precision,
            inference_precision=self.inference_precision,
            faster_precision=self.faster_precision,
            # The bundle's True may be for another of its graphs.
            full_range_weights=False if self.full_range_weights is False else None,
            hashes=self.hashes,
            modules=modules,
        )
        if tower is None:
            return alone
        alone = replace(alone, task=Embedding.name, task_known=True, preprocessing=tower.preprocessing)
        if tower.inference_precisions:
            usual, *faster = tower.inference_precisions
            alone = replace(alone, inference_precision=usual, faster_precision=faster[0] if faster else None)
        if tower.precision:
            return replace(alone, precision=tower.precision)
        # No verdict covers another arithmetic for a tower that was left as it was exported.
        return replace(alone, precision="fp32", inference_precision="f32", faster_precision=None)

    def without_history(self) -> Manifest:
        """Return the manifest without what differs between runs that make the same model, and changes no output."""
        return replace(self, id=None, steps=(), source={}, versions={}, hashes={})

    def to_text(self) -> str:
        """Return the content of manifest.json."""
        version = FORMAT_VERSION if self.graphs or self.towers else _VERSION_FOR_ONE_GRAPH
        stored = {"format": FORMAT, "format_version": version, **jsonable(self)}
        return json.dumps(stored, indent=1, allow_nan=False) + "\n"

    @classmethod
    def read(cls, path: Path) -> Manifest:
        """Read a manifest.json that this release or any earlier one wrote."""
        try:
            stored = json.loads(path.read_bytes())
            if stored.pop("format", None) != FORMAT:
                raise ValueError("it was not written by ovdeploy")
            version = stored.pop("format_version")
            if version <= FORMAT_VERSION:
                return cls._from_json(migrated(stored))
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
        fields["exits"] = tuple(Exit(**one) for one in stored["exits"])
        if stored["decoder"]:
            fields["decoder"] = Decoder(**with_tuples(stored["decoder"]))
        if stored["preprocessing"]:
            fields["preprocessing"] = modality_from_json(stored["preprocessing"])
        if stored.get("transcription"):
            fields["transcription"] = TranscriptionRules(**with_tuples(stored["transcription"]))
        if "graphs" in stored:
            graphs = stored["graphs"]
            fields["graphs"] = tuple(
                GraphSpec(one["name"], Signature.from_json(one["signature"]), float(one.get("share", 1)))
                for one in graphs
            )
            fields["flow"] = str(stored["flow"])
            if len({one["name"] for one in graphs}) < len(graphs):
                raise ValueError("two of its graphs have the same name")
        if "towers" in stored:
            fields["towers"] = tuple(map(_tower_from_json, stored["towers"]))
        if "matching" in stored:
            fields["matching"] = Matching(**stored["matching"])
        if not all(type(length) is int and length > 0 for length in stored.get("lengths", ())):
            raise ValueError("its lengths are not numbers of tokens")
        if not all(re.fullmatch(r"\w[\w.-]*", name) for name in stored["hashes"]):
            raise ValueError("it lists a file outside the bundle")
        return cls(**fields)


def _tower_from_json(stored: Mapping[str, Any]) -> Tower:
    signature = Signature.from_json(stored["signature"])
    preprocessing = modality_from_json(stored["preprocessing"])
    arithmetics = tuple(stored.get("inference_precisions", ()))
    return Tower(stored["name"], signature, preprocessing, stored["precision"], arithmetics)


def library_versions(names: Iterable[str]) -> dict[str, str]:
    """Return the installed versions of ovdeploy and of the named libraries, for a manifest's `versions`."""
    from importlib import metadata

    return {"ovdeploy": __version__} | {name: metadata.version(name) for name in names}
