"""Turns the batches that a user's loader yields into calls of the model, without their labels."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.data.items import TARGET_NAMES
from ovdeploy.data.splits import CALIBRATION_SAMPLES
from ovdeploy.errors import InputError
from ovdeploy.exporting.flattening import Call, leaves, parameter_names


def calibration_calls(model: nn.Module, data: Iterable[Any]) -> list[Arguments]:
    if isinstance(data, str | os.PathLike):
        raise InputError("wrap takes batches of tensors, such as a DataLoader. For a path, use ovdeploy.finetune.")
    device = next((parameter.device for parameter in model.parameters()), None)
    calls, samples = list[Arguments](), 0
    for batch in data.split(16) if isinstance(data, torch.Tensor) else data:
        call = _without_labels(batch, model)
        tensors = [torch.as_tensor(leaf, device=device) for _, leaf in leaves((call.args, call.kwargs), "")]
        if not tensors or not all(tensor.isfinite().all() for tensor in tensors):
            raise InputError(f"Batch {len(calls)} of the calibration data holds no tensor, or NaN or infinity.")
        calls.append(call.filled(tensors))
        samples += len(tensors[0]) if tensors[0].ndim and not isinstance(batch, Arguments) else 1
        if samples >= CALIBRATION_SAMPLES:
            break
    if not calls:
        raise InputError("The calibration data yields no batch. A generator can be read only once; make a new one.")
    return calls


def _without_labels(batch: Any, model: nn.Module) -> Call:
    if isinstance(batch, Arguments):
        return Call(*batch)
    if isinstance(batch, Mapping):
        accepted = {key: value for key, value in batch.items() if key in parameter_names(model)}
        # A mask is a label only where forward has no parameter of that name.
        inputs = {key: value for key, value in accepted.items() if key not in TARGET_NAMES or "mask" in key}
        others = [value for key, value in batch.items() if key not in TARGET_NAMES]
        return Call((), inputs) if inputs else Call((others[0] if len(others) == 1 else batch,), {})
    if not isinstance(batch, list | tuple):
        return Call((batch,), {})
    if isinstance(batch[0], Mapping):
        return _without_labels(batch[0], model)
    parameters = inspect.signature(model.forward).parameters
    required = [name for name in parameter_names(model) if parameters[name].default is inspect.Parameter.empty]
    return Call(tuple(batch[: len(required) or 1]), {})
