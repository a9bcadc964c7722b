"""Turns a model's first output into probabilities, for `--softmax`. A single score gets a sigmoid instead."""

from __future__ import annotations

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.errors import InputError
from ovdeploy.exporting.probing import Run
from ovdeploy.signature import Tensors
from ovdeploy.tasks.outputs import first_output, softmax


def class_axis(rank: int) -> int:
    return 1 if rank >= 4 else -1


def require_logits(outputs: Tensors) -> None:
    scores = first_output(outputs)
    if scores.dtype.kind != "f" or scores.ndim < 2:
        raise InputError("--softmax needs a first output of float scores, with an axis for the classes.")
    if scores.min() >= 0 and np.allclose(scores.sum(class_axis(scores.ndim)), 1, atol=1e-4):
        raise InputError("The model's first output is probabilities already; leave out --softmax.")


def append_to_graph(model: ov.Model, reference: Run, example: Tensors) -> Run:
    """Add a softmax to the graph's first output, in place; or a sigmoid, if that output is a single score.

    `reference` runs the original model. Return a function that runs it and applies the same step in NumPy. Raise
    InputError if the first output for `example` is probabilities already, or is not class scores.
    """
    outputs = reference(example)
    require_logits(outputs)
    name = next(iter(outputs))
    axis = class_axis(first_output(outputs).ndim)
    is_single = outputs[name].shape[axis] == 1
    port = model.get_results()[0].input(0)
    logits = port.get_source_output()
    port.replace_source_output((opset13.sigmoid(logits) if is_single else opset13.softmax(logits, axis)).output(0))

    def run(inputs: Tensors) -> Tensors:
        outputs = reference(inputs)
        scores = outputs[name].swapaxes(axis, -1)
        shares = (1 + np.tanh(scores / 2)) / 2 if is_single else softmax(scores)
        return outputs | {name: shares.swapaxes(axis, -1)}

    return run
