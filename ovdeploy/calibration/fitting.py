"""Fits the quantizers that NNCF placed to the statistics: their ranges, the weights and the biases."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy import journal, reuse
from ovdeploy.bundle.manifest import library_versions
from ovdeploy.calibration.corrections import bias_shift, mean_output
from ovdeploy.calibration.ir_graph import RESCALED, SCALED, SHIFTED, IrGraph
from ovdeploy.calibration.lstm import fit_lstms_to_their_kernel
from ovdeploy.calibration.noise import STEPS
from ovdeploy.calibration.placement import (
    leave_gates_in_float,
    leave_single_rows_in_float,
    quantize_at_linear_layers,
    share_quantizers,
)
from ovdeploy.calibration.quantizer import QuantizationConfig, place_quantizers, set_limits
from ovdeploy.calibration.ranges import Ranges, choose_ranges
from ovdeploy.calibration.statistics import Activation, SecondReading, Statistics, collect, feeds_of
from ovdeploy.calibration.weights import Weights, add_to_bias, along, set_weights, steps_of
from ovdeploy.calibration.wiring import Wiring, wirings
from ovdeploy.data.dataset import Indexed
from ovdeploy.evaluation.memory import release_memory
from ovdeploy.graph.names import node_names, renumber_new_nodes
from ovdeploy.graph.skeleton import from_skeleton, graph_content, skeleton_of
from ovdeploy.runtime.devices import hardware_of
from ovdeploy.signature import Array, Signature

if TYPE_CHECKING:
    from ovdeploy.calibration.rounding import Covariance

# Weights are rounded by GPTQ once their noise, summed over the layers, is this share of the signal.
_NOTABLE_WEIGHT_NOISE = 0.005


@dataclass(frozen=True)
class _FittedLayer:
    """A layer's rounded weights, as integers and each filter's step, and what to add to its bias."""

    integers: Array
    steps: Array
    shift: Array


class Calibration:
    """Places a graph's quantizers and collects their statistics once, so that they can be fitted under many settings.

    Each slow step is kept for later runs on the same graph and samples.

    Args:
        model: The float graph, with its operators fused.
        signature: The graph's inputs and outputs.
        data: The calibration samples.
        config: The settings that decide where the quantizers go.
    """

    def __init__(self, model: ov.Model, signature: Signature, data: Indexed, config: QuantizationConfig) -> None:
        self._model = model
        self._signature = signature
        self._data = data
        self._key = reuse.content_key(
            library_versions(["nncf"]),
            reuse.code_of("calibration", "graph"),
            hardware_of("CPU"),
            graph_content(model),
            signature,
            feeds_of(data, signature),
            config,
        )
        placed = reuse.reused(reuse.content_key(self._key, "placed"), lambda: skeleton_of(self._place(config), model))
        self._placed = from_skeleton(placed, model)
        release_memory()
        self._wirings = wirings(self._placed)
        self._layers = [(weights, source) for wiring in self._wirings for weights, source, _ in wiring.weights]
        self._ungrouped_layers = [(weights, source) for weights, source in self._layers if len(weights.values) == 1]
        read = [key for wiring in self._wirings for key in wiring.quantizers.values()] + [s for _, s in self._layers]
        self._wanted = list(dict.fromkeys(read))
        for_gptq = {source for _, source in self._ungrouped_layers}
        self._second_reading = SecondReading(model, signature, data, self._wanted, for_gptq)

    def _place(self, config: QuantizationConfig) -> ov.Model:
        """Return a copy of the graph with its quantizers in place, but not fitted."""
        placed = place_quantizers(self._model, self._signature, self._data, config)
        quantize_at_linear_layers(placed)
        share_quantizers(placed)
        leave_gates_in_float(placed)
        leave_single_rows_in_float(placed)
        # Names that OpenVINO counted out in this process might be given again in the one that reuses the graph.
        renumber_new_nodes(placed, node_names(self._model))
        return placed

    @functools.cached_property
    def _statistics(self) -> dict[Activation, Statistics]:
        """The statistics of each activation that a quantizer or a layer reads."""
        wanted = self._wanted
        found = reuse.reused_records(
            reuse.content_key(self._key, "statistics", wanted),
            Statistics,
            lambda: list(collect(self._model, self._signature, self._data, wanted, self._second_reading).values()),
        )
        return dict(zip(wanted, found, strict=True))

    def fitted(self, config: QuantizationConfig) -> IrGraph:
        """Return the graph with its ranges, weights and biases fitted to the statistics under `config`."""
        chosen = reuse.reused_records(
            reuse.content_key(self._key, "ranges", config),
            Ranges,
            lambda: [choose_ranges(wiring, self._statistics, config) for wiring in self._wirings],
        )
        uses_gptq = config.gptq or sum(one.weight_noise for one in chosen) > _NOTABLE_WEIGHT_NOISE
        layers = reuse.reused_records(
            reuse.content_key(self._key, "weights", config),
            _FittedLayer,
            lambda: self._fit_layers(chosen, config, uses_gptq=uses_gptq),
        )
        self._second_reading.release()
        release_memory()
        quantized = self._placed.clone()
        nodes = {node.get_friendly_name(): node for node in quantized.get_ops()}
        for wiring, ranges in zip(self._wirings, chosen, strict=True):
            _set_ranges(wiring, ranges, nodes)
        for (weights, _), layer in zip(self._layers, layers, strict=True):
            set_weights(nodes[weights.layer], layer.integers * layer.steps, layer.steps)
            add_to_bias(nodes[weights.layer], weights, layer.shift)
        fit_lstms_to_their_kernel(quantized, half_range=config.half_range)
        if config.full_bias_correction:
            from ovdeploy.calibration.bias_correction import correct_biases

            correct_biases(quantized, self._model, self._signature, self._data, [row[0] for row in self._layers])
        fits = list(zip(self._wirings, chosen, strict=True))
        return IrGraph(self._model, quantized, fits, pointwise=config.pointwise, uses_gptq=uses_gptq)

    def _fit_layers(
        self, chosen: Sequence[Ranges], config: QuantizationConfig, *, uses_gptq: bool
    ) -> list[_FittedLayer]:
        """Round the weights of every layer, for the ranges that were `chosen` for each group of quantizers."""
        release_memory()
        covariances = self._covariances if uses_gptq else {}
        layers = []
        for wiring, ranges in journal.track(list(zip(self._wirings, chosen, strict=True)), "Rounding the weights"):
            for weights, source, read in wiring.weights:
                mean = self._statistics[source].mean
                read = np.zeros(len(mean), int) if read is None else read
                layer = _fit_layer(
                    weights,
                    mean=mean,
                    scales=ranges.scales[read],
                    offsets=ranges.offsets[read],
                    covariance=covariances.get(weights.layer),
                    config=config,
                )
                layers.append(layer)
        return layers

    @functools.cached_property
    def _covariances(self) -> dict[str, Covariance]:
        """The covariance of each ungrouped layer's inputs, for GPTQ. Measuring them may run some samples again."""
        from ovdeploy.calibration.rounding import measure_covariances

        layers = self._ungrouped_layers
        return measure_covariances(self._second_reading, len(self._data), layers, self._statistics) if layers else {}


