"""Lets a graph look rows up in an INT8 table, such as an embedding, without a float copy of the whole table."""

from __future__ import annotations

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.graph.nodes import producers, stored_constant, whole_numbers


def with_rows_scaled_after_lookup(model: ov.Model) -> ov.Model:
    """Return a graph whose lookups in such tables pick the integers and their scales first, and then multiply them.

    The values stay the same. In a quantized model, the CPU plugin would otherwise store the whole table as floats.
    A graph with no such table is returned as it is.
    """
    if not any(map(_integers_and_scales, model.get_ops())):
        return model
    changed = model.clone()
    for lookup in changed.get_ordered_ops():
        if tables := _integers_and_scales(lookup):
            picked = (opset13.gather(table, lookup.input_value(1), np.int64(0)) for table in tables)
            rows, scales = (opset13.convert(values, lookup.get_element_type()) for values in picked)
            lookup.output(0).replace(opset13.multiply(rows, scales, name=lookup.get_friendly_name()).output(0))
    return changed


def _integers_and_scales(node: ov.Node) -> tuple[ov.Node, ov.Node] | None:
    """Return both constants if a node looks rows up in a table of INT8 values times a scale for each row, or None."""
    if node.get_type_name() != "Gather" or whole_numbers(node.input_value(2)) != [0]:
        return None
    product = producers(node)[0]
    if product.get_type_name() != "Multiply":
        return None
    integers, scales = map(stored_constant, producers(product))
    if integers is None or scales is None or integers.get_element_type() != ov.Type.i8:
        return None
    shape = list(integers.get_output_shape(0))
    return (integers, scales) if len(shape) == 2 and list(scales.get_output_shape(0)) == [shape[0], 1] else None
