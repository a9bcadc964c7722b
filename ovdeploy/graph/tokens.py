"""Finds a vision transformer's blocks by their structure, and follows the axis of its tokens through them.

An export writes the number of tokens into its reshapes. Knowing which axis of each holds the tokens, and that no
operator but attention mixes them, is what allows that number to change.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.errors import InputError, gist
from ovdeploy.graph.attention import attention_in, scoring_product
from ovdeploy.graph.nodes import descendants, stored_constant
from ovdeploy.graph.operators import ATTENTION, ELEMENT_WISE, SLICES, SPLITS, VIEWS
from ovdeploy.graph.residuals import Residual, find_residuals

_ELEMENTWISE = ELEMENT_WISE | {"Negative", "SoftPlus", "SquaredDifference"}
# These leave the tokens alone if they keep the rank, and the size of the tokens' axis.
_ALONG_AN_AXIS = SLICES | SPLITS | {"ReduceMean", "ReduceSum", "ReduceL2"}

Shape = tuple[int, ...]
Key = tuple[str, int]


@dataclass(frozen=True)
class TokenAxis:
    """The axis of a tensor along which its tokens lie.

    Attributes:
        axis: The axis, counted from the end.
        step: How many entries lie from one token to the next, where a reshape has folded other axes into this one.
    """

    axis: int
    step: int = 1


# Attention's scores have two.
TokenAxes = tuple[TokenAxis, ...]


@dataclass(frozen=True)
class Block:
    """The attention block of a vision transformer.

    Attributes:
        attention: The fused operator, or the softmax of attention that is written out.
        keys: The attention's keys.
        add: The sum of the tokens and their attention.
    """

    attention: ov.Node
    keys: ov.Output
    add: ov.Node


def key_of(value: ov.Output) -> Key:
    """Return a key for a tensor that is the same in every copy of its graph."""
    return value.get_node().get_friendly_name(), value.get_index()


def shapes_at(model: ov.Model, batch: int) -> dict[Key, Shape]:
    """Return the shape of each of the model's tensors when its batch size is `batch`, by node name and output index.

    A model with a fixed batch size keeps its own. Tensors whose shapes are still not fixed are left out.
    """
    model = model.clone()
    shape = model.input(0).get_partial_shape()
    if shape[0].is_dynamic:
        try:
            model.reshape({0: ov.PartialShape([ov.Dimension(batch), *list(shape)[1:]])})
        except RuntimeError as error:
            raise InputError(f"its shapes cannot be worked out: {gist(error)}") from error
    values = (value for node in model.get_ops() for value in node.outputs())
    return {key_of(value): tuple(value.get_shape()) for value in values if value.get_partial_shape().is_static}


def has_attention_blocks(model: ov.Model) -> bool:
    """Return whether some residual block of the model holds attention."""
    return any(map(attention_in, find_residuals(model)))


class VisionTransformer:
    """A vision transformer's blocks, and where the tokens lie in each of its tensors.

    Making one of any other model raises InputError, with the reason.

    Attributes:
        model: The graph itself, which the `set_` methods change.
        entry: The tokens that go into the first block.
        exit: The last residual sum.
        batch: The batch size at which `shape_of` answers.
        count: The number of tokens.
        special: The number of tokens before the patches, such as the class token.
        blocks: The attention blocks, in the order in which they run.
        axes: The token axes of each tensor that has tokens.
        head: The unique names of the nodes after `exit`.
    """

    def __init__(self, model: ov.Model) -> None:
        shape = model.input(0).get_partial_shape()
        residuals = find_residuals(model)
        first = next(filter(attention_in, residuals), None)
        if first is None or len(model.inputs) > 1 or shape.rank != 4:
            raise InputError("it is not a vision transformer")
        if any(size.is_dynamic for size in list(shape)[1:]):
            raise InputError("its input has no fixed size")
        self.model = model
        self.entry = first.skip
        self._shapes = shapes_at(model, 2)
        self._at_another_batch = shapes_at(model, 3)
        if len(self.shape_of(self.entry)) != 3 or self.shape_of(self.entry)[0] != self.shape_of(model.input(0))[0]:
            raise InputError("its blocks do not take one sequence of tokens for each image")
        self.batch, self.count, _ = self.shape_of(self.entry)
        self.special = self._count_special()
        self.blocks: list[Block] = []
        self.axes: dict[Key, TokenAxes] = {key_of(self.entry): (TokenAxis(-2),)}
        # For each value with tokens, how many blocks' attention has been added to it.
        self._stages = {key_of(self.entry): 0}
        self.exit = first.add
        # The nodes that take tokens, and do not treat them all alike.
        self._ends: list[ov.Node] = []
        self._follow({residual.add.get_name(): residual for residual in residuals})
        self.head = descendants(model, self.exit)
        if not self.blocks or any(node.get_name() not in self.head for node in self._ends):
            if any(node.get_type_name() == "Result" for node in self._ends):
                raise InputError("its outputs are per token")
            raise InputError("its blocks depend on where each token lies, as with windows, masks or relative positions")

    def shape_of(self, value: ov.Output) -> Shape:
        """Return a tensor's shape at the batch size `self.batch`, or () if it is not fixed."""
        return self._shapes.get(key_of(value), ())

    @property
    def has_pooled_outputs(self) -> bool:
        """Whether each output is one vector for an image, and not one for each token, pixel or object."""
        return all(self._is_pooled(result.input_value(0)) for result in self.model.get_results())

    def _is_pooled(self, value: ov.Output) -> bool:
        """Return whether a tensor is known to hold one number or one vector for each image."""
        if value.get_partial_shape().rank == 1:
            return True
        sizes = self.shape_of(value)[1:]
        return key_of(value) not in self.axes and bool(sizes) and sum(size > 1 for size in sizes) <= 1

    @property
    def reads_only_special_tokens(self) -> bool:
        """Whether the head reads only tokens such as the class token, and no patches."""
        return all(0 < self._tokens_read(node) <= self.special for node in self._ends)

    def set_counts(self, count_after: Callable[[int], int], *, in_head: bool) -> None:
        """Write new numbers of tokens into the graph's reshapes.

        Args:
            count_after: Gives the number of tokens that are left after so many blocks' attention.
            in_head: Whether to change the reshapes of the head too.
        """
        for node in self.model.get_ordered_ops():
            key = node.get_friendly_name(), 0
            if node.get_type_name() != "Reshape" or key not in self.axes or key == key_of(self.entry):
                continue
            if in_head or node.get_name() not in self.head:
                sizes = list(self._shapes[key])
                for tokens in self.axes[key]:
                    sizes[tokens.axis] = sizes[tokens.axis] // self.count * count_after(self._stages[key])
                self.set_shape(node, sizes)

    def set_shape(self, reshape: ov.Node, sizes: Sequence[int]) -> None:
        """Set a Reshape node's target shape to `sizes`, in place. An axis that varies with the batch size gets -1."""
        key = key_of(reshape.output(0))
        pairs = zip(sizes, self._shapes[key], self._at_another_batch[key], strict=True)
        wanted = np.array([size if one == other else -1 for size, one, other in pairs], np.int64)
        reshape.input(1).replace_source_output(opset13.constant(wanted).output(0))

    def stem(self) -> list[ov.Node]:
        """Return the nodes that turn pixels into tokens, latest first."""
        found: dict[str, ov.Node] = {}
        waiting = [self.entry.get_node()]
        while waiting:
            node = waiting.pop(0)
            if node.get_name() not in found and node.get_type_name() != "ShapeOf":
                found[node.get_name()] = node
                waiting += [value.get_node() for value in node.input_values()]
        return list(found.values())

    def _count_special(self) -> int:
        """Return how many tokens the stem puts before the patches."""
        for node in self.stem():
            if node.get_type_name() == "Concat" and self.shape_of(node.output(0)) == self.shape_of(self.entry):
                lengths = [self.shape_of(value)[1] for value in node.input_values()]
                return sum(lengths[: lengths.index(max(lengths))])
        return 0

    def _follow(self, residuals: dict[str, Residual]) -> None:
        """Follow the tokens through the graph, and record their axes, the blocks, and the nodes where they end."""
        for node in self.model.get_ordered_ops():
            stages = {self._stages[key] for key in map(key_of, node.input_values()) if key in self.axes}
            if not stages or node.get_type_name() == "ShapeOf":
                continue
            # Two stages meet where attention and the MLP run side by side.
            axes = self._axes_after(node) if len(stages) == 1 else None
            if not axes:
                self._ends.append(node)
                continue
            stage = stages.pop()
            residual = residuals.get(node.get_name())
            if residual and self.shape_of(node.output(0)) == self.shape_of(self.entry):
                self.exit = node
                attention = attention_in(residual)
                if attention is not None:
                    self.blocks.append(Block(attention, _keys_of(attention), node))
                    stage += 1
            for key in map(key_of, node.outputs()):
                self.axes[key] = axes
                self._stages[key] = stage

    def _axes_after(self, node: ov.Node) -> TokenAxes | None:
        """Return the axes of a node's output along which the tokens lie.

        Return None if the node depends on the number of tokens or on their positions, or if that cannot be told.
        """
        kind = node.get_type_name()
        values = node.input_values()
        given = [self.axes.get(key_of(value), ()) for value in values]
        axes = given[0]
        before = self.shape_of(values[0])
        after = self.shape_of(node.output(0))
        if not after:
            return None
        if kind in _ELEMENTWISE:
            axes = next(filter(None, given))
            pairs = zip(given, values, strict=True)
            return axes if all(own == axes if own else self._is_even(value, axes) for own, value in pairs) else None
        if kind == ATTENTION:
            is_unmasked = all(math.prod(self.shape_of(value)) == 1 for value in values[3:])
            is_plain = given[:3] == [(TokenAxis(-2),)] * 3 and is_unmasked and not node.get_attributes()["causal"]
            return axes if is_plain else None
        if kind == "MatMul":
            return _after_product(node, *given)
        if kind == "Concat":
            return axes if len(set(given)) == 1 and all(before[t.axis] == after[t.axis] for t in axes) else None
        if not axes or any(given[1:]):
            return None
        if kind in VIEWS:
            moved = tuple(_after_reshape(tokens, self.count, before, after) for tokens in axes)
            return None if None in moved else tuple(filter(None, moved))
        if kind == "Transpose":
            order = [axis % len(before) - len(before) for axis in _integers(values[1])]
            moved = tuple(TokenAxis(order.index(t.axis) - len(order), t.step) for t in axes if order)
            return tuple(sorted(filter(None, moved), key=lambda tokens: tokens.axis))
        if kind in _ALONG_AN_AXIS:
            return axes if len(before) == len(after) and all(before[t.axis] == after[t.axis] for t in axes) else None
        if kind == "Softmax":
            is_over_channels_or_keys = len(axes) == 2 or axes[-1].axis != -1
            is_over_last_axis = node.get_attributes()["axis"] % len(before) == len(before) - 1
            return axes if is_over_last_axis and is_over_channels_or_keys else None
        if kind in ("MVN", "Gather"):
            along = [axis % len(before) - len(before) for axis in _integers(values[-1])]
            if not along or any(tokens.axis in along for tokens in axes):
                return None
            lost_axes = len(before) - len(after)
            return tuple(TokenAxis(t.axis + lost_axes, t.step) if t.axis < along[0] else t for t in axes)
        return None

    def _is_even(self, value: ov.Output, axes: TokenAxes) -> bool:
        """Return whether a tensor without tokens is broadcast along these axes, and so is the same for every token."""
        # Working out the shapes merges nodes that compute the same, so one of those may be missing.
        shape = tuple(value.shape) if value.partial_shape.is_static else self._shapes.get(key_of(value))
        return shape is not None and all(-t.axis > len(shape) or shape[t.axis] == 1 for t in axes)

    def _tokens_read(self, node: ov.Node) -> int:
        """Return how many leading tokens a Gather node needs: 1 if it picks only token 0, such as the class token.

        Return 0 for a node that does anything but pick tokens at fixed positions.
        """
        kind = node.get_type_name()
        values = node.input_values()
        if self.shape_of(values[0])[:2] != (self.batch, self.count):
            return 0
        if kind != "Gather" or _integers(values[2]) != [1]:
            return 0
        picked = _integers(values[1])
        return max(picked) + 1 if picked and min(picked) >= 0 else 0


