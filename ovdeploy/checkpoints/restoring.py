"""Rebuilds the model in one of our own checkpoints: build, resize, add the quantizers, load strictly."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import torch

from ovdeploy.checkpoints import hugging_face
from ovdeploy.checkpoints.architectures import build_architecture
from ovdeploy.checkpoints.baking import bake
from ovdeploy.checkpoints.compression import NncfState, float_weights, restore
from ovdeploy.checkpoints.factory_arguments import storable
from ovdeploy.checkpoints.fitting import load_strictly
from ovdeploy.checkpoints.model import TorchModel
from ovdeploy.checkpoints.options import LoadOptions
from ovdeploy.checkpoints.own_format import Stored
from ovdeploy.checkpoints.reading import StateDict, Weights
from ovdeploy.checkpoints.sizes import remove_blocks, resize
from ovdeploy.checkpoints.stand_ins import with_ids_that_fit
from ovdeploy.checkpoints.torch_internals import layer_versions
from ovdeploy.errors import InputError


def restore_own(path: Path, stored: Stored, weights: Weights, options: LoadOptions) -> TorchModel:
    """Rebuild the model in one of ovdeploy's checkpoints, with its weights, quantizers and metadata."""
    model = _build(path, stored, float_weights(weights), options)
    fill(model.module, stored, weights, model.architecture, float_only=options.get("float_weights", False))
    example = stored.metadata.example
    if example is not None:
        example = with_ids_that_fit(example, model.module)
    # A checkpoint from the user's own loop knows the example and no more.
    known = model.metadata if stored.metadata.task is None else stored.metadata
    metadata = dataclasses.replace(known, example=example, example_is_made_up=stored.metadata.example_is_made_up)
    return dataclasses.replace(model, metadata=metadata)


def fill(module: torch.nn.Module, stored: Stored, weights: Weights, name: str, *, float_only: bool = False) -> None:
    """Give a freshly built module a checkpoint's layer sizes, quantizers and weights, in place.

    `float_only` leaves the quantizers out. `name` is what errors call the architecture.
    """
    remove_blocks(module, stored.sizes)
    if not module.state_dict().keys() <= weights.keys():
        bake(module)
    resize(module, stored.sizes, weights)
    if stored.nncf_config and not float_only:
        restore(module, NncfState(3, stored.nncf_config))
    # Our files hold no layer versions, and are not from older layers.
    weights = StateDict(weights, stored.extra_state, layer_versions(module.state_dict()))
    load_strictly(module, float_weights(weights) if float_only else weights, name)


def _build(path: Path, stored: Stored, weights: Weights, options: LoadOptions) -> TorchModel:
    spec = options.get("arch")
    given = dict(options.get("arch_args") or {})
    if spec is None and stored.arguments and hugging_face.CONFIG in stored.arguments:
        return hugging_face.build_empty(stored.architecture, stored.arguments)
    arguments = storable(stored.arguments or {})
    library, _, name = stored.architecture.partition(":")
    if spec is None:
        # A file is never a reason to import code, or to let a library fetch any.
        if library not in ("torchvision", "timm") or ":" in name or stored.arguments is None or arguments is None:
            raise InputError(
                f"{path} was made from {stored.architecture}, and a checkpoint holds no code. Name it again with "
                "--arch, or in ovdeploy.toml."
            )
        spec = stored.architecture
    is_same = Path(spec).name == stored.architecture
    if is_same:
        given = (arguments or {}) | given
    return build_architecture(spec, given, weights)
