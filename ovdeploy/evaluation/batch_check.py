"""Checks that a compiled model's outputs for a sample do not depend on the batch that it is in."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ovdeploy.data.dataset import stack, unstack
from ovdeploy.evaluation.parity import TOLERANCES, compare_outputs
from ovdeploy.parity import Parity
from ovdeploy.runtime.onnx_session import OnnxSession
from ovdeploy.runtime.several_graphs import ModelEngine
from ovdeploy.signature import Signature
from ovdeploy.tasks.samples import Sample


def is_batch_invariant(model: ModelEngine | OnnxSession, signature: Signature, few: Sequence[Sample]) -> bool:
    """Return whether a few samples get the same outputs together in a batch as one by one.

    OpenVINO has compiled partly quantized graphs that were right only for a batch's first sample.
    """
    if not signature.batched or signature.fixed_batch:
        return True
    shapes = [[array.shape for array in sample.inputs.values()] for sample in few]
    alike = [sample for sample, own in zip(few, shapes, strict=True) if own == shapes[0]][:3]
    samples = alike if len(alike) > 1 else alike * 2
    together = unstack(model(stack(samples)), signature, len(samples))
    apart = [model(sample.inputs) for sample in samples]
    cases = [compare_outputs(*pair, "", TOLERANCES["int8"]) for pair in zip(apart, together, strict=True)]
    floats = [spec.dtype.startswith("float") for spec in signature.outputs]
    return Parity.of([list(itertools.compress(case, floats)) or case for case in cases]).passed
