"""From whatever names a torch model to a module of our own, in evaluation mode, on the CPU, in FP32."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any

import torch

from ovdeploy import journal
from ovdeploy.checkpoints.architectures import build_architecture
from ovdeploy.checkpoints.fitting import load_strictly
from ovdeploy.checkpoints.model import TorchModel
from ovdeploy.checkpoints.options import LoadOptions
from ovdeploy.checkpoints.reading import read_checkpoint
from ovdeploy.errors import InputError, gist


def load_model(source: Any, options: LoadOptions) -> TorchModel:
    # Building a model draws random numbers; the caller's sequence must not notice.
    with torch.random.fork_rng(devices=[]), journal.task("Loading the model"):
        model = _load(source, options)
    model.module.eval().to("cpu").float().requires_grad_(False)
    return model


def _load(source: Any, options: LoadOptions) -> TorchModel:
    if isinstance(source, torch.nn.Module):
        return _copy_of(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"The model must be a torch.nn.Module, a path or a hub name, not {type(source).__name__}.")
    if str(source).startswith(("timm:", "torchvision:")):
        return build_architecture(str(source), options.get("arch_args") or {}, None)
    return _from_checkpoint(Path(source), options)


def _copy_of(module: torch.nn.Module) -> TorchModel:
    while isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        module = module.module
    # weight_norm and pruning keep computed tensors as attributes, which deepcopy refuses.
    computed = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    try:
        own = copy.deepcopy(module, computed)
    except Exception as error:
        raise InputError(
            f"The module cannot be copied ({gist(error)}), and export never changes the original. "
            "Save its state dict and export that, naming the architecture."
        ) from error
    if module.training:
        journal.note("The module is in training mode; a copy in evaluation mode is exported")
    return TorchModel(own, type(module).__name__)


def _from_checkpoint(path: Path, options: LoadOptions) -> TorchModel:
    checkpoint = read_checkpoint(path)
    key, weights = checkpoint.choose(options.get("key"))
    others = [name for name in checkpoint.state_dicts if name != key]
    if others and options.get("key") is None:
        journal.assume(f"the weights under '{key}' are wanted, not '{others[0]}' (--key chooses)")
    elif key:
        journal.note(f"Taking the weights under '{key}'")
    spec = options.get("arch")
    if spec is None:
        from ovdeploy.checkpoints.recognition import recognise

        spec = recognise(checkpoint, weights)
    model = build_architecture(spec, options.get("arch_args") or {}, weights)
    load_strictly(model.module, weights, spec)
    return model
