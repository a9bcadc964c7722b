"""Builds and recognises torchvision's architectures, with their usual preprocessing."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
from torchvision import models

from ovdeploy.checkpoints.factory_arguments import storable
from ovdeploy.checkpoints.fitting import fits, innermost
from ovdeploy.checkpoints.meta_device import build_on_meta
from ovdeploy.checkpoints.metadata import ModelMetadata, Unfollowed, imagenet_ids
from ovdeploy.checkpoints.model import TorchModel
from ovdeploy.checkpoints.reading import Weights
from ovdeploy.checkpoints.replaced_heads import with_any_saved_head
from ovdeploy.errors import InputError, nearest
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.classification import Classification
from ovdeploy.tasks.detection import Detection
from ovdeploy.tasks.segmentation import Segmentation

_TASKS: dict[str, type[Task]] = {"detection": Detection, "segmentation": Segmentation}
_DETECTOR_SIZES = {"ssd300": 300, "ssdlite320": 320, "320_fpn": 320}


def recognise(weights: Weights) -> list[str]:
    """Return the names of torchvision's classifiers and segmenters that the weights fit."""
    weights = innermost(weights)
    names = models.list_models(models) + models.list_models(models.segmentation)
    return [name for name in names if fitting_arguments(name, weights) is not None]


def fitting_arguments(name: str, weights: Weights) -> dict[str, Any] | None:
    """Return the arguments with which torchvision's model `name` fits the weights, or None if it does not fit them."""
    if name not in models.list_models():
        return None
    arguments = _implied_arguments(name, weights)
    candidate = build_on_meta(functools.partial(_build, name, arguments), weights)
    return arguments if candidate is not None and fits(with_any_saved_head(candidate, weights), weights) else None


def build(name: str, arguments: Mapping[str, Any], weights: Weights | None) -> TorchModel:
    """Build torchvision's model `name` in the sizes of `weights`, without loading them.

    If they are None, the model comes with torchvision's pretrained weights.
    """
    if name not in models.list_models():
        raise InputError(f"torchvision has no model '{name}'.{nearest(name, models.list_models())}")
    implied = {"weights": "DEFAULT"} if weights is None else _implied_arguments(name, innermost(weights))
    arguments = implied | dict(arguments)
    metadata = _metadata(name, arguments)
    if weights is not None and name in ("googlenet", "inception_v3") and "transform_input" not in arguments:
        reason = (
            f"The weights cannot tell whether {name} rescales its input, and the wrong choice costs accuracy. Pass "
            "--arch-arg transform_input=true if training began from torchvision's pretrained weights, and --arch-arg "
            "transform_input=false if it began from scratch."
        )
        metadata = dataclasses.replace(metadata, unfollowed=Unfollowed(reason))
    module = _build(name, arguments)
    # Pretrained weights switch this on by themselves.
    implicit = {"transform_input": module.transform_input} if hasattr(module, "transform_input") else {}
    return TorchModel(module, f"torchvision:{name}", metadata, storable(arguments | implicit))


def _build(name: str, arguments: Mapping[str, Any]) -> torch.nn.Module:
    builder = models.get_model_builder(name)
    # Detectors and segmenters download a backbone unless told not to.
    offline = {"weights_backbone": None} if "weights_backbone" in inspect.signature(builder).parameters else {}
    module: torch.nn.Module = builder(**{**offline, **arguments})
    return module


def _package(name: str) -> str:
    """Return the subpackage of torchvision that defines a model, such as "resnet", "detection" or "segmentation"."""
    return str(models.get_model_builder(name).__module__.split(".")[2])


def _implied_arguments(name: str, tensors: Weights) -> dict[str, Any]:
    package = _package(name)
    if package == "detection":
        return _detector_arguments(name, tensors)
    arguments: dict[str, Any] = {}
    heads = [n for n in tensors if n.split(".")[0] in ("fc", "classifier", "head", "heads") and tensors[n].ndim > 1]
    if heads:
        # The class layer is the last by number, except LR-ASPP's low_classifier.
        last = max(heads, key=lambda n: ("_classifier" in n, [part.zfill(4) for part in n.split(".")]))
        arguments["num_classes"] = tensors[last].shape[0]
    has_auxiliary = any(n.lower().startswith("aux") for n in tensors)
    if package == "segmentation" and has_auxiliary:
        arguments["aux_loss"] = True
    if name in ("googlenet", "inception_v3"):
        arguments |= {"aux_logits": has_auxiliary, "init_weights": False}
    if name.startswith("vit_") and (positions := tensors.get("encoder.pos_embedding")) is not None:
        arguments["image_size"] = math.isqrt(positions.shape[1] - 1) * int(name.rpartition("_")[2])
    return arguments


def _detector_arguments(name: str, tensors: Weights) -> dict[str, Any]:
    """Return {"num_classes": N} for torchvision's detector `name`, where N is the class count of the saved `tensors`.

    Return {} if they lack the layer whose size depends on the class count.
    """
    with torch.device("meta"):
        two, three = (_build(name, {"num_classes": count}).state_dict() for count in (2, 3))
    layer = next((n for n in two if two[n].shape != three[n].shape and n in tensors), None)
    return {"num_classes": 2 * tensors[layer].shape[0] // two[layer].shape[0]} if layer else {}


def _metadata(name: str, arguments: Mapping[str, Any]) -> ModelMetadata:
    published = models.get_model_weights(name)
    pretrained = published.verify(arguments.get("weights"))
    # The first weights have the architecture's classic sizes; later ones came with other training recipes.
    usual = pretrained or next(iter(published))
    package = _package(name)
    transform = usual.transforms()
    if package == "detection":
        side = next((size for mark, size in _DETECTOR_SIZES.items() if mark in name), 800)
        # Only SSD is trained on stretched images. The others keep their shape, and are padded at the right and bottom.
        preprocessing = ImagePreprocessing(resize=(side, side), letterbox=None if name.startswith("ssd") else "corner")
    else:
        side = transform.resize_size[0]
        crop = transform.crop_size[0] if package not in _TASKS else None
        if crop and arguments.get("image_size", crop) != crop:
            side = crop = arguments["image_size"]
        preprocessing = ImagePreprocessing(
            resize=side if crop or pretrained else (side, side),
            crop=(crop, crop) if crop else None,
            interpolation=transform.interpolation.value,
            mean=tuple(transform.mean),
            std=tuple(transform.std),
        )
    labels = tuple(usual.meta.get("categories") or ())
    if arguments.get("num_classes", len(labels)) != len(labels):
        labels = ()
    return ModelMetadata(
        preprocessing,
        guessed=pretrained is None,
        labels=labels or None,
        label_ids=imagenet_ids() if len(labels) == 1000 else None,
        task=_TASKS.get(package, Classification).name,
        outputs=("out",) if package == "segmentation" else None,
    )