def _set_ranges(wiring: Wiring, ranges: Ranges, nodes: Mapping[str, ov.Node]) -> None:
    """Write the chosen `ranges` into the quantizers that `wiring` lists, which are looked up by name in `nodes`.

    Where the ranges scale the channels, each reader that has no weights to take the scales gets a Multiply node
    before it that undoes them.
    """
    inputs = [-ranges.zeros * ranges.steps, (STEPS - ranges.zeros) * ranges.steps]
    outputs = [(limit - ranges.offsets) / ranges.scales for limit in inputs]
    shapes = [nodes[name].get_output_partial_shape(0) for name in wiring.quantizers]
    ends = np.cumsum([1 if wiring.axis is None else shape[wiring.axis].get_length() for shape in shapes])[:-1]
    parts = (np.split(numbers, ends) for numbers in (*inputs, *outputs, ranges.scales, ranges.offsets))
    for name, low, high, bottom, top, scales, offsets in zip(wiring.quantizers, *parts, strict=True):
        if wiring.axis != 1 or wiring.is_token_wise:
            _smooth_before(nodes[name], wiring, scales, offsets)
            low, high = bottom, top
        set_limits(nodes[name], [*_shaped([low, high], wiring), *_shaped([bottom, top], wiring)])
    for name, port, channels in wiring.others if (ranges.scales != 1).any() else ():
        rescaled = opset13.multiply(nodes[name].input_value(port), along(ranges.scales[channels], 1, wiring.rank))
        rescaled.set_friendly_name(f"{name}/{port}{RESCALED}")
        nodes[name].input(port).replace_source_output(rescaled.output(0))


def _smooth_before(quantizer: ov.Node, wiring: Wiring, scales: Array, offsets: Array) -> None:
    """Insert nodes before `quantizer` that turn its input into `(x - offsets) / scales`, with a value for each channel.

    One range then suits all channels. This is needed because the CPU has quantizers with a range for each channel only
    on axis 1. It merges the new nodes into a layer norm before them.
    """
    for operator, numbers, neutral, suffix in (
        (opset13.multiply, 1 / scales, 1, SCALED),
        (opset13.add, -offsets / scales, 0, SHIFTED),
    ):
        if (numbers != neutral).any():
            node = operator(quantizer.input_value(0), _shaped([numbers], wiring)[0])
            node.set_friendly_name(quantizer.get_friendly_name() + suffix)
            quantizer.input(0).replace_source_output(node.output(0))


def _shaped(limits: list[Array], wiring: Wiring) -> list[Array]:
    """Return each of `limits`, which hold one value for each channel, in the shape that a quantizer's input needs.

    They become scalars if all channels agree or the channel axis is unknown, and otherwise lie along that axis.
    """
    span = max(float(np.abs(limit).max()) for limit in limits)
    if wiring.axis is None or all(np.ptp(limit) <= 1e-9 * span for limit in limits):
        return [np.array(limit[0] * (abs(limit[0]) > 1e-9 * span), np.float32) for limit in limits]
    return [along(limit, wiring.axis, wiring.rank) for limit in limits]


def _fit_layer(
    weights: Weights,
    mean: Array,
    scales: Array,
    offsets: Array,
    covariance: Covariance | None,
    config: QuantizationConfig,
) -> _FittedLayer:
    """Round a layer's weights, and find the correction of its bias that keeps its mean output the same.

    The layer's input `x` has become `(x - offsets) / scales`, so the scales are first multiplied into the weights.
    `mean` is the mean of each channel of `x`. With a `covariance` of the inputs, the weights are rounded by GPTQ.
    """
    values = weights.values * weights.by_input(scales)
    largest = weights.largest_integer(config.half_range)
    steps = steps_of(values, largest)
    values /= steps
    if covariance:
        from ovdeploy.calibration.rounding import round_together

        matrix = values.reshape(values.shape[1], -1)
        values = round_together(matrix, covariance, scales.repeat(values.shape[3]), largest).reshape(values.shape)
    integers = np.rint(values).astype(np.int8)
    shift = bias_shift(mean_output(weights.values, mean), mean_output(integers * steps, (mean - offsets) / scales))
    return _FittedLayer(integers, steps, shift)
