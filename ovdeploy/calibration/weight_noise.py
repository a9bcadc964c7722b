"""How much of each filter's output the rounding of its weights destroys.

A weight counts by the energy of the channel that it reads. Large weights on a silent channel set a filter's range and
add nothing to its output, so the weights that matter round to zero while the activations show no fault.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import openvino as ov

from ovdeploy.bundle.graph import constant_values, stored_constant
from ovdeploy.calibration.groups import CalibratedGraph
from ovdeploy.calibration.noise import ChannelNoise, Grid, mean_share
from ovdeploy.signature import Array


def group_scores(calibrated: CalibratedGraph, noise: Mapping[str, ChannelNoise]) -> dict[str, float]:
    """For each site, from 0 to 1, the worse of its quantizer's noise and its layers' weights'."""
    nodes = {node.get_friendly_name(): node for node in calibrated.quantized.get_ops()}
    measured = ((group, noise[group.name]) for group in calibrated.groups if group.name in noise)
    return {
        group.name: max([channels.score, *(_score(nodes[layer], channels.signal) for layer in group.layers)])
        for group, channels in measured
    }


def _score(layer: ov.Node, energy: Array) -> float:
    quantizer = layer.input_value(1).get_node()
    parts = [source.get_node() for source in quantizer.input_values()]
    if quantizer.get_type_name() != "FakeQuantize" or not all(map(stored_constant, parts)):
        return 0.0
    weights, grid = constant_values(parts[0]), Grid(quantizer)
    error = grid.rounded(grid.clipped(weights)) - weights
    return mean_share(*(_by_filter(layer, np.square(values), energy) for values in (error, weights)))


def _by_filter(layer: ov.Node, squares: Array, energy: Array) -> Array:
    kind = layer.get_type_name()
    if kind == "MatMul" and squares.ndim == 2:
        grouped = (squares if layer.get_attributes()["transpose_b"] else squares.T)[None]
    elif kind in ("Convolution", "GroupConvolution"):
        grouped = squares[None] if kind == "Convolution" else squares
        grouped = grouped.reshape(*grouped.shape[:3], -1).sum(3)
    else:
        return np.zeros(0)
    count, _, inputs = grouped.shape
    # After a concatenation or a flattening, the quantizer's channels are not the layer's.
    shares = energy.reshape(count, inputs) if energy.size == count * inputs else np.ones((count, inputs))
    return np.asarray(np.einsum("gfi,gi->gf", grouped, shares))
