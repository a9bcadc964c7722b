"""A transformers model's task, labels and preprocessing, from its class and its own configs."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import numpy as np
from PIL import Image

from ovdeploy import journal
from ovdeploy.checkpoints.metadata import ModelMetadata, imagenet_ids
from ovdeploy.errors import gist
from ovdeploy.modalities.audio import AudioPreprocessing
from ovdeploy.modalities.image import ImagePreprocessing, preprocess_image
from ovdeploy.modalities.text import TOKEN_FIELDS, TOKENIZER_FILE, TextPreprocessing
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.classification import Classification
from ovdeploy.tasks.detection import Detection
from ovdeploy.tasks.embedding import Embedding
from ovdeploy.tasks.image_to_image import DEPTH, ImageToImage
from ovdeploy.tasks.multi_label import MultiLabel
from ovdeploy.tasks.question_answering import QuestionAnswering
from ovdeploy.tasks.regression import Regression
from ovdeploy.tasks.segmentation import Segmentation
from ovdeploy.tasks.speech import BLANK, SPACE, Speech
from ovdeploy.tasks.token_classification import TokenClassification

# Two lengths, so that the traced call has padding to mask.
_EXAMPLE_TEXTS = ["A short sentence.", "A longer sentence, which makes the tokenizer pad the first one to match."]
# Those whose pooled output is a vector. Others of the name `...Model` are backbones, or need a second input.
_IMAGE_ENCODERS = tuple(
    f"{family}Model"
    for family in (
        "ViT",
        "DeiT",
        "Beit",
        "Swin",
        "Swinv2",
        "Dinov2",
        "Registers",
        "ResNet",
        "RegNet",
        "ConvNext",
        "Vision",
    )
)
_NO_LIMIT = 1_000_000


def is_projected(module: Any) -> bool:
    return type(module).__name__.endswith("ModelWithProjection")


def metadata_of(transformers: Any, name: str, module: Any) -> ModelMetadata:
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
        if module.main_input_name == "input_values":
            return _with_audio(metadata, transformers, name, module)
    except (OSError, ValueError) as error:
        journal.log.info("No preprocessing: %s", gist(error))
        journal.warn("The model comes without a usable tokenizer, image processor or feature extractor.")
    return metadata


def _task_and_outputs(module: Any) -> tuple[str, tuple[str, ...] | None]:
    kind, config = type(module).__name__, module.config
    if kind.endswith(("ForImageClassification", "ForSequenceClassification", "ForAudioClassification")):
        problems = {"multi_label_classification": MultiLabel, "regression": Regression}
        return problems.get(getattr(config, "problem_type", None) or "", Classification).name, ("logits",)
    if kind.endswith("ForTokenClassification"):
        return TokenClassification.name, ("logits",)
    if kind.endswith("ForQuestionAnswering") and module.main_input_name == "input_ids":
        return QuestionAnswering.name, None
    if kind.endswith("ForCTC"):
        return Speech.name, None
    if is_projected(module) or (kind.endswith(_IMAGE_ENCODERS) and module.main_input_name == "pixel_values"):
        return Embedding.name, None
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
    limit = min(tokenizer.model_max_length, position_count(module))
    texts = _EXAMPLE_TEXTS if can_pad else _EXAMPLE_TEXTS[1:]
    encoded = tokenizer(texts, padding=can_pad, truncation=True, max_length=limit, return_tensors="pt")
    accepted = inspect.signature(module.forward).parameters
    example = {name: encoded[name] for name in TOKEN_FIELDS if name in encoded and name in accepted}
    return dataclasses.replace(
        metadata,
        preprocessing=TextPreprocessing(
            int(limit), tokenizer.pad_token_id or 0, tokenizer.padding_side, cut_side=tokenizer.truncation_side
        ),
        files={TOKENIZER_FILE: stored.encode()},
        example=example,
        example_is_made_up=True,
        free_axes=dict.fromkeys(range(len(example)), (1,)),
    )


def position_count(module: Any) -> int:
    """RoBERTa and its kin number their positions from after the padding token's id."""
    table = getattr(getattr(module.base_model, "embeddings", None), "position_embeddings", None)
    skipped = 0 if getattr(table, "padding_idx", None) is None else table.padding_idx + 1  # type: ignore[union-attr]
    return int(getattr(module.config, "max_position_embeddings", _NO_LIMIT) - skipped)


def _with_audio(metadata: ModelMetadata, transformers: Any, name: str, module: Any) -> ModelMetadata:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
    if extractor.feature_size != 1 or hasattr(extractor, "num_mel_bins"):
        journal.warn(
            f"{type(extractor).__name__} makes spectrograms, which ovdeploy does not; the model takes tensors."
        )
        return metadata
    if metadata.task == Speech.name:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        usual = {tokenizer.pad_token: BLANK, tokenizer.special_tokens_map.get("word_delimiter_token"): SPACE}
        spelled = str.lower if getattr(tokenizer, "do_lower_case", False) else str
        tokens = tokenizer.convert_ids_to_tokens(list(range(module.config.vocab_size)))
        # Phonemes are written apart.
        after = dict.fromkeys(set(tokens) - set(tokenizer.all_special_tokens), " " * hasattr(tokenizer, "phonemize"))
        labels = tuple(usual.get(token) or spelled(token) + after.get(token, "") for token in tokens)
        metadata = dataclasses.replace(metadata, labels=labels)
    rate = int(extractor.sampling_rate)
    return dataclasses.replace(
        metadata,
        preprocessing=AudioPreprocessing(rate, bool(getattr(extractor, "do_normalize", False))),
        example={"input_values": np.random.default_rng(0).standard_normal((1, rate), np.float32)},
        example_is_made_up=True,
        free_axes={0: (1,)},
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
