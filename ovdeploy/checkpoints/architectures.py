"""Builds the architecture that the user names."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ovdeploy import journal
from ovdeploy.checkpoints.factory_arguments import storable
from ovdeploy.checkpoints.fitting import innermost
from ovdeploy.checkpoints.model import TorchModel
from ovdeploy.checkpoints.reading import Weights
from ovdeploy.checkpoints.replaced_heads import HEAD_LAYERS, replace_head
from ovdeploy.errors import InputError, OvdeployError, gist
from ovdeploy.imports import import_named

ARCH_FORMS = "torchvision:NAME, timm:NAME, package.module:factory or path/file.py:factory"


def build_architecture(spec: str, arguments: Mapping[str, Any], weights: Weights | None) -> TorchModel:
    """Build the model that `spec` names, such as "torchvision:resnet18", "timm:NAME" or "file.py:factory".

    `arguments` go to its constructor. `weights` only tell sizes, such as the class count, and are not loaded. If they
    are None, a model of torchvision or timm comes with its pretrained weights.
    """
    library, colon, name = spec.partition(":")
    if not colon or not name:
        raise InputError(f"--arch '{spec}' must be {ARCH_FORMS}.")
    try:
        with journal.quiet():
            if library in ("torchvision", "timm"):
                return _from_library(library, name, arguments, weights)
            return _from_code(spec, arguments)
    except OvdeployError:
        raise
    except (Exception, SystemExit) as error:
        advice = " Pass its arguments with --arch-arg KEY=VALUE." if isinstance(error, TypeError) else ""
        action = "Building" if weights is not None else "Building or downloading"
        raise InputError(f"{action} {spec} failed with {type(error).__name__}: {gist(error)}.{advice}") from error


def _from_library(library: str, name: str, arguments: Mapping[str, Any], weights: Weights | None) -> TorchModel:
    """Build a model of torchvision or timm, with any head that the weights have in place of its own."""
    if library == "torchvision":
        from ovdeploy.checkpoints.torchvision_models import build
    else:
        from ovdeploy.checkpoints.timm_models import build
    own = {key: value for key, value in arguments.items() if key != HEAD_LAYERS}
    model = build(name, own, weights)
    layers = replace_head(model.module, innermost(weights) if weights else {}, arguments.get(HEAD_LAYERS))
    if layers and model.arguments is not None:
        return dataclasses.replace(model, arguments={**model.arguments, HEAD_LAYERS: layers})
    return model


def _from_code(spec: str, arguments: Mapping[str, Any]) -> TorchModel:
    factory = import_named(spec)
    module = factory if isinstance(factory, torch.nn.Module) else factory(**arguments)
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"{spec} gave {type(module).__name__}; it must return a torch.nn.Module.")
    where, _, name = spec.rpartition(":")
    # The name goes into the bundle, which holds no absolute path.
    architecture = f"{Path(where).name}:{name}"
    sizes = {} if module is factory else _default_sizes(factory, arguments)
    return TorchModel(module, architecture, arguments=storable(arguments), default_sizes=sizes)


def _default_sizes(factory: Any, given: Mapping[str, Any]) -> dict[str, int]:
    parameters = inspect.signature(factory).parameters.values()
    return {p.name: p.default for p in parameters if type(p.default) is int and p.name not in given}
