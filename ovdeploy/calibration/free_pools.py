"""Finds the layers whose inputs have no range that holds at every image size.

A mean over a whole map is smaller the more positions it has. Calibrated at 224 pixels, ResNet-18's pooled features
reach twice their range at 64, and a quantizer there would clip the largest.
"""

from __future__ import annotations

import openvino as ov

from ovdeploy.graph.layers import weighted_layers
from ovdeploy.graph.operators import LAYOUT_CHANGES


def layers_after_free_pools(model: ov.Model) -> frozenset[str]:
    """Return the names of the layers that read the mean of a map of any size, unless those are all of the layers."""
    layers = weighted_layers(model)
    found = frozenset(layer.get_friendly_name() for layer in layers if _reads_a_free_pool(layer))
    return found if len(found) < len(layers) else frozenset()


def _reads_a_free_pool(layer: ov.Node) -> bool:
    node = layer.input_value(0).get_node()
    while node.get_type_name() in LAYOUT_CHANGES:
        node = node.input_value(0).get_node()
    if node.get_type_name() not in ("ReduceMean", "AdaptiveAvgPool"):
        return False
    before, after = node.get_input_partial_shape(0), node.get_output_partial_shape(0)
    if before.rank.is_dynamic or after.rank.is_dynamic or len(before) < 4:
        return False
    return _has_a_free_side(before) and not _has_a_free_side(after)


def _has_a_free_side(shape: ov.PartialShape) -> bool:
    return any(size.is_dynamic for size in list(shape)[1:])
