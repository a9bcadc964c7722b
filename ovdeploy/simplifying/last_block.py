"""Runs the end of a transformer only for the tokens that its head reads, such as the class token.

Only attention mixes tokens. So after the last keys and values, the other tokens' results are computed and thrown away.
This module goes back from the head for as long as each node treats the tokens one by one, and picks the tokens there.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.graph.layers import weighted_layers
from ovdeploy.graph.nodes import producers, sliced_range, value_readers, whole_numbers
from ovdeploy.graph.operators import ATTENTION, ELEMENT_WISE, SPLITS, VIEWS
from ovdeploy.graph.probe_shapes import ProbeShapes

_ELEMENT_WISE = ELEMENT_WISE | {"IsNaN", "Negative", "Select", "SoftPlus", "SquaredDifference"}
# These work along the axes that their second input lists.
_ALONG_AXES = SPLITS | {"MVN", "NormalizeL2", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum"}
# A head that reads more tokens than this takes them for a sequence, as when it drops only the class token.
_MOST_TOKENS = 8

# The axis of the tokens in each of a node's inputs that has them, by the input's number. Axes count from the end.
InputAxes = dict[int, int]
# The size of each axis for two examples, so that two axes are not taken for the same by chance.
Shape = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class _Pick:
    """A node that takes tokens at fixed positions from a tensor, along `axis`. It may drop that axis."""

    node: ov.Node
    axis: int
    positions: tuple[int, ...]


@dataclass(frozen=True)
class _Step:
    """A node that can run on the picked tokens alone.

    Attributes:
        node: The node.
        inputs: Where the tokens lie in its inputs.
        target: For a Reshape, the shape that it must then give.
    """

    node: ov.Node
    inputs: InputAxes
    target: list[int] | None = None


@dataclass(frozen=True)
class _Ending:
    """The nodes whose results are read only at `positions`, by their unique names, and the `picks` that read them."""

    picks: list[_Pick]
    positions: tuple[int, ...]
    steps: dict[str, _Step]


def tokens_read(model: ov.Model) -> tuple[int, ...] | None:
    """Return the positions of the only tokens at which the last block is read, or None if all of them are read."""
    ending = next(_endings(model), None)
    return ending.positions if ending else None


def skip_unread_tokens(model: ov.Model) -> bool:
    """Make the last block compute only the tokens that are read, in place. Return whether there was such a block."""
    endings = list(_endings(model))
    for ending in endings:
        _shorten(ending)
    model.validate_nodes_and_infer_types()
    return bool(endings)


def _endings(model: ov.Model) -> Iterator[_Ending]:
    """Yield each part of the graph that has a layer and is read at a few tokens only, the latest first."""
    nodes = model.get_ordered_ops()
    read = [picks for node in reversed(nodes) for value in node.outputs() if (picks := _picks_of(value))]
    if not read:
        return
    probe = ProbeShapes(model)
    layers = {layer.get_name() for layer in weighted_layers(model)}
    for picks in read:
        positions = tuple(sorted({position for pick in picks for position in pick.positions}))
        tokens = picks[0].node.input_value(0)
        if not probe.knows(tokens) or min(probe.sizes(tokens, picks[0].axis)) <= len(positions):
            continue
        whole = set[str]()
        while True:
            steps = _steps_before(picks, len(positions), nodes, probe, whole)
            measured = _measured(steps, model)
            if not measured:
                break
            whole |= measured
        if layers & steps.keys():
            yield _Ending(picks, positions, steps)


def _picks_of(value: ov.Output) -> list[_Pick]:
    """Return the readers of a sequence of tokens if each only picks a few of them, and otherwise an empty list."""
    if value.get_partial_shape().rank != 3:
        return []
    readers = value_readers(value)
    picks = [pick for reader in readers if reader.get_index() == 0 and (pick := _as_pick(reader.get_node()))]
    axes = {pick.axis for pick in picks}
    return picks if len(picks) == len(readers) and axes in ({-2}, {-3}) else []


def _as_pick(node: ov.Node) -> _Pick | None:
    """Return what a node picks from a tensor with three axes, or None if it does something else."""
    positions: list[int] = []
    axes: list[int] = []
    if node.get_type_name() == "Gather" and not node.get_attributes().get("batch_dims"):
        axes = whole_numbers(node.input_value(2)) or []
        positions = (whole_numbers(node.input_value(1)) or []) if len(node.get_input_partial_shape(1)) < 2 else []
    elif len(parts := sliced_range(node)) == 1:
        [(axis, part)] = parts.items()
        axes = [axis]
        # A slice of a shorter sequence gives fewer tokens.
        least_length = max(node.get_input_partial_shape(0)[axis % 3].min_length, 1)
        if 0 <= part.start < part.stop <= min(least_length, _MOST_TOKENS):
            positions = list(range(part.stop)[part])
    if not axes or not 0 < len(positions) <= _MOST_TOKENS:
        return None
    return _Pick(node, axes[0] % 3 - 3, tuple(positions))


def _steps_before(
    picks: list[_Pick], count: int, nodes: list[ov.Node], probe: ProbeShapes, whole: set[str]
) -> dict[str, _Step]:
    """Return the nodes of which only `count` picked tokens are needed, by name. Those named in `whole` are left out."""
    wanted = {(pick.node.get_name(), 0): pick.axis for pick in picks}
    steps = {}
    for node in reversed(nodes):
        readers = (reader for value in node.outputs() for reader in value_readers(value))
        axes = {wanted.get((reader.get_node().get_name(), reader.get_index())) for reader in readers}
        axis = axes.pop() if len(axes) == 1 else None
        step = None if axis is None or node.get_name() in whole else _step(node, axis, count, probe)
        if step:
            steps[node.get_name()] = step
            wanted.update({(node.get_name(), port): axis for port, axis in step.inputs.items()})
    return steps


def _measured(steps: dict[str, _Step], model: ov.Model) -> set[str]:
    """Return the names of the steps whose shape would still be asked for, and so must not change."""
    needed = {node.get_name() for node in (*model.get_results(), *model.get_sinks())}
    measured = set()
    for node in reversed(model.get_ordered_ops()):
        if node.get_name() not in needed:
            continue
        sources = [source.get_name() for source in producers(node)]
        step = steps.get(node.get_name())
        needed.update(sources[:1] if step and step.target else sources)
        if node.get_type_name() == "ShapeOf" and sources[0] in steps:
            measured.add(sources[0])
    return measured


def _step(node: ov.Node, axis: int, count: int, probe: ProbeShapes) -> _Step | None:
    """Return how a node can compute only `count` tokens along `axis` of its output, or None if it cannot."""
    values = (node.output(0), *node.input_values())
    if not node.get_input_size() or not all(map(probe.knows, values)):
        return None
    after, *shapes = (tuple(zip(*probe.both(value), strict=True)) for value in values)
    inputs = _input_axes(node, axis, shapes, after)
    if not inputs:
        return None
    if node.get_type_name() != "Reshape":
        return _Step(node, inputs)
    target = _target_shape(node, axis, count, shapes[0], after)
    return _Step(node, inputs, target) if target else None


def _input_axes(node: ov.Node, axis: int, shapes: list[Shape], after: Shape) -> InputAxes:
    """Return where a node's inputs hold the tokens on `axis` of its output. It is empty if the node may mix them."""
    kind = node.get_type_name()
    rank = len(after)
    before = shapes[0]
    # The inputs that are not broadcast along the axis.
    alike = {port: axis for port, shape in enumerate(shapes) if len(shape) >= -axis and shape[axis] == after[axis]}
    if kind in _ELEMENT_WISE:
        # A PRelu's slopes go by the second axis, and not by the last.
        return {} if kind == "PRelu" else alike
    if kind == "MatMul" and axis == -2 and min(map(len, shapes)) > 1:
        return {0: -1 if node.get_attributes()["transpose_a"] else -2}
    if kind == "MatMul" and axis < -2:
        return alike
    if kind == ATTENTION and axis == -2 and not node.get_attributes()["causal"]:
        return {port: axis for port in alike if port in (0, 3)}
    if kind == "Transpose" and (order := whole_numbers(node.input_value(1)) or []):
        return {0: order[axis] % rank - rank}
    if kind in VIEWS:
        # A Squeeze that lists no axes would remove that of a single token too.
        own_axes = range(-len(before), 0) if node.get_input_size() > 1 else ()
        same = [own for own in own_axes if _layout(before, own) == _layout(after, axis)]
        return {0: same[0]} if same else {}
    along = _axes_worked_along(node)
    if not along or len(before) != rank or axis % rank in [one % rank for one in along]:
        return {}
    return alike if kind == "Concat" else {0: axis}


