"""transformers models, with the preprocessing and labels of their own configs. Remote code is never run."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ovdeploy import journal
from ovdeploy.checkpoints.fitting import refuse_additions
from ovdeploy.checkpoints.metadata import ModelMetadata, imagenet_ids
from ovdeploy.checkpoints.model import TorchModel
from ovdeploy.checkpoints.options import LoadOptions
from ovdeploy.checkpoints.reading import Weights
from ovdeploy.checkpoints.sentence_configs import SentenceConfig
from ovdeploy.checkpoints.sentence_head import attach
from ovdeploy.errors import InputError, OvdeployError, first_few, gist
from ovdeploy.imports import import_extra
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
from ovdeploy.tasks.reranking import Reranking
from ovdeploy.tasks.segmentation import Segmentation
from ovdeploy.tasks.speech import BLANK, SPACE, Speech
from ovdeploy.tasks.token_classification import TokenClassification

# Two lengths, so that the traced call has padding to mask.
_EXAMPLE_TEXTS = ["A short sentence.", "A longer sentence, which makes the tokenizer pad the first one to match."]
# What a checkpoint keeps, in order to build the model again.
CONFIG, _HEAD, _NO_POOLER = "transformers_config", "sentence_head", "without_pooler"
_POOLED = {"cls": "the first token's output", "mean": "the mean of the tokens' outputs"}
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
# Stored weights that a model may do without. Many heads for tokens were saved with the pooler that they never call.
_HARMLESS = re.compile(r"num_batches_tracked$|\.pooler\.dense\.")
_NO_LIMIT = 1_000_000


def load(name: str, options: LoadOptions, weights: Weights | None = None) -> TorchModel:
    """`name` is a hub id or a folder; `weights` take the place of its own."""
    task = task_in(options)
    with journal.quiet():
        transformers = import_extra("transformers", "transformers", "A Hugging Face model")
        try:
            sentence = sentence_config(name, task)
            source = str(Path(name, sentence.subfolder)) if sentence and Path(name).is_dir() else name
            arguments = options.get("arch_args") or {}
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False, **arguments)
            kind = _class_of(transformers, config, name, task, pools=bool(sentence and sentence.steps))
            given = {} if weights is None else {"state_dict": dict(weights)}
            module, report = kind.from_pretrained(
                None if given else source, config=config, dtype="float32", output_loading_info=True, **given
            )
        except OvdeployError:
            raise
        except Exception as error:
            _require_backbone_library(error, name)
            raise InputError(f"transformers cannot load {name}: {gist(error)}.") from error
        _check_weights(module, report, name, is_cut=kind is transformers.AutoModel and bool(config.architectures))
        return described(transformers, module, name, processors_in=source, sentence=sentence, task=task)


def task_in(options: LoadOptions) -> str:
    """The verbs' options hold --task too, which decides what is loaded of an encoder."""
    return str(options.get("task") or "").strip().lower()


def sentence_config(name: str, task: str) -> SentenceConfig | None:
    """The task "other" asks for the model's raw outputs."""
    return None if task == Task.name else SentenceConfig.read(name, functools.partial(_located, name))


def _class_of(transformers: Any, config: Any, name: str, task: str, *, pools: bool) -> Any:
    named = (config.architectures or ["AutoModel"])[0]
    kind = getattr(transformers, named, None)
    if pools or (task == Embedding.name and re.search("For[A-Z]|LMHead", named) and not config.is_encoder_decoder):
        # The encoder alone, without the head that it was trained with.
        return kind if kind and named.endswith("Model") and "LMHead" not in named else transformers.AutoModel
    if not (isinstance(kind, type) and hasattr(kind, "from_pretrained")):
        raise InputError(f"transformers has no class {named}; name your code with --arch.")
    if task != Task.name and named != "AutoModel" and kind.can_generate() and not named.endswith("ForCTC"):  # type: ignore[attr-defined]
        raise InputError(
            f"{name} is a generative model ({named}), which writes its answer a token at a time, and ovdeploy does "
            "not do that. Export it with optimum-intel (optimum-cli export openvino), and run it with OpenVINO GenAI "
            "or OpenVINO Model Server. For one forward pass and its raw outputs, pass --task other."
        )
    return kind


