"""Fits the quantizers that NNCF placed to the statistics: their ranges, the weights and the biases."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy import journal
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
from ovdeploy.calibration.statistics import collect
from ovdeploy.calibration.weights import Weights, add_to_bias, along, set_weights, steps_of
from ovdeploy.calibration.wiring import Wiring, wirings
from ovdeploy.data.dataset import Indexed
from ovdeploy.signature import Array, Signature

if TYPE_CHECKING:
    from ovdeploy.calibration.rounding import Covariance

# Weights are rounded by GPTQ once their noise, summed over the layers, is this share of the signal.
_NOTABLE_WEIGHT_NOISE = 0.005


class Calibration:
    """Places a graph's quantizers and collects their statistics once, so that they can be fitted under many settings.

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
        self._placed = place_quantizers(model, signature, data, config)
        quantize_at_linear_layers(self._placed)
        share_quantizers(self._placed)
        leave_gates_in_float(self._placed)
        leave_single_rows_in_float(self._placed)
        self._wirings = wirings(self._placed)
        self._layers = [(weights, source) for wiring in self._wirings for weights, source, _ in wiring.weights]
        wanted = [key for wiring in self._wirings for key in wiring.quantizers.values()] + [s for _, s in self._layers]
        self._statistics = collect(model, signature, data, list(dict.fromkeys(wanted)))

    def fitted(self, config: QuantizationConfig) -> IrGraph:
        """Return the graph with its ranges, weights and biases fitted to the statistics under `config`."""
        quantized = self._placed.clone()
        nodes = {node.get_friendly_name(): node for node in quantized.get_ops()}
        chosen = [choose_ranges(wiring, self._statistics, config) for wiring in self._wirings]
        uses_gptq = config.gptq or sum(one.weight_noise for one in chosen) > _NOTABLE_WEIGHT_NOISE
        covariances = self._covariances if uses_gptq else {}
        for wiring, ranges in journal.track(list(zip(self._wirings, chosen, strict=True)), "Rounding the weights"):
            self._set_ranges(wiring, ranges, nodes)
            for weights, source, read in wiring.weights:
                mean = self._statistics[source].mean
                read = np.zeros(len(mean), int) if read is None else read
                _fit_layer(
                    nodes[weights.layer],
                    weights,
                    mean=mean,
                    scales=ranges.scales[read],
                    offsets=ranges.offsets[read],
                    covariance=covariances.get(weights.layer),
                    config=config,
                )
        fit_lstms_to_their_kernel(quantized, half_range=config.half_range)
        if config.full_bias_correction:
            from ovdeploy.calibration.bias_correction import correct_biases

            correct_biases(quantized, self._model, self._signature, self._data, [row[0] for row in self._layers])
        fits = list(zip(self._wirings, chosen, strict=True))
        return IrGraph(self._model, quantized, fits, pointwise=config.pointwise, uses_gptq=uses_gptq)

    @functools.cached_property
    def _covariances(self) -> dict[str, Covariance]:
        """The covariance of each ungrouped layer's inputs, for GPTQ. Measuring them runs some samples again."""
        from ovdeploy.calibration.rounding import measure_covariances

        layers = [(weights, source) for weights, source in self._layers if len(weights.values) == 1]
        return measure_covariances(self._model, self._signature, self._data, layers, self._statistics) if layers else {}

    def _set_ranges(self, wiring: Wiring, ranges: Ranges, nodes: Mapping[str, ov.Node]) -> None:
        """Write the chosen `ranges` into the quantizers that `wiring` lists, which are looked up by name in `nodes`.

        Where the ranges scale the channels, each reader that has no weights to take the scales gets a Multiply node
        before it that undoes them.
        """
        inputs = [-ranges.zeros * ranges.steps, (STEPS - ranges.zeros) * ranges.steps]
        outputs = [(limit - ranges.offsets) / ranges.scales for limit in inputs]
        ends = np.cumsum([len(self._statistics[key].mean) for key in wiring.quantizers.values()])[:-1]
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
    layer: ov.Node,
    weights: Weights,
    mean: Array,
    scales: Array,
    offsets: Array,
    covariance: Covariance | None,
    config: QuantizationConfig,
) -> None:
    """Replace a layer's weights by rounded ones, and correct its bias so that its mean output stays the same.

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
    rounded = np.rint(values) * steps
    set_weights(layer, rounded, steps)
    shift = bias_shift(mean_output(weights.values, mean), mean_output(rounded, (mean - offsets) / scales))
    add_to_bias(layer, weights, shift)