def _keys_of(attention: ov.Node) -> ov.Output:
    product = scoring_product(attention)
    assert product is not None
    return product.input_value(1)


def _after_product(node: ov.Node, left: TokenAxes, right: TokenAxes) -> TokenAxes | None:
    """Return the token axes of a MatMul's output, given those of its `left` and `right` operands.

    Return None unless the MatMul is a linear layer or one of attention's two products.
    """

    def places(axes: TokenAxes, flag: str) -> list[int]:
        swapped = {-1: -2, -2: -1} if node.get_attributes()[flag] else {}
        return sorted(swapped.get(tokens.axis, tokens.axis) for tokens in axes)

    rows, columns = places(left, "transpose_a"), places(right, "transpose_b")
    if not right:
        # A linear layer.
        return left if -1 not in rows and not node.get_attributes()["transpose_a"] else None
    if (rows, columns) == ([-2], [-1]):
        return TokenAxis(-2), TokenAxis(-1)
    return (TokenAxis(-2),) if (rows, columns) == ([-2, -1], [-2]) else None


def _after_reshape(tokens: TokenAxis, count: int, before: Shape, after: Shape) -> TokenAxis | None:
    """Return where the tokens lie after a reshape, or None if it splits them over two axes.

    A reshape keeps the order in memory, so the tokens stay as far apart as they were.
    """
    stride = tokens.step * math.prod(before[len(before) + tokens.axis + 1 :])
    for axis in range(-1, -len(after) - 1, -1):
        if after[axis] % (stride * count) == 0:
            return TokenAxis(axis, stride)
        if stride % after[axis]:
            return None
        stride //= after[axis]
    return None


def _integers(value: ov.Output) -> list[int]:
    """Return the integers in a constant or a fixed range, or an empty list for a value that is computed."""
    # OpenVINO reads the axes of an ONNX file's layer norm as a range.
    if value.get_node().get_type_name() == "Range":
        bounds = [_integers(bound) for bound in value.get_node().input_values()]
        return list(range(*(bound[0] for bound in bounds))) if all(bounds) else []
    stored = stored_constant(value.get_node())
    return [] if stored is None else [int(number) for number in np.ravel(stored.data)]
