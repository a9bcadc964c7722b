"""Makes attention's masks cheaper: they stay as small as they are made, and need no guard after each softmax."""

from __future__ import annotations

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.graph.attention import Attention, find_attention
from ovdeploy.graph.nodes import (
    back_through,
    constant_values,
    consumers,
    copied,
    descendants,
    known_values,
    producers,
    reroute,
    stored_constant,
)
from ovdeploy.graph.operators import ATTENTION, ELEMENT_WISE, LAYOUT_CHANGES, VIEWS
from ovdeploy.graph.probe_shapes import ProbeShapes
from ovdeploy.graph.shapes import with_input_shapes
from ovdeploy.symbolic import Symbol

_ON_MASKS = ELEMENT_WISE | {"Equal", "LogicalAnd", "LogicalNot", "LogicalOr", "NotEqual", "Select"}
# Indices that are made with only these follow one rule at every size.
_COUNTING = VIEWS | {"Add", "Constant", "Convert", "Gather", "Multiply", "Range"}
# This leaves a score no weight, as -inf does, but a row that has nothing else does not become NaN.
_FAR_BELOW = np.float32(-1e30)


def narrow_masks(model: ov.Model) -> bool:
    """Let attention broadcast its masks itself, in place. Return whether some mask was spread out beforehand.

    Exports repeat a row of padding marks for every query, and some first copy the row by computed indices.
    """
    ports = [port for attention in find_attention(model) for port in _mask_ports(attention, model)]
    if not ports:
        return False
    narrower = _Narrower(model)
    changed = False
    for port in ports:
        mask = port.get_source_output()
        narrow = narrower.narrow(mask)
        if narrow != mask:
            port.replace_source_output(narrow)
            changed = True
    model.validate_nodes_and_infer_types()
    return changed


def _mask_ports(attention: Attention, model: ov.Model) -> list[ov.Input]:
    """Return the node inputs by which masks and biases reach an attention's scores."""
    node = attention.node
    if node.get_type_name() == ATTENTION:
        return list(node.inputs()[3:4])
    if attention.scoring is None:
        return []
    scores = descendants(model, attention.scoring) | {attention.scoring.get_name()}
    ports = []
    while (node := _on_scores(node, scores)).get_type_name() in ("Add", "Select"):
        ports += [port for port in node.inputs() if port.get_source_output().get_node().get_name() not in scores]
    return ports


def _on_scores(node: ov.Node, scores: set[str]) -> ov.Node:
    """Return the first node that `node` reads and that is named in `scores`."""
    return next(source for source in producers(node) if source.get_name() in scores)


class _Narrower:
    """Builds, for a mask, one with the same values that leaves out the axes along which they only repeat."""

    def __init__(self, model: ov.Model) -> None:
        self._inputs = model.get_parameters()
        self._shapes = ProbeShapes(model)
        self._made: dict[ov.Output, ov.Output] = {}

    def narrow(self, mask: ov.Output) -> ov.Output:
        """Return the narrow form of a mask, which is the mask itself if it has no narrower one."""
        if mask not in self._made:
            self._made[mask] = self._narrowed(mask)
        return self._made[mask]

    def _narrowed(self, mask: ov.Output) -> ov.Output:
        node = mask.get_node()
        kind = node.get_type_name()
        sources = node.input_values()
        rank = mask.get_partial_shape().rank
        if kind == "Broadcast" and rank.is_static and sources[0].get_partial_shape().rank == rank:
            return self.narrow(sources[0]) if node.get_attributes()["mode"] != "explicit" else mask
        if kind == "LogicalAnd":
            deciding = [source for source in sources if not _is_always_true(source.get_node())]
            if len(deciding) == 1 and deciding[0].get_partial_shape().rank == rank:
                return self.narrow(deciding[0])
        if kind in _ON_MASKS:
            narrow = [self.narrow(source) for source in sources]
            if narrow == sources:
                return mask
            return copied(node, narrow, "narrow")
        return self._uncopied(mask)

    def _uncopied(self, mask: ov.Output) -> ov.Output:
        """Return a mask [batch, 1, 1, keys] as a view of the [batch, keys] that it copies in order, or else itself."""
        gather = back_through(mask.get_node(), VIEWS)
        sizes = mask.get_partial_shape()
        if gather.get_type_name() != "Gather" or sizes.rank != 4 or sizes[1] != 1 or sizes[2] != 1:
            return mask
        table, indices, axis = gather.input_values()
        rows = table.get_node().input_value(0) if table.get_node().get_type_name() == "Reshape" else table
        if not all(map(self._shapes.knows, (rows, table, mask))) or self._shapes.rank(rows) != 2:
            return mask
        batch, keys = self._shapes.both(rows)[0]
        is_flat = self._shapes.both(table)[0] in ((batch * keys,), (batch * keys, 1)) and _is_all(axis.get_node(), 0)
        if not is_flat or self._shapes.both(mask)[0] != (batch, 1, 1, keys) or not self._counts_up(indices):
            return mask
        return Symbol(rows).reshape(0, 1, 1, -1).port

    def _counts_up(self, indices: ov.Output) -> bool:
        """Return whether a tensor holds 0, 1, 2 and so on, whatever the sizes of the inputs."""
        if not _only_counts(indices.get_node()):
            return False
        sizes = [self._shapes.both(parameter.output(0))[0] for parameter in self._inputs]
        values = known_values(with_input_shapes(ov.Model([indices], self._inputs), sizes))
        return values is not None and np.array_equal(values.ravel(), np.arange(values.size))


