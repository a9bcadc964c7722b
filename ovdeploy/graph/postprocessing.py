"""Finds what a graph computes after its learned layers, such as a detector's box decoding and NMS."""

from __future__ import annotations

import openvino as ov

from ovdeploy.graph.layers import folded_followers, weighted_layers
from ovdeploy.graph.nodes import back_through, computing_nodes, consumers


def tail_nodes(model: ov.Model) -> list[ov.Node]:
    """Return the nodes of the model's postprocessing, such as box decoding, in the order in which they run.

    These are the nodes after the last layers with learned weights, and those that lead up to a non-maximum suppression
    with no such layer in between.
    """
    learned = (layer for layer in weighted_layers(model) if not _takes_an_expectation(layer))
    layers = {node.get_name() for layer in learned for node in (layer, *folded_followers(layer))}
    feeding_a_layer = set(layers)
    feeding_nms: set[str] = set()
    for node in reversed(model.get_ordered_ops()):
        name = node.get_name()
        if name in layers:
            continue
        readers = {reader.get_name() for reader in consumers(node)}
        if readers & feeding_a_layer:
            feeding_a_layer.add(name)
        if _is_nms(node.get_type_name()) or readers & feeding_nms:
            feeding_nms.add(name)
    before_the_tail = feeding_a_layer - feeding_nms
    return [node for node in computing_nodes(model) if node.get_name() not in before_the_tail]


def decodes_boxes(operators: set[str]) -> bool:
    """Return whether postprocessing made of these operator types looks like a detector's decoding of boxes."""
    if any(map(_is_nms, operators)):
        return True
    return bool(operators & {"Sigmoid", "Exp"}) and {"Multiply", "Concat"} <= operators


def _is_nms(kind: str) -> bool:
    return kind.startswith("NonMaxSuppression")


def _takes_an_expectation(layer: ov.Node) -> bool:
    """Return whether a layer reads a softmax, as YOLOv8's last convolution does to average the distances to an edge."""
    source = back_through(layer.input_value(0).get_node(), ("Transpose", "Reshape"))
    return bool(source.get_type_name() == "Softmax")
