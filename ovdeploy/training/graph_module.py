"""Runs an OpenVINO graph in torch, so that a model from any source has gradients."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov
import torch
from torch import Tensor

from ovdeploy.errors import InputError
from ovdeploy.graph.nodes import constant_nodes, producers
from ovdeploy.signature import Tensors
from ovdeploy.training.torch_operators import DIFFERENTIABLE, WITHOUT_GRADIENT

# A tensor of the graph: its node's unique name, and which output of that node it is.
_Key = tuple[str, int]


@dataclass(frozen=True)
class _Step:
    """One node, as a function of torch tensors."""

    run: Callable[..., Tensor | Sequence[Tensor]]
    inputs: tuple[_Key, ...]
    outputs: tuple[_Key, ...]


class GraphModule:
    """A float graph whose later part runs in torch. OpenVINO runs all that comes before, such as the embeddings.

    Args:
        model: The graph. It is left as it is, and must not change while this is in use.
        starts: The nodes from which on gradients are needed.
        compile_model: Compiles the part that OpenVINO runs.

    Raises:
        InputError: If a gradient would have to pass through an operator that `torch_operators` lacks.
    """

    def __init__(
        self, model: ov.Model, starts: Iterable[ov.Node], compile_model: Callable[[ov.Model], ov.CompiledModel]
    ) -> None:
        self._results = [_key(result.input_value(0)) for result in model.get_results()]
        in_torch, differentiable = _nodes_after(model, starts)
        self._steps = [_step(node, is_differentiable=node.get_name() in differentiable) for node in in_torch]
        inside = {node.get_name() for node in in_torch}
        read = [source for node in (*in_torch, *model.get_results()) for source in node.input_values()]
        from_outside = {_key(source): source for source in read if source.get_node().get_name() not in inside}

        constant = constant_nodes(model)
        self._constants = {key: _value_of(source) for key, source in from_outside.items() if key[0] in constant}
        self._given = [key for key in from_outside if key not in self._constants]
        front = ov.Model([from_outside[key] for key in self._given], model.get_parameters(), "before torch")
        self._front = compile_model(front.clone()).create_infer_request()
        self._last_reads = {key: number for number, step in enumerate(self._steps) for key in step.inputs}

    def parameter(self, constant: ov.Output) -> torch.nn.Parameter:
        """Return a trainable copy of a constant that one of the nodes in torch reads, and use it from now on."""
        key = _key(constant)
        value = self._constants[key]
        if not isinstance(value, torch.nn.Parameter):
            value = self._constants[key] = torch.nn.Parameter(value.clone())
        return value

    def __call__(self, feed: Tensors, watched: Sequence[ov.Output] = ()) -> tuple[list[Tensor], list[Tensor]]:
        """Run one call, and return the graph's outputs and the values of the `watched` tensors.

        Those must be made or read by a node in torch. Gradients can be taken with respect to them.
        """
        self._front.infer(list(feed.values()))
        given = zip(self._given, self._front.output_tensors, strict=True)
        values = self._constants | {key: torch.tensor(tensor.data) for key, tensor in given}
        watched_keys = [_key(tensor) for tensor in watched]
        wanted = set(watched_keys)
        kept = wanted | set(self._results)
        for number, step in enumerate(self._steps):
            for key in wanted.intersection(step.inputs):
                if not values[key].requires_grad:
                    values[key] = values[key].detach().requires_grad_()
            made = step.run(*(values[key] for key in step.inputs))
            values.update(zip(step.outputs, [made] if isinstance(made, Tensor) else made, strict=True))
            for key in set(step.inputs) - kept:
                if self._last_reads[key] == number:
                    del values[key]
        return [values[key] for key in self._results], [values[key] for key in watched_keys]


def _key(tensor: ov.Output) -> _Key:
    return tensor.get_node().get_name(), tensor.get_index()


def _nodes_after(model: ov.Model, starts: Iterable[ov.Node]) -> tuple[list[ov.Node], set[str]]:
    """Return `starts` and the nodes that depend on them, in running order, and the names of those that pass gradients.

    The others work out shapes, masks and indices.
    """
    reached = {node.get_name() for node in starts}
    differentiable = set(reached)
    nodes = []
    for node in model.get_ordered_ops():
        name = node.get_name()
        sources = {source.get_name() for source in producers(node)}
        if node.get_type_name() == "Result" or (name not in reached and reached.isdisjoint(sources)):
            continue
        reached.add(name)
        nodes.append(node)
        if node.get_output_element_type(0).is_real() and not differentiable.isdisjoint(sources):
            differentiable.add(name)
    return nodes, differentiable


def _step(node: ov.Node, *, is_differentiable: bool) -> _Step:
    kind = node.get_type_name()
    operator = (DIFFERENTIABLE if is_differentiable else WITHOUT_GRADIENT).get(kind)
    if operator is None and is_differentiable:
        raise InputError(f"gradients cannot be taken through its operator {kind}")
    run = functools.partial(operator, node.get_attributes()) if operator else functools.partial(_evaluate, node)
    return _Step(run, tuple(map(_key, node.input_values())), tuple(map(_key, node.outputs())))


def _evaluate(node: ov.Node, *inputs: Tensor) -> list[Tensor]:
    """Run a node with OpenVINO's reference code, which passes no gradient."""
    given = [ov.Tensor(np.array(tensor.detach().numpy(), order="C")) for tensor in inputs]
    made = [ov.Tensor(output.get_element_type(), [0]) for output in node.outputs()]
    if not node.evaluate(made, given):
        raise InputError(f"its operator {node.get_type_name()} cannot be run by itself")
    return [torch.tensor(tensor.data) for tensor in made]


def _value_of(constant: ov.Output) -> Tensor:
    """Return the value of a tensor that depends on no input. A stored one shares its memory with the graph."""
    node = constant.get_node()
    if node.get_type_name() == "Constant":
        # torch warns of memory that is read-only, though nothing writes to it.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return torch.from_numpy(node.data)
    index: int = constant.get_index()
    return _evaluate(node, *map(_value_of, node.input_values()))[index]
