"""A float ONNX graph with its ranges, from which QDQ graphs are built with any of the layers left in float.

ONNX Runtime's QDQQuantizer writes the graph. Its `quantize_static`, like NNCF's ONNX back end, would calibrate again
for each choice of layers, so the ranges are measured here, once.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.publishing import scratch_folder
from ovdeploy.calibration.groups import CalibratedGraph, QuantizerGroup
from ovdeploy.calibration.quantizer import QuantizationConfig
from ovdeploy.data.dataset import Indexed, stack
from ovdeploy.errors import InputError, gist
from ovdeploy.graph.names import module_of
from ovdeploy.runtime.onnx_layers import ACTIVATIONS, OnnxGraphIndex, module_behind, names_in_openvino
from ovdeploy.runtime.onnx_session import OnnxSession, OnnxSettings, checked_onnx_file, onnxruntime
from ovdeploy.signature import Signature, Tensors, TensorSpec

_LAYERS = ("Conv", "Gemm", "MatMul")
# Between convolutions these run in INT8 too, which saves converting back and forth.
_BETWEEN = ("Add", "Concat", "MaxPool", "AveragePool", "GlobalAveragePool")
_PER_CHANNEL_OPSET = 13
_MAX_BYTES = 2**31 - 2**24


class QdqGraph(CalibratedGraph):
    """Each layer is a group, since ONNX Runtime's INT8 convolution needs both its input and its output quantized."""

    def __init__(self, bundle: Bundle, data: Indexed, config: QuantizationConfig) -> None:
        original = _load(bundle)
        ignored = {n.name: n.name for n in original.graph.node if config.ignored.intersection(names_in_openvino(n))}
        self.modules = {
            n.name: name for n in original.graph.node if (name := module_behind(n, bundle.manifest.modules))
        }
        self.source, self._half_range = _folded(original), config.half_range
        graph, self.wiring = self.source.graph, OnnxGraphIndex(self.source.graph)
        self._ignored = {node.name for node in graph.node if module_of(node.name, ignored)}
        floats = {tensor.name for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT}
        able = (node for node in self.wiring.layers if node.op_type in _LAYERS and node.input[1] in floats)
        self._layers = [node for node in able if node.name not in self._ignored]
        self.ranges = {}
        self.groups = [QuantizerGroup(node.name, (node.name,)) for node in self._layers]
        tensors = {name for node in self._in_int8((), any_subset=True) for name in (*node.input, *node.output)}
        self._observer = (
            RangeObserver(self.source, bundle.signature, tensors - self.wiring.constants) if tensors else None
        )
        feeds = (stack([sample], bundle.signature.fixed_batch) for sample in data)
        self._ranges, self._extremes = self._observer.ranges(feeds, len(data)) if self._observer else ({}, {})

    def unclipped(self) -> QdqGraph:
        """With ranges from the least and greatest values seen."""
        other = copy.copy(self)
        other._ranges = self._extremes
        return other

    def measured_noise(self, feeds: Sequence[Tensors]) -> dict[str, float]:
        """For each layer, that of the worse of its quantizers."""
        own = {
            node.name: {node.input[0]: 1, self.wiring.activated(node): 1}
            if node.op_type == "Conv"
            else {node.input[0]: -1}
            for node in self._layers
        }
        axes = {name: axis for tensors in own.values() for name, axis in tensors.items()}
        shares = self._observer.noise(feeds, self._ranges, axes) if self._observer else {}
        return {layer: max(shares.get(name, 0.0) for name in tensors) for layer, tensors in own.items()}

    def build(self, reverted: Collection[str] = ()) -> bytes:
        from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
        from onnxruntime.quantization.calibrate import TensorsData

        nodes, model = self._in_int8(reverted), copy.deepcopy(self.source)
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

    def _in_int8(self, reverted: Collection[str], *, any_subset: bool = False) -> list[Any]:
        """The layers, and what lies between them, where that quantizes no input of a layer in float."""
        wiring, chosen, made = self.wiring, [], set[str]()
        layers = {node.name for node in self._layers} - set(reverted)
        exact = set() if any_subset else {node.input[0] for node in wiring.layers if node.name not in layers}
        for node in wiring.nodes:
            if node.op_type in _BETWEEN:
                is_fed = (any if node.op_type == "Add" else all)(name in made for name in node.input)
                is_barred = (exact | wiring.constants).intersection([*node.input, wiring.activated(node)])
                is_wanted = is_fed and not is_barred and len(node.output) == 1 and node.name not in self._ignored
            else:
                is_wanted = node.name in layers or (node.op_type in ACTIVATIONS and node.input[0] in made)
            if is_wanted:
                chosen.append(node)
                made.update(node.output if node.op_type not in ("Gemm", "MatMul") else ())
        return chosen


