"""Turns a causal graph into one that takes a token at a time, and keeps its keys and values as OpenVINO state.

A bundle stores the plain graph, which reads a whole sequence in one call. Calibration and the rewrites therefore need
to know nothing of state. It is added only when the graph is compiled to run.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection

import numpy as np
import openvino as ov
from openvino import opset13 as ops
from openvino.op.util import Variable, VariableInfo

from ovdeploy.errors import InputError
from ovdeploy.graph.nodes import descendants, reroute
from ovdeploy.graph.operators import ATTENTION
from ovdeploy.signature import Tensors
from ovdeploy.symbolic import Symbol

# Attention takes [batch, heads, tokens, channels].
_TOKEN_AXIS = 2
_OPTIONS = "runtime_options"


def step_of(inputs: Tensors, stepped: Collection[str], step: int) -> Tensors:
    """Return the inputs of one step: one token of each input that is named in `stepped`, and the others whole."""
    return {name: array[:, step : step + 1] if name in stepped else array for name, array in inputs.items()}


def stepping_nodes(model: ov.Model, stepped: Collection[str]) -> set[str]:
    """Return the unique names of the nodes that run on every step. The others run once for a whole sequence."""
    return set().union(*(descendants(model, model.input(name).get_node()) for name in stepped))


def in_steps(model: ov.Model, stepped: Collection[str]) -> tuple[ov.Model, ov.Model]:
    """Divide a causal graph into its prelude, which runs once for a sequence, and the graph for one step.

    The prelude takes the inputs that are not `stepped`, such as an encoder's output, and gives the keys and values that
    follow from them. A step takes one token of each `stepped` input, and then those. It adds its own token's keys and
    values to a state.

    OpenVINO could compute the prelude as a state's first value. But the CPU plugin then corrupts its memory when
    sequences of different lengths take turns on one compiled model.
    """
    model = model.clone()
    model.reshape({name: ov.PartialShape([1, 1]) for name in stepped})
    stepping = stepping_nodes(model, stepped)
    # What the prelude gives, with the step's input for each.
    handed: dict[ov.Output, ov.Node] = {}
    states: list[ov.Node] = []
    for node in model.get_ordered_ops():
        if node.get_type_name() != ATTENTION or node.get_name() not in stepping:
            continue
        name = node.get_friendly_name()
        query, keys, values, *mask_and_scale = node.input_values()
        is_among_tokens = keys.get_node().get_name() in stepping
        if mask_and_scale or is_among_tokens != node.get_attributes()["causal"]:
            raise InputError(f"The attention '{name}' cannot run a token at a time. Export the model again.")
        if is_among_tokens:
            states += [_growing(keys, f"{name}/keys"), _growing(values, f"{name}/values")]
            keys, values = (state.input_value(0) for state in states[-2:])
        else:
            handed |= {one: ops.parameter(one.get_partial_shape(), one.get_element_type()) for one in (keys, values)}
            keys, values = (handed[one].output(0) for one in (keys, values))
        reroute(node.output(0).get_target_inputs(), _attention(query, keys, values, name))
    inputs = model.get_parameters()
    prelude = ov.Model(list(handed), inputs[len(stepped) :], "prelude")
    step = ov.Model(model.get_results(), states, [*inputs[: len(stepped)], *handed.values()], "step")
    # These say how the device is to treat integer weights.
    options = model.get_rt_info(_OPTIONS).astype(dict) if model.has_rt_info(_OPTIONS) else {}
    for graph, name in itertools.product((prelude, step), options):
        graph.set_rt_info(model.get_rt_info([_OPTIONS, name]).astype(str), [_OPTIONS, name])
    return prelude, step


def shorten_state(request: ov.InferRequest, count: int) -> None:
    """Make a request of the graph for one step forget its last `count` tokens."""
    for variable in request.query_state():
        variable.state = ov.Tensor(variable.state.data[:, :, :-count].copy())


def _attention(query: ov.Output, keys: ov.Output, values: ov.Output, name: str) -> ov.Output:
    """Return one token's attention to all the keys. It needs no mask, since the token is the last.

    The keys are the left operand. As the right one, the CPU would copy them on every step, at five times the cost.
    """
    batch, heads, _, channels = query.get_shape()
    column = (Symbol(query) * channels**-0.5).reshape(batch, heads, channels, 1)
    scores = Symbol(ops.matmul(keys, column.port, False, False, name=f"{name}/scores")).reshape(batch, heads, 1, -1)
    return ops.matmul(scores.apply(ops.softmax, 3).port, values, False, False, name=name).output(0)


def _growing(new: ov.Output, name: str) -> ov.Node:
    """Return the node that stores a state which collects `new` from every step. Its input has them all so far."""
    batch, heads, _, channels = new.get_shape()
    facts = VariableInfo()
    facts.variable_id = name
    facts.data_shape = ov.PartialShape([batch, heads, -1, channels])
    facts.data_type = ov.Type.f32
    variable = Variable(facts)
    earlier = ops.read_value(ops.constant(np.zeros((batch, heads, 0, channels), np.float32)), variable)
    return ops.assign(ops.concat([earlier, new], _TOKEN_AXIS), variable)
