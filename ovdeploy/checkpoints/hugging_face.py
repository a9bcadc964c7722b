"""Loads transformers models, and builds them again from a checkpoint. Remote code is never run."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.checkpoints import cross_encoders
from ovdeploy.checkpoints.fitting import refuse_additions
from ovdeploy.checkpoints.hugging_face_metadata import is_projected, metadata_of, position_count
from ovdeploy.checkpoints.metadata import ModelMetadata
from ovdeploy.checkpoints.model import TorchModel
from ovdeploy.checkpoints.options import LoadOptions
from ovdeploy.checkpoints.reading import Weights
from ovdeploy.checkpoints.sentence_configs import SentenceConfig
from ovdeploy.checkpoints.sentence_head import attach
from ovdeploy.checkpoints.two_towers import has_two_towers, split_into_towers
from ovdeploy.checkpoints.whisper_settings import WHISPER
from ovdeploy.errors import InputError, OvdeployError, first_few, gist
from ovdeploy.imports import import_extra, refuse_missing_package
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.embedding import Embedding
from ovdeploy.tasks.reranking import Reranking

# What a checkpoint keeps, in order to build the model again.
CONFIG = "transformers_config"
_HEAD = "sentence_head"
_NO_POOLER = "without_pooler"
_SETFIT_FILES = ("model_head.pkl", "config_setfit.json")
_POOLED = {
    "cls": "the first token's output",
    "mean": "the mean of the tokens' outputs",
    "lasttoken": "the last token's output",
}
# Stored weights that a model may do without. Many heads for tokens were saved with the pooler that they never call.
_HARMLESS = re.compile(r"(num_batches_tracked|position_ids|masked_spec_embed|mask_token)$|(^|\.)pooler\.dense\.")
# The heads with which encoders are pretrained.
_PRETRAINING = re.compile(
    r"^(cls|lm_head|pred_layer|vocab_(transform|layer_norm|projector)|(lm|mask|discriminator|generator)_predictions"
    r"|predictions|sop_classifier|quantizer|project_(q|hid))\."
)


def load(name: str, options: LoadOptions, weights: Weights | None = None) -> TorchModel:
    """Load a transformers model from a hub id or a folder. Any `weights` are loaded in place of its own."""
    task = task_in(options)
    with journal.quiet():
        transformers = import_extra("transformers", "transformers", "A Hugging Face model")
        try:
            sentence = sentence_config(name, task)
            source = str(Path(name, sentence.subfolder)) if sentence and Path(name).is_dir() else name
            arguments = options.get("arch_args") or {}
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False, **arguments)
            _refuse_own_code(config, name)
            kind = _class_of(transformers, config, name, task, pools=bool(sentence and sentence.steps))
            is_cut = kind is transformers.AutoModel and bool(config.architectures)
            if weights is not None and kind is transformers.AutoModel:
                # AutoModel loads only from a folder or the hub.
                kind = transformers.MODEL_MAPPING[type(config)]
            given = {} if weights is None else {"state_dict": dict(weights)}
            module, report = kind.from_pretrained(
                None if given else source, config=config, dtype="float32", output_loading_info=True, **given
            )
        except OvdeployError:
            raise
        except Exception as error:
            _require_libraries(error, name)
            raise InputError(f"transformers cannot load {name}: {gist(error)}.") from error
        _check_weights(module, report, name, is_cut=is_cut)
        return described(transformers, module, name, processors_in=source, sentence=sentence, task=task)


def task_in(options: LoadOptions) -> str:
    """Return the task that the user named in `options`, in lower case, or "" if none was named."""
    return str(options.get("task") or "").strip().lower()


def sentence_config(name: str, task: str) -> SentenceConfig | None:
    """Return the sentence-transformers settings saved with the model in the folder or hub repository `name`.

    Return None if it has none, or if `task` is "other", which asks for the model's raw outputs. Raise InputError for a
    SetFit classifier, unless `task` asks for its encoder.
    """
    if task == Task.name:
        return None
    config = SentenceConfig.read(name, functools.partial(_located, name))
    if config and task != Embedding.name and (head := next((f for f in _SETFIT_FILES if holds(name, f)), None)):
        raise InputError(
            f"{name} is a SetFit classifier (it has {head}), and a bundle cannot hold its head, which is a pickle. "
            "Export the encoder with --task embedding, and give its vectors to the head yourself."
        )
    return config


def _refuse_own_code(config: Any, name: str) -> None:
    """Raise InputError if the config names the model's own code, in whose place transformers would run its own."""
    own = [code for auto, code in (getattr(config, "auto_map", None) or {}).items() if auto.startswith("AutoModel")]
    if own:
        raise InputError(
            f"The auto_map of {name} names its own code ({own[0]}), which ovdeploy never runs, and which may answer "
            f"otherwise than transformers' {config.model_type}. Load the model yourself and pass the module, or name "
            "it with --arch. If the two are the same, remove auto_map from a copy of its config.json."
        )


