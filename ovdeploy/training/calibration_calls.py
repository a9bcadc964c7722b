"""Turns the batches that a user's loader yields into calls of the model, without their labels."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.data.items import ID_NAMES, INPUT_NAMES, TARGET_NAMES, named_fields
from ovdeploy.data.splits import CALIBRATION_SAMPLES
from ovdeploy.errors import InputError
from ovdeploy.exporting.flattening import Call, leaves, parameter_names


def calibration_calls(model: nn.Module, data: Iterable[Any]) -> list[Arguments]:
    """Return the arguments to call `model` with for each of the first batches of `data`, without their labels.

    It reads batches until there are enough samples to calibrate on. `model` may be run, to find out which parts of a
    batch it takes, so it should be a copy in evaluation mode. Raise InputError if `data` is a path, is empty, or holds
    NaN or infinity.
    """
    if isinstance(data, str | os.PathLike):
        raise InputError("wrap takes batches of tensors, such as a DataLoader. For a path, use ovdeploy.finetune.")
    device = next((parameter.device for parameter in model.parameters()), None)
    calls = list[Arguments]()
    samples = 0
    choice = None

    def tensors_in(call: Call) -> list[torch.Tensor]:
        return [torch.as_tensor(leaf, device=device) for _, leaf in leaves((call.args, call.kwargs), "")]

    for batch in data.split(16) if isinstance(data, torch.Tensor) else data:
        ways = _without_labels(batch, model)
        if choice is None:
            runs = (n for n, way in enumerate(ways) if len(ways) == 1 or _runs(model, way.filled(tensors_in(way))))
            choice = next(runs, 0)
        call = ways[min(choice, len(ways) - 1)]
        tensors = tensors_in(call)
        if not tensors or not all(tensor.isfinite().all() for tensor in tensors):
            raise InputError(f"Batch {len(calls)} of the calibration data holds no tensor, or NaN or infinity.")
        calls.append(call.filled(tensors))
        samples += len(tensors[0]) if tensors[0].ndim and not isinstance(batch, Arguments) else 1
        if samples >= CALIBRATION_SAMPLES:
            break
    if not calls:
        raise InputError("The calibration data yields no batch. A generator can be read only once; make a new one.")
    return calls


def _without_labels(batch: Any, model: nn.Module) -> list[Call]:
    """Return the possible ways to pass a batch to the model's forward, with the likeliest first.

    For example, `(images, labels)` gives a call with the images alone. A dict or a dataclass gives a call with only its
    input fields, and then one with the whole batch, since a forward may take that.
    """
    if isinstance(batch, Arguments):
        return [Call(*batch)]
    ways = []
    if (fields := named_fields(batch)) is not None:
        accepted = {key: value for key, value in fields.items() if key in parameter_names(model)}
        # A mask is a label only where forward has no parameter of that name.
        inputs = {key: value for key, value in accepted.items() if key not in TARGET_NAMES or "mask" in key}
        others = [key for key in fields if key not in (*TARGET_NAMES, *ID_NAMES) and fields[key] is not None]
        others = others if len(others) == 1 else [key for key in others if key in INPUT_NAMES]
        if inputs:
            ways.append(Call((), inputs))
        elif len(others) == 1:
            ways.append(Call((fields[others[0]],), {}))
    if isinstance(batch, list | tuple):
        parameters = inspect.signature(model.forward).parameters
        required = [name for name in parameter_names(model) if parameters[name].default is inspect.Parameter.empty]
        if named_fields(batch[0]) is not None:
            ways += _without_labels(batch[0], model)
        ways.append(Call(tuple(batch[: len(required) or 1]), {}))
    is_plain_list = isinstance(batch, list | tuple) and fields is None
    return ways if is_plain_list else [*ways, Call((batch,), {})]


def _runs(model: nn.Module, call: Arguments) -> bool:
    """Return whether the model runs on `call` without an error."""
    try:
        with torch.no_grad():
            model(*call.args, **call.kwargs)
    # A forward that is given the wrong arguments can fail in any way.
    except Exception:
        return False
    return True
