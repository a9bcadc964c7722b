"""Reads a transformers model's task, labels and preprocessing from its class and its configs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.util
import inspect
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.checkpoints.image_processors import with_image_processor
from ovdeploy.checkpoints.metadata import ModelMetadata, Unfollowed, imagenet_ids
from ovdeploy.errors import InputError, gist
from ovdeploy.imports import refuse_missing_package
from ovdeploy.modalities.audio import AudioPreprocessing
from ovdeploy.modalities.text import TOKEN_FIELDS, TOKENIZER_FILE, TextPreprocessing
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.classification import Classification
from ovdeploy.tasks.ctc import BLANK
from ovdeploy.tasks.detection import Detection
from ovdeploy.tasks.embedding import Embedding
from ovdeploy.tasks.image_form import DEPTH
from ovdeploy.tasks.image_to_image import ImageToImage
from ovdeploy.tasks.multi_label import MultiLabel
from ovdeploy.tasks.question_answering import QuestionAnswering
from ovdeploy.tasks.regression import Regression
from ovdeploy.tasks.segmentation import Segmentation
from ovdeploy.tasks.speech import SPACE, Speech
from ovdeploy.tasks.token_classification import TokenClassification

# Two lengths, so that the traced call has padding to mask.
_EXAMPLE_TEXTS = ["A short sentence.", "A longer sentence, which makes the tokenizer pad the first one to match."]
# The image models whose pooled output is a vector. Others named `...Model` are backbones, or need a second input.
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
_SENTENCEPIECE_FILES = ("spiece.model", "spm.model", "sentencepiece.bpe.model", "tokenizer.model")


def is_projected(module: Any) -> bool:
    return type(module).__name__.endswith("ModelWithProjection")


def metadata_of(transformers: Any, name: str, module: Any, *, has_text_settings: bool) -> ModelMetadata:
    """Return a transformers module's task, labels and preprocessing.

    `name` is where its processor is saved. `has_text_settings` says that other files tell how its texts are prepared.
    """
    config = module.config
    task, outputs = _task_and_outputs(module)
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
    if module.main_input_name == "pixel_values":
        return with_images(metadata, transformers, name, module)
    try:
        if module.main_input_name == "input_ids":
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            if tokenizer.chat_template and not has_text_settings:
                journal.assume("the model takes plain texts, since no config asks for its tokenizer's chat template")
            return _with_tokenizer(metadata, tokenizer, module)
        if module.main_input_name == "input_values":
            return _with_audio(metadata, transformers, name, module)
    except (OSError, ValueError, ImportError) as error:
        _require_sentencepiece(transformers, name)
        refuse_missing_package(error, f"The tokenizer or feature extractor of {name}")
        journal.log.info("No preprocessing: %s", gist(error))
        journal.warn("The model comes without a usable tokenizer or feature extractor, so it takes only tensors.")
    return metadata


def _require_sentencepiece(transformers: Any, name: str) -> None:
    """Raise InputError if the model's tokenizer is in SentencePiece's format alone, and that package is missing.

    transformers would go on to another format, and name that one's package.
    """
    if importlib.util.find_spec("sentencepiece"):
        return
    with contextlib.suppress(OSError):
        has_file = functools.partial(transformers.utils.has_file, name)
        if not has_file(TOKENIZER_FILE) and any(map(has_file, _SENTENCEPIECE_FILES)):
            raise InputError(f"The tokenizer of {name} needs the package sentencepiece. Run: pip install sentencepiece")


def _task_and_outputs(module: Any) -> tuple[str, tuple[str, ...] | None]:
    kind = type(module).__name__
    config = module.config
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
    """Return the box decoder's name, "rt-detr", for a detector that has no "no object" class. Otherwise return None.

    DETR itself, whose last class is "no object", is recognised later from its outputs.
    """
    if not type(module).__name__.endswith("ForObjectDetection"):
        return None
    head = getattr(module, "class_labels_classifier", None)
    layers = [part for part in head.modules() if hasattr(part, "out_features")] if head else []
    has_no_object_class = bool(layers) and layers[-1].out_features == module.config.num_labels + 1
    return None if has_no_object_class else "rt-detr"


def with_images(metadata: ModelMetadata, transformers: Any, name: str, module: Any) -> ModelMetadata:
    """Return the metadata with the preprocessing of the image processor that is saved in `name`."""
    try:
        # Bundles resize with Pillow too.
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False, backend="pil")
        if hasattr(processor, "data_config"):
            return _with_timm_config(metadata, processor.data_config)
        return with_image_processor(metadata, processor, getattr(module.config, "num_channels", 3))
    # A processor may also lack a library, or need more than an image.
    except (OSError, ValueError, ImportError, KeyError, TypeError) as error:
        journal.log.info("No preprocessing: %s", gist(error))
        reason = (
            "The model comes without a usable image processor, so how its images are normalised is not known. Save "
            "the processor that it was trained with beside it, with save_pretrained."
        )
        return dataclasses.replace(metadata, unfollowed=Unfollowed(reason, ("mean", "std")))


def _with_timm_config(metadata: ModelMetadata, config: Any) -> ModelMetadata:
    from ovdeploy.checkpoints import timm_models

    own = timm_models.metadata(config, 0, guessed=False)
    return dataclasses.replace(metadata, preprocessing=own.preprocessing, unfollowed=own.unfollowed)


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
    """Return the most tokens that a transformers model takes in one sequence, or a million if it names no limit.

    For models like RoBERTa, the position ids that are reserved for padding do not count.
    """
    table = getattr(getattr(module.base_model, "embeddings", None), "position_embeddings", None)
    skipped = 0 if getattr(table, "padding_idx", None) is None else table.padding_idx + 1  # type: ignore[union-attr]
    count = getattr(module.config, "max_position_embeddings", None) or 0
    # XLNet writes -1 for no limit.
    return int(count - skipped) if count > 0 else _NO_LIMIT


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
        separator = " " if hasattr(tokenizer, "phonemize") else ""
        after = dict.fromkeys(set(tokens) - set(tokenizer.all_special_tokens), separator)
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
