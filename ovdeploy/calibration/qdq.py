"""A float ONNX graph with its ranges, from which QDQ graphs are built with any of the layers left in float.

ONNX Runtime's QDQQuantizer writes the graph. Its `quantize_static`, like NNCF's ONNX back end, would calibrate again
for each choice of layers, so the ranges are measured here, once.
"""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.work_folders import scratch_folder
from ovdeploy.calibration.backend import CalibrationData
from ovdeploy.calibration.plan import ALL_INT8, PrecisionPlan, QuantizerGroup
from ovdeploy.calibration.qdq_ranges import RangeObserver, TensorLimits
from ovdeploy.calibration.quantizer import QuantizationConfig
from ovdeploy.data.dataset import stack
from ovdeploy.errors import InputError, gist
from ovdeploy.graph.names import module_of
from ovdeploy.runtime.onnx_layers import ACTIVATIONS, OnnxGraphIndex, module_behind, names_in_openvino
from ovdeploy.runtime.onnx_session import checked_onnx_file, onnxruntime

_LAYERS = ("Conv", "Gemm", "MatMul")
# Between convolutions these run in INT8 too, which saves converting back and forth.
_BETWEEN = ("Add", "Concat", "MaxPool", "AveragePool", "GlobalAveragePool")
_PER_CHANNEL_OPSET = 13
_MAX_BYTES = 2**31 - 2**24


class QdqGraph:
    """A calibrated ONNX graph, whose layers can each run in INT8 or in float.

    Each layer is a group, since ONNX Runtime's INT8 convolution needs both its input and its output quantized.

    Attributes:
        groups: One group for each layer that can be quantized.
        index: The float graph's nodes, and how they are connected.
        modules: The torch module behind each ONNX node.
        dynamic_gains: Empty, since no QDQ layer can have dynamic ranges.
        noise_causes: None, since the noise is measured as a whole.
    """

    def __init__(self, bundle: Bundle, data: CalibrationData, config: QuantizationConfig) -> None:
        original = _load(bundle)
        ignored = {n.name: n.name for n in original.graph.node if config.ignored.intersection(names_in_openvino(n))}
        modules = {node.name: module_behind(node, bundle.manifest.modules) for node in original.graph.node}
        self.modules = {name: module for name, module in modules.items() if module}
        self._data = data
        self._half_range = config.half_range
        self._source = _folded(original)

        graph = self._source.graph
        self.index = OnnxGraphIndex(graph)
        self._ignored = {node.name for node in graph.node if module_of(node.name, ignored)}
        floats = {tensor.name for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT}
        able = (node for node in self.index.layers if node.op_type in _LAYERS and node.input[1] in floats)
        self._layers = [node for node in able if node.name not in self._ignored]
        self.groups = [QuantizerGroup(node.name, (node.name,)) for node in self._layers]
        self.dynamic_gains: dict[str, float] = {}
        self.noise_causes = None

        self._observer: RangeObserver | None = None
        self._ranges: TensorLimits = {}
        self._extremes: TensorLimits = {}
        tensors = {name for node in self._in_int8(ALL_INT8, any_plan=True) for name in (*node.input, *node.output)}
        if tensors:
            self._observer = RangeObserver(self._source, bundle.signature, tensors - self.index.constants)
            feeds = (stack([sample], bundle.signature.fixed_batch) for sample in data.calibration)
            self._ranges, self._extremes = self._observer.ranges(feeds, len(data.calibration))

    def unclipped(self) -> QdqGraph:
        """Return a copy whose ranges reach from the least to the greatest value seen in calibration."""
        other = copy.copy(self)
        other._ranges = self._extremes
        return other

    def noise(self) -> dict[str, float]:
        """Return, by layer name, the share of the signal that quantizing its activations loses on a few batches.

        For a convolution it is the larger of the shares at its input and its output. Other layers count only their
        input.
        """
        quantized = {node.name: self._quantized_tensors(node) for node in self._layers}
        axes = {name: axis for tensors in quantized.values() for name, axis in tensors.items()}
        shares = self._observer.noise(self._data.feeds, self._ranges, axes) if self._observer else {}
        return {layer: max(shares.get(name, 0.0) for name in tensors) for layer, tensors in quantized.items()}

    def _quantized_tensors(self, layer: onnx.NodeProto) -> dict[str, int]:
        """Return the tensors to quantize for `layer`, each with its channel axis.

        Those are its first input and, for a convolution, also its output after the activation function.
        """
        if layer.op_type == "Conv":
            return {layer.input[0]: 1, self.index.activated(layer): 1}
        return {layer.input[0]: -1}

    def build(self, plan: PrecisionPlan = ALL_INT8) -> bytes:
        """Return the serialized QDQ graph that computes as `plan` says."""
        from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
        from onnxruntime.quantization.calibrate import TensorsData

        nodes = self._in_int8(plan)
        model = copy.deepcopy(self._source)
        if not nodes:
            return bytes(model.SerializeToString())
        ranges = {name: tuple(np.array(end, np.float32) for end in pair) for name, pair in self._ranges.items()}
        try:
            with journal.quiet():
                quantizer = QDQQuantizer(
                    model,
                    per_channel=True,
                    reduce_range=self._half_range,
                    weight_qType=QuantType.QInt8,
                    activation_qType=QuantType.QUInt8,
                    tensors_range=TensorsData(CalibrationMethod.MinMax, ranges),
                    nodes_to_quantize=[node.name for node in nodes],
                    nodes_to_exclude=[],
                    op_types_to_quantize=[*_LAYERS, *_BETWEEN, *ACTIVATIONS],
                    # Its linear kernels can give floats, which keeps scores and attention exact.
                    extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
                )
                model = quantizer.quantize_model()
                quantizer.model.topological_sort()
        except Exception as error:
            journal.log.info("ONNX Runtime's quantizer failed", exc_info=True)
            raise InputError(
                f"ONNX Runtime cannot quantize this model: {gist(error)}. Leave the layer at fault out with --ignore."
            ) from error
        _fence_float_layers(model.graph)
        return bytes(_tidied(model).SerializeToString())

    def _in_int8(self, plan: PrecisionPlan, *, any_plan: bool = False) -> list[Any]:
        """Return the nodes to quantize: the plan's INT8 layers, and the operators between them.

        An operator is left out if it would quantize the input of a float layer, unless `any_plan` asks for every
        node that some plan could need.
        """
        index = self.index
        chosen = []
        made = set[str]()
        layers = plan.int8_layers(self.groups)
        exact = set() if any_plan else {node.input[0] for node in index.layers if node.name not in layers}
        for node in index.nodes:
            if node.op_type in _BETWEEN:
                is_fed = (any if node.op_type == "Add" else all)(name in made for name in node.input)
                is_barred = (exact | index.constants).intersection([*node.input, index.activated(node)])
                is_wanted = is_fed and not is_barred and len(node.output) == 1 and node.name not in self._ignored
            else:
                is_wanted = node.name in layers or (node.op_type in ACTIVATIONS and node.input[0] in made)
            if is_wanted:
                chosen.append(node)
                made.update(node.output if node.op_type not in ("Gemm", "MatMul") else ())
        return chosen


