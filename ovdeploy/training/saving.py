"""Saves and loads checkpoints in your own training loop, and tells whether any checkpoint is compressed."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

from torch import nn

from ovdeploy.bundle.folder import StrPath
from ovdeploy.checkpoints import nncf_internals
from ovdeploy.checkpoints.compression import NncfState, find_compression, require_restorable, restore
from ovdeploy.checkpoints.fitting import load_strictly
from ovdeploy.checkpoints.loading import copy_module
from ovdeploy.checkpoints.metadata import EXAMPLE, Arguments, ModelMetadata
from ovdeploy.checkpoints.model import TorchModel
from ovdeploy.checkpoints.own_format import write_checkpoint, write_stored
from ovdeploy.checkpoints.reading import checkpoint_of, read_checkpoint
from ovdeploy.checkpoints.restoring import fill
from ovdeploy.checkpoints.stand_ins import CalibrationCall
from ovdeploy.errors import InputError
from ovdeploy.exporting.flattening import Call

M = TypeVar("M", bound=nn.Module)


def save_checkpoint(model: nn.Module, path: StrPath, *, example: Any = None, training_state: Any = None) -> Path:
    """Write a float, pruned or wrapped model, whole or not at all, for `ovdeploy export` or `load_checkpoint`.

    Args:
        model: The model to save.
        path: The file to write. Only an earlier checkpoint of ovdeploy's is replaced.
        example: What forward takes; a wrapped model remembers one. The file holds random numbers in its place.
        training_state: Any nest of dicts, lists, numbers and tensors, such as the state dicts of an optimizer and a
            scheduler.

    Returns:
        The path of the file.
    """
    module = model.module if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel) else model
    example = getattr(module, EXAMPLE, None) if example is None else example
    call = None if example is None else Call.of(example, module)
    metadata = ModelMetadata(example=call and Arguments(call.args, call.kwargs))
    return write_checkpoint(path, TorchModel(module, type(module).__name__, metadata), training=training_state)


def load_checkpoint(model: M, path: StrPath) -> tuple[M, Any]:
    """Restore a checkpoint's shapes, quantizers and weights into a copy of `model`.

    Args:
        model: The float architecture, freshly built. It is not changed.
        path: The checkpoint file.

    Returns:
        The restored copy, and the `training_state` that was saved with it or else None.
    """
    if nncf_internals.is_wrapped(model):
        raise InputError("The model has NNCF's quantizers already. Pass the float architecture.")
    checkpoint = read_checkpoint(Path(path))
    module = copy_module(model)
    name = type(model).__name__
    weights = checkpoint.choose()[1]
    if checkpoint.own:
        fill(module, checkpoint.own, weights, name)
        # An earlier release stored a real batch.
        example = checkpoint.own.metadata.example
        setattr(module, EXAMPLE, None if example is None else CalibrationCall(*example))
    else:
        if compression := find_compression(checkpoint, weights):
            require_restorable(compression, checkpoint)
            restore(module, compression)
        load_strictly(module, weights, name)
    if nncf_internals.is_wrapped(module):
        nncf_internals.use_plain_kernels()
        module.to(next(model.parameters()).device)
    return cast(M, module), checkpoint.own.training if checkpoint.own else None


def clean_checkpoint(path: StrPath) -> None:
    """Write one of ovdeploy's checkpoints again, without the samples and file names that releases up to 0.3.0 kept.

    Args:
        path: The checkpoint file, which is replaced.
    """
    checkpoint = read_checkpoint(Path(path))
    if checkpoint.own is None:
        raise InputError(f"{path} is not one of ovdeploy's checkpoints, so ovdeploy has put nothing into it.")
    write_stored(path, checkpoint.choose()[1], checkpoint.own)


def is_compressed(source: StrPath | Mapping[str, Any] | nn.Module) -> bool:
    """Return whether NNCF has compressed a model.

    Args:
        source: A checkpoint's path, a loaded checkpoint, a state dict or a module.
    """
    return _compression(source) is not None


def nncf_config(source: StrPath | Mapping[str, Any] | nn.Module) -> Any:
    """Return the config that places a model's NNCF quantizers, as plain data, or None if it has none.

    Args:
        source: A checkpoint's path, a loaded checkpoint or a module. A bare state dict holds no config.
    """
    compression = _compression(source)
    return compression and compression.config


def _compression(source: StrPath | Mapping[str, Any] | nn.Module) -> NncfState | None:
    """Return what NNCF recorded in a checkpoint or a module, or None if it has not compressed it."""
    if isinstance(source, nn.Module):
        configs = (nncf_internals.nncf_config_of(part) for part in source.modules())
        return next((NncfState(3, config) for config in configs if config), None)
    is_path = isinstance(source, str | os.PathLike)
    checkpoint = read_checkpoint(Path(cast(StrPath, source))) if is_path else checkpoint_of(source, Path("The state"))
    return find_compression(checkpoint, checkpoint.state_dicts[checkpoint.usual_keys[0]])
