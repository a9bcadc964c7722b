"""Evens out an activation's channels by moving the scale of outsized ones into the weights that read them.

The float model computes the same function. At run time the division merges into the quantizer.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.bundle.graph import constant_values, stored_constant
from ovdeploy.bundle.signature import Array
from ovdeploy.calibration.noise import ChannelNoise
from ovdeploy.calibration.sites import Calibrated

_NOISY = 0.02
_OUTSIZED = 6


def equalise(calibrated: Calibrated, noise: Mapping[str, ChannelNoise], kinds: set[str]) -> tuple[ov.Model, set[str]]:
    """The float model with its uneven sites evened out, and the names of the nodes that this added."""
    model, added = calibrated.source.clone(), set[str]()
    nodes = {node.get_friendly_name(): node for node in model.get_ops()}
    for site in calibrated.sites:
        channels = noise.get(site.name)
        if channels is None or channels.score < _NOISY:
            continue
        layers = [nodes[name] for name in site.layers if nodes[name].get_type_name() in kinds]
        layers = [layer for layer in layers if _input_view(layer, len(channels.peak)) is not None]
        scales = _scales(channels.peak, layers) if layers else None
        if scales is None:
            continue
        divided: dict[ov.Output, ov.Node] = {}
        for layer in layers:
            source = layer.input_value(0)
            if source not in divided:
                trailing = 0 if layer.get_type_name() == "MatMul" else len(source.get_partial_shape()) - 2
                divided[source] = opset13.multiply(source, (1 / scales).reshape(-1, *[1] * trailing))
                divided[source].set_friendly_name(f"{layer.get_friendly_name()}/equalise")
                added.add(divided[source].get_friendly_name())
            weights = _weights(layer) * scales.reshape(_input_view(layer, len(scales)) or ())
            layer.input(0).replace_source_output(divided[source].output(0))
            layer.input(1).replace_source_output(opset13.constant(weights).output(0))
    model.validate_nodes_and_infer_types()
    return model, added


def _weights(layer: ov.Node) -> Array:
    return constant_values(layer.input_value(1).get_node())


def _input_view(layer: ov.Node, channels: int) -> tuple[int, ...] | None:
    """The shape in which one number for each input channel lines up with the layer's weights."""
    if stored_constant(layer.input_value(1).get_node()) is None:
        return None
    shape, kind = list(layer.get_input_shape(1)), layer.get_type_name()
    if kind == "MatMul":
        attributes = layer.get_attributes()
        axes = () if len(shape) != 2 or attributes["transpose_a"] else (int(attributes["transpose_b"]),)
    else:
        axes = (0, 2) if kind == "GroupConvolution" else (1,)  # type: ignore[assignment]
    view = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
    return view if np.prod(view) == channels > 1 else None


def _scales(peaks: Array, layers: list[ov.Node]) -> Array | None:
    """The factors that leave each channel's activations and weights equally hard to quantize."""
    reach = np.zeros(len(peaks))
    for layer in layers:
        view = _input_view(layer, len(peaks)) or ()
        others = tuple(axis for axis, size in enumerate(view) if size == 1)
        reach = np.maximum(reach, np.abs(_weights(layer)).max(others).ravel())
    live = peaks > 0
    if not live.any() or peaks.max() < _OUTSIZED * np.median(peaks[live]):
        return None
    balance = np.sqrt(peaks / np.maximum(reach, 1e-30))
    # Only outsized channels move, and no further than the others' level: a quiet one may be loud on other data.
    scales: Array = np.minimum(balance / np.median(balance[live]), peaks / np.median(peaks[live])).clip(min=1)
    return scales.astype(np.float32) if scales.max() >= 2 else None
