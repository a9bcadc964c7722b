"""Reads the files that sentence-transformers saves beside a transformers model. That library is never imported."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from ovdeploy import journal
from ovdeploy.checkpoints.chat_templates import Chat
from ovdeploy.checkpoints.metadata import ModelMetadata
from ovdeploy.checkpoints.reading import read_content
from ovdeploy.checkpoints.sentence_head import AFTER_POOLING, POOLING_MODES, Step, attach
from ovdeploy.checkpoints.sentence_settings import WHOLE_MODEL, encoder_settings, module_settings, require_followed
from ovdeploy.data.text_files import read_text
from ovdeploy.errors import InputError, choose, gist
from ovdeploy.modalities.text import TOKENIZER_FILE, TextPreprocessing
from ovdeploy.tasks.embedding import COSINE, DISTANCES, DOT

# From a path inside the model's folder or hub repository to the file, if there is one.
Locate = Callable[[str], Path | None]
_FIRST_MODULES = ("Transformer", "Pooling")
_WHOLE_FILE = "config_sentence_transformers.json"
# Early releases named the encoder's file after its family. The first that exists counts.
_ENCODER_FILES = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)


@dataclass(frozen=True)
class SentenceConfig:
    """The settings that sentence-transformers saved with a model: its encoder's, and those of the modules after it."""

    locate: Locate
    # The folder of the transformers model, inside the whole.
    subfolder: str
    encoder: Mapping[str, Any]
    whole: Mapping[str, Any]
    # The modules after the encoder, each with its `type` and `path`. A cross-encoder has none.
    steps: tuple[Step, ...]

    @classmethod
    def read(cls, name: str, locate: Locate) -> SentenceConfig | None:
        """Read the sentence-transformers files of the model `name`, or return None if it has none.

        `locate` finds one of the model's files by its relative path. Raise InputError if the model has a module or a
        setting that a bundle cannot reproduce.
        """
        listed = _json(locate, "modules.json")
        if not listed:
            return None
        modules = [(module["type"], module["path"]) for module in listed]
        (_, subfolder), *later = modules
        whole = _json(locate, _WHOLE_FILE)
        for place, (kind, _) in enumerate(modules):
            allowed = {_FIRST_MODULES[place]} if place < len(_FIRST_MODULES) else AFTER_POOLING.keys() - {"Truncate"}
            if not kind.startswith("sentence_transformers.") or kind.rpartition(".")[2] not in allowed:
                raise InputError(
                    f"Module {place} of {name} is {kind}, which ovdeploy cannot put in a graph there. It takes a "
                    "Transformer, then Pooling, then any of Dense, LayerNorm, Dropout and Normalize. For the "
                    "encoder's raw outputs alone, pass --task other."
                )
        require_followed(whole, WHOLE_MODEL, name, _WHOLE_FILE)
        if not later and whole.get("model_type") != "CrossEncoder":
            raise InputError(
                f"{name} has no Pooling module, so it does not give a single vector for each text. Add one."
            )
        steps = tuple(_step(name, kind, path, _json(locate, f"{path}/config.json")) for kind, path in later)
        encoder = {}
        for file in _ENCODER_FILES:
            if encoder := _json(locate, Path(subfolder, file).as_posix()):
                require_followed(encoder, encoder_settings(is_cross_encoder=not later), name, file)
                break
        return cls(locate=locate, subfolder=subfolder, encoder=encoder, whole=whole, steps=steps)

    @property
    def similarity(self) -> str | None:
        """Return the name of the measure by which the model's vectors are compared, or None for the cosine."""
        named = (self.whole.get("similarity_fn_name") or COSINE).removesuffix("_product")
        return None if named == COSINE else choose("similarity_fn_name", named, (COSINE, DOT, *DISTANCES))

    def with_text_settings(
        self, metadata: ModelMetadata, positions: int, load_tokenizer: Callable[[], Any]
    ) -> ModelMetadata:
        """Return the metadata with this config's length limit, prompts, lower-casing and chat template.

        `positions` is the most tokens that the encoder takes. `load_tokenizer` returns the model's own tokenizer.
        """
        text = metadata.preprocessing
        if not isinstance(text, TextPreprocessing):
            return metadata
        tokenizer = json.loads(metadata.files[TOKENIZER_FILE])
        if self.encoder.get("do_lower_case"):
            steps = [{"type": "Lowercase"}, *filter(None, [tokenizer["normalizer"]])]
            tokenizer["normalizer"] = {"type": "Sequence", "normalizers": steps}
        arguments = self.encoder.get("tokenizer_args") or self.encoder.get("processor_kwargs") or {}
        limit = (
            self._setting("processing_kwargs", "text").get("max_length")
            or arguments.get("model_max_length")
            or self.encoder.get("max_seq_length")
        )
        limit = _count(limit, "limits texts to {!r} tokens")
        default_prompt = self.whole.get("default_prompt_name")
        if default_prompt and default_prompt not in (self.whole.get("prompts") or {}):
            raise InputError(f"The model's default_prompt_name is {default_prompt!r}, which is none of its prompts.")
        text = dataclasses.replace(
            text,
            max_length=min(limit or text.max_length, positions),
            pad_side=arguments.get("padding_side") or text.pad_side,
            cut_side=arguments.get("truncation_side") or text.cut_side,
            prompts=self.whole["prompts"] if any((self.whole.get("prompts") or {}).values()) else None,
            default_prompt=default_prompt,
        )
        if message := self._setting("modality_config", "message"):
            journal.note("Texts go through the model's chat template")
            chat = Chat(
                load_tokenizer(),
                roles=("user",) if self.steps else ("query", "document"),
                is_structured=message.get("format") == "structured",
                arguments=self._setting("processing_kwargs", "chat_template"),
            )
            text = chat.applied_to(text)
            # The template writes all the special tokens.
            tokenizer["post_processor"] = None
        files = {TOKENIZER_FILE: json.dumps(tokenizer, ensure_ascii=False).encode()}
        return dataclasses.replace(metadata, preprocessing=text, files=files)

    def _setting(self, group: str, name: str) -> Mapping[str, Any]:
        """Return one table from a group of the encoder's settings, or an empty one."""
        return (self.encoder.get(group) or {}).get(name) or {}

    def attach_to(self, encoder: Any, metadata: ModelMetadata) -> list[Step]:
        """Add the pooling and later modules to `encoder`, with their weights. Return the steps that rebuild them."""
        pooling, *later = self.steps
        # The library pools a prompt that stands in a chat template, whatever this setting says.
        if not pooling.get("include_prompt", True) and not self._setting("modality_config", "message"):
            pooling = {**pooling, "prompts": _prompt_tokens(metadata)}
        size = _count(self.whole.get("truncate_dim"), "cuts vectors to {!r} dimensions")
        steps = [pooling, *later]
        if size:
            steps.append({"type": "Truncate", "size": size})
        for step, module in zip(steps, attach(encoder, steps), strict=True):
            if module.state_dict():
                module.load_state_dict(self._weights(step["path"]))
        return steps

    def _weights(self, folder: str) -> Any:
        if file := self.locate(f"{folder}/model.safetensors"):
            return load_file(file)
        if file := self.locate(f"{folder}/pytorch_model.bin"):
            return read_content(file)
        raise InputError(f"The weights of the module {folder} are missing.")


