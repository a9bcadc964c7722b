"""Loads a torch model from a module, a file, a folder or a hub name."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import torch

from ovdeploy import journal
from ovdeploy.checkpoints import hugging_face, programs
from ovdeploy.checkpoints.architectures import build_architecture
from ovdeploy.checkpoints.class_names import with_saved_classes
from ovdeploy.checkpoints.compression import find_compression, float_weights, require_restorable, restore
from ovdeploy.checkpoints.fitting import load_strictly, refuse_additions, views
from ovdeploy.checkpoints.formats import ADAPTER_CONFIG, ADAPTER_WEIGHTS, detect_format
from ovdeploy.checkpoints.model import TorchModel
from ovdeploy.checkpoints.options import LoadOptions
from ovdeploy.checkpoints.reading import Checkpoint, StateDict, Weights, checkpoint_of, read_checkpoint
from ovdeploy.checkpoints.restoring import restore_own
from ovdeploy.checkpoints.torch_internals import EXTRA_STATE, uncompiled, uses_torch_ao
from ovdeploy.data.text_files import read_text
from ovdeploy.errors import InputError, gist

_ULTRALYTICS = "ultralytics.nn.tasks"
_HUB_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def load_model(source: Any, options: LoadOptions) -> TorchModel:
    """Load `source` as a module that ovdeploy may change: in evaluation mode, on the CPU, and in float32.

    `source` is a module, which is copied, or a path or a hub name. A `TorchModel` is returned as it is.
    """
    if isinstance(source, TorchModel):
        return source
    # Building a model draws random numbers; the caller's sequence must not notice.
    with torch.random.fork_rng(devices=[]), journal.progress("Loading the model"):
        model = _load(source, options)
    module = uncompiled(model.module)
    while isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        module = uncompiled(module.module)
    # A .pt2 program has its mode built in.
    with contextlib.suppress(NotImplementedError):
        module.eval()
    if any(parameter.is_meta or torch.nn.parameter.is_lazy(parameter) for parameter in module.parameters()):
        raise InputError(
            "The module has parameters without values (lazy, or on the meta device). Load its weights first."
        )
    has_float64 = any(tensor.dtype == torch.float64 for tensor in (*module.parameters(), *module.buffers()))
    in_float64 = copy_module(module).to("cpu").requires_grad_(False) if has_float64 else None
    module = module.to("cpu").float()
    # PEFT's models hand unknown names on to the part that has this.
    if hasattr(module, "merge_and_unload"):
        from ovdeploy.checkpoints.adapters import merged

        module = merged(module)
    frozen = _frozen_parameters(module)
    for parameter in module.parameters():
        parameter.requires_grad_(False)
    if uses_torch_ao(module):
        from ovdeploy.checkpoints.ao_quantizers import fix_ranges

        fix_ranges(module)
    is_file = isinstance(source, str | os.PathLike) and Path(source).exists()
    path = Path(source) if is_file else None
    return dataclasses.replace(model, module=module, frozen=frozen, path=path, in_float64=in_float64)


def _frozen_parameters(module: torch.nn.Module) -> frozenset[str]:
    """Return the names of the parameters that have requires_grad off, or an empty set if all of them have."""
    if not any(parameter.requires_grad for parameter in module.parameters()):
        # A model that is frozen as a whole was only made ready for inference.
        return frozenset()
    return frozenset(name for name, parameter in module.named_parameters() if not parameter.requires_grad)


def _load(source: Any, options: LoadOptions) -> TorchModel:
    arguments = options.get("arch_args") or {}
    if isinstance(source, torch.nn.Module):
        return _copy_of(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"The model must be a torch.nn.Module, a path or a hub name, not {type(source).__name__}.")
    name = os.fspath(source)
    path = Path(source)
    if name.startswith(("timm:", "torchvision:", "hf:timm/")):
        return build_architecture(name.replace("hf:", "timm:hf-hub:"), arguments, None)
    if adapter := _adapter_named(name):
        from ovdeploy.checkpoints import adapters

        return adapters.load(adapter, options)
    if name.startswith("hf:"):
        return hugging_face.load(name.removeprefix("hf:"), options)
    if (path / "modules.json").is_file() and not options.get("arch"):
        return hugging_face.load(name, options)
    if path.is_dir() and (path / "config.json").is_file():
        stored = [path / file for file in _HUB_WEIGHTS if (path / file).is_file()]
        if not stored or not (options.get("arch") or "pretrained_cfg" in _config_in(path)):
            return hugging_face.load(name, options)
        path = stored[0]
    kind = detect_format(path)
    if kind == "torchscript":
        return programs.load_torchscript(path)
    if kind == "pt2":
        return programs.load_pt2(path, trusted=options.get("trust_pickle", False))
    return _from_checkpoint(read_checkpoint(path), options)


def _adapter_named(name: str) -> str | None:
    """Return the hub id or folder of the PEFT adapter that `name` refers to, or None if it is not an adapter."""
    if name.startswith("hf:"):
        name = name.removeprefix("hf:")
        return name if hugging_face.holds(name, ADAPTER_CONFIG) else None
    folder = Path(name).parent if Path(name).stem == ADAPTER_WEIGHTS else Path(name)
    return str(folder) if (folder / ADAPTER_CONFIG).is_file() else None


def _copy_of(module: torch.nn.Module) -> TorchModel:
    if type(module).__module__.startswith(("ultralytics.models.", _ULTRALYTICS)):
        from ovdeploy.checkpoints.ultralytics_models import described, network_in

        return described(copy_module(network_in(module)))
    if module.training:
        journal.note("The module is in training mode; a copy in evaluation mode is exported")
    return TorchModel(copy_module(module), type(module).__name__)


def copy_module(module: torch.nn.Module) -> torch.nn.Module:
    """Return a deep copy of the module, even if it keeps computed tensors as attributes."""
    # weight_norm and pruning keep computed tensors as attributes, which deepcopy refuses.
    replaced: dict[int, Any] = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    try:
        return copy.deepcopy(module, replaced)
    except Exception as error:
        raise InputError(
            f"The module cannot be copied ({gist(error)}), and ovdeploy never changes the original. "
            "Save its state dict and pass that file, naming the architecture."
        ) from error


def _from_checkpoint(checkpoint: Checkpoint, options: LoadOptions) -> TorchModel:
    """Choose the weights in a checkpoint, find and build their architecture, and load them into it."""
    key, weights = checkpoint.choose(options.get("key"))
    if checkpoint.own:
        return restore_own(checkpoint.path, checkpoint.own, weights, options)
    if checkpoint.pickled_classes.get(key, "").startswith(_ULTRALYTICS) and not options.get("arch"):
        from ovdeploy.checkpoints import ultralytics_models

        return ultralytics_models.load(checkpoint, key, is_trusted=options.get("trust_pickle", False))
    others = [name for name in checkpoint.state_dicts if name != key]
    if others and options.get("key") is None:
        journal.assume(f"the weights under '{key}' are wanted, not those under '{others[0]}' (choose with --key)")
    elif key:
        journal.note(f"Taking the weights under '{key}'")
    compression = find_compression(checkpoint, weights)
    if options.get("trust_pickle"):
        # Only the module itself knows where its quantizers are.
        needs_module = compression and compression.config is None and not options.get("float_weights")
        if key in checkpoint.pickled_classes and (needs_module or not options.get("arch")):
            return programs.unpickle_module(checkpoint.path, key)
        if any("." in name or name == EXTRA_STATE for name in StateDict.of(weights).others):
            weights = checkpoint_of(programs.unpickle(checkpoint.path), checkpoint.path).choose(key)[1]
    plain = weights
    if compression:
        plain = float_weights(weights)
        if options.get("float_weights"):
            journal.note("Taking the float weights, without NNCF's quantizers and masks")
            compression = None
            weights = plain
        else:
            require_restorable(compression, checkpoint)
    spec = options.get("arch")
    arguments = dict(options.get("arch_args") or {})
    if spec is None and key not in checkpoint.pickled_classes:
        refuse_additions(plain)
    if spec is None and not compression:
        model = _from_config_beside(checkpoint.path, plain, options)
        if model is not None:
            return model
    if spec is None:
        from ovdeploy.checkpoints.recognition import recognise

        spec = recognise(checkpoint, plain, checkpoint.pickled_classes.get(key))
    model = build_architecture(spec, arguments, plain)
    if compression:
        restore(model.module, compression)
    load_strictly(model.module, weights, spec, model.default_sizes, needs_extra_state=True)
    return with_saved_classes(model, checkpoint)


def _config_in(folder: Path) -> dict[str, Any]:
    file = folder / "config.json"
    text = read_text(file) if file.is_file() else ""
    # Another tool's file may have the same name.
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(config := json.loads(text), dict):
            return config
    return {}


def _from_config_beside(path: Path, weights: Weights, options: LoadOptions) -> TorchModel | None:
    """Load the weights into the timm or transformers model that the config.json beside them describes.

    Return None if there is no such file, or if it is for other weights.
    """
    config = _config_in(path.parent)
    arguments = dict(options.get("arch_args") or {})
    try:
        if isinstance(config.get("pretrained_cfg"), dict) and str(config.get("architecture")).isidentifier():
            from ovdeploy.checkpoints.timm_models import arguments_from_config

            spec = f"timm:{config['architecture']}"
            model = build_architecture(spec, arguments_from_config(config) | arguments, weights)
            load_strictly(model.module, weights, spec)
        elif "model_type" in config:
            model = _from_transformers_config(path, weights, options)
        else:
            return None
    except InputError as error:
        if path.name in _HUB_WEIGHTS:
            raise
        journal.note(f"Ignoring the config.json beside the checkpoint: {error}")
        return None
    journal.assume(f"the architecture is {model.architecture}, as the config.json beside the weights says")
    return model


def _from_transformers_config(path: Path, weights: Weights, options: LoadOptions) -> TorchModel:
    *outer, innermost = views(weights)
    for view in outer:
        with contextlib.suppress(InputError):
            return hugging_face.load(str(path.parent), options, view.weights)
    return hugging_face.load(str(path.parent), options, innermost.weights)
