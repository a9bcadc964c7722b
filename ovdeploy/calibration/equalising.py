"""Equalises an activation's channels by moving the scale of outlier channels into the weights that read them.

The float model computes the same function.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy import journal
from ovdeploy.bundle.graph import bias_input, constant_values, consumers, stored_constant, weighted_layers
from ovdeploy.calibration.groups import CalibratedGraph
from ovdeploy.calibration.noise import ChannelNoise
from ovdeploy.calibration.quantizer import QuantizationConfig
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.signature import Array, Signature, Tensors

_NOISY = 0.02
_MIN_PEAK_RATIO = 6
_LARGE_SCALE = 8
_SUFFIX = "/equalise"
# At this ratio of the highest peak to the median one, a typical channel keeps three bits of eight.
_OUTLIER_RATIO = 32


@dataclass(frozen=True)
class ChannelOutliers:
    """An activation that may need equalising: the layers that read it, and each channel's largest size."""

    layers: tuple[str, ...]
    peaks: Array
    # Without a sign of harm, only a gross imbalance is worth a change.
    is_harmed: bool = True


def noisy_groups(calibrated: CalibratedGraph, noise: Mapping[str, ChannelNoise]) -> list[ChannelOutliers]:
    measured = ((group, noise[group.name]) for group in calibrated.groups if group.name in noise)
    return [ChannelOutliers(group.layers, channels.peak, channels.score >= _NOISY) for group, channels in measured]


def scalable_kinds(config: QuantizationConfig) -> set[str]:
    # In a transformer, SmoothQuant does this for the linear layers.
    return {"Convolution", "GroupConvolution"} | (set() if config.transformer else {"MatMul"})


def equalise(source: ov.Model, groups: Iterable[ChannelOutliers], kinds: set[str]) -> tuple[ov.Model, set[str]]:
    """A copy of the float model with its outlier channels equalised, and the layers that read them."""
    model, changed = source.clone(), set[str]()
    nodes = {node.get_friendly_name(): node for node in model.get_ops()}
    for group in groups:
        layers = [nodes[name] for name in group.layers if nodes[name].get_type_name() in kinds]
        layers = [layer for layer in layers if input_channels(layer) == len(group.peaks)]
        scales = _scales(group.peaks, layers) if layers else None
        # With a large imbalance the harm may be in the weights instead, whose small ones round to zero.
        if scales is None or (not group.is_harmed and scales.max() < _LARGE_SCALE):
            continue
        readers: dict[ov.Output, list[ov.Node]] = defaultdict(list)
        for layer in layers:
            readers[layer.input_value(0)].append(layer)
            _scale(layer.input(1), scales.reshape(_input_view(layer)))
            changed.add(layer.get_friendly_name())
        for activation, sharing in readers.items():
            if not _divide_at_the_source(activation, sharing, scales):
                _divide_on_the_way(activation, sharing, scales)
    model.validate_nodes_and_infer_types()
    return model, changed


def added_nodes(model: ov.Model) -> set[str]:
    """The divisions that equalising put in. They must get no quantizer of their own."""
    return {node.get_friendly_name() for node in model.get_ops() if node.get_friendly_name().endswith(_SUFFIX)}


def _divide_at_the_source(source: ov.Output, readers: list[ov.Node], scales: Array) -> bool:
    """Scale down the layer that makes the channels, where only operators that keep a scale lie between.

    That helps the producing layer too: NNCF gives no filter a range below 1% of the largest filter's.
    """
    node, bias = source.get_node(), None
    if len(consumers(node)) != len(readers):
        return False
    while node.get_type_name() in ("Relu", "PRelu", "MaxPool"):
        node = node.input_value(0).get_node()
        if len(consumers(node)) != 1:
            return False
    if node.get_type_name() == "Add":
        parts = (part.get_node() for part in node.input_values())
        node = next((part for part in parts if stored_constant(part) is None), node)
        if (bias := bias_input(node)) is None:
            return False
    is_linear = node.get_type_name() == "MatMul"
    if node.get_type_name() not in ("Convolution", "MatMul") or any(
        (r.get_type_name() == "MatMul") != is_linear for r in readers
    ):
        return False
    if stored_constant(node.input_value(1).get_node()) is None:
        return False
    rank = len(node.get_input_shape(1))
    columns_first = is_linear and not node.get_attributes()["transpose_b"]
    _scale(node.input(1), 1 / scales.reshape(-1, *[1] * (0 if columns_first else rank - 1)))
    if bias is not None:
        _scale(bias, 1 / scales.reshape(-1, *[1] * (0 if is_linear else rank - 2)))
    return True


