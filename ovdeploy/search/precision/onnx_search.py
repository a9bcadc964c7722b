"""The search's back end for QDQ ONNX, under ONNX Runtime."""

from __future__ import annotations

from collections.abc import Iterator

import openvino as ov

from ovdeploy import journal
from ovdeploy.calibration.groups import CalibratedGraph, QuantizedGraph
from ovdeploy.calibration.planning import needs_half_range
from ovdeploy.calibration.qdq import QdqGraph
from ovdeploy.calibration.quantizer import QuantizationConfig
from ovdeploy.evaluation.cost import graph_cost
from ovdeploy.graph.cost import GraphCost
from ovdeploy.runtime.devices import core, saturates
from ovdeploy.runtime.onnx_layers import names_in_openvino
from ovdeploy.runtime.onnx_session import OnnxSession, onnxruntime
from ovdeploy.search.precision.mixed_precision import MixedPrecisionSearch
from ovdeploy.search.precision.search import WORTH_KEEPING, Search


class OnnxSearch(Search):
    def first(self) -> QuantizedGraph:
        return QuantizedGraph("plain INT8", QdqGraph(self.evaluator.source, self.evaluator.calibration, self.config))

    def improve(self, first: QuantizedGraph) -> Iterator[QuantizedGraph]:
        graph = first.calibrated
        assert isinstance(graph, QdqGraph)
        if not graph.groups:
            return
        wide = graph.unclipped()
        repaired = QuantizedGraph("INT8, unclipped ranges", wide)
        trial = self.run(repaired)
        if trial.accepted:
            yield repaired
        if trial.divergence < WORTH_KEEPING * self.trials[0].divergence:
            first, graph = repaired, wide
        self.check_limits()
        yield from MixedPrecisionSearch(first, graph.measured_noise(self.evaluator.feeds), self).graphs()

    def compile(self, graph: bytes) -> OnnxSession:
        return OnnxSession(graph, self.evaluator.signature)

    def cost(self, calibrated: CalibratedGraph, *, in_float: bool) -> GraphCost:
        """Estimate it from the graph as OpenVINO reads it, and give the layers their ONNX names back."""
        assert isinstance(calibrated, QdqGraph)
        model = core().read_model(calibrated.build(calibrated.int8_layers(()) if in_float else ()))
        cost = graph_cost(model, self.evaluator.feeds[0], "CPU")
        onnx_names = {name: layer.name for layer in calibrated.wiring.layers for name in names_in_openvino(layer)}
        return GraphCost({onnx_names.get(name, name): time for name, time in cost.kernels.items()})

    def _prepared(self, model: ov.Model) -> ov.Model:
        """Its nodes must keep the names that they have in the ONNX file."""
        return model

    def _initial_config(self, ignored: frozenset[str], target: str | None) -> QuantizationConfig:
        onnxruntime()
        # Saturation comes from the processor's instructions, so OpenVINO's test of it holds for ONNX Runtime too.
        # Full-range weights could not be evaluated on such a processor.
        half_range = needs_half_range(target) or saturates("CPU")
        journal.note(
            "Calibrating for ONNX Runtime" + ", with 7-bit weights, which are safe on any x86 CPU" * half_range
        )
        return QuantizationConfig(half_range=half_range, ignored=ignored)