def _only_counts(node: ov.Node) -> bool:
    """Return whether a node's values are sums and products of sizes and positions."""
    kind = node.get_type_name()
    return kind == "ShapeOf" or (kind in _COUNTING and all(map(_only_counts, producers(node))))


def _is_all(node: ov.Node, number: float) -> bool:
    """Return whether a node is a constant that holds no other value than `number`."""
    return stored_constant(node) is not None and bool((constant_values(node) == number).all())


def _is_always_true(node: ov.Node) -> bool:
    """Return whether a node gives only True: it is such a constant, or tests that positions are not negative."""
    kind = node.get_type_name()
    sources = producers(node)
    if kind == "LogicalAnd":
        return all(map(_is_always_true, sources))
    if kind == "GreaterEqual":
        positions = back_through(sources[0], VIEWS)
        if positions.get_type_name() != "Range":
            return False
        start, _, step = producers(positions)
        return _is_all(start, 0) and _is_all(step, 1) and _is_all(sources[1], 0)
    return _is_all(node, 1)


def remove_nan_guards(model: ov.Model) -> bool:
    """Remove the nodes that turn a softmax's NaN into zeros, in place. Return whether there were any.

    They are there for a query whose keys are all masked. They pass over all scores twice, and keep attention from
    being fused. A finite mask avoids the NaN, and such a query's result is set to zero once the heads are joined.
    """
    guarded = [one for one in find_attention(model) if _guard_of(one)]
    if not guarded:
        return False
    shapes = ProbeShapes(model)
    # For each mask: its finite form, and 1 or 0 for whether each query has a key.
    finite: dict[ov.Output, tuple[ov.Output, ov.Output]] = {}
    for attention in guarded:
        guard = _guard_of(attention)
        ports = _mask_ports(attention, model)
        joined = _joined_heads(attention, shapes)
        if guard is None or joined is None or len(ports) != 1 or not _blocks_keys(ports[0]):
            continue
        mask = ports[0].get_source_output()
        if mask not in finite:
            finite[mask] = _finite_mask(mask.get_node())
        ports[0].replace_source_output(finite[mask][0])
        reroute(guard.output(0).get_target_inputs(), attention.node.output(0))
        readers = joined.get_target_inputs()
        name = f"{joined.get_node().get_friendly_name()}/has_keys"
        reroute(readers, opset13.multiply(joined, finite[mask][1], name=name).output(0))
    model.validate_nodes_and_infer_types()
    return bool(finite)


def _guard_of(attention: Attention) -> ov.Node | None:
    """Return the node `where(isnan(softmax), 0, softmax)` if the values are mixed by it, and else None."""
    guard = attention.mixing.input_value(0).get_node()
    if attention.node.get_type_name() == ATTENTION or guard.get_type_name() != "Select" or len(consumers(guard)) != 1:
        return None
    test, zero, weights = producers(guard)
    softmax = attention.node.get_name()
    is_test = test.get_type_name() == "IsNaN" and producers(test)[0].get_name() == softmax
    is_last_axis = attention.node.get_attributes()["axis"] in (-1, 3)
    return guard if is_test and is_last_axis and _is_all(zero, 0) and weights.get_name() == softmax else None


def _blocks_keys(port: ov.Input) -> bool:
    """Return whether an input adds `where(allowed, 0, -inf)` to the scores, alike for all heads."""
    mask = port.get_source_output().get_node()
    if port.get_node().get_type_name() != "Add" or mask.get_type_name() != "Select":
        return False
    _, allowed, blocked = producers(mask)
    shape = mask.get_input_partial_shape(0)
    is_float = mask.get_output_element_type(0) == ov.Type.f32
    return bool(is_float and shape.rank == 4 and shape[1] == 1 and _is_all(allowed, 0) and _is_all(blocked, -np.inf))


def _joined_heads(attention: Attention, shapes: ProbeShapes) -> ov.Output | None:
    """Return an attention's result with its heads joined, as [batch, queries, channels], if the graph has it so."""
    node = attention.mixing
    if not shapes.knows(node.output(0)) or shapes.rank(node.output(0)) != 4:
        return None
    wanted = tuple((batch, queries, heads * width) for batch, heads, queries, width in shapes.both(node.output(0)))
    while len(following := consumers(node)) == 1 and following[0].get_type_name() in LAYOUT_CHANGES:
        node = following[0]
        if shapes.knows(node.output(0)) and shapes.both(node.output(0)) == wanted:
            return node.output(0)
    return None


def _finite_mask(mask: ov.Node) -> tuple[ov.Output, ov.Output]:
    """Return a mask with a finite number in place of -inf, and whether it leaves each query a key, as 1 or 0."""
    allowed = Symbol(mask.input_value(0))
    finite = opset13.select(allowed.port, np.float32(0), _FAR_BELOW, name=f"{mask.get_friendly_name()}/finite")
    has_keys = allowed.astype(np.float32).max(3).reshape(0, -1, 1)
    return finite.output(0), has_keys.port
