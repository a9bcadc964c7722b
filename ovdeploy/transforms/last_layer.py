"""Fits a model's last layer again by least squares, once blocks before it are gone.

A model with few outputs needs little of what its late blocks add, so this makes up for much of their loss.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.data.dataset import stack
from ovdeploy.graph.layers import LinearLayer, find_linear_layers, weighted_layers
from ovdeploy.graph.linear_weights import matrix_size, set_linear, weights_of
from ovdeploy.graph.probe_shapes import ProbeShapes
from ovdeploy.graph.residuals import find_residuals
from ovdeploy.runtime.engine import Engine
from ovdeploy.signature import Array, Signature, Tensors
from ovdeploy.transforms.base import Context
from ovdeploy.transforms.fitting_data import FittingData
from ovdeploy.transforms.measuring import Yardstick
from ovdeploy.transforms.ridge import Ridge

# The fit reads as many calls as the float model runs in so many multiply-adds, but between so many.
_MULTIPLY_ADDS = 1e12
_LEAST_CALLS = 64
_MOST_CALLS = 2048
# With fewer calls for each output, the fit would favour the classes that it happens to see.
_CALLS_PER_OUTPUT = 5
# The fitted weights are kept only if they leave at most this share of the error, on calls that were left out.
_MOST_ERROR_LEFT = 0.9


@dataclass(frozen=True)
class LastLayerFit:
    """Fits the last layer of any graph that was made from the run's float model, to what that layer gives there.

    Attributes:
        wanted: The layer's outputs in the float model, with a row for each of the first calls of the fitting data.
        fitted_to: How many calls those are, by the argument that gave them.
    """

    wanted: Array
    fitted_to: Mapping[str, int]

    @classmethod
    def of(cls, context: Context) -> LastLayerFit | None:
        """Return the run's fit; None if its model has no such layer, or the data is too little for its outputs."""
        source = context.source
        layer = _last_layer(source.graph)
        ignored = context.scope.float_nodes(source.graph, source.manifest, calibrates=False)
        if layer is None or layer.product.get_friendly_name() in ignored:
            return None
        affordable = _MULTIPLY_ADDS / max(sum(context.once(Yardstick).float_multiply_adds.values()), 1)
        most = int(np.clip(affordable, _LEAST_CALLS, _MOST_CALLS))
        sources = Counter(name for name, _ in itertools.islice(context.once(FittingData).calls_with_sources(), most))
        if sources.total() < max(_LEAST_CALLS, _CALLS_PER_OUTPUT * matrix_size(layer)[1]):
            return None
        return cls(_observed(up_to_last_layer(source.graph, context), {}, sources.total(), context)[1], dict(sources))

    def error_left(self, engine: Engine, further_inputs: Tensors, context: Context) -> float:
        """Return the squared error that a fit to the first few calls leaves, given the engine of `up_to_last_layer`."""
        features, outputs = _observed(engine, further_inputs, _LEAST_CALLS, context)
        lack = self.wanted[:_LEAST_CALLS] - outputs
        return min(_mean_square(lack), _mean_square(lack - Ridge.fit(features, lack)[1]))

    def apply(self, graph: ov.Model, context: Context) -> bool:
        """Fit the graph's last layer in place, and return whether that helped. If not, the layer stays as it is."""
        features, outputs = _observed(up_to_last_layer(graph, context), {}, len(self.wanted), context)
        lack = self.wanted - outputs
        ridge, unseen = Ridge.fit(features, lack)
        if not _mean_square(lack - unseen) < _MOST_ERROR_LEFT * _mean_square(lack):
            return False
        layer = find_linear_layers(graph)[-1]
        weights, bias = weights_of(layer)
        change, shift = ridge.as_layer
        set_linear(layer, weights + change, bias + shift)
        graph.validate_nodes_and_infer_types()
        return True


def up_to_last_layer(graph: ov.Model, context: Context) -> Engine:
    """Compile the part of a graph that gives its last layer's inputs and outputs."""
    layer = find_linear_layers(graph)[-1]
    tapped = ov.Model([opset13.result(layer.input), opset13.result(layer.output)], graph.get_parameters()).clone()
    own = Signature.of(tapped)
    inputs = context.source.manifest.signature.inputs
    return Engine(tapped, Signature((*inputs, *own.inputs[len(inputs) :]), own.outputs), context.session.settings)


def _observed(engine: Engine, further_inputs: Tensors, count: int, context: Context) -> tuple[Array, Array]:
    """Return the last layer's inputs and its outputs, with a row for each of the first calls of the fitting data."""
    fixed_batch = context.source.manifest.signature.fixed_batch
    calls = itertools.islice(context.once(FittingData).calls(), count)
    rows = []
    for outputs in engine.map(stack([call], fixed_batch) | further_inputs for call in calls):
        context.limits.check(0)
        rows.append([np.nan_to_num(array[0]).astype(np.float32) for array in outputs.values()])
    features, results = map(np.stack, zip(*rows, strict=True))
    return features, results


def _last_layer(graph: ov.Model) -> LinearLayer | None:
    """Return the linear layer that ends a graph of one output, if it follows all blocks and has a row for each item."""
    layers = find_linear_layers(graph)
    if not layers or len(graph.outputs) > 1 or layers[-1].product.get_name() != weighted_layers(graph)[-1].get_name():
        return None
    features = layers[-1].input
    before = {node.get_name() for node in ov.Model([opset13.result(features)], graph.get_parameters()).get_ops()}
    shapes = ProbeShapes(graph)
    if any(block.add.get_name() not in before for block in find_residuals(graph)) or not shapes.knows(features):
        return None
    has_rows_of_items = shapes.rank(features) == 2 and shapes.sizes(features, 0) == shapes.sizes(graph.input(0), 0)
    return layers[-1] if has_rows_of_items else None


def _mean_square(errors: Array) -> float:
    return float(np.square(errors, dtype=np.float64).mean())
