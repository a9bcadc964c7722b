"""Finds the outputs that a model's answers need, and takes the costly ones among the rest out of its graph."""

from __future__ import annotations

from collections.abc import Collection

import openvino as ov

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.signature import Signature
from ovdeploy.tasks.base import Task

# The least share of a call's work that is left out. Less is not worth compiling again if all outputs are asked for.
_LEAST_SAVING = 0.03
# Any usual figure will do, since the two graphs that are compared have the same precision.
_INT8_GAIN = 2


def outputs_to_keep(manifest: Manifest) -> tuple[str, ...] | None:
    """Return the names of the outputs that the model's answers need, in order, or None if none can be left out."""
    if manifest.preprocessing is None or manifest.graphs:
        return None
    signature = manifest.signature
    kept = signature.with_outputs(Task.of(manifest).decoded_outputs)
    # An output without a batch axis is what keeps a model's items from being batched.
    if kept == signature or kept.batched != signature.batched:
        return None
    return tuple(spec.name for spec in kept.outputs)


def without_costly_outputs(model: ov.Model, signature: Signature, kept: Collection[str]) -> ov.Model:
    """Return a copy of the model with only the outputs named in `kept`, if the others cost much, or else the model."""
    from ovdeploy.graph.cost import estimate_cost

    trimmed = model.clone()
    for spec, result in zip(signature.outputs, trimmed.get_results(), strict=True):
        if spec.name not in kept:
            trimmed.remove_result(result)
    before, after = (estimate_cost(graph, int8_gain=_INT8_GAIN).total for graph in (model, trimmed))
    return trimmed if after <= (1 - _LEAST_SAVING) * before else model
