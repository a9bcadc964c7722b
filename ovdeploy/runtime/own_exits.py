"""Cuts a network that has exits of its own into the stages of a cascade, so that a sure input skips the later layers.

The bundle keeps its one graph, which is what is quantized and trained. It is cut when it is loaded.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovdeploy import journal
from ovdeploy.bundle.manifest import CASCADE, LEAVES, GraphSpec, Manifest
from ovdeploy.errors import InputError
from ovdeploy.graph.stages import StageGraph, cut_into_stages
from ovdeploy.signature import Signature
from ovdeploy.symbolic import Symbol
from ovdeploy.tasks.array_ops import GRAPH
from ovdeploy.tasks.early_exits import Exit
from ovdeploy.tasks.scores import class_probabilities, class_scores


def are_all_exits(manifest: Manifest, outputs: Sequence[str] | None = None) -> bool:
    """Return whether these outputs, or else all of the model's, are its exits. Any other needs the layers before it."""
    names = outputs or [spec.name for spec in manifest.signature.outputs]
    return set(names) == {one.output for one in manifest.exits}


def exit_stages(graph: ov.Model, manifest: Manifest) -> dict[str, StageGraph]:
    """Return a stage for each of the exits in the manifest, by the stage's name. They give no other outputs.

    For an input that leaves, the outputs of the later exits repeat its answer. There are no stages if the graph cannot
    be cut, so that it has to be computed whole.
    """
    exits = manifest.exits
    results = zip(manifest.signature.outputs, graph.get_results(), strict=True)
    scores = {spec.name: Symbol(result.input_value(0)) for spec, result in results}
    outputs: list[dict[str, ov.Output]] = []
    for number, own in enumerate(exits):
        given = {own.output: scores[own.output]}
        given |= {later.output: _in_form_of(later, own, scores[own.output]) for later in exits[number + 1 :]}
        if own.threshold is not None:
            given[LEAVES] = _probabilities(own, scores[own.output]).max(1) >= own.threshold
        outputs.append({name: tensor.port for name, tensor in given.items()})
    try:
        stages = cut_into_stages(graph, _of_exits(manifest), outputs)
    except InputError as error:
        journal.log.info("All exits are computed for each input: %s", error)
        return {}
    return {f"exit_{number}": stage for number, stage in enumerate(stages, 1)}


def as_cascade(manifest: Manifest, stages: dict[str, StageGraph]) -> Manifest:
    """Return the manifest of the cascade that has these stages."""
    specs = tuple(GraphSpec(name, stage.signature) for name, stage in stages.items())
    signature = _of_exits(manifest) if manifest.exits else manifest.signature
    return dataclasses.replace(manifest, signature=signature, graphs=specs, flow=CASCADE)


def _of_exits(manifest: Manifest) -> Signature:
    return manifest.signature.with_outputs([one.output for one in manifest.exits])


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
