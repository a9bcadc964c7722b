"""Keeps a survey, and the weights that were fitted from it, for later runs on the same model and data.

Together they take most of a search's time. A resumed search, or one with another budget, then only quantizes.
"""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import openvino as ov

from ovdeploy import journal, reuse
from ovdeploy.bundle.manifest import library_versions
from ovdeploy.graph.skeleton import graph_content
from ovdeploy.graph.units import UnitLayer, set_linear, weights_of
from ovdeploy.pruning.refitting import layers_named, refit
from ovdeploy.pruning.unit_order import UnitOrder
from ovdeploy.pruning.unit_survey import RankedLayer, Targets, fitted_layers, survey
from ovdeploy.runtime.devices import hardware_of
from ovdeploy.signature import Array, Tensors
from ovdeploy.tasks.divergence import Divergence


@dataclass(frozen=True)
class _Ranking:
    """A `RankedLayer` as it is kept."""

    units: Array
    errors: Array
    means: Array


class KeptSurvey:
    """The survey of one float graph on some batches, which is run only if an earlier run has not left what is needed.

    The arguments are those of `survey`. Each method takes a `check_limits`, which raises if the time has run out.

    Attributes:
        fitted_names: The friendly names of the products that are fitted again, in running order.
    """

    def __init__(
        self,
        model: ov.Model,
        layers: Sequence[UnitLayer],
        batches: Sequence[Tensors],
        divergence: Divergence,
        compile_model: Callable[[ov.Model], ov.CompiledModel],
        folder: Path,
    ) -> None:
        self._model = model
        self._layers = layers
        self._batches = batches
        self._divergence = divergence
        self._compile = compile_model
        self._folder = folder
        self._targets: Targets | None = None
        self.fitted_names = [layer.product.get_friendly_name() for layer in fitted_layers(model, layers)]
        self._key = reuse.content_key(
            library_versions(["torch"]),
            reuse.code_of("graph", "pruning", "tasks", "training"),
            hardware_of("CPU"),
            graph_content(model),
            self.fitted_names,
            batches,
            vars(divergence),
        )

    def ranked(self, check_limits: Callable[[], None]) -> list[RankedLayer]:
        """Return the order of each layer's units."""

        def rankings() -> list[_Ranking]:
            ranked, self._targets = self._run(check_limits)
            return [_Ranking(layer.order.units, layer.order.errors, layer.means) for layer in ranked]

        kept = reuse.reused_records(reuse.content_key(self._key, "ranking"), _Ranking, rankings)
        if self._targets is None:
            journal.note("Reusing an earlier run's ranking of the heads and neurons")
        return [RankedLayer(UnitOrder(layer.units, layer.errors), layer.means) for layer in kept]

    def refit(
        self, pruned: ov.Model, kept: Sequence[int], first_changed: int, check_limits: Callable[[], None]
    ) -> None:
        """Fit, in place, the graph whose layers have kept so many units. `refit` explains `first_changed`."""
        names = self.fitted_names[first_changed:]

        def fitted() -> Tensors:
            if self._targets is None:
                self._targets = self._kept_targets() or self._run(check_limits)[1]
            with tempfile.TemporaryDirectory(dir=self._folder) as folder:
                refit(pruned, first_changed, self._batches, self._targets, self._compile, Path(folder), check_limits)
            arrays = {}
            for name, layer in layers_named(pruned, names).items():
                place = names.index(name)
                arrays[f"weights {place}"], arrays[f"bias {place}"] = weights_of(layer)
            return arrays

        arrays = reuse.reused(reuse.content_key(self._key, "weights", kept), fitted)
        for name, layer in layers_named(pruned, names).items():
            place = names.index(name)
            set_linear(layer, arrays.pop(f"weights {place}"), arrays.pop(f"bias {place}"))
        pruned.validate_nodes_and_infer_types()

    def _run(self, check_limits: Callable[[], None]) -> tuple[list[RankedLayer], Targets]:
        """Run the survey, and keep its targets. Each layer's are an entry of their own, since all are very large."""
        ranked, targets = survey(
            self._model,
            self._layers,
            self._batches,
            self._divergence,
            self._compile,
            self._empty_folder(),
            check_limits,
        )
        for place in range(len(self.fitted_names)):
            reuse.keep(self._targets_key(place), targets.packed(place, len(self._batches)))
        return ranked, targets

    def _kept_targets(self) -> Targets | None:
        """Return the targets that an earlier run kept, or None if any of them are gone."""
        targets = Targets(self.fitted_names, self._empty_folder())
        for place in range(len(self.fitted_names)):
            arrays = reuse.load(self._targets_key(place))
            if arrays is None:
                return None
            targets.unpack(place, arrays)
        return targets

    def _targets_key(self, place: int) -> bytes:
        return reuse.content_key(self._key, "targets", place)

    def _empty_folder(self) -> Path:
        folder = self._folder / "targets"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        return folder
