"""Fits a model's last layer again by least squares, once blocks before it are gone.

A model with few outputs needs little of what its late blocks add, so this makes up for much of their loss.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.data.dataset import stack
from ovdeploy.graph.layers import LinearLayer, find_linear_layers, weighted_layers
from ovdeploy.graph.linear_weights import matrix_size, set_linear, weights_of
from ovdeploy.runtime.engine import Engine
from ovdeploy.signature import Array, Signature, Tensors
from ovdeploy.tasks.samples import Sample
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


class LastLayerFit:
    """Fits the last layer of any graph that was made from the run's float model, to what that layer gives there.

    Attributes:
        fitted_to: How many calls it reads, by the argument that gave them.
    """

    def __init__(self, calls: Sequence[tuple[str, Sample]], context: Context) -> None:
        self._context = context
        self._feeds = [stack([call], context.source.manifest.signature.fixed_batch) for _, call in calls]
        self.fitted_to = dict(Counter(source for source, _ in calls))
        self._wanted = self._observed(self.engine_for(context.source.graph), {}, len(calls))[1]

    @classmethod
    def of(cls, context: Context) -> LastLayerFit | None:
        """Return the run's fit; None if its model ends in no free linear layer, or the data is too little for that."""
        source = context.source
        layer = _last_layer(source.graph)
        ignored = context.scope.float_nodes(source.graph, source.manifest, calibrates=False)
        if layer is None or layer.product.get_friendly_name() in ignored:
            return None
        affordable = _MULTIPLY_ADDS / max(sum(context.once(Yardstick).float_multiply_adds.values()), 1)
        count = int(np.clip(affordable, _LEAST_CALLS, _MOST_CALLS))
        least = max(_LEAST_CALLS, _CALLS_PER_OUTPUT * matrix_size(layer)[1])
        calls = list(itertools.islice(context.once(FittingData).calls_with_sources(), count if count >= least else 0))
        return cls(calls, context) if len(calls) >= least else None

    def engine_for(self, graph: ov.Model) -> Engine:
        """Compile the part of a graph that gives its last layer's inputs and outputs."""
        layer = _last_layer(graph)
        assert layer is not None
        tapped = ov.Model([opset13.result(layer.input), opset13.result(layer.output)], graph.get_parameters()).clone()
        own = Signature.of(tapped)
        inputs = self._context.source.manifest.signature.inputs
        signature = Signature((*inputs, *own.inputs[len(inputs) :]), own.outputs)
        return Engine(tapped, signature, self._context.session.settings)

    def error_left(self, engine: Engine, further_inputs: Tensors) -> float:
        """Return the squared error that a fit to the first few calls leaves in the outputs of `engine_for`'s graph."""
        features, outputs = self._observed(engine, further_inputs, _LEAST_CALLS)
        lack = self._wanted[:_LEAST_CALLS] - outputs
        return min(_mean_square(lack), _mean_square(lack - Ridge.fit(features, lack)[1]))

    def apply(self, graph: ov.Model) -> bool:
        """Fit the graph's last layer in place, and return whether that helped. If not, the layer stays as it is."""
        layer = _last_layer(graph)
        if layer is None:
            return False
        features, outputs = self._observed(self.engine_for(graph), {}, len(self._feeds))
        lack = self._wanted - outputs
        ridge, unseen = Ridge.fit(features, lack)
        if not _mean_square(lack - unseen) < _MOST_ERROR_LEFT * _mean_square(lack):
            return False
        weights, bias = weights_of(layer)
        change, shift = ridge.as_layer
        set_linear(layer, weights + change, bias + shift)
        graph.validate_nodes_and_infer_types()
        return True

    def _observed(self, engine: Engine, further_inputs: Tensors, count: int) -> tuple[Array, Array]:
        """Return the last layer's inputs and its outputs, with a row for each of the first calls."""
        rows = []
        for outputs in engine.map(feed | further_inputs for feed in self._feeds[:count]):
            self._context.limits.check(0)
            rows.append([np.nan_to_num(array[0]).astype(np.float32) for array in outputs.values()])
        features, results = map(np.stack, zip(*rows, strict=True))
        return features, results


def _last_layer(graph: ov.Model) -> LinearLayer | None:
    """Return the graph's last layer if it is a linear one with a row for each item, and the graph has one output."""
    layers = find_linear_layers(graph)
    if not layers or len(graph.outputs) > 1 or layers[-1].product.get_name() != weighted_layers(graph)[-1].get_name():
        return None
    return layers[-1] if len(layers[-1].input.get_partial_shape()) == 2 else None


def _mean_square(errors: Array) -> float:
    return float(np.square(errors, dtype=np.float64).mean())
