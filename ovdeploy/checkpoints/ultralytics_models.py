"""Loads Ultralytics' models and their .pt files, which are whole pickled modules. The user installs that package."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any

import torch

from ovdeploy import journal
from ovdeploy.checkpoints.model import TorchModel
from ovdeploy.checkpoints.programs import unpickle_module
from ovdeploy.checkpoints.reading import Checkpoint
from ovdeploy.checkpoints.torch_internals import CHILDREN, PARAMETERS
from ovdeploy.checkpoints.ultralytics_metadata import metadata_from
from ovdeploy.checkpoints.unpickling import StandIn
from ovdeploy.errors import InputError, gist

_LAYER_PACKAGES = ("ultralytics.nn.", "torch.nn.modules.")
_TASKS = {"Classify": "classify", "Segment": "segment", "Pose": "pose", "OBB": "obb", "Detect": "detect"}


def load(checkpoint: Checkpoint, key: str, *, is_trusted: bool) -> TorchModel:
    """Load the Ultralytics model under `key` in a checkpoint. Unless the file is trusted, no code from it is run."""
    try:
        with journal.quiet():
            importlib.import_module("ultralytics.nn.tasks")
    except ImportError as error:
        raise InputError(
            f"{checkpoint.path} is an Ultralytics model, whose layers are in that package ({gist(error)}). Run pip "
            "install ultralytics (its licence is the AGPL), or pass the model's ONNX or OpenVINO export."
        ) from error
    try:
        module = unpickle_module(checkpoint.path, key).module if is_trusted else _rebuilt(checkpoint.extras[key], {})
    except (LookupError, AttributeError, ImportError, TypeError, RecursionError) as error:
        raise InputError(
            f"The installed ultralytics cannot rebuild {checkpoint.path}: {gist(error)}. Install the release that "
            "saved it. If it has layers of your own, pass --trust-pickle."
        ) from error
    return described(module, checkpoint.extras.get("train_args"))


def _rebuilt(value: Any, made: dict[int, Any], *, is_layer: bool = True) -> Any:
    """Return `value`, a part of a safely read pickle, with its placeholders turned into real torch modules.

    Only Ultralytics' and torch's layer classes are made, and their constructors are not called. A placeholder for any
    other class raises TypeError if `is_layer`, and becomes None otherwise. `made` remembers the modules by their
    placeholders' ids, so that shared layers stay shared.
    """
    if isinstance(value, StandIn):
        if id(value) in made:
            return made[id(value)]
        if not value.class_name.startswith(_LAYER_PACKAGES):
            if is_layer:
                raise TypeError(f"{value.class_name} is not one of its layers")
            return None
        package, _, name = value.class_name.rpartition(".")
        kind = getattr(importlib.import_module(package), name)
        if not issubclass(kind, torch.nn.Module):
            raise TypeError(f"{value.class_name} is not a layer")
        module = object.__new__(kind)
        made[id(value)] = module
        torch.nn.Module.__init__(module)
        own = {name: item for name, item in value.items() if "hook" not in name and name != CHILDREN}
        vars(module).update(_rebuilt(own, made, is_layer=False))
        for name, tensor in value[PARAMETERS].items():
            module.register_parameter(name, None if tensor is None else torch.nn.Parameter(tensor))
        vars(module)[CHILDREN] = _rebuilt(value[CHILDREN], made)
        return module
    if isinstance(value, dict):
        return {key: _rebuilt(item, made, is_layer=is_layer) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_rebuilt(item, made, is_layer=is_layer) for item in value)
    return value


def network_in(module: Any) -> torch.nn.Module:
    """Return the network inside an Ultralytics `YOLO(...)` object, whose own forward reads files and draws boxes."""
    network: torch.nn.Module = module.model if hasattr(module, "task_map") else module
    return network


def described(module: Any, arguments: Any = None) -> TorchModel:
    """Put an Ultralytics network's head in export mode, and return it with its task, labels and preprocessing."""
    head = module.model[-1]
    head.export = True
    head.dynamic = True
    head.format = "onnx"
    head.shape = None
    kinds = [kind.__name__ for kind in type(head).__mro__]
    arguments = arguments or getattr(module, "args", None)
    settings = arguments or {}
    if not isinstance(settings, Mapping):
        settings = vars(settings)
    is_rt_detr = "RTDETRDecoder" in kinds
    task = next((_TASKS[kind] for kind in kinds if kind in _TASKS), "detect" if is_rt_detr else kinds[0])
    recorded = {
        "names": module.names,
        "task": task,
        "head": kinds[0],
        "imgsz": settings.get("imgsz", 224 if task == "classify" else 640),
        "channels": getattr(module, "yaml", {}).get("channels", 3),
        "end2end": getattr(head, "end2end", False),
    }
    metadata = dataclasses.replace(metadata_from(recorded), input_names=("images",))
    return TorchModel(module, type(module).__name__, metadata)
