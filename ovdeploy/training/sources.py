"""Finds the torch model that a training verb needs, and the float bundle that its result is measured against."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, cast

import torch

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle, is_bundle, is_graph
from ovdeploy.bundle.work_folders import scratch_folder
from ovdeploy.checkpoints.baking import bake
from ovdeploy.checkpoints.loading import load_model
from ovdeploy.checkpoints.metadata import ModelMetadata
from ovdeploy.checkpoints.model import TorchModel
from ovdeploy.checkpoints.nncf_internals import is_wrapped, use_plain_kernels
from ovdeploy.checkpoints.options import LoadOptions
from ovdeploy.config.defaults import as_bundle, check_options, display_name, is_compressed
from ovdeploy.data.options import DataOptions
from ovdeploy.errors import InputError
from ovdeploy.exporting.box_decoding import own_decoder
from ovdeploy.exporting.examples import make_example
from ovdeploy.exporting.flattening import as_torch
from ovdeploy.exporting.options import ModelOptions
from ovdeploy.exporting.origins import origin_of
from ovdeploy.exporting.pipeline import export_bundle
from ovdeploy.imports import HUBS
from ovdeploy.training.trainable import TrainableModel
from ovdeploy.training.wrapping import refuse_torch_ao, unwrap

_FOR_THE_MODULE = {*LoadOptions.__annotations__, "example", "decoder"}


def open_trainable(model: Any, options: ModelOptions, scope: contextlib.ExitStack) -> TrainableModel:
    """Load a private copy of the torch model behind `model`, together with the float bundle to measure it against.

    A model that has quantizers keeps them; the bundle is then exported from its float weights.
    """
    check_options(options)
    if is_graph(model) and not is_bundle(model):
        raise InputError(f"Training needs the torch model, and {model} is only a graph. Name its checkpoint.")
    if options.get("embed_preprocessing") or not options.get("postprocess", True):
        raise _export_afterwards()
    if is_graph(model):
        others = cast(ModelOptions, {name: value for name, value in options.items() if name not in _FOR_THE_MODULE})
        bundle = scope.enter_context(as_bundle(model, others))
        bundle.require_one_graph("Training")
        return _from_bundle(bundle, options)
    loaded = plain = _trainable(load_model(model, options), model)
    if is_wrapped(loaded.module):
        use_plain_kernels()
        if loaded.metadata.original is None:
            journal.assume("the original model is this one without its quantizers (name another with --original)")
        plain = dataclasses.replace(loaded, module=unwrap(loaded.module), in_float64=None)
    folder = scope.enter_context(scratch_folder())
    journal.note(f"Exporting {display_name(model)} first")
    source = export_bundle(plain, folder / "model.ov", options, options.get("example"))
    return _described(loaded, source, options, softmax=options.get("softmax", False))


def _export_afterwards() -> InputError:
    """Return the error for a model whose export has added preprocessing or removed postprocessing."""
    return InputError(
        "Training needs the model's own inputs and outputs. Leave out --embed-preprocessing and --no-postprocess, "
        "and export the trained checkpoint with them afterwards."
    )


def _trainable(loaded: TorchModel, name: Any) -> TorchModel:
    """Return `loaded` after turning its computed weights, as of weight norm, into plain parameters in place.

    Raise InputError if it cannot be trained, because it is a traced program or has torch.ao's quantizers.
    """
    refuse_torch_ao(loaded.module)
    if loaded.towers:
        raise InputError(
            f"ovdeploy does not train a model with two towers, as {display_name(name)} is. quantize and optimize take "
            "it without training."
        )
    if isinstance(loaded.module, torch.jit.ScriptModule | torch.fx.GraphModule):
        raise InputError(f"{display_name(name)} is a traced program. Training needs its weights and --arch.")
    bake(loaded.module)
    return loaded


def _from_bundle(bundle: Bundle, options: ModelOptions) -> TrainableModel:
    """Load the torch model that a float bundle was exported from, and check that it still gives the same outputs."""
    manifest = bundle.manifest
    if is_compressed(bundle):
        raise InputError(f"{bundle} is quantized already. Start from its float bundle, or from a checkpoint.")
    if getattr(manifest.preprocessing, "embedded", False):
        raise _export_afterwards()
    own = cast(
        ModelOptions, {name: value for name, value in options.items() if name not in DataOptions.__annotations__}
    )
    origin = origin_of(bundle, "Training")
    if origin is None:
        raise InputError(f"Training needs the torch model, and {bundle} was not exported from a checkpoint. Pass that.")
    architecture = manifest.source["architecture"]
    if ":" in architecture and not architecture.startswith(HUBS) and not own.get("arch"):
        raise InputError(
            f"{bundle} was made from {architecture}, and a bundle holds no code. Name it again with --arch, or in "
            "ovdeploy.toml."
        )
    loaded = _trainable(load_model(origin.model, origin.options | own), origin.model)
    shapes = {
        spec.name: f"{','.join(map(str, spec.example_shape or ()))}:{spec.dtype}" for spec in manifest.signature.inputs
    }
    tracing: ModelOptions = own if loaded.metadata.example is not None or "example" in own else {"input_shape": shapes}
    for softmax in (False, True) if manifest.probabilities else (False,):
        trainable = _described(loaded, bundle, {**tracing, "decoder": own.get("decoder")}, softmax=softmax)
        parity = trainable.parity_with(bundle)
        if parity.passed:
            return trainable
    raise InputError(
        f"The torch model is not the one in {bundle}: {parity.worst}. Pass the --arch, --arch-arg, --key, "
        "--decoder and --example that it was exported with."
    )


def _described(loaded: TorchModel, source: Bundle, options: ModelOptions, *, softmax: bool) -> TrainableModel:
    """Return `loaded` as a `TrainableModel`, with the preprocessing, labels and task of the float bundle `source`.

    Its checkpoints then export in the same way as `source` did. `softmax` says whether the export adds a softmax.
    """
    manifest = source.manifest
    inputs = source.signature.inputs
    example = make_example(loaded, options.get("example"), options)
    if len(example.tensors) != len(inputs):
        raise InputError(f"{source} takes {len(inputs)} input(s). Pass the --example that it was exported with.")
    tensors = dict(zip((spec.name for spec in inputs), example.tensors.values(), strict=True))
    metadata = ModelMetadata(
        preprocessing=manifest.preprocessing,
        guessed=False,
        labels=manifest.labels,
        label_ids=manifest.label_ids,
        task=manifest.task,
        output_range=manifest.output_range,
        similarity=manifest.similarity,
        files=source.modality_files(),
        example=example.call.filled(as_torch(tensors)),
        free_axes={
            position: tuple(axis for axis, size in enumerate(spec.shape) if size is None and axis != spec.batch_axis)
            for position, spec in enumerate(inputs)
        },
        outputs=loaded.metadata.outputs,
        input_names=tuple(tensors),
        decoder=manifest.decoder,
        example_is_made_up=loaded.metadata.example_is_made_up and options.get("example") is None,
    )
    described = dataclasses.replace(loaded, metadata=metadata)
    return TrainableModel(
        model=described,
        call=example.call,
        example=tensors,
        source=source,
        softmax=softmax,
        decoder=own_decoder(options),
    )