def _check_weights(module: Any, report: Mapping[str, Any], name: str, *, is_cut: bool) -> None:
    """`is_cut` is for an encoder that was taken from a larger model."""
    refuse_additions(sorted(report["unexpected_keys"]))
    # wav2vec2 has this only to mask frames in training, and is often saved without it.
    missing = sorted(key for key in report["missing_keys"] if not key.endswith("masked_spec_embed"))
    for key in set(report["missing_keys"]) - set(missing):
        module.get_parameter(key).data.zero_()
    if missing and all(key.startswith("pooler.") for key in missing) and module.base_model is module:
        # An encoder that was saved without its pooler.
        module.pooler, missing = None, []
    if missing:
        raise InputError(
            f"The weights of {name} lack {first_few(missing, 3)}, which {type(module).__name__} would fill with "
            "random numbers."
        )
    unused = sorted(key for key in report["unexpected_keys"] if not _HARMLESS.search(key))
    if unused and not is_cut:
        journal.warn(f"{type(module).__name__} does not use the stored weights {first_few(unused, 3)}.")


def described(
    transformers: Any,
    module: Any,
    name: str,
    *,
    processors_in: str,
    sentence: SentenceConfig | None = None,
    task: str = "",
) -> TorchModel:
    module.config.use_cache = False
    metadata = _metadata(transformers, processors_in, module)
    rebuilding: dict[str, Any] = {
        CONFIG: json.loads(module.config.to_json_string()) | {"architectures": [type(module).__name__]}
    }
    if getattr(module, "pooler", ...) is None:
        rebuilding[_NO_POOLER] = True
    if sentence:
        metadata = sentence.with_text_settings(metadata, _positions(module))
    if sentence and sentence.steps:
        rebuilding[_HEAD] = sentence.attach_to(module, metadata)
    elif mode := _assumed_pooling(module, metadata, task):
        journal.assume(f"the embedding is {_POOLED[mode]}, since the model does not say how it pools")
        rebuilding[_HEAD] = [{"type": "Pooling", "modes": [mode]}]
        attach(module, rebuilding[_HEAD])
    if _HEAD in rebuilding:
        metadata = dataclasses.replace(metadata, task=Embedding.name)
    elif (
        _has_one_score(module)
        and not module.config.problem_type
        and not (sentence or _is_cross_encoder(module) or task)
    ):
        journal.note("If the model's one score ranks passages, export it with --task reranking")
    elif _has_one_score(module) and (sentence or _is_cross_encoder(module)):
        metadata = dataclasses.replace(metadata, task=Reranking.name, labels=None)
    return TorchModel(module, type(module).__name__ if Path(name).is_dir() else f"hf:{name}", metadata, rebuilding)


def _assumed_pooling(module: Any, metadata: ModelMetadata, task: str) -> str | None:
    """For a bare encoder whose own outputs hold no embedding."""
    if (task or metadata.task) != Embedding.name or module.base_model is not module or _is_projected(module):
        return None
    if module.main_input_name == "pixel_values":
        return "cls" if getattr(module, "pooler", ...) is None else None
    return "mean"


def _has_one_score(module: Any) -> bool:
    return type(module).__name__.endswith("ForSequenceClassification") and module.config.num_labels == 1


def _is_cross_encoder(module: Any) -> bool:
    return any(hasattr(module.config, key) for key in ("sbert_ce_default_activation_function", "sentence_transformers"))


def _is_projected(module: Any) -> bool:
    return type(module).__name__.endswith("ModelWithProjection")


def holds(name: str, file: str) -> bool:
    """Whether a hub id or a folder has `file`."""
    return _located(name, file) is not None


def _located(name: str, file: str) -> Path | None:
    with journal.quiet():
        transformers = import_extra("transformers", "transformers", "A Hugging Face model")
        try:
            found = transformers.utils.cached_file(name, file)
        except (OSError, ValueError):
            return None
    return None if found is None else Path(found)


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
            if arguments.get(_NO_POOLER):
                module.pooler = None
            if _HEAD in arguments:
                attach(module, arguments[_HEAD])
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
    if _is_projected(module) or (kind.endswith(_IMAGE_ENCODERS) and module.main_input_name == "pixel_values"):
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
    limit = min(tokenizer.model_max_length, _positions(module))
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
        free_axes=dict.fromkeys(range(len(example)), (1,)),
    )


def _positions(module: Any) -> int:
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