def _class_of(transformers: Any, config: Any, name: str, task: str, *, pools: bool) -> Any:
    """Return the transformers class to load the model with: usually the one that its config names.

    If the model `pools` its tokens into one vector, or `task` is embedding, it is the encoder without its head. Raise
    InputError for an unknown class, and for a generative model unless `task` is "other".
    """
    named = (config.architectures or ["AutoModel"])[0]
    kind = getattr(transformers, named, None)
    if pools or (task == Embedding.name and re.search("For[A-Z]|LMHead", named) and not config.is_encoder_decoder):
        # The encoder alone, without the head that it was trained with.
        return kind if kind and named.endswith("Model") and "LMHead" not in named else transformers.AutoModel
    if not (isinstance(kind, type) and hasattr(kind, "from_pretrained")):
        raise InputError(f"transformers has no class {named}; name your code with --arch.")
    is_generative = named != "AutoModel" and kind.can_generate() and not named.endswith("ForCTC")  # type: ignore[attr-defined]
    if is_generative and named != WHISPER and task != Task.name:
        raise InputError(
            f"{name} is a generative model ({named}), which writes its answer a token at a time, and ovdeploy does "
            "that only for Whisper. Export it with optimum-intel (optimum-cli export openvino), and run it with "
            "OpenVINO GenAI or OpenVINO Model Server. For one forward pass and its raw outputs, pass --task other."
        )
    return kind


def _check_weights(module: Any, report: Mapping[str, Any], name: str, *, is_cut: bool) -> None:
    """Raise InputError if transformers' loading `report` shows weights that are missing or left unused.

    `is_cut` says that the module is an encoder taken from a larger model, whose head is meant to be left over.
    """
    refuse_additions(sorted(report["unexpected_keys"]))
    # wav2vec2 has this only to mask frames in training, and is often saved without it.
    missing = sorted(key for key in report["missing_keys"] if not key.endswith("masked_spec_embed"))
    for key in set(report["missing_keys"]) - set(missing):
        module.get_parameter(key).data.zero_()
    if missing and all(key.startswith("pooler.") for key in missing) and module.base_model is module:
        # An encoder that was saved without its pooler.
        module.pooler = None
        missing = []
    if missing:
        raise InputError(
            f"The weights of {name} lack {first_few(missing, 3)}, which {type(module).__name__} would fill with "
            "random numbers."
        )
    unused = sorted(key for key in report["unexpected_keys"] if not (_HARMLESS.search(key) or _PRETRAINING.match(key)))
    if is_cut:
        parts = tuple(f"{part}." for part, _ in module.named_children())
        unused = [key for key in unused if key.removeprefix(f"{module.base_model_prefix}.").startswith(parts)]
    if unused:
        raise InputError(
            f"{type(module).__name__} has no place for the weights {first_few(unused, 3)} of {name}, so it would not "
            "be the model that was trained. Name your own class with --arch. If they are not needed, load the model "
            "in transformers and save it again."
        )


