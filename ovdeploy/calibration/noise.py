"""How much of each channel's signal a quantizer destroys, for all quantizers in one pass.

Noise is set against signal channel by channel. Over a whole tensor, one outlier channel would hide
that all the others round to zero.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.graph import CONVOLUTIONS, constant_values, consumers, stored_constant
from ovdeploy.calibration.groups import CalibratedGraph
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.signature import Array, Signature, Tensors

_SPIKE = 10


@dataclass(frozen=True)
class ChannelNoise:
    peak: Array
    signal: Array
    noise: Array
    # The part of the noise that comes from values outside the range.
    clipped: Array
    # The count of values that are not zero, before and after rounding.
    active: Array
    surviving: Array

    @property
    def is_heavy_tailed(self) -> bool:
        """Whether spikes within the channels, which no equalising reaches, make most values round to zero."""
        live = self.signal > 0
        if not live.any() or self.surviving.sum() > self.active.sum() / 2:
            return False
        return bool(np.median(self.peak[live] / np.sqrt(self.signal[live] / self.active[live])) > _SPIKE)

    @property
    def score(self) -> float:
        """From 0, harmless, to 1, where every channel is lost."""
        return mean_share(self.noise, self.signal)

    @property
    def clipping_score(self) -> float:
        return mean_share(self.clipped, self.signal)


class Grid:
    """The values that a quantizer lets through."""

    def __init__(self, quantizer: ov.Node) -> None:
        self.low, self.high = (constant_values(quantizer.input_value(port).get_node()) for port in (1, 2))
        steps = np.float32(quantizer.get_attributes()["levels"] - 1)
        self.step = np.maximum((self.high - self.low) / steps, np.float32(1e-30))

    def clipped(self, values: Array) -> Array:
        return np.asarray(values.clip(self.low, self.high))

    def rounded(self, inside: Array) -> Array:
        return np.asarray(np.rint((inside - self.low) / self.step) * self.step + self.low)


def mean_share(noise: Array, signal: Array) -> float:
    live = signal > 0
    return float(np.minimum(noise[live] / signal[live], 1).mean()) if live.any() else 0.0


def measure_noise(
    calibrated: CalibratedGraph, signature: Signature, feeds: Sequence[Tensors]
) -> dict[str, ChannelNoise]:
    names = [group.name for group in calibrated.groups if not group.is_table]
    if not names:
        return {}
    # Each quantizer is tried on the float model's own values. NumPy does that sooner than a graph compiles.
    model = calibrated.editable([group.name for group in calibrated.groups])
    nodes = {node.get_friendly_name(): node for node in model.get_ops()}
    by_name = {node.get_friendly_name(): node for node in calibrated.quantized.get_ops()}
    quantizers = [by_name[name] for name in names]
    graph = ov.Model([_float_input(quantizer, nodes) for quantizer in quantizers], model.get_parameters(), "noise")
    engine = Engine.of_any_outputs(graph, signature, Settings())
    measures = [_measure_for(quantizer) for quantizer in quantizers]
    runs = [
        [measure(values) for measure, values in zip(measures, engine(feed).values(), strict=True)]
        for feed in journal.track(feeds, "Measuring each quantizer's noise")
    ]
    stacked = (np.nan_to_num(np.array(group_runs, np.float64)) for group_runs in zip(*runs, strict=True))
    return {
        name: ChannelNoise(rows[:, 0].max(0), *rows[:, 1:].sum(0)) for name, rows in zip(names, stacked, strict=True)
    }


def _float_input(quantizer: ov.Node, nodes: dict[str, ov.Node]) -> ov.Output:
    source = quantizer.input_value(0)
    while source.get_node().get_type_name() == "FakeQuantize":
        source = source.get_node().input_value(0)
    return nodes[source.get_node().get_friendly_name()].output(source.get_index())


def _measure_for(quantizer: ov.Node) -> Callable[[Array], list[Array]]:
    """A function from one input's values to the fields of ChannelNoise."""
    grid, axis = Grid(quantizer), _channel_axis(quantizer)

    def by_channel(array: Array) -> Array:
        return array.reshape(1, -1) if axis is None else np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)

    def energy(rows: Array) -> Array:
        return np.asarray(np.einsum("ij,ij->i", rows, rows))

    def measure(values: Array) -> list[Array]:
        inside = grid.clipped(values)
        error = grid.rounded(inside) - values
        sizes = by_channel(np.abs(values))
        survives = by_channel(np.abs(values) > grid.step / 2)
        counts = (np.count_nonzero(rows, axis=1) for rows in (sizes, survives))
        clipped = energy(by_channel(inside - values))
        return [sizes.max(1, initial=0), energy(sizes), energy(by_channel(error)), clipped, *counts]

    return measure


def _channel_axis(quantizer: ov.Node) -> int | None:
    shape = quantizer.get_output_partial_shape(0)
    kinds = {node.get_type_name() for node in consumers(quantizer)}
    axis = len(shape) - 1 if "MatMul" in kinds or (len(shape) == 3 and not kinds & CONVOLUTIONS) else 1
    return axis if len(shape) > 1 and shape[axis].is_static else None


def group_scores(calibrated: CalibratedGraph, noise: Mapping[str, ChannelNoise]) -> dict[str, float]:
    """For each group, from 0 to 1, the worse of its quantizer's noise and its layers' weights'.

    A weight counts by the energy of the channel that it reads. Large weights on a silent channel set a filter's range
    and add nothing to its output, so the weights that matter round to zero while the activations show no fault.
    """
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
