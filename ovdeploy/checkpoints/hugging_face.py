"""transformers models, with the preprocessing and labels of their own configs. Remote code is never run."""

from __future__ import annotations

import dataclasses
import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ovdeploy import journal
from ovdeploy.checkpoints.fitting import refuse_additions
from ovdeploy.checkpoints.metadata import ModelMetadata, imagenet_ids
from ovdeploy.checkpoints.model import TorchModel
from ovdeploy.checkpoints.reading import Weights
from ovdeploy.errors import InputError, OvdeployError, first_few, gist
from ovdeploy.imports import import_extra
from ovdeploy.modalities.image import ImagePreprocessing, preprocess_image
from ovdeploy.modalities.text import TOKEN_FIELDS, TOKENIZER_FILE, TextPreprocessing
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.classification import Classification
from ovdeploy.tasks.detection import Detection
from ovdeploy.tasks.image_to_image import DEPTH, ImageToImage
from ovdeploy.tasks.multi_label import MultiLabel
from ovdeploy.tasks.regression import Regression
from ovdeploy.tasks.segmentation import Segmentation

# Two lengths, so that the traced call has padding to mask.
_EXAMPLE_TEXTS = ["A short sentence.", "A longer sentence, which makes the tokenizer pad the first one to match."]
CONFIG = "transformers_config"
_NO_LIMIT = 1_000_000


def load(name: str, arguments: Mapping[str, Any], weights: Weights | None = None) -> TorchModel:
    """`name` is a hub id or a folder; `weights` take the place of its own."""
    with journal.quiet():
        transformers = import_extra("transformers", "transformers", "A Hugging Face model")
        try:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **arguments)
            kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], None)
            if not (isinstance(kind, type) and hasattr(kind, "from_pretrained")):
                raise InputError(f"transformers has no class {config.architectures[0]}; name your code with --arch.")
            given = {} if weights is None else {"state_dict": dict(weights)}
            module, report = kind.from_pretrained(
                None if given else name, config=config, dtype="float32", output_loading_info=True, **given
            )
        except OvdeployError:
            raise
        except Exception as error:
            _require_backbone_library(error, name)
            raise InputError(f"transformers cannot load {name}: {gist(error)}.") from error
        refuse_additions(sorted(report["unexpected_keys"]))
        if report["missing_keys"]:
            raise InputError(
                f"The weights of {name} lack {first_few(sorted(report['missing_keys']), 3)}, which "
                f"{type(module).__name__} would fill with random numbers."
            )
        if unused := sorted(key for key in report["unexpected_keys"] if not key.endswith("num_batches_tracked")):
            journal.warn(f"{type(module).__name__} does not use the stored weights {first_few(unused, 3)}.")
        return described(transformers, module, name, processors_in=name)


def described(transformers: Any, module: Any, name: str, *, processors_in: str) -> TorchModel:
    module.config.use_cache = False
    metadata = _metadata(transformers, processors_in, module)
    rebuilding = {CONFIG: json.loads(module.config.to_json_string()) | {"architectures": [type(module).__name__]}}
    return TorchModel(module, type(module).__name__ if Path(name).is_dir() else f"hf:{name}", metadata, rebuilding)


def holds(name: str, file: str) -> bool:
    """Whether a hub id or a folder has `file`."""
    with journal.quiet():
        transformers = import_extra("transformers", "transformers", "A Hugging Face model")
        try:
            return transformers.utils.cached_file(name, file) is not None
        except (OSError, ValueError):
            return False


def build_empty(name: str, arguments: Mapping[str, Any]) -> TorchModel:
    """The architecture that `load` described, without weights and without the hub."""
    with journal.quiet():
        transformers = import_extra("transformers", "transformers", "A Hugging Face model")
        try:
            # Such keys can name a kernel to download.
            stored = json.loads(json.dumps(arguments[CONFIG]), object_hook=_without_implementations)
            config = transformers.AutoConfig.for_model(**stored)
            kind = getattr(transformers, config.architectures[0])
            if not issubclass(kind, transformers.PreTrainedModel):
                raise TypeError(f"{kind.__name__} is not a model")
            module = kind(config)
        except Exception as error:
            _require_backbone_library(error, name)
            raise InputError(f"transformers cannot build {name}: {gist(error)}. Name it with --arch.") from error
    module.config.use_cache = False
    return TorchModel(module, name, arguments=arguments)


def _require_backbone_library(error: Exception, name: str) -> None:
    if isinstance(error, ImportError) and "timm" in str(error):
        import_extra("timm", "timm", f"The backbone of {name}")


def _without_implementations(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if not key.startswith("_") and "implementation" not in key}


