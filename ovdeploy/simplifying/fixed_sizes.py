"""Stores the sizes that a graph reads from its tensors on every call although they never change."""

from __future__ import annotations

import openvino as ov

from ovdeploy.graph.nodes import known_values, producers, reroute, sliced_range, whole_numbers
from ovdeploy.graph.shapes import least_size

# What is computed from sizes is stored only if it is no larger than a shape.
_MOST_VALUES = 8


def store_fixed_sizes(model: ov.Model) -> bool:
    """Replace such sizes, and what is computed from them alone, by constants. Return whether there were any.

    An example is attention's scale, where it is computed from the width of a head.
    """
    stored = set[str]()
    for node in model.get_ordered_ops():
        if node.get_output_size() != 1 or node.get_type_name() == "Result":
            continue
        values = _sizes_read(node)
        sources = producers(node)
        is_small = node.get_output_partial_shape(0).is_static and least_size(node.output(0)) <= _MOST_VALUES
        follows = any(source.get_name() in stored for source in sources)
        if is_small and follows and all(source.get_type_name() == "Constant" for source in sources):
            known = known_values(ov.Model(node.outputs(), []))
            values = None if known is None else known.ravel().tolist()
        if values:
            constant = ov.op.Constant(node.get_output_element_type(0), node.get_output_shape(0), values)
            stored.add(constant.get_name())
            reroute(node.output(0).get_target_inputs(), constant.output(0))
    return bool(stored)


def _sizes_read(node: ov.Node) -> list[int] | None:
    """Return the sizes that a node picks from a tensor's shape, or None unless it picks only fixed ones."""
    if not node.get_input_size() or producers(node)[0].get_type_name() != "ShapeOf":
        return None
    shape = producers(node)[0].get_input_partial_shape(0)
    if shape.rank.is_dynamic:
        return None
    sizes = list(shape)
    if node.get_type_name() == "Gather":
        picked = [sizes[index] for index in whole_numbers(node.input_value(1)) or []]
    else:
        picked = [size for part in sliced_range(node).values() for size in sizes[part]]
    return [size.get_length() for size in picked] if all(size.is_static for size in picked) else None
