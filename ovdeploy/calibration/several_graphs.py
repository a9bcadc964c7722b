"""The back end for a model of several graphs. To a search they look like one graph, with the groups of them all."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import openvino as ov

from ovdeploy.bundle.manifest import ONLY_GRAPH, Manifest
from ovdeploy.calibration.backend import CalibrationData, NoiseCauses
from ovdeploy.calibration.ir_backend import IrBackend
from ovdeploy.calibration.ir_graph import IrGraph
from ovdeploy.calibration.plan import ALL_INT8, PrecisionPlan, QuantizerGroup
from ovdeploy.calibration.planning import QuantizationScope
from ovdeploy.calibration.quantizer import QuantizationConfig
from ovdeploy.calibration.statistics import feeds_of
from ovdeploy.data.dataset import Indexed
from ovdeploy.errors import InputError
from ovdeploy.graph.cost import GraphCost
from ovdeploy.graph.layers import weighted_layers
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.loading import exact_engine
from ovdeploy.runtime.several_graphs import ModelEngine, flow_engine, joined_engines
from ovdeploy.signature import Signature, Tensors
from ovdeploy.tasks.samples import Sample


class SeveralGraphsBackend:
    """Calibrates each graph of a model on the inputs that it gets when the float model runs.

    A graph stays as it is if it has no layer to quantize, or if no calibration sample reaches it.

    Args:
        graphs: The float graphs by name. They are not changed.
        manifest: The model's manifest.
        data: The samples to calibrate on, as inputs of the whole model.
        scope: The nodes to leave in float, and the target device.
        settings: The device and settings under which graphs are compiled.
    """

    def __init__(
        self,
        graphs: Mapping[str, ov.Model],
        manifest: Manifest,
        data: CalibrationData,
        scope: QuantizationScope,
        settings: Settings,
    ) -> None:
        self._graphs = graphs
        self._manifest = manifest
        self._settings = settings
        self._recording = _Recording(graphs, manifest, data, settings)
        scopes = scope.by_graph(graphs, manifest)
        self._backends: dict[str, IrBackend] = {}
        for name, graph in graphs.items():
            if weighted_layers(graph) and self._recording.calibration[name]:
                own_data = _GraphData(self._recording, name, manifest.signatures[name])
                own_manifest = _manifest_for_planning(manifest, name)
                self._backends[name] = IrBackend(
                    graph, manifest.signatures[name], own_manifest, own_data, scopes[name], settings
                )
        if not self._backends:
            raise InputError(
                "None of this model's graphs has a convolution, a linear or a recurrent layer to quantize."
            )
        # Each graph has its own settings. A search only needs some to make its changes to.
        self.config = next(iter(self._backends.values())).config

    def calibrate(self, config: QuantizationConfig) -> CalibratedGraphs:
        """Return the graphs with their quantizers fitted.

        Each graph keeps its own settings, except for the fields in which `config` differs from `self.config`. Those
        changes apply to all graphs.
        """
        changes = {name: value for name, value in vars(config).items() if value != getattr(self.config, name)}
        return self.calibrate_adjusted(lambda own: dataclasses.replace(own, **changes))

    def calibrate_adjusted(self, adjust: Callable[[QuantizationConfig], QuantizationConfig]) -> CalibratedGraphs:
        """Return the graphs with their quantizers fitted, each under what `adjust` makes of its own settings."""
        calibrated = {name: backend.calibrate_adjusted(adjust) for name, backend in self._backends.items()}
        return CalibratedGraphs(calibrated, self._graphs, self._manifest)

    def compile(self, graph: Mapping[str, ov.Model]) -> ModelEngine:
        """Return the engine that runs the model, given all its graphs by name."""

        def engine_for(name: str) -> Engine:
            arguments = (graph[name], self._manifest.signatures[name], self._settings)
            return exact_engine(*arguments) or Engine(*arguments)

        return joined_engines(self._manifest, engine_for)

    def cost(self, calibrated: CalibratedGraphs, *, in_float: bool) -> GraphCost:
        """Estimate the time of each layer in one call of the model, with every group in float or in INT8."""
        kernels = {}
        for name, backend in self._backends.items():
            calls = len(self._recording.calibration[name]) / self._recording.model_calls
            own = backend.cost(calibrated.parts[name], in_float=in_float).kernels
            kernels.update({self._manifest.node_prefix(name) + layer: time * calls for layer, time in own.items()})
        return GraphCost(kernels)


# Calibrates a model as IR, however many graphs it has.
ModelBackend = IrBackend | SeveralGraphsBackend


def model_backend(
    graphs: Mapping[str, ov.Model],
    signature: Signature,
    manifest: Manifest,
    data: CalibrationData,
    scope: QuantizationScope,
    settings: Settings,
) -> ModelBackend:
    """Return the back end that calibrates a model as IR: that of its only graph, or one for all of its graphs."""
    if manifest.graphs:
        return SeveralGraphsBackend(graphs, manifest, data, scope, settings)
    return IrBackend(graphs[ONLY_GRAPH], signature, manifest, data, scope, settings)


def _manifest_for_planning(manifest: Manifest, name: str) -> Manifest:
    """Return the manifest from which the quantization of the graph `name` is planned.

    If that graph gives one of the model's outputs, it is the whole model's manifest with the graph's modules, so that
    the task is known. Otherwise it is the graph's own.
    """
    own = manifest.of_graph(name)
    outputs = {spec.name for spec in manifest.signature.outputs}
    if any(spec.name in outputs for spec in own.signature.outputs):
        return dataclasses.replace(manifest, modules=own.modules)
    return own


class CalibratedGraphs:
    """A model whose graphs have fitted quantizers. Its groups and layers are named `graph/name`.

    Args:
        parts: The calibrated graphs, by name.
        float_graphs: All of the model's graphs in float. Those that are not in `parts` ship as they are.
        manifest: The model's manifest.
    """

    def __init__(self, parts: Mapping[str, IrGraph], float_graphs: Mapping[str, ov.Model], manifest: Manifest) -> None:
        self.parts = parts
        self._float_graphs = float_graphs
        self._prefix = manifest.node_prefix
        self.groups = [
            QuantizerGroup(self._prefix(name) + group.name, tuple(self._prefix(name) + one for one in group.layers))
            for name, part in parts.items()
            for group in part.groups
        ]

    @property
    def dynamic_gains(self) -> dict[str, float]:
        """The share of each group's noise that dynamic INT8 would remove."""
        return self._merged({name: part.dynamic_gains for name, part in self.parts.items()})

    @property
    def noise_causes(self) -> NoiseCauses:
        """Where the noise of all the graphs together comes from."""
        causes = [part.noise_causes for part in self.parts.values()]
        return NoiseCauses(
            clipping=math.fsum(one.clipping for one in causes),
            rounding=math.fsum(one.rounding for one in causes),
            weights=math.fsum(one.weights for one in causes),
            total=math.fsum(one.total for one in causes),
            has_heavy_tails=any(one.has_heavy_tails for one in causes),
            uses_gptq=all(one.uses_gptq for one in causes),
        )

    def noise(self) -> dict[str, float]:
        """Return the noise that each group is expected to add, as a share of the signal from 0 to 1."""
        return self._merged({name: part.noise() for name, part in self.parts.items()})

    def build(self, plan: PrecisionPlan = ALL_INT8) -> dict[str, ov.Model]:
        """Return all of the model's graphs by name, each computing as `plan` says."""
        return {
            name: self.parts[name].build(self._plan_for(name, plan)) if name in self.parts else graph.clone()
            for name, graph in self._float_graphs.items()
        }

    def _plan_for(self, name: str, plan: PrecisionPlan) -> PrecisionPlan:
        """Return the part of `plan` that is about the named graph, under the graph's own names for its groups."""
        prefix = self._prefix(name)
        schemes = plan.schemes.items()
        return PrecisionPlan({group.removeprefix(prefix): one for group, one in schemes if group.startswith(prefix)})

    def _merged(self, by_graph: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
        return {self._prefix(name) + group: value for name, own in by_graph.items() for group, value in own.items()}


class _Recording:
    """Holds the inputs that each graph gets when the float model runs on the calibration data."""

    def __init__(
        self, graphs: Mapping[str, ov.Model], manifest: Manifest, data: CalibrationData, settings: Settings
    ) -> None:
        engines = {name: Engine(graph, manifest.signatures[name], settings) for name, graph in graphs.items()}
        self._engine = flow_engine(engines, manifest)
        self._data = data
        self.calibration = self._engine.calibration_feeds(feeds_of(data.calibration, manifest.signature))
        self.model_calls = math.ceil(len(data.calibration) / (manifest.signature.fixed_batch or 1))

    @functools.cached_property
    def rare_samples(self) -> dict[str, list[Tensors]]:
        return self._engine.feeds_by_graph(feeds_of(self._data.rare_samples, self._engine.signature))

    @functools.cached_property
    def feeds(self) -> dict[str, list[Tensors]]:
        return self._engine.feeds_by_graph(self._data.feeds)


@dataclasses.dataclass(frozen=True)
class _GraphData:
    """Offers one graph's recorded inputs as its `CalibrationData`."""

    recording: _Recording
    name: str
    signature: Signature

    @property
    def calibration(self) -> Indexed:
        return self._as_samples(self.recording.calibration[self.name])

    @property
    def rare_samples(self) -> Indexed:
        return self._as_samples(self.recording.rare_samples[self.name])

    @property
    def feeds(self) -> Sequence[Tensors]:
        return self.recording.feeds[self.name] or self.recording.calibration[self.name][:1]

    def _as_samples(self, feeds: Sequence[Tensors]) -> Indexed:
        """Return the feeds as samples. A fixed batch is taken apart, since calibration stacks its samples again."""
        size = self.signature.fixed_batch or 1
        if size > 1:
            feeds = [{name: one[row : row + 1] for name, one in feed.items()} for feed in feeds for row in range(size)]
        return Indexed(len(feeds), lambda index: Sample(feeds[index]))