def described(
    transformers: Any,
    module: Any,
    name: str,
    *,
    processors_in: str,
    sentence: SentenceConfig | None = None,
    task: str = "",
) -> TorchModel:
    """Return a loaded transformers module with its metadata, and with what a checkpoint needs to build it again.

    An embedding model also gets its pooling attached. `processors_in` is the folder or hub id with the tokenizer or
    image processor.
    """
    module.config.use_cache = False
    module.name_or_path = processors_in
    architecture = type(module).__name__ if Path(name).is_dir() else f"hf:{name}"
    if has_two_towers(module) and task != Task.name and sentence is None:
        locate = functools.partial(_located, processors_in)
        return split_into_towers(transformers, module, architecture, processors_in, locate)
    metadata = metadata_of(transformers, processors_in, module, has_text_settings=sentence is not None)
    rebuilding: dict[str, Any] = {
        CONFIG: json.loads(module.config.to_json_string()) | {"architectures": [type(module).__name__]}
    }
    if getattr(module, "pooler", ...) is None:
        rebuilding[_NO_POOLER] = True
    if sentence:
        tokenizer = functools.partial(
            transformers.AutoTokenizer.from_pretrained, processors_in, trust_remote_code=False
        )
        metadata = sentence.with_text_settings(metadata, position_count(module), tokenizer)
    if sentence and sentence.steps:
        rebuilding[_HEAD] = sentence.attach_to(module, metadata)
        metadata = dataclasses.replace(metadata, similarity=sentence.similarity)
    elif mode := _assumed_pooling(module, metadata, task):
        journal.assume(f"the embedding is {_POOLED[mode]}, since the model does not say how it pools")
        rebuilding[_HEAD] = [{"type": "Pooling", "modes": [mode]}]
        attach(module, rebuilding[_HEAD])
    is_cross_encoder = _scores_sequences(module) and (sentence or cross_encoders.is_marked(module.config))
    if _HEAD in rebuilding:
        metadata = dataclasses.replace(metadata, task=Embedding.name)
    elif is_cross_encoder:
        settings = sentence.whole if sentence else {}
        if task != Task.name and (activation := cross_encoders.activation_of(module.config, settings)):
            rebuilding[cross_encoders.ACTIVATION] = activation
            cross_encoders.attach_activation(module, activation)
        if module.config.num_labels == 1:
            metadata = dataclasses.replace(metadata, task=Reranking.name, labels=None)
    elif _scores_sequences(module) and module.config.num_labels == 1 and not module.config.problem_type and not task:
        journal.note("If the model's one score ranks passages, export it with --task reranking")
    return TorchModel(module, architecture, metadata, arguments=rebuilding)


def _assumed_pooling(module: Any, metadata: ModelMetadata, task: str) -> str | None:
    """Return how to pool the tokens of an embedding model that does not say: "cls", "mean" or "lasttoken".

    Return None if the model is not for embedding, or gives one vector already.
    """
    if (task or metadata.task) != Embedding.name or module.base_model is not module or is_projected(module):
        return None
    if module.main_input_name == "pixel_values":
        return "cls" if getattr(module, "pooler", ...) is None else None
    # As sentence-transformers reads such a model. In a causal one, only the last token has seen the whole text.
    named = (module.config.architectures or [""])[0]
    return "lasttoken" if named.endswith("ForCausalLM") and getattr(module.config, "is_causal", True) else "mean"


def _scores_sequences(module: Any) -> bool:
    return type(module).__name__.endswith("ForSequenceClassification")


def holds(name: str, file: str) -> bool:
    """Return whether the hub repository or the folder `name` has `file`."""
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
    """Build a transformers model from the config that a checkpoint stored, without weights and without the hub."""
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
            if cross_encoders.ACTIVATION in arguments:
                cross_encoders.attach_activation(module, arguments[cross_encoders.ACTIVATION])
        except Exception as error:
            _require_libraries(error, name)
            raise InputError(f"transformers cannot build {name}: {gist(error)}. Name it with --arch.") from error
    module.config.use_cache = False
    return TorchModel(module, name, arguments=arguments)


def _require_libraries(error: Exception, name: str) -> None:
    if isinstance(error, ImportError) and "timm" in str(error):
        import_extra("timm", "timm", f"The backbone of {name}")
    refuse_missing_package(error, name)


def _without_implementations(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if not key.startswith("_") and "implementation" not in key}
