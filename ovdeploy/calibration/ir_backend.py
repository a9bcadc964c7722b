"""The back end that calibrates a model as OpenVINO IR."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.calibration.backend import CalibrationData
from ovdeploy.calibration.fitting import Calibration
from ovdeploy.calibration.ir_graph import IrGraph
from ovdeploy.calibration.planning import QuantizationScope, initial_config, normalised
from ovdeploy.calibration.quantizer import QuantizationConfig
from ovdeploy.calibration.slow_layers import slower_in_int8
from ovdeploy.calibration.statistics import feeds_of
from ovdeploy.evaluation.cost import graph_cost
from ovdeploy.evaluation.kept_outputs import keep_outputs
from ovdeploy.graph.cost import GraphCost
from ovdeploy.graph.skeleton import graph_content
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.loading import exact_engine
from ovdeploy.signature import Signature
from ovdeploy.simplifying.rewrites import simplified_and_checked


class IrBackend:
    """Calibrates one float IR graph, and runs its quantized forms with OpenVINO.

    Args:
        model: The float graph. It is not changed.
        signature: The graph's inputs and outputs.
        manifest: The bundle's manifest, which names the modules and the task.
        data: The samples to calibrate on.
        scope: The nodes to leave in float, and the target device.
        settings: The device and settings under which graphs are compiled.
    """

    def __init__(
        self,
        model: ov.Model,
        signature: Signature,
        manifest: Manifest,
        data: CalibrationData,
        scope: QuantizationScope,
        settings: Settings,
    ) -> None:
        self._model = normalised(simplified_and_checked(model, signature, feeds_of(data.calibration, signature)))
        self._signature = signature
        self._data = data
        self._settings = settings
        # The user names nodes as they were exported, and fusing adds new ones.
        tail = dataclasses.replace(scope, ignore=()).float_nodes(self._model, manifest)
        ignored = scope.float_nodes(model, manifest) | tail
        self.config = initial_config(self._model, ignored, settings.device, scope.target_device)
        first = next(iter(feeds_of(data.calibration, signature)))
        self._slower = slower_in_int8(self._model, first, settings.device, scope.target_device) - ignored
        if self._slower:
            journal.note(f"Leaving {len(self._slower)} attention step(s) or layer(s) in float, where INT8 is slower")
        self._calibrations: dict[tuple[frozenset[str], bool], Calibration] = {}

    def calibrate(self, config: QuantizationConfig) -> IrGraph:
        """Return the model with its quantizers fitted under `config`.

        The samples are run again only if the ignored nodes or the choice of samples differ from earlier calls.
        """
        config = dataclasses.replace(config, ignored=config.ignored | self._slower)
        key = (config.ignored, config.rare_classes)
        if key not in self._calibrations:
            samples = self._data.calibration
            if config.rare_classes:
                samples = samples.followed_by(self._data.rare_samples)
            self._calibrations[key] = Calibration(self._model, self._signature, samples, config)
        return self._calibrations[key].fitted(config)

    def calibrate_adjusted(self, adjust: Callable[[QuantizationConfig], QuantizationConfig]) -> IrGraph:
        """Return the model with its quantizers fitted under what `adjust` makes of the settings of plain INT8."""
        return self.calibrate(adjust(self.config))

    def compile(self, graph: ov.Model) -> Engine:
        """Return an engine for `graph`. It emulates the INT8 sums if this CPU's own would saturate."""
        engine = exact_engine(graph, self._signature, self._settings) or Engine(graph, self._signature, self._settings)
        keep_outputs(engine, graph_content(graph))
        return engine

    def cost(self, calibrated: IrGraph, *, in_float: bool) -> GraphCost:
        """Estimate the time of each layer, with every group in float or with every group in INT8."""
        model = calibrated.source if in_float else calibrated.quantized
        return graph_cost(model, self._data.feeds[0], self._settings.device, stepped=self._signature.stepped)
