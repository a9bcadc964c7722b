"""Keeps the results of branches and loops from being lost when their sizes are free.

OpenVINO's CPU plugin lets such a result share its memory with later tensors, and makes room for those before the result
has been read. The first call with a larger input then gives garbage. The plugin does protect a tensor that passes
through a layer whose shape depends on values, so each result is broadcast to its own shape.
"""

from __future__ import annotations

import openvino as ov
from openvino import opset13 as ops

from ovdeploy.graph.names import WITH_BODIES, all_graphs
from ovdeploy.graph.nodes import reroute


def make_branches_safe(model: ov.Model) -> None:
    """Change `model` in place, so that the CPU keeps the results of its branches and loops."""
    for port, readers in _unprotected(model):
        # OpenVINO would remove a Reshape that does nothing.
        reroute(readers, ops.broadcast(port, ops.shape_of(port)).output(0))


def with_safe_branches(model: ov.Model) -> ov.Model:
    """Return `model` itself if it needs no change, and otherwise a copy that `make_branches_safe` has changed."""
    if not _unprotected(model):
        return model
    copy = model.clone()
    make_branches_safe(copy)
    return copy


def _unprotected(model: ov.Model) -> list[tuple[ov.Output, list[ov.Input]]]:
    """Return each result of a free shape that could be lost, with the inputs that read it."""
    found = []
    for graph in all_graphs(model):
        # The model's own outputs have memory of their own.
        harmless = ("ShapeOf", "Result") if graph is model else ("ShapeOf",)
        nodes = (node for node in graph.get_ordered_ops() if node.get_type_name() in WITH_BODIES)
        for port in (port for node in nodes for port in node.outputs() if port.partial_shape.is_dynamic):
            readers = [one for one in port.get_target_inputs() if one.get_node().get_type_name() not in harmless]
            if not all(map(_is_protected, readers)):
                found.append((port, readers))
    return found


def _is_protected(reader: ov.Input) -> bool:
    node = reader.get_node()
    return bool(node.get_type_name() == "Broadcast" and node.input_value(1).get_node().get_type_name() == "ShapeOf")
