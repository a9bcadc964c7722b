"""Cuts a graph into blocks that can be compiled and run one after the other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.errors import InputError
from ovdeploy.graph.nodes import producers, reroute, value_nodes
from ovdeploy.graph.residuals import find_residuals

# A tensor of the whole graph: its node's place in the running order, and which output of that node it is.
TensorId = tuple[int, int]


@dataclass(frozen=True)
class GraphBlock:
    """A part of a graph, as a model of its own.

    Attributes:
        model: The part. Its nodes keep their friendly names, and share their weights with the whole graph.
        inputs: The tensor that each input of `model` takes. Side inputs, such as an attention mask, are among them.
        outputs: The tensor that each output of `model` gives. The last block gives the whole graph's outputs.
    """

    model: ov.Model
    inputs: tuple[TensorId, ...]
    outputs: tuple[TensorId, ...]


def input_ids(model: ov.Model) -> list[TensorId]:
    """Return the ids by which the blocks of a model know its inputs, in the inputs' order."""
    places = _places(model.get_ordered_ops())
    return [(places[parameter.get_name()], 0) for parameter in model.get_parameters()]


def split_into_blocks(model: ov.Model, ends: Sequence[ov.Node] | None = None) -> list[GraphBlock]:
    """Cut a model into blocks, and return them in the order in which they run. The model is left as it is.

    Args:
        model: The graph to cut.
        ends: The nodes of `model` to cut after; by default, the sum of each residual block. A block holds what its end
            needs and no earlier block computes. One more block holds the rest, such as the head.
    """
    if model.get_sinks():
        raise InputError("A model that keeps a state between calls cannot be run one block at a time.")
    if ends is None:
        ends = [residual.add for residual in find_residuals(model)]
    cuts = _Cuts(model, ends)
    # Only the later blocks tell which of a block's tensors it must give, so the last is made first.
    blocks: list[GraphBlock] = []
    needed: set[TensorId] = set()
    for number in range(cuts.last, -1, -1):
        outputs = cuts.results if number == cuts.last else cuts.made_by(number, needed)
        if outputs:
            block = cuts.block(number, outputs)
            needed.update(block.inputs)
            blocks.insert(0, block)
    return blocks


def _places(nodes: Sequence[ov.Node]) -> dict[str, int]:
    """Return the place of each node in the list, under its unique name."""
    return {node.get_name(): place for place, node in enumerate(nodes)}


class _Cuts:
    """Decides which block computes each node of a graph, and makes the blocks.

    A node that depends only on weights and shapes belongs to no block: each block that needs it computes it again.
    That keeps it out of the cache, and lets OpenVINO see the fixed sizes in the target of a reshape.
    """

    def __init__(self, model: ov.Model, ends: Sequence[ov.Node]) -> None:
        self._model = model
        self._nodes: list[ov.Node] = model.get_ordered_ops()
        self._places = _places(self._nodes)
        self._values = value_nodes(model)
        self.last = len(ends)
        self.results = [(self._places[result.get_name()], 0) for result in model.get_results()]
        # The number of the block that computes each node, by the node's place. The inputs come before every block.
        self._owners = {place: -1 for place, _ in input_ids(model)}
        self._owners |= {place: self.last for place, _ in self.results}

        for number, end in enumerate(sorted(ends, key=self._place_of)):
            self._assign(end, number)
        for result in model.get_results():
            self._assign(producers(result)[0], self.last)
        # A shape is taken where its tensor is made, so that the tensor need not be kept for it.
        for place, node in enumerate(self._nodes):
            if node.get_type_name() == "ShapeOf":
                owner = self._owners.get(self._place_of(producers(node)[0]))
                if owner is not None:
                    self._owners[place] = max(owner, 0)

    def made_by(self, number: int, tensors: set[TensorId]) -> list[TensorId]:
        """Return the members of `tensors` that block `number` computes, in running order."""
        return sorted(tensor for tensor in tensors if self._owners[tensor[0]] == number)

    def block(self, number: int, outputs: Sequence[TensorId]) -> GraphBlock:
        """Return block `number`, as a model that computes `outputs` from what the earlier blocks give."""
        copy = self._model.clone()
        nodes = copy.get_ordered_ops()
        inputs = self._inputs(number, outputs)
        parameters = []
        for place, index in inputs:
            tensor = nodes[place].output(index)
            parameter = opset13.parameter(tensor.get_partial_shape(), tensor.get_element_type())
            parameter.set_friendly_name(f"{nodes[place].get_friendly_name()}/cached_{index}")
            reroute(tensor.get_target_inputs(), _with_fixed_sizes(parameter, nodes[place]))
            parameters.append(parameter)
        if number == self.last:
            results = copy.get_results()
        else:
            results = [opset13.result(nodes[place].output(index)) for place, index in outputs]
        # The second copy is cut loose from the nodes of the other blocks.
        model = ov.Model(results, parameters, f"block {number}").clone()
        return GraphBlock(model, tuple(inputs), tuple(outputs))

    def _inputs(self, number: int, outputs: Sequence[TensorId]) -> list[TensorId]:
        """Return the tensors from before block `number` that it needs to compute `outputs`."""
        inputs: set[TensorId] = set()
        seen: set[TensorId] = set()
        waiting = list(outputs)
        while waiting:
            tensor = waiting.pop()
            if tensor in seen:
                continue
            seen.add(tensor)
            place = tensor[0]
            if self._owners.get(place, number) < number:
                inputs.add(tensor)
            else:
                sources = self._nodes[place].input_values()
                waiting += [(self._place_of(source.get_node()), source.get_index()) for source in sources]
        return sorted(inputs)

    def _assign(self, end: ov.Node, number: int) -> None:
        """Record that block `number` computes `end`, and every node that `end` needs and no block has yet."""
        seen: set[int] = set()
        waiting = [end]
        while waiting:
            node = waiting.pop()
            place = self._place_of(node)
            if place in seen or place in self._owners:
                continue
            seen.add(place)
            if node.get_name() in self._values:
                self._owners[place] = number
            waiting += producers(node)

    def _place_of(self, node: ov.Node) -> int:
        return self._places[node.get_name()]


def _with_fixed_sizes(parameter: ov.Node, original: ov.Node) -> ov.Output:
    """Return the tensor that a block reads in place of the node `original`, whose value now comes in as `parameter`.

    That is the parameter itself, unless `original` is a ShapeOf. Then it is the shape rebuilt with constants for its
    fixed sizes, without which a convolution after a reshape would not know how many channels it gets.
    """
    if original.get_type_name() != "ShapeOf":
        return parameter.output(0)
    shape = original.get_input_partial_shape(0)
    if shape.rank.is_dynamic or len(shape) == 0:
        return parameter.output(0)
    sizes = [
        opset13.constant([size.get_length()], parameter.get_element_type())
        if size.is_static
        else opset13.gather(parameter, np.array([axis]), 0)
        for axis, size in enumerate(shape)
    ]
    return opset13.concat(sizes, 0).output(0)