def _load(bundle: Bundle) -> onnx.ModelProto:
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
    """ONNX lets nodes go without names; OpenVINO then takes their outputs', and so do we."""
    seen = {""}
    for node in graph.node:
        node.name = node.output[0] if node.name in seen else node.name
        seen.add(node.name)


def _folded(model: onnx.ModelProto) -> onnx.ModelProto:
    """With constants and batch norms folded, in standard operators."""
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
    """ONNX Runtime quantizes, as it loads, a float layer that lies between quantizers. A no-op before it stops that."""
    wiring, floor = OnnxGraphIndex(graph), "ovdeploy/lowest"
    exposed = [
        layer
        for layer in wiring.layers
        if layer.input[1] not in wiring.maker
        and getattr(wiring.maker.get(layer.input[0]), "op_type", "") == "DequantizeLinear"
        and any(node.op_type == "QuantizeLinear" for node in wiring.readers[wiring.activated(layer)])
    ]
    if exposed:
        graph.initializer.append(onnx.numpy_helper.from_array(np.array(np.finfo(np.float32).min), floor))
    for layer in exposed:
        name, place = f"{layer.name}_in_float", [node.name for node in graph.node].index(layer.name)
        fence, layer.input[0] = onnx.helper.make_node("Max", [layer.input[0], floor], [name], name), name
        graph.node.insert(place, fence)


def _tidied(model: onnx.ModelProto) -> onnx.ModelProto:
    """Without the operator sets that ONNX Runtime lists and no node uses, which other tools stumble on."""
    used = {"", *(node.domain for node in model.graph.node), *(function.domain for function in model.functions)}
    for entry in [entry for entry in model.opset_import if entry.domain not in used]:
        model.opset_import.remove(entry)
    return model


def _mean_share(noise: np.ndarray, signal: np.ndarray) -> float:
    live = signal > 0
    return float(np.minimum(noise[live] / signal[live], 1).mean()) if live.any() else 0.0


TensorLimits = Mapping[str, tuple[float, float]]


class RangeObserver:
    def __init__(self, model: onnx.ModelProto, signature: Signature, tensors: Iterable[str]) -> None:
        names, exposed = sorted(tensors), onnx.ModelProto()
        exposed.CopyFrom(model)
        del exposed.graph.output[:]
        exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        outputs = tuple(TensorSpec(name, (), "float32") for name in names)
        plain = OnnxSettings(graph_optimization="none")
        self._session = OnnxSession(exposed.SerializeToString(), Signature(signature.inputs, outputs), settings=plain)

    def ranges(self, feeds: Iterable[Tensors], count: int) -> tuple[TensorLimits, TensorLimits]:
        """The mean of each sample's extremes, which a stray value hardly moves, and the extremes of them all."""
        rows: dict[str, list[tuple[float, float]]] = {}
        for name, values in self._tensors(feeds, f"Calibrating on {count} samples", count):
            rows.setdefault(name, []).append((values.min(initial=0), values.max(initial=0)))
        sides = {name: np.nan_to_num(np.array(pairs, float).T, posinf=0, neginf=0) for name, pairs in rows.items()}
        usual = {name: (float(lows.mean()), float(highs.mean())) for name, (lows, highs) in sides.items()}
        return usual, {name: (float(lows.min()), float(highs.max())) for name, (lows, highs) in sides.items()}

    def noise(self, feeds: Sequence[Tensors], ranges: TensorLimits, axes: Mapping[str, int]) -> dict[str, float]:
        """Noise over signal, channel by channel: from 0, harmless, to 1, where every channel is lost."""
        sums: dict[str, list[np.ndarray]] = {}
        for name, values in self._tensors(feeds, "Measuring each quantizer's noise", len(feeds)):
            if name not in axes or values.ndim < 2 or not values.size:
                continue
            low, high = ranges[name]
            step, rows = max((high - low) / 255, 1e-30), np.moveaxis(values, axes[name], 0)
            rows = rows.reshape(len(rows), -1)
            error = np.rint(rows.clip(low, high) / step) * step - rows
            sums.setdefault(name, []).append(np.square([rows, error]).sum(-1, np.float64))
        totals = {name: np.nan_to_num(np.sum(parts, 0)) for name, parts in sums.items()}
        return {name: _mean_share(noise, signal) for name, (signal, noise) in totals.items()}

    def _tensors(self, feeds: Iterable[Tensors], title: str, count: int) -> Iterator[tuple[str, np.ndarray]]:
        for feed in journal.track(feeds, title, count):
            yield from self._session(feed).items()
