"""Full bias correction: the quantized model is run, and its layers' mean outputs are moved back to the float ones.

A layer's own correction cannot see the errors that reach it from earlier layers. This can, but takes a run for each
depth, since a correction changes all that follows. So a deep model is corrected at a few depths, and at its end.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import openvino as ov

from ovdeploy.calibration.corrections import bias_shift
from ovdeploy.calibration.statistics import activations_of, rows_of
from ovdeploy.calibration.weights import Weights, add_to_bias
from ovdeploy.data.dataset import Indexed
from ovdeploy.graph.layers import bias_input
from ovdeploy.signature import Array, Signature

# The biases are corrected at about so many depths of the graph.
_DEPTHS = 8
# The means are measured on so many samples.
_SAMPLES = 48


def correct_biases(
    quantized: ov.Model, source: ov.Model, signature: Signature, data: Indexed, layers: Sequence[Weights]
) -> None:
    """Change the biases of `layers` in `quantized`, so that their mean outputs on `data` match those in `source`."""
    nodes = {node.get_friendly_name(): node for node in quantized.get_ops()}
    data = data.subset(range(min(len(data), _SAMPLES)))
    biases = {weights.layer: bias_input(nodes[weights.layer]) for weights in layers}
    # For each layer, the node that adds its bias.
    sums = {layer: bias.get_node().get_friendly_name() for layer, bias in biases.items() if bias}
    stages = [[w for w in layers if w.layer in stage] for stage in _stages(quantized, set(sums))]

    def means(model: ov.Model, some: Sequence[Weights]) -> dict[str, Array]:
        """Run `model`, and return the mean output of each of these layers by channel."""
        wanted = [(sums[weights.layer], 0, weights.axis) for weights in some]
        runs = [
            [rows_of(values, weights.axis, feed).mean(0) for weights, values in zip(some, outputs, strict=True)]
            for feed, outputs in activations_of(model, signature, data, wanted, "Correcting the biases")
        ]
        return {w.layer: np.mean(own, 0) for w, own in zip(some, zip(*runs, strict=True), strict=True)}

    in_float = means(source, [weights for stage in stages for weights in stage]) if stages else {}
    for stage in stages:
        found = means(quantized, stage)
        for weights in stage:
            add_to_bias(nodes[weights.layer], weights, bias_shift(in_float[weights.layer], found[weights.layer]))


def _stages(model: ov.Model, layers: set[str]) -> list[set[str]]:
    """Return sets of the names in `layers`, in the order in which their biases are to be corrected.

    There is a set for each of a few evenly spaced depths of the graph, and then one for the layers that feed no other.
    Layers at other depths are left out. No layer feeds another of its own set, so one run of the model serves a set.
    """
    depths: dict[str, int] = {}
    last: dict[str, set[str]] = {}
    for node in model.get_ordered_ops():
        name = node.get_name()
        sources = [source.get_node().get_name() for source in node.input_values()]
        is_layer = node.get_friendly_name() in layers
        depths[name] = max((depths[source] for source in sources), default=0) + is_layer
        last[name] = {name} if is_layer else set().union(*(last[source] for source in sources))
    own = [node for node in model.get_ordered_ops() if node.get_friendly_name() in layers]
    feeding = {name for node in own for source in node.input_values() for name in last[source.get_node().get_name()]}
    final = {node.get_friendly_name() for node in own if node.get_name() not in feeding}
    chosen = np.unique(np.linspace(0, max(depths.values()), _DEPTHS + 1).round())
    stages = [{n.get_friendly_name() for n in own if depths[n.get_name()] == depth} - final for depth in chosen]
    return [stage for stage in (*stages, final) if stage]
