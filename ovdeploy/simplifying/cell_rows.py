"""Turns a detector's maps into one row for each cell before it joins them, and not afterwards."""

from __future__ import annotations

import openvino as ov

from ovdeploy.graph.nodes import consumers, producers, whole_numbers
from ovdeploy.symbolic import Symbol, concatenate


def transpose_before_joining(model: ov.Model) -> bool:
    """Rewrite each `cat([x.flatten(2) for x in maps], 2).transpose(1, 2)` in place. Return whether there was one.

    The CPU stores a quantized convolution's map with the channels last, so transposing that costs nothing. As
    exported, every value is moved to the channels-first order and back.
    """
    transposes = [node for node in model.get_ordered_ops() if _transposes_joined_maps(node)]
    for transpose in transposes:
        rows = []
        for flatten in producers(producers(transpose)[0]):
            cells = Symbol(flatten.input_value(0))
            rows.append(cells.transpose(0, 2, 3, 1).reshape(0, -1, cells.fixed_size(1)))
        joined = concatenate(rows, axis=1).port
        joined.get_node().set_friendly_name(transpose.get_friendly_name())
        transpose.output(0).replace(joined)
    return bool(transposes)


def _transposes_joined_maps(node: ov.Node) -> bool:
    """Return whether a node alone reads a row of flattened maps, and puts their channels last."""
    if node.get_type_name() != "Transpose" or whole_numbers(node.input_value(1)) != [0, 2, 1]:
        return False
    joined = producers(node)[0]
    if joined.get_type_name() != "Concat" or joined.get_attributes()["axis"] not in (2, -1):
        return False
    return len(consumers(joined)) == 1 and all(map(_flattens_a_map, producers(joined)))


def _flattens_a_map(node: ov.Node) -> bool:
    """Return whether a node turns [batch, channels, height, width] into [batch, channels, cells]."""
    if node.get_type_name() != "Reshape" or node.get_input_partial_shape(0).rank != 4:
        return False
    before = node.get_input_partial_shape(0)
    after = node.get_output_partial_shape(0)
    target = whole_numbers(node.input_value(1)) or [-1]
    keeps_batch = target[0] == 0 or (before[0].is_static and before[0] == after[0])
    return bool(keeps_batch and before[1].is_static and before[1] == after[1])
