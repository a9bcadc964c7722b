"""Loads a torch model as one of the two models of a comparison."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from typing import Any

import torch

from ovdeploy.bundle.encoder import Encoder
from ovdeploy.checkpoints.loading import load_model
from ovdeploy.checkpoints.model import precision_of
from ovdeploy.checkpoints.nncf_internals import runnable
from ovdeploy.exporting.box_decoding import own_decoder, settle_decoder
from ovdeploy.exporting.compared_graph import Activations, ComparedModel
from ovdeploy.exporting.describing import draft_manifest
from ovdeploy.exporting.detectors import without_postprocessing
from ovdeploy.exporting.examples import make_example
from ovdeploy.exporting.flattening import FlatModule, leaves
from ovdeploy.exporting.options import ExportOptions
from ovdeploy.exporting.probing import probe_signature, run_example
from ovdeploy.signature import Tensors, to_array


def compared_module(
    source: Any, guide: ComparedModel | None, given: Any, options: ExportOptions, scope: contextlib.ExitStack
) -> ComparedModel:
    """Load a torch model, run it once, and return it as one of the two models of a comparison.

    `given` is the user's example input, or None. `guide` is the other model, if that is a graph; its example is used
    where neither the user nor the checkpoint has one. The result can be run until `scope` closes.
    """
    model = load_model(source, options)
    if not options.get("postprocess", True):
        model = without_postprocessing(model)
    scope.enter_context(runnable(model.module))
    metadata = model.metadata
    if given is None and guide and metadata.example is None:
        given = tuple(guide.example.values())
    example = make_example(model, given, options)
    flat = FlatModule(model.module, example.call, metadata.outputs, options.get("softmax", False), own_decoder(options))
    outputs = run_example(flat.run, example.tensors)
    signature, _ = probe_signature(flat.run, example.tensors, outputs, example.free_axes)

    def encoder() -> Encoder:
        settled = settle_decoder(signature, outputs, metadata, options)
        return Encoder(draft_manifest(signature, settled, options), metadata.files)

    return ComparedModel(
        signature=signature,
        example=example.tensors,
        precision=precision_of(model.module),
        encoder=encoder,
        forward=flat.run,
        modules_forward=functools.partial(_activations, flat),
        is_graph=False,
    )


def _activations(flat: FlatModule, inputs: Tensors) -> Activations:
    activations: Activations = defaultdict(list)

    def keep(name: str, module: torch.nn.Module, args: Any, output: Any) -> None:
        # Copies, because an in-place activation may follow.
        activations[name] += [to_array(t).copy() for _, t in leaves(output, "") if t.is_floating_point()]

    with contextlib.ExitStack() as hooks:
        for name, module in flat.inner.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(functools.partial(keep, name)))
        flat.run(inputs)
    return activations