def _divide_on_the_way(source: ov.Output, readers: list[ov.Node], scales: Array) -> None:
    """At run time this division merges into the quantizer."""
    trailing = 0 if readers[0].get_type_name() == "MatMul" else len(source.get_partial_shape()) - 2
    divided = opset13.multiply(source, (1 / scales).reshape(-1, *[1] * trailing))
    # The same activation can be equalised twice, and each node needs a name of its own.
    earlier = source.get_node().get_friendly_name()
    divided.set_friendly_name((earlier if earlier.endswith(_SUFFIX) else readers[0].get_friendly_name()) + _SUFFIX)
    for layer in readers:
        layer.input(0).replace_source_output(divided.output(0))


def _scale(port: ov.Input, factors: Array) -> None:
    scaled = constant_values(port.get_source_output().get_node()) * factors
    port.replace_source_output(opset13.constant(scaled).output(0))


def _weights(layer: ov.Node) -> Array:
    return constant_values(layer.input_value(1).get_node())


def input_channels(layer: ov.Node) -> int:
    """How many input channels of the layer can be scaled apart; zero if none can."""
    count = math.prod(_input_view(layer))
    return count if count > 1 else 0


def _input_view(layer: ov.Node) -> tuple[int, ...]:
    """The shape in which one number for each input channel lines up with the layer's weights."""
    if stored_constant(layer.input_value(1).get_node()) is None:
        return ()
    shape, kind = list(layer.get_input_shape(1)), layer.get_type_name()
    if kind == "MatMul":
        attributes = layer.get_attributes()
        axes = () if len(shape) != 2 or attributes["transpose_a"] else (int(attributes["transpose_b"]),)
    else:
        axes = (0, 2) if kind == "GroupConvolution" else (1,)  # type: ignore[assignment]
    return tuple(size if axis in axes else 1 for axis, size in enumerate(shape))


def _scales(peaks: Array, layers: list[ov.Node]) -> Array | None:
    reach = np.zeros(len(peaks))
    for layer in layers:
        view = _input_view(layer)
        others = tuple(axis for axis, size in enumerate(view) if size == 1)
        reach = np.maximum(reach, np.abs(_weights(layer)).max(others).ravel())
    return balancing_scales(peaks, reach)


def balancing_scales(peaks: Array, reach: Array) -> Array | None:
    """The factors that leave each channel's activations (`peaks`) and weights (`reach`) equally hard to quantize."""
    live = peaks > 0
    if not live.any() or peaks.max() < _MIN_PEAK_RATIO * np.median(peaks[live]):
        return None
    balance = np.sqrt(peaks / np.maximum(reach, 1e-30))
    # Only outliers are scaled, and only down to the others' level: a small channel may be large on other data.
    scales: Array = np.minimum(balance / np.median(balance[live]), peaks / np.median(peaks[live])).clip(min=1)
    return scales.astype(np.float32) if scales.max() >= 2 else None


def equalised(
    source: ov.Model, config: QuantizationConfig, outliers: Iterable[ChannelOutliers]
) -> tuple[ov.Model, QuantizationConfig] | None:
    """The equalised model and the config to calibrate it with; None where nothing needs it."""
    model, changed = equalise(source, outliers, scalable_kinds(config))
    return (model, dataclasses.replace(config, ignored=config.ignored | added_nodes(model))) if changed else None


def find_channel_outliers(
    model: ov.Model, signature: Signature, feeds: Sequence[Tensors], config: QuantizationConfig
) -> list[ChannelOutliers]:
    """A few float passes, which cost far less than calibrating a model that is bound to miss."""
    model, kinds = model.clone(), scalable_kinds(config)
    readers: dict[ov.Output, list[ov.Node]] = defaultdict(list)
    for layer in weighted_layers(model):
        if layer.get_type_name() in kinds and layer.get_friendly_name() not in config.ignored and input_channels(layer):
            readers[layer.input_value(0)].append(layer)
    if not readers:
        return []
    engine = Engine.of_any_outputs(ov.Model(list(readers), model.get_parameters(), "peaks"), signature, Settings())
    runs = [
        [_peaks(values, layers[0]) for values, layers in zip(engine.in_order(feed), readers.values(), strict=True)]
        for feed in journal.track(feeds, "Looking for outlier channels")
    ]
    found = (
        ChannelOutliers(tuple(layer.get_friendly_name() for layer in layers), np.max(peaks, 0))
        for layers, peaks in zip(readers.values(), zip(*runs, strict=True), strict=True)
    )
    return [group for group in found if _has_outliers(group.peaks)]


def _peaks(values: Array, reader: ov.Node) -> Array:
    axis = values.ndim - 1 if reader.get_type_name() == "MatMul" else 1
    return np.asarray(np.abs(values).max(tuple(other for other in range(values.ndim) if other != axis), initial=0))


def _has_outliers(peaks: Array) -> bool:
    live = peaks[peaks > 0]
    return bool(live.size and np.isfinite(peaks).all() and live.max() >= _OUTLIER_RATIO * np.median(live))