def _layout(shape: Shape, axis: int) -> list[tuple[int, int]]:
    """Return an axis's size and how far apart its entries lie in memory, for each example. A view changes neither."""
    return [(sizes[0], math.prod(sizes[1:])) for sizes in zip(*shape[axis:], strict=True)]


def _axes_worked_along(node: ov.Node) -> list[int]:
    """Return the axes along which a node combines or moves values. The list is empty if they are not known."""
    kind = node.get_type_name()
    if kind in ("Concat", "Softmax"):
        return [node.get_attributes()["axis"]]
    if kind in _ALONG_AXES and node.get_input_size() > 1:
        return whole_numbers(node.input_value(1)) or []
    return list(sliced_range(node))


def _target_shape(reshape: ov.Node, axis: int, count: int, before: Shape, after: Shape) -> list[int] | None:
    """Return a constant shape for a Reshape that gives `count` tokens on `axis`, or None if there is none."""
    target = []
    for index, size in enumerate(reshape.get_output_partial_shape(0)):
        if index == axis % len(after):
            target.append(count)
        elif size.is_static:
            target.append(size.get_length())
        else:
            # A zero keeps the input's size.
            is_kept = before[: index + 1] == after[: index + 1] and reshape.get_attributes()["special_zero"]
            target.append(0 if is_kept else -1)
    return target if target.count(-1) <= 1 else None


def _shorten(ending: _Ending) -> None:
    """Pick the tokens where they enter the ending, and let its readers take them from their new places."""
    picked: dict[tuple[ov.Output, int], ov.Output] = {}
    for step in ending.steps.values():
        for port, axis in step.inputs.items():
            source = step.node.input_value(port)
            if source.get_node().get_name() in ending.steps:
                continue
            if (source, axis) not in picked:
                name = f"{step.node.get_friendly_name()}/tokens_read_{port}"
                picked[source, axis] = _taken(source, list(ending.positions), axis, name)
            step.node.input(port).replace_source_output(picked[source, axis])
        if step.target:
            step.node.input(1).replace_source_output(opset13.constant(np.array(step.target, np.int64)).output(0))
    for pick in ending.picks:
        places = [ending.positions.index(position) for position in pick.positions]
        old = pick.node.output(0)
        keeps_axis = len(old.get_partial_shape()) == 3
        name = pick.node.get_friendly_name()
        old.replace(_taken(pick.node.input_value(0), places if keeps_axis else places[0], pick.axis, name))


def _taken(value: ov.Output, positions: list[int] | int, axis: int, name: str) -> ov.Output:
    """Return the entries of a tensor at these positions along an axis, from a new node of this name."""
    axis %= len(value.get_partial_shape())
    return opset13.gather(value, np.array(positions, np.int64), np.int64(axis), name=name).output(0)
