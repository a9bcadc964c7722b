"""Turns a causal graph into one that takes a token at a time, and keeps its keys and values as OpenVINO state.

A bundle stores the plain graph, which reads a whole sequence in one call. Calibration and the rewrites therefore need
to know nothing of state. It is added only when the graph is compiled to run.
"""

from __future__ import annotations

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
# Begins the name of a state that has an entry for each token so far.
_GROWING = "growing "


def step_of(inputs: Tensors, stepped: Collection[str], step: int) -> Tensors:
    """Return the inputs of one step: one token of each input that is named in `stepped`, and the others whole."""
    return {name: array[:, step : step + 1] if name in stepped else array for name, array in inputs.items()}


def stepping_nodes(model: ov.Model, stepped: Collection[str]) -> set[str]:
    """Return the unique names of the nodes that run on every step. The others run once for a whole sequence."""
    return set().union(*(descendants(model, model.input(name).get_node()) for name in stepped))


def with_state(model: ov.Model, stepped: Collection[str]) -> ov.Model:
    """Return a copy of a causal graph whose `stepped` inputs hold one token, and which remembers the earlier ones.

    Attention among the tokens adds each one's key and value to a state. Attention to something else, such as an
    encoder's output, computes its keys and values at the first step, and keeps them.
    """
    model = model.clone()
    model.reshape({name: ov.PartialShape([1, 1]) for name in stepped})
    stepping = stepping_nodes(model, stepped)
    for node in model.get_ordered_ops():
        if node.get_type_name() != ATTENTION or node.get_name() not in stepping:
            continue
        name = node.get_friendly_name()
        query, keys, values, *mask_and_scale = node.input_values()
        is_among_tokens = keys.get_node().get_name() in stepping
        if mask_and_scale or is_among_tokens != node.get_attributes()["causal"]:
            raise InputError(f"The attention '{name}' cannot run a token at a time. Export the model again.")
        keep = _growing if is_among_tokens else _computed_once
        mixed = _attention(query, keep(keys, f"{name}/keys", model), keep(values, f"{name}/values", model), name)
        reroute(node.output(0).get_target_inputs(), mixed)
    model.validate_nodes_and_infer_types()
    return model


def shorten_state(request: ov.InferRequest, count: int) -> None:
    """Make a request of a graph that `with_state` gave forget its last `count` tokens."""
    for variable in request.query_state():
        if variable.name.startswith(_GROWING):
            variable.state = ov.Tensor(variable.state.data[:, :, :-count].copy())


def _attention(query: ov.Output, keys: ov.Output, values: ov.Output, name: str) -> ov.Output:
    """Return one token's attention to all the keys. It needs no mask, since the token is the last.

    The keys are the left operand. As the right one, the CPU would copy them on every step, at five times the cost.
    """
    batch, heads, _, channels = query.get_shape()
    column = (Symbol(query) * channels**-0.5).reshape(batch, heads, channels, 1)
    scores = Symbol(ops.matmul(keys, column.port, False, False, name=f"{name}/scores")).reshape(batch, heads, 1, -1)
    return ops.matmul(scores.apply(ops.softmax, 3).port, values, False, False, name=name).output(0)


def _growing(new: ov.Output, name: str, model: ov.Model) -> ov.Output:
    """Add a state to `model` that collects `new` from every step, and return what it holds with this step's."""
    batch, heads, _, channels = new.get_shape()
    variable = _variable(_GROWING + name, ov.PartialShape([batch, heads, -1, channels]), model)
    earlier = ops.read_value(ops.constant(np.zeros((batch, heads, 0, channels), np.float32)), variable)
    joined = ops.concat([earlier, new], _TOKEN_AXIS)
    model.add_sinks([ops.assign(joined, variable)])
    return joined.output(0)


def _computed_once(tensor: ov.Output, name: str, model: ov.Model) -> ov.Output:
    """Add a state to `model` that holds `tensor` from the first step on, and return what it holds."""
    variable = _variable(name, tensor.get_partial_shape(), model)
    kept = ops.read_value(tensor, variable)
    model.add_sinks([ops.assign(kept, variable)])
    return kept.output(0)


def _variable(name: str, shape: ov.PartialShape, model: ov.Model) -> Variable:
    facts = VariableInfo()
    facts.variable_id = name
    facts.data_shape = shape
    facts.data_type = ov.Type.f32
    variable = Variable(facts)
    model.add_variables([variable])
    return variable
