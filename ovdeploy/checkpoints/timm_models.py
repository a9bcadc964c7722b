"""Builds and recognises timm's architectures, with the preprocessing from their configs."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

from ovdeploy.checkpoints.factory_arguments import storable
from ovdeploy.checkpoints.fitting import fits, innermost
from ovdeploy.checkpoints.meta_device import build_on_meta
from ovdeploy.checkpoints.metadata import ModelMetadata, Unfollowed, imagenet_classes
from ovdeploy.checkpoints.model import TorchModel
from ovdeploy.checkpoints.reading import Weights
from ovdeploy.checkpoints.replaced_heads import with_any_saved_head
from ovdeploy.errors import InputError, nearest
from ovdeploy.imports import import_extra
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.classification import Classification

_LONGEST_HEAD = 20


def _timm() -> Any:
    return import_extra("timm", "timm", "A timm model")


def recognise(weights: Weights) -> list[str]:
    """Return the names of the timm architectures that the weights fit."""
    weights = innermost(weights)
    return [name for name in _timm().list_models() if fitting_arguments(name, weights) is not None]


def fitting_arguments(name: str, weights: Weights) -> dict[str, Any] | None:
    """Return the arguments with which timm's model `name` fits the weights, or None if it does not fit them."""
    arguments = _implied_arguments(name, weights) if _timm().is_model(name) else None
    if arguments is None:
        return None
    candidate = build_on_meta(functools.partial(_timm().create_model, name, **arguments), weights)
    return arguments if candidate is not None and fits(with_any_saved_head(candidate, weights), weights) else None


def _implied_arguments(name: str, weights: Weights) -> dict[str, Any] | None:
    """Return timm's arguments for the channel and class counts in the weights, or None if they lack its first layer."""
    config = _timm().models.get_pretrained_cfg(name.partition(".")[0])
    if config is None:
        return {}

    def weight_of(layers: Any) -> Any:
        layer = layers[0] if layers and isinstance(layers, tuple | list) else layers
        # A head of the user's own is a sequence, whose last layer gives the classes.
        names = (f"{layer}.weight", *(f"{layer}.{place}.weight" for place in reversed(range(_LONGEST_HEAD))))
        return next((weights[name] for name in names if name in weights), None)

    first, last = weight_of(config.first_conv), weight_of(config.classifier)
    if first is None:
        return None if config.first_conv else {}
    grey = {"in_chans": 1} if first.ndim == 4 and first.shape[1] == 1 else {}
    return {"num_classes": 0 if last is None else last.shape[0], **grey}


def build(name: str, arguments: Mapping[str, Any], weights: Weights | None) -> TorchModel:
    """Build timm's model `name`, with its metadata.

    `weights` only tell the class and channel counts, and are not loaded. If they are None, the model comes with timm's
    pretrained weights.
    """
    timm = _timm()
    if not timm.is_model(name) and ":" not in name:
        raise InputError(f"timm has no model '{name}'.{nearest(name, timm.list_models())}")
    implied = {"pretrained": True} if weights is None else (_implied_arguments(name, innermost(weights)) or {})
    arguments = implied | dict(arguments)
    module = timm.create_model(name, **arguments)
    config = dict(module.pretrained_cfg)
    if size := arguments.get("img_size"):
        config["input_size"] = (3, *((size, size) if isinstance(size, int) else size))
    if arguments.get("in_chans") == 1:
        config["input_size"] = (1, *config["input_size"][1:])
    guessed = weights is not None and "pretrained_cfg_overlay" not in arguments
    return TorchModel(
        module, f"timm:{name}", metadata(config, module.num_classes, guessed=guessed), storable(arguments)
    )


def metadata(config: Mapping[str, Any], class_count: int, *, guessed: bool) -> ModelMetadata:
    """Return the preprocessing, labels and task that a timm config describes.

    `guessed` says that the config is only the architecture's usual one, and was not saved with these weights.
    """
    channels, height, width = config["input_size"]
    share = config.get("crop_pct") or 0.875
    scaled = (math.floor(height / share), math.floor(width / share))
    mode = config.get("crop_mode", "center")
    keeps_aspect = mode != "squash" and height == width
    unfollowed = None
    # For other weights than the config's own, the crop is a guess in any case.
    if not guessed and (mode == "border" or (mode == "center" and height != width)):
        unfollowed = Unfollowed(f"A bundle cannot follow timm's '{mode}' crop at {height}×{width}.", ("resize",))
    mean, std = (
        tuple(values) if len(values) == channels else (sum(values) / len(values),)
        for values in (config["mean"], config["std"])
    )
    preprocessing = ImagePreprocessing(
        resize=scaled[0] if keeps_aspect else scaled,
        crop=(height, width),
        interpolation=config["interpolation"],
        color="L" if channels == 1 else "RGB",
        mean=mean,
        std=std,
    )
    names = config.get("label_names")
    labels, ids = imagenet_classes() if class_count == 1000 and not names else (None, None)
    if isinstance(names, list | tuple) and len(names) == class_count:
        labels = tuple(map(str, names))
    task = Classification.name if class_count else Task.name
    return ModelMetadata(preprocessing, guessed=guessed, labels=labels, label_ids=ids, task=task, unfollowed=unfollowed)


def arguments_from_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments for timm's create_model from a config.json that timm wrote, except any that name a file."""
    preprocessing = ("input_size", "interpolation", "crop_pct", "crop_mode", "mean", "std")
    overlay = {key: value for key, value in config["pretrained_cfg"].items() if key in preprocessing}
    overlay["label_names"] = config.get("label_names")
    sizes = {k: v for k, v in config.get("model_args", {}).items() if isinstance(v, int | float | list)}
    pooling = {"global_pool": config["global_pool"]} if "global_pool" in config else {}
    return {**sizes, **pooling, "pretrained_cfg_overlay": overlay}
