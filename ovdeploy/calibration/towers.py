"""The back end for a model with further towers, such as CLIP, where the samples bring texts to calibrate those on."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import openvino as ov

from ovdeploy.bundle.manifest import ONLY_GRAPH, Manifest
from ovdeploy.calibration.ir_backend import IrBackend
from ovdeploy.calibration.planning import QuantizationScope
from ovdeploy.calibration.several_graphs import CalibratedGraphs, ModelBackend, SeveralGraphsBackend, model_backend
from ovdeploy.data.dataset import Indexed
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.graph.cost import GraphCost
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.several_graphs import ModelEngine
from ovdeploy.runtime.towers import LazyTower
from ovdeploy.signature import Tensors


def backend_with_towers(
    graphs: Mapping[str, ov.Model],
    manifest: Manifest,
    evaluator: Evaluator,
    scope: QuantizationScope,
    settings: Settings,
) -> ModelBackend:
    """Return the back end that calibrates a model's graphs, and each further tower for which the samples have data."""
    if not evaluator.tower_calibration:
        return model_backend(graphs, evaluator.signature, manifest, evaluator, scope, settings)
    return TowersBackend(graphs[ONLY_GRAPH], manifest, evaluator, scope, settings)


class TowersBackend(SeveralGraphsBackend):
    """Calibrates a model's graph on the samples, and its further towers on the documents that came with them.

    To a search they look like one graph, so one budget holds for what the towers do together.

    Args:
        graph: The model's own float graph. It is not changed.
        manifest: The model's manifest.
        evaluator: Holds the samples, and the bundle that has the float towers.
        scope: The nodes to leave in float, and the target device.
        settings: The device and settings under which graphs are compiled.
    """

    def __init__(
        self, graph: ov.Model, manifest: Manifest, evaluator: Evaluator, scope: QuantizationScope, settings: Settings
    ) -> None:
        documents = evaluator.tower_calibration
        towers = {name: evaluator.source.part(name).read_model() for name in documents}
        self._graphs = {ONLY_GRAPH: graph, **towers}
        self._manifest = manifest
        scopes = scope.by_graph(self._graphs, manifest)
        main = IrBackend(graph, evaluator.signature, manifest, evaluator, scopes[ONLY_GRAPH], settings)
        self._backends = {ONLY_GRAPH: main}
        for name, tower in towers.items():
            own = manifest.of_graph(name)
            self._backends[name] = IrBackend(
                tower, own.signature, own, _TowerData(documents[name]), scopes[name], settings
            )
        self.config = main.config

    def compile(self, graph: Mapping[str, ov.Model]) -> ModelEngine:
        """Return the engine of the model's own graph with those of its towers, given all their graphs by name."""

        def tower(name: str) -> LazyTower:
            return LazyTower(lambda: self._backends[name].compile(graph[name]))

        engine = self._backends[ONLY_GRAPH].compile(graph[ONLY_GRAPH])
        engine.towers = {name: tower(name) for name in graph if name != ONLY_GRAPH}
        return engine

    def cost(self, calibrated: CalibratedGraphs, *, in_float: bool) -> GraphCost:
        """Estimate the time of each layer in one call of each tower, with every group in float or in INT8."""
        kernels = {}
        for name, backend in self._backends.items():
            own = backend.cost(calibrated.parts[name], in_float=in_float).kernels
            kernels.update({self._manifest.node_prefix(name) + layer: time for layer, time in own.items()})
        return GraphCost(kernels)


@dataclasses.dataclass(frozen=True)
class _TowerData:
    """Offers the documents that a tower reads as its `CalibrationData`."""

    calibration: Indexed

    @property
    def rare_samples(self) -> Indexed:
        return self.calibration.subset([])

    @property
    def feeds(self) -> Sequence[Tensors]:
        return [self.calibration[0].inputs]
