"""Cuts a graph into the stages of a cascade, each of which goes on from where the one before it stopped.

Rows of the batch may leave between two stages. So a stage hands on only tensors that have a row for each item. Masks,
positions and shapes are worked out again by each stage that needs them, from the rows that are left.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.errors import InputError
from ovdeploy.graph.layers import weighted_layers
from ovdeploy.graph.nodes import back_through, operator_kinds, producers, reroute
from ovdeploy.graph.operators import REARRANGING
from ovdeploy.graph.probe_shapes import ProbeShapes
from ovdeploy.signature import Signature, TensorSpec

# A tensor's node, by its place in the running order, and which output of that node it is.
_Tensor = tuple[int, int]
# An axis's size for two inputs of different shapes. Free axes with the same two sizes are the same axis.
_Size = tuple[int, int]
# Not the lowest float, with which a maximum would be optimised away.
_FAR_BELOW = np.float32(-3e38)


@dataclass(frozen=True)
class StageGraph:
    """One stage of a cascade: its graph, and the names under which it takes and gives tensors."""

    graph: ov.Model
    signature: Signature


def cut_into_stages(
    model: ov.Model, signature: Signature, outputs: Sequence[Mapping[str, ov.Output]]
) -> list[StageGraph]:
    """Return a stage for each group of outputs. It computes what those need, and no earlier stage has computed.

    Args:
        model: The graph whose inputs the outputs are computed from. It is left as it is.
        signature: The names of those inputs.
        outputs: For each stage, its outputs by name. They may be new nodes that the model's own outputs do not need.

    Raises:
        InputError: If a stage would have to hand on a tensor that has no row for each item.
    """
    if model.get_sinks() or not signature.batched or any(spec.batch_axis for spec in signature.outputs):
        raise InputError("it does not take and give a batch of independent items")
    cutter = _Cutter(model, signature, outputs)
    return [cutter.stage(number) for number in range(len(outputs))]


class _Cutter:
    """Decides which stage computes each node and which tensors are handed on, and makes the stages."""

    def __init__(self, model: ov.Model, signature: Signature, outputs: Sequence[Mapping[str, ov.Output]]) -> None:
        ports = [port for own in outputs for port in own.values()]
        self._model = ov.Model([opset13.result(port) for port in ports], model.get_parameters())
        self._signature = signature
        self._nodes: list[ov.Node] = self._model.get_ordered_ops()
        self._places = {node.get_name(): place for place, node in enumerate(self._nodes)}
        self._shapes = ProbeShapes(self._model)
        self._inputs = {self._tensor(port): spec for port, spec in zip(model.inputs, signature.inputs, strict=True)}
        self._outputs = [{name: self._tensor(port) for name, port in own.items()} for own in outputs]
        self._costly = self._costly_nodes()
        # The first stage that computes each node, by the node's place.
        self._owners: dict[int, int] = {}
        # For each stage, the tensors that it takes, and the ShapeOf nodes that it answers from their shapes.
        self._taken: list[list[_Tensor]] = []
        self._rebuilt: list[list[int]] = []
        for number in range(len(outputs)):
            self._plan(number)

    def stage(self, number: int) -> StageGraph:
        """Return stage `number` as a graph of its own."""
        copy = self._model.clone()
        nodes = copy.get_ordered_ops()
        handed_on = {tensor for later in self._taken[number + 1 :] for tensor in later if tensor not in self._inputs}
        given = dict(self._outputs[number])
        given |= {self._spec(tensor).name: tensor for tensor in sorted(handed_on) if self._owners[tensor[0]] == number}
        ports = [nodes[place].output(index) for place, index in given.values()]
        results = [opset13.result(port) for port in ports]
        if "FakeQuantize" in operator_kinds(nodes):
            for port in ports[len(self._outputs[number]) :]:
                _finish_in_float(port)
        parameters: dict[_Tensor, ov.Node] = {}
        for tensor in self._taken[number]:
            port = nodes[tensor[0]].output(tensor[1])
            if tensor in self._inputs:
                parameters[tensor] = port.get_node()
                continue
            spec = self._spec(tensor)
            parameter = opset13.parameter([size or -1 for size in spec.shape], port.get_element_type(), name=spec.name)
            reroute(port.get_target_inputs(), parameter.output(0))
            parameters[tensor] = parameter
        for place in self._rebuilt[number]:
            reroute(nodes[place].output(0).get_target_inputs(), self._shape_from(place, parameters))
        # The second copy is cut loose from the nodes of the other stages.
        graph = ov.Model(results, list(parameters.values()), f"stage {number}").clone()
        inputs = tuple(map(self._spec, self._taken[number]))
        outputs = tuple(dataclasses.replace(self._spec(tensor), name=name) for name, tensor in given.items())
        signature = Signature(inputs, outputs, embedding_rows=self._signature.embedding_rows)
        _name_tensors(graph, signature)
        return StageGraph(graph, signature)

    def _plan(self, number: int) -> None:
        """Record the nodes that stage `number` computes, the tensors that it takes, and the shapes that it rebuilds."""
        taken: set[_Tensor] = set()
        shapes: set[int] = set()
        seen: set[_Tensor] = set()
        waiting = list(self._outputs[number].values())
        while waiting:
            tensor = waiting.pop()
            if tensor not in seen:
                seen.add(tensor)
                waiting += self._visit(tensor, number, taken, shapes)
            if not waiting:
                waiting += self._needed_for_shapes(taken, shapes)
        self._taken.append([*(one for one in self._inputs if one in taken), *sorted(taken - set(self._inputs))])
        self._rebuilt.append(sorted(shapes))

    def _visit(self, tensor: _Tensor, number: int, taken: set[_Tensor], shapes: set[int]) -> list[_Tensor]:
        """Note how stage `number` gets a tensor, and return the further tensors that it needs for that."""
        place = tensor[0]
        node = self._nodes[place]
        owner = self._owners.setdefault(place, number)
        if tensor in self._inputs or (place in self._costly and owner < number):
            taken.add(tensor)
            return []
        sources = [self._tensor(source) for source in node.input_values()]
        if node.get_type_name() == "ShapeOf" and self._owners.get(sources[0][0], number) < number:
            shapes.add(place)
            return []
        return sources

    def _needed_for_shapes(self, taken: set[_Tensor], shapes: set[int]) -> list[_Tensor]:
        """Return one more tensor that a stage needs, if those that it takes do not show the axes of all its `shapes`.

        That is an input of the model where one will do. Otherwise it is the tensor whose shape is asked for, and that
        shape is taken off the list.
        """
        for place in sorted(shapes):
            source = self._tensor(self._nodes[place].input_value(0))
            if self._is_shown_by(source, taken):
                continue
            for one in self._inputs:
                if self._is_shown_by(source, taken | {one}):
                    return [one]
            shapes.remove(place)
            return [source]
        return []

    def _is_shown_by(self, tensor: _Tensor, others: set[_Tensor]) -> bool:
        """Return whether each axis of `tensor` is fixed, or is also an axis of one of `others`."""
        known = {size for other in others for size in self._sizes(other)}
        sizes = self._sizes(tensor)
        return bool(sizes) and all(size[0] == size[1] or size in known for size in sizes)

    def _shape_from(self, place: int, parameters: Mapping[_Tensor, ov.Node]) -> ov.Output:
        """Return new nodes that give what the ShapeOf node at `place` does, from the shapes of a stage's inputs."""
        node = self._nodes[place]
        kind = node.get_output_element_type(0)
        axes = {size: (own, axis) for one, own in parameters.items() for axis, size in enumerate(self._sizes(one))}
        parts = []
        for size in self._sizes(self._tensor(node.input_value(0))):
            if size[0] == size[1]:
                parts.append(opset13.constant([size[0]], kind))
            else:
                parameter, axis = axes[size]
                parts.append(opset13.gather(opset13.shape_of(parameter, kind), np.array([axis]), 0))
        return opset13.concat(parts, 0).output(0)

    def _spec(self, tensor: _Tensor) -> TensorSpec:
        """Describe a tensor that a stage takes or gives. Raise InputError unless it has a row for each item."""
        if tensor in self._inputs:
            return self._inputs[tensor]
        place, index = tensor
        sizes = self._sizes(tensor)
        if not sizes or sizes[:1] != self._sizes(next(iter(self._inputs)))[:1]:
            raise InputError(f"the output of '{self._nodes[place].get_friendly_name()}' has no row for each item")
        shape = tuple(first if first == second else None for first, second in sizes)
        dtype = str(self._nodes[place].get_output_element_type(index).to_dtype())
        return TensorSpec(f"hidden_{place}_{index}", shape, dtype, batch_axis=0)

    def _sizes(self, tensor: _Tensor) -> list[_Size]:
        """Return the sizes of a tensor's axes. There are none if its shape depends on the inputs' values."""
        port = self._nodes[tensor[0]].output(tensor[1])
        return list(zip(*self._shapes.both(port), strict=True)) if self._shapes.knows(port) else []

    def _costly_nodes(self) -> set[int]:
        """Return the places of the nodes whose outputs are handed on, and not computed again.

        Those are the nodes that come after a layer with weights, or after a lookup of ids, which each stage would
        have to check. A quantizer is computed again all the same, since a layer runs in INT8 only with its quantizer
        in the same graph.
        """
        after_a_layer = {layer.get_name() for layer in weighted_layers(self._model)}
        after_a_layer |= {node.get_name() for node in self._nodes if self._looks_up_ids(node)}
        costly = set()
        for place, node in enumerate(self._nodes):
            reads_one = any(source.get_name() in after_a_layer for source in producers(node))
            if node.get_name() in after_a_layer or (reads_one and node.get_type_name() != "ShapeOf"):
                after_a_layer.add(node.get_name())
                if back_through(node, REARRANGING - {"Concat"}).get_type_name() != "FakeQuantize":
                    costly.add(place)
        return costly

    def _looks_up_ids(self, node: ov.Node) -> bool:
        """Return whether a node picks from a stored table by one of the model's inputs."""
        if node.get_type_name() != "Gather":
            return False
        return producers(node)[0].get_type_name() == "Constant" and self._tensor(node.input_value(1)) in self._inputs

    def _tensor(self, port: ov.Output) -> _Tensor:
        return self._places[port.get_node().get_name()], port.get_index()


def _finish_in_float(tensor: ov.Output) -> None:
    """Put a node that changes no value between a float tensor and all its readers, in place.

    OpenVINO moves an INT8 layer's scale into those of its readers that can take it. If the batch is free and an output
    reads the layer too, the CPU then applies that scale twice. No scale moves through this node.
    """
    if tensor.get_element_type() == ov.Type.f32:
        readers = tensor.get_target_inputs()
        reroute(readers, opset13.maximum(tensor, _FAR_BELOW).output(0))


def _name_tensors(graph: ov.Model, signature: Signature) -> None:
    """Give the graph's inputs and outputs the signature's names, in place, and take all names from other tensors."""
    for node in graph.get_ordered_ops():
        for port in node.outputs():
            port.get_tensor().set_names(set())
    for port, spec in zip([*graph.inputs, *graph.outputs], [*signature.inputs, *signature.outputs], strict=True):
        port.get_tensor().set_names({spec.name})
