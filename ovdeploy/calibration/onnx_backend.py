"""The back end that calibrates a model as QDQ ONNX, for ONNX Runtime."""

from __future__ import annotations

import functools

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.calibration.backend import CalibrationData
from ovdeploy.calibration.plan import ALL_INT8, PrecisionPlan
from ovdeploy.calibration.planning import QuantizationScope, needs_half_range
from ovdeploy.calibration.qdq import QdqGraph
from ovdeploy.calibration.quantizer import QuantizationConfig
from ovdeploy.evaluation.cost import graph_cost
from ovdeploy.graph.cost import GraphCost
from ovdeploy.runtime.devices import core, saturates
from ovdeploy.runtime.onnx_layers import names_in_openvino
from ovdeploy.runtime.onnx_session import OnnxSession, onnxruntime


class OnnxBackend:
    """Calibrates a bundle's ONNX file, and runs its quantized forms with ONNX Runtime.

    Args:
        bundle: The float bundle, which must hold an ONNX file.
        data: The samples to calibrate on.
        scope: The nodes to leave in float, and the target device.
    """

    def __init__(self, bundle: Bundle, data: CalibrationData, scope: QuantizationScope) -> None:
        self._bundle = bundle
        self._data = data
        # The graph is not fused, since its nodes must keep the names that they have in the ONNX file.
        ignored = scope.float_nodes(bundle.read_model(), bundle.manifest)
        onnxruntime()
        # Saturation comes from the processor's instructions, so OpenVINO's test of it holds for ONNX Runtime too.
        # Full-range weights could not be evaluated on such a processor.
        half_range = needs_half_range(scope.target_device) or saturates("CPU")
        weights = ", with 7-bit weights, which are safe on any x86 CPU" if half_range else ""
        journal.note(f"Calibrating for ONNX Runtime{weights}")
        self.config = QuantizationConfig(half_range=half_range, ignored=ignored)

    def calibrate(self, config: QuantizationConfig) -> QdqGraph:
        """Return the calibrated graph, with unclipped ranges if `config.ranges` is "MINMAX" and else the usual.

        The other fields of `config` are ignored. Only the first call runs the calibration samples.
        """
        return self._plain.unclipped() if config.ranges == "MINMAX" else self._plain

    def compile(self, graph: bytes) -> OnnxSession:
        """Return an ONNX Runtime session for the serialized `graph`."""
        return OnnxSession(graph, self._bundle.signature)

    def cost(self, calibrated: QdqGraph, *, in_float: bool) -> GraphCost:
        """Estimate the time of each layer from the graph as OpenVINO reads it, under the layers' ONNX names."""
        plan = PrecisionPlan.with_float(group.name for group in calibrated.groups) if in_float else ALL_INT8
        cost = graph_cost(core().read_model(calibrated.build(plan)), self._data.feeds[0], "CPU")
        onnx_names = {name: layer.name for layer in calibrated.index.layers for name in names_in_openvino(layer)}
        return GraphCost({onnx_names.get(name, name): time for name, time in cost.kernels.items()})

    @functools.cached_property
    def _plain(self) -> QdqGraph:
        """The graph with the usual ranges. Making it runs the calibration samples."""
        return QdqGraph(self._bundle, self._data, self.config)
