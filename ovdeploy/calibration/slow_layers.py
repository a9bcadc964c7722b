"""Finds the parts of a graph that stay in float because INT8 would make them slower."""

from __future__ import annotations

import openvino as ov

from ovdeploy.calibration.planning import needs_half_range
from ovdeploy.evaluation.cost import USUAL_INT8_GAIN, int8_gain, sized_like
from ovdeploy.graph.attention import find_attention
from ovdeploy.graph.cost import DOT_PRODUCT_GAIN, layers_slower_in_int8
from ovdeploy.graph.layers import weighted_layers
from ovdeploy.signature import Tensors


def slower_in_int8(model: ov.Model, feed: Tensors, device: str, target: str | None) -> frozenset[str]:
    """Return the names of the nodes that are faster in float, on inputs of the shapes of `feed`.

    The choice rests on estimates, and never on a timing. It is for `device`, unless `target` names another kind.
    """
    gain = int8_gain(device) if needs_half_range(target) else USUAL_INT8_GAIN
    if gain <= 1:
        return frozenset()
    slower = layers_slower_in_int8(sized_like(model, feed), int8_gain=gain)
    # The user asked for INT8, and the timing will say if it gains nothing.
    if len(slower) == len(weighted_layers(model)):
        slower = set()
    if gain < DOT_PRODUCT_GAIN:
        products = (node for attention in find_attention(model) for node in (attention.scoring, attention.mixing))
        slower |= {node.get_friendly_name() for node in products if node is not None}
    return frozenset(slower)
