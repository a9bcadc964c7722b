"""Joins the stages of a cascade into one graph, in which `If` nodes skip the later stages."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.manifest import LEAVES
from ovdeploy.bundle.publishing import DYNAMIC_QUANTIZATION
from ovdeploy.graph.nodes import reroute
from ovdeploy.graph.stages import StageGraph
from ovdeploy.runtime.own_exits import are_all_exits, exit_stages
from ovdeploy.signature import Signature
from ovdeploy.symbolic import Symbol, Symbols, where


def as_one_graph(bundle: Bundle) -> ov.Model:
    """Return a bundle's one graph, in which a cascade or a network with exits skips what a Predictor skips.

    Any other bundle of several graphs raises InputError.
    """
    manifest = bundle.manifest
    if manifest.is_cascade:
        stages = [StageGraph(graph, manifest.signatures[name]) for name, graph in bundle.read_graphs().items()]
        source = stages[0].graph
    else:
        source = bundle.read_model()
        stages = list(exit_stages(source, manifest).values()) if are_all_exits(manifest) else []
    if not stages:
        return source
    inputs = {
        spec.name: Symbol(ops.parameter([size or -1 for size in spec.shape], np.dtype(spec.dtype), name=spec.name))
        for spec in bundle.signature.inputs
    }
    joined = _model(_answers(stages, inputs, bundle.signature), inputs)
    if source.has_rt_info(DYNAMIC_QUANTIZATION):
        joined.set_rt_info(source.get_rt_info(DYNAMIC_QUANTIZATION).astype(str), DYNAMIC_QUANTIZATION)
    return joined


def _answers(stages: Sequence[StageGraph], known: Symbols, signature: Signature) -> list[Symbol]:
    """Return the model's outputs, from the first of the stages and a branch that holds the others."""
    first, *later = stages
    known = known | _outputs_of(first, known)
    names = [spec.name for spec in signature.outputs]
    if not later:
        return [known[name] for name in names]
    read = [spec.name for stage in later for spec in stage.signature.inputs if spec.name in known]
    passed = {name: known[name] for name in (*names, *read, LEAVES)}
    going_on = {name: _parameter_like(tensor) for name, tensor in passed.items()}
    done = {name: _parameter_like(passed[name]) for name in names}

    branch = ops.if_op(known[LEAVES].apply(ops.reduce_logical_and, np.int64(0)).port)
    then_body = _model(list(done.values()), done)
    else_body = _model(_with_later_answers(later, going_on, signature), going_on)
    branch.set_then_body(then_body)
    branch.set_else_body(else_body)
    for name, tensor in passed.items():
        branch.set_input(
            tensor.port, done[name].port.get_node() if name in done else None, going_on[name].port.get_node()
        )
    pairs = zip(then_body.get_results(), else_body.get_results(), strict=True)
    return [Symbol(branch.set_output(*pair)) for pair in pairs]


def _with_later_answers(later: Sequence[StageGraph], known: Symbols, signature: Signature) -> list[Symbol]:
    """Return the model's outputs so far, in which the rows that did not leave have the later stages' answers."""
    earlier = [known[spec.name] for spec in signature.outputs]
    if signature.fixed_batch:
        # Such a batch cannot shrink.
        pairs = zip(earlier, _answers(later, known, signature), strict=True)
        return [where(known[LEAVES].reshape(0, *[1] * (old.ndim - 1)), old, new) for old, new in pairs]
    rows = (~known[LEAVES]).apply(ops.non_zero)[0]
    found = _answers(later, {name: tensor.take(rows) for name, tensor in known.items()}, signature)
    return [old.apply(ops.scatter_update, rows, new, np.int64(0)) for old, new in zip(earlier, found, strict=True)]


def _outputs_of(stage: StageGraph, known: Symbols) -> Symbols:
    """Connect a stage's nodes to the tensors that it takes, in place, and return its outputs."""
    for spec, parameter in zip(stage.signature.inputs, stage.graph.get_parameters(), strict=True):
        reroute(parameter.output(0).get_target_inputs(), known[spec.name].port)
    results = zip(stage.signature.outputs, stage.graph.get_results(), strict=True)
    return {spec.name: Symbol(result.input_value(0)) for spec, result in results}


def _parameter_like(tensor: Symbol) -> Symbol:
    return Symbol(ops.parameter(tensor.port.get_partial_shape(), tensor.port.get_element_type()))


def _model(outputs: Sequence[Symbol], inputs: Symbols) -> ov.Model:
    return ov.Model([ops.result(one.port) for one in outputs], [one.port.get_node() for one in inputs.values()])
