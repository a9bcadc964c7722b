"""What a transform takes and returns: a manifest, named graphs, and the torch module where there is one."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import openvino as ov

from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.bundle.publishing import save_graphs, write_manifest_like
from ovdeploy.errors import InputError
from ovdeploy.graph.names import node_names, renumber_new_nodes

if TYPE_CHECKING:
    from ovdeploy.training.run_folder import Epoch
    from ovdeploy.training.trainable import TrainableModel


class StoredGraphs(Mapping[str, ov.Model]):
    """A bundle's graphs by name, each read when it is first used."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self._read: dict[str, ov.Model] = {}

    def __getitem__(self, name: str) -> ov.Model:
        if name not in self.bundle.manifest.signatures:
            raise KeyError(name)
        if name not in self._read:
            self._read[name] = self.bundle.part(name).read_model()
        return self._read[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.bundle.manifest.signatures)

    def __len__(self) -> int:
        return len(self.bundle.manifest.signatures)


@dataclass(frozen=True)
class TorchForm:
    """A model as a torch module, with the record of its training.

    Attributes:
        trainable: The module, and what is needed to export it.
        history: The epochs that it has been trained for.
        timed_out: Whether the timeout ended any of that training.
        is_exported: Whether the model's graphs were made from these weights. If not, they are out of date.
    """

    trainable: TrainableModel
    history: tuple[Epoch, ...] = ()
    timed_out: bool = False
    is_exported: bool = False


@dataclass(frozen=True)
class Removal:
    """What was pruned from a model, and what its remaining weights were fitted to.

    Attributes:
        heads: The attention heads that are left, and how many there were.
        neurons: The same, for the neurons of its MLPs.
        branches: The same, for its residual branches, such as whole attentions and MLPs.
        fitted_to: How many inputs were fitted to, by the argument that gave them, such as "calibration_data".
    """

    heads: tuple[int, int]
    neurons: tuple[int, int]
    branches: tuple[int, int]
    fitted_to: Mapping[str, int]


@dataclass(frozen=True)
class Model:
    """A model on its way through a recipe. A transform returns a new one, and leaves the one it took as it is.

    Attributes:
        manifest: How to use the model.
        graphs: Its graphs, by name.
        stored: The graphs of the bundle that it was last read from, which also has its tokenizer.
        torch: Its torch form, where it has one.
        float_patterns: The layers that earlier transforms want left in float, as patterns of `--ignore`.
        removed: What the last transform removed, if that pruned heads, neurons or blocks.
    """

    manifest: Manifest
    graphs: Mapping[str, ov.Model]
    stored: StoredGraphs
    torch: TorchForm | None = None
    float_patterns: tuple[str, ...] = ()
    removed: Removal | None = None

    @classmethod
    def of(cls, bundle: Bundle, torch: TorchForm | None = None) -> Model:
        """Return the model that a bundle holds."""
        graphs = StoredGraphs(bundle)
        return cls(bundle.manifest, graphs, graphs, torch)

    @property
    def graph(self) -> ov.Model:
        """The model's only graph. A model of several raises InputError; go through `graphs` to take those too."""
        if len(self.graphs) > 1:
            raise InputError(f"it has several graphs ({', '.join(self.graphs)})")
        return self.graphs[next(iter(self.graphs))]

    @property
    def is_saved(self) -> bool:
        """Whether the model is unchanged since it was read from its bundle, so that it need not be saved again."""
        return self.graphs is self.stored and self.manifest is self.stored.bundle.manifest

    def require_torch(self) -> TorchForm:
        """Return the model's torch form, or raise InputError if it is only a graph."""
        if self.torch is None:
            raise InputError("it needs the torch model, and this is only a graph")
        return self.torch

    def with_weights(self, trainable: TrainableModel) -> Model:
        """Return the model with another torch module, from which its graphs are yet to be exported."""
        torch = dataclasses.replace(self.require_torch(), trainable=trainable, is_exported=False)
        return dataclasses.replace(self, torch=torch)

    def with_bundle(self, bundle: Bundle) -> Model:
        """Return the model with the manifest and the graphs of `bundle` in the place of its own."""
        return dataclasses.replace(Model.of(bundle, self.torch), float_patterns=self.float_patterns)

    def save(self, folder: Path) -> Bundle:
        """Write the model into an empty folder, and return it as a bundle."""
        # Saving renames nodes, and other models may share these graphs.
        copies = {name: graph.clone() for name, graph in self.graphs.items()}
        for name, graph in copies.items():
            renumber_new_nodes(graph, node_names(self.stored[name]) if name in self.stored else ())
        save_graphs(copies, folder)
        fields = {field.name: getattr(self.manifest, field.name) for field in dataclasses.fields(self.manifest)}
        return write_manifest_like(folder, self.stored.bundle, **fields)