def _load(bundle: Bundle) -> onnx.ModelProto:
    """Read the bundle's ONNX file, at an opset that has a scale for each channel, and give every node a name."""
    file = checked_onnx_file(bundle)
    if sum(part.stat().st_size for part in (file, Path(f"{file}.data")) if part.exists()) > _MAX_BYTES:
        raise InputError(f"{bundle} is over 2 GB, the limit for --format onnx. Leave that out to make an IR.")
    model = onnx.load(file)
    if max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")) < _PER_CHANNEL_OPSET:
        try:
            model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
        except (RuntimeError, onnx.version_converter.ConvertError) as error:
            raise InputError(f"{file} must have opset 13 or later; export it again ({gist(error)}).") from error
    _name_each(model.graph)
    return model


def _name_each(graph: onnx.GraphProto) -> None:
    """Name each node that has no name of its own after its first output, as OpenVINO does."""
    seen = {""}
    for node in graph.node:
        node.name = node.output[0] if node.name in seen else node.name
        seen.add(node.name)


def _folded(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of the model with its constants and batch norms folded, in standard operators."""
    runtime = onnxruntime()
    with scratch_folder() as folder:
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(folder / "folded.onnx")
        try:
            runtime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot open the float model: {gist(error)}.") from error
        folded = onnx.load(options.optimized_model_filepath)
    _name_each(folded.graph)
    return onnx.shape_inference.infer_shapes(_tidied(folded))


def _fence_float_layers(graph: onnx.GraphProto) -> None:
    """Insert a Max node that changes no value before each float layer whose input and output are both quantized.

    Without it, ONNX Runtime would quantize that layer too while it loads the model.
    """
    index = OnnxGraphIndex(graph)
    floor = "ovdeploy/lowest"
    exposed = [
        layer
        for layer in index.layers
        if layer.input[1] not in index.maker
        and getattr(index.maker.get(layer.input[0]), "op_type", "") == "DequantizeLinear"
        and any(node.op_type == "QuantizeLinear" for node in index.readers[index.activated(layer)])
    ]
    if exposed:
        graph.initializer.append(onnx.numpy_helper.from_array(np.array(np.finfo(np.float32).min), floor))
    for layer in exposed:
        name = f"{layer.name}_in_float"
        place = [node.name for node in graph.node].index(layer.name)
        fence = onnx.helper.make_node("Max", [layer.input[0], floor], [name], name)
        layer.input[0] = name
        graph.node.insert(place, fence)


def _tidied(model: onnx.ModelProto) -> onnx.ModelProto:
    """Remove the operator sets that no node uses, which other tools stumble on, and return the model."""
    used = {"", *(node.domain for node in model.graph.node), *(function.domain for function in model.functions)}
    for entry in [entry for entry in model.opset_import if entry.domain not in used]:
        model.opset_import.remove(entry)
    return model
