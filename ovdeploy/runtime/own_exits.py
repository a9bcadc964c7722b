"""Cuts a network that has exits of its own into the stages of a cascade, so that a sure input skips the later layers.

The bundle keeps its one graph, which is what is quantized and trained. It is cut when it is loaded.
"""

from __future__ import annotations

import dataclasses

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.manifest import CASCADE, LEAVES, GraphSpec, Manifest
from ovdeploy.errors import InputError
from ovdeploy.graph.stages import StageGraph, cut_into_stages
from ovdeploy.symbolic import Symbol
from ovdeploy.tasks.array_ops import GRAPH
from ovdeploy.tasks.early_exits import Exit
from ovdeploy.tasks.scores import class_probabilities, class_scores


def exit_stages(bundle: Bundle) -> dict[str, StageGraph]:
    """Return a stage for each of the bundle's exits, by the stage's name.

    For an input that leaves, the outputs of the later exits repeat its answer. There are no stages if the bundle has
    no exits, or if it has to be computed whole, as for an output that is no exit.
    """
    exits = bundle.manifest.exits
    if len(exits) != len(bundle.signature.outputs):
        return {}
    graph = bundle.read_model()
    results = zip(bundle.signature.outputs, graph.get_results(), strict=True)
    scores = {spec.name: Symbol(result.input_value(0)) for spec, result in results}
    outputs: list[dict[str, ov.Output]] = []
    for number, own in enumerate(exits):
        given = {own.output: scores[own.output]}
        given |= {later.output: _in_form_of(later, own, scores[own.output]) for later in exits[number + 1 :]}
        if own.threshold is not None:
            given[LEAVES] = _probabilities(own, scores[own.output]).max(1) >= own.threshold
        outputs.append({name: tensor.port for name, tensor in given.items()})
    try:
        stages = cut_into_stages(graph, bundle.signature, outputs)
    except InputError as error:
        journal.log.info("%s computes all its exits for each input: %s", bundle, error)
        return {}
    return {f"exit_{number}": stage for number, stage in enumerate(stages, 1)}


def as_cascade(manifest: Manifest, stages: dict[str, StageGraph]) -> Manifest:
    """Return the manifest of the cascade that has these stages."""
    specs = tuple(GraphSpec(name, stage.signature) for name, stage in stages.items())
    return dataclasses.replace(manifest, graphs=specs, flow=CASCADE)


def _probabilities(own: Exit, scores: Symbol) -> Symbol:
    """Return an exit's scores as a row of probabilities for each item. A single score gives two."""
    rows = scores.astype(np.float32).reshape(0, _row_length(scores))
    rows = class_scores(GRAPH, rows, are_probabilities=own.probabilities)
    shares: Symbol = class_probabilities(GRAPH, rows, are_probabilities=own.probabilities)
    return shares


def _row_length(scores: Symbol) -> int:
    return (scores.fixed_size(1) or -1) if scores.ndim > 1 else 1


def _in_form_of(wanted: Exit, own: Exit, scores: Symbol) -> Symbol:
    """Return a new node with the scores of the exit `own`, as logits or as probabilities like those of `wanted`."""
    if wanted.probabilities == own.probabilities:
        return scores.apply(ops.convert, scores.dtype)
    is_single = _row_length(scores) == 1
    if wanted.probabilities:
        return scores.apply(ops.sigmoid) if is_single else scores.apply(ops.softmax, 1)
    return (scores / (1 - scores) if is_single else scores).apply(ops.log)