def _count(value: Any, what: str) -> int | None:
    """Return a setting that is a count, if it is set. `what` says what it does, with a place for the value."""
    if value is not None and not (isinstance(value, int | float) and value >= 1 and value % 1 == 0):
        raise InputError(f"The model's config {what.format(value)}. Write a whole number there.")
    return None if value is None else int(value)


def _json(locate: Locate, path: str) -> Any:
    try:
        file = locate(path)
        return json.loads(read_text(file)) if file else {}
    except json.JSONDecodeError as error:
        raise InputError(f"The model's {path} is not JSON: {gist(error)}.") from error


def _step(name: str, kind: str, path: str, config: dict[str, Any]) -> Step:
    kind = kind.rpartition(".")[2]
    require_followed(config, module_settings(kind), name, f"{path}/config.json")
    step = {**config, "type": kind, "path": path}
    if step["type"] != "Pooling":
        return step
    if not config:
        raise InputError(f"The model lacks {path}/config.json, which says how it pools.")
    modes = config.get("pooling_mode") or [mode for mode, key in POOLING_MODES.items() if config.get(key)] or "mean"
    return step | {"modes": [modes] if isinstance(modes, str) else modes}


def _prompt_tokens(metadata: ModelMetadata) -> list[tuple[list[int], int]]:
    """Return a pair for each of the model's prompts: the token ids that it begins with, and its length in tokens.

    `Pooling` uses them to find a prompt in the input and leave it out. A space at a prompt's end may join the next
    word, so the ids do not include it.
    """
    from tokenizers import Tokenizer

    prompts = getattr(metadata.preprocessing, "prompts", None) or {}
    tokenizer = Tokenizer.from_str(metadata.files[TOKENIZER_FILE].decode())
    tokenizer.no_padding()

    def ids(prompt: str) -> list[int]:
        tokens = tokenizer.encode(prompt)
        return list(tokens.ids[:-1] if tokens.special_tokens_mask[-1] else tokens.ids)

    return [(ids(prompt.rstrip()), len(ids(prompt))) for prompt in prompts.values() if prompt.strip()]