def _metadata(transformers: Any, name: str, module: Any) -> ModelMetadata:
    config, (task, outputs) = module.config, _task_and_outputs(module)
    names = {int(index): str(label) for index, label in config.id2label.items()} if outputs else {}
    labels = tuple(names.get(index, str(index)) for index in range(max(names, default=-1) + 1))
    if all(label == f"LABEL_{index}" for index, label in enumerate(labels)):
        labels = ()
    is_imagenet = len(labels) == 1000 and labels[0].startswith("tench")
    metadata = ModelMetadata(
        guessed=False,
        labels=labels or None,
        label_ids=imagenet_ids() if is_imagenet else None,
        task=task,
        outputs=outputs,
        output_range=DEPTH if outputs == ("predicted_depth",) else None,
        decoder=_decoder(module),
    )
    try:
        if module.main_input_name == "pixel_values":
            processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
            return dataclasses.replace(metadata, preprocessing=_image_preprocessing(processor))
        if module.main_input_name == "input_ids":
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            return _with_tokenizer(metadata, tokenizer, module)
    except (OSError, ValueError) as error:
        journal.log.info("No preprocessing: %s", gist(error))
        journal.warn("The model comes without a usable tokenizer or image processor.")
    return metadata


def _task_and_outputs(module: Any) -> tuple[str, tuple[str, ...] | None]:
    kind, config = type(module).__name__, module.config
    if kind.endswith(("ForImageClassification", "ForSequenceClassification")):
        problems = {"multi_label_classification": MultiLabel, "regression": Regression}
        return problems.get(getattr(config, "problem_type", None) or "", Classification).name, ("logits",)
    if kind.endswith("ForSemanticSegmentation"):
        return Segmentation.name, ("logits",)
    if kind.endswith(("ForImageSuperResolution", "ForDepthEstimation")):
        return ImageToImage.name, ("predicted_depth" if kind.endswith("ForDepthEstimation") else "reconstruction",)
    if not kind.endswith("ForObjectDetection"):
        return Task.name, None
    return Detection.name, ("logits", "pred_boxes")


def _decoder(module: Any) -> str | None:
    """DETR's last class is "no object". Its successors have a sigmoid for each class instead."""
    if not type(module).__name__.endswith("ForObjectDetection"):
        return None
    head = getattr(module, "class_labels_classifier", None)
    last = [part for part in head.modules() if hasattr(part, "out_features")][-1:] if head else []
    return None if last and last[0].out_features == module.config.num_labels + 1 else "rt-detr"


def _with_tokenizer(metadata: ModelMetadata, tokenizer: Any, module: Any) -> ModelMetadata:
    # From a folder without a vocabulary, transformers makes a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids) or not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError("there is no vocabulary that the tokenizers library can read")
    stored = tokenizer.backend_tokenizer.to_str()
    can_pad = tokenizer.pad_token_id is not None and getattr(module.config, "pad_token_id", None) is not None
    encoded = tokenizer(_EXAMPLE_TEXTS if can_pad else _EXAMPLE_TEXTS[1:], padding=can_pad, return_tensors="pt")
    accepted = inspect.signature(module.forward).parameters
    example = {name: encoded[name] for name in TOKEN_FIELDS if name in encoded and name in accepted}
    limit = min(tokenizer.model_max_length, getattr(module.config, "max_position_embeddings", _NO_LIMIT))
    return dataclasses.replace(
        metadata,
        preprocessing=TextPreprocessing(int(limit), tokenizer.pad_token_id or 0, tokenizer.padding_side),
        files={TOKENIZER_FILE: stored.encode()},
        example=example,
        free_axes=dict.fromkeys(range(len(example)), (1,)),
    )


def _image_preprocessing(processor: Any) -> ImagePreprocessing:
    config = processor.to_dict()
    size, crop_size = config.get("size") or {}, config.get("crop_size") or {}
    crop = (crop_size["height"], crop_size["width"]) if config.get("do_center_crop") else None
    resize = size.get("shortest_edge") or ((size["height"], size["width"]) if "height" in size else None)
    if config.get("crop_pct") and isinstance(resize, int):
        # ConvNeXt's rule, which ResNet shares: crop below 384 pixels, and squash from there on.
        resize, crop = (
            (int(resize / config["crop_pct"]), (resize, resize)) if resize < 384 else ((resize, resize), None)
        )
    mean, std = (config["image_mean"], config["image_std"]) if config.get("do_normalize") else (0, 1)
    spec = ImagePreprocessing(
        resize=resize if config.get("do_resize", True) else None,
        longest_side=size.get("longest_edge"),
        crop=crop,
        interpolation=Image.Resampling(config.get("resample", 2)).name.lower(),
        color="BGR" if config.get("do_flip_channel_order") else "RGB",
        mean=tuple(np.atleast_1d(mean).astype(float).tolist()),
        std=tuple(np.atleast_1d(std).astype(float).tolist()),
        rounding="transformers",
    )
    if not _agrees(spec, processor):
        journal.warn(f"{type(processor).__name__} differs from the bundle's preprocessing ({spec}); compare both.")
    return spec


def _agrees(spec: ImagePreprocessing, processor: Any) -> bool:
    """transformers resizes with torchvision or Pillow, which round a pixel differently by a level or two."""
    coarse = np.random.default_rng(0).integers(0, 256, (30, 41, 3), np.uint8)
    image = Image.fromarray(coarse).resize((411, 300), Image.Resampling.BILINEAR)
    ours, theirs = preprocess_image(image, spec)[0], processor(image, return_tensors="pt")["pixel_values"][0].numpy()
    return bool(ours.shape == theirs.shape and np.abs(ours - theirs).max() <= 2.5 / 255 / min(spec.std))
