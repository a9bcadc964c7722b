"""Takes an image and text model of transformers, such as CLIP or SigLIP, apart into its two towers."""

from __future__ import annotations

import dataclasses
import json
import re
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ovdeploy.checkpoints.hugging_face_metadata import with_images
from ovdeploy.checkpoints.metadata import ModelMetadata
from ovdeploy.checkpoints.model import TorchModel
from ovdeploy.errors import InputError, gist
from ovdeploy.modalities.text import TOKEN_FIELDS, TOKENIZER_FILE, TextPreprocessing
from ovdeploy.tasks.embedding import Embedding
from ovdeploy.tasks.image_and_text import IMAGE_VECTOR, TEXT_VECTOR, ImageAndText
from ovdeploy.tasks.model_facts import Matching

# Gives the path of one of the model's files, or None if it has no such file.
Locate = Callable[[str], Path | None]
# Two lengths, so that the traced call has padding.
_EXAMPLE_TEXTS = ["a cat", "a photo of two dogs that play on a beach"]
# How far the vectors, of length one, may be from the whole model's.
_TOLERANCE = 1e-4
_FOR_RAW_OUTPUTS = "To export one forward pass of the whole model, pass --task other and an example of its inputs."


class _Tower(torch.nn.Module):
    """Holds the parts of a whole model under their own names, except those whose names begin as the other tower's."""

    def __init__(self, whole: Any, features: Callable[..., Any], other: tuple[str, ...]) -> None:
        super().__init__()
        self._features = features
        for name, part in whole.named_children():
            if not name.startswith(other):
                self.add_module(name, part)
        self.eval()

    def _vectors(self, **inputs: Any) -> torch.Tensor:
        vectors: torch.Tensor = self._features(**inputs).pooler_output
        return torch.nn.functional.normalize(vectors, dim=-1)


class ImageTower(_Tower):
    """Gives each image's vector, at a length of one."""

    def __init__(self, whole: Any) -> None:
        super().__init__(whole, whole.get_image_features, ("text",))

    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        return {IMAGE_VECTOR: self._vectors(pixel_values=pixel_values)}


class TextTower(_Tower):
    """Gives each text's vector, at a length of one."""

    def __init__(self, whole: Any) -> None:
        super().__init__(whole, whole.get_text_features, ("vision", "visual"))

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        token_type_ids: torch.Tensor | None = None,
    ) -> dict[str, torch.Tensor]:
        given = {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": token_type_ids}
        return {TEXT_VECTOR: self._vectors(**{name: tensor for name, tensor in given.items() if tensor is not None})}


def has_two_towers(module: Any) -> bool:
    """Return whether a transformers model embeds images and texts apart, and compares them by a scaled cosine."""
    return all(hasattr(module, name) for name in ("get_image_features", "get_text_features", "logit_scale"))


def split_into_towers(transformers: Any, whole: Any, architecture: str, source: str, locate: Locate) -> TorchModel:
    """Return the model's image tower, with its text tower among its `towers`.

    `source` is the folder or hub id with the tokenizer and the image processor. Raise InputError if the towers and
    their `Matching` do not give the whole model's answers.
    """
    whole.requires_grad_(False)
    bias = getattr(whole, "logit_bias", None)
    matching = Matching(scale=float(whole.logit_scale.exp()), bias=None if bias is None else float(bias))
    image_tower = ImageTower(whole)
    text_tower = TextTower(whole)
    try:
        with torch.no_grad():
            tokenizer = _tokenizer(transformers, source, locate)
            texts = _text_metadata(tokenizer, text_tower, whole.config.text_config.max_position_embeddings)
            _require_same_answers(whole, image_tower, text_tower, texts, matching)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{architecture} cannot be run as an image tower and a text tower: {gist(error)}. {_FOR_RAW_OUTPUTS}"
        ) from error
    images = with_images(ModelMetadata(guessed=False, task=ImageAndText.name), transformers, source, whole)
    text = TorchModel(text_tower, architecture, texts)
    metadata = dataclasses.replace(images, matching=matching)
    return TorchModel(image_tower, architecture, metadata, towers={TextPreprocessing.kind: text})


def _text_metadata(tokenizer: Any, tower: TextTower, positions: int) -> ModelMetadata:
    """Return how the text tower's inputs are made.

    A tower whose vectors change with the padding, as SigLIP's do, was trained on texts that are padded to its limit, so
    it takes only that length.
    """
    limit = min(tokenizer.model_max_length, positions)

    def tokens(texts: list[str], padding: str) -> dict[str, torch.Tensor]:
        encoded = tokenizer(texts, padding=padding, truncation=True, max_length=limit, return_tensors="pt")
        return {name: encoded[name] for name in TOKEN_FIELDS if name in encoded}

    bare, padded = (tower(**tokens(_EXAMPLE_TEXTS[:1], padding))[TEXT_VECTOR] for padding in ("longest", "max_length"))
    has_free_length = torch.allclose(bare, padded, atol=_TOLERANCE)
    example = tokens(_EXAMPLE_TEXTS, "longest" if has_free_length else "max_length")
    return ModelMetadata(
        preprocessing=TextPreprocessing(
            int(limit), tokenizer.pad_token_id, tokenizer.padding_side, cut_side=tokenizer.truncation_side
        ),
        guessed=False,
        task=Embedding.name,
        files={TOKENIZER_FILE: tokenizer.backend_tokenizer.to_str().encode()},
        example=example,
        example_is_made_up=True,
        free_axes=dict.fromkeys(range(len(example)), (1,)) if has_free_length else {},
    )


def _require_same_answers(
    whole: Any, image_tower: ImageTower, text_tower: TextTower, texts: ModelMetadata, matching: Matching
) -> None:
    """Raise ValueError unless the towers' vectors give the whole model's logits for a random image and two texts."""
    side = whole.config.vision_config.image_size
    pixels = torch.from_numpy(np.random.default_rng(0).standard_normal((1, 3, side, side), np.float32))
    wanted = whole(pixel_values=pixels, **texts.example).logits_per_image.numpy()
    cosines = image_tower(pixels)[IMAGE_VECTOR] @ text_tower(**texts.example)[TEXT_VECTOR].T
    if not np.allclose(matching.logits(cosines.numpy()), wanted, atol=_TOLERANCE * matching.scale):
        raise ValueError("its logits are not the scaled cosines of its towers' vectors")


def _tokenizer(transformers: Any, source: str, locate: Locate) -> Any:
    """Return the model's tokenizer, in a form that the tokenizers library can run by itself."""
    settings = locate("tokenizer_config.json")
    stored = json.loads(settings.read_bytes()) if settings else {}
    if stored.get("tokenizer_class") == "SiglipTokenizer":
        return _siglip_tokenizer(transformers, stored, locate)
    # For SigLIP's config, AutoTokenizer has no class unless sentencepiece is installed.
    named = getattr(transformers, str(stored.get("tokenizer_class")), None)
    kind: Any = named if isinstance(named, type) else transformers.AutoTokenizer
    tokenizer = kind.from_pretrained(source, trust_remote_code=False)
    # From a folder without a vocabulary, transformers makes a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids) or not hasattr(tokenizer, "backend_tokenizer"):
        raise _no_tokenizer(source)
    return tokenizer


def _siglip_tokenizer(transformers: Any, stored: dict[str, Any], locate: Locate) -> Any:
    """Return a tokenizer that gives the tokens of SiglipTokenizer, whose `stored` settings these are.

    That class runs in Python and needs sentencepiece. Before it cuts a text into pieces, it takes out capitals and
    punctuation, some of which the tokenizer.json on the hub leaves in.
    """
    import tokenizers
    from tokenizers import normalizers

    # A special token is stored as its text, or as a dict with its text.
    special = {"eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    for name in special.keys() & stored.keys():
        special[name] = stored[name] if isinstance(stored[name], str) else stored[name]["content"]
    if pieces := locate("spiece.model"):
        backend = _from_sentencepiece(pieces, special["eos_token"])
    elif converted := locate(TOKENIZER_FILE):
        backend = tokenizers.Tokenizer.from_file(str(converted))
    else:
        raise _no_tokenizer("the model")
    # Python lowers a sigma at the end of a word to its final form.
    lowering = [normalizers.Replace(tokenizers.Regex(r"(?<=\p{L})\x{3a3}(?!\p{L})"), "\u03c2"), normalizers.Lowercase()]
    steps = [
        *(lowering if stored.get("do_lower_case", True) else []),
        normalizers.Replace(tokenizers.Regex(f"[{re.escape(string.punctuation)}]"), ""),
        normalizers.Replace(tokenizers.Regex(r"\s+"), " "),
        *([backend.normalizer] if backend.normalizer else []),
        normalizers.Replace(tokenizers.Regex(" {2,}"), " "),
        normalizers.Strip(),
    ]
    backend.normalizer = normalizers.Sequence(steps)
    kept = {name: stored[name] for name in ("model_input_names", "model_max_length") if name in stored}
    usual = {"model_input_names": ["input_ids", "attention_mask"], "model_max_length": 64}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special, **usual | kept)


def _from_sentencepiece(file: Path, end: str) -> Any:
    """Return a tokenizer with the pieces of a SentencePiece unigram model, which closes each text with `end`."""
    import tokenizers
    from transformers.convert_slow_tokenizer import import_protobuf

    stored = import_protobuf().ModelProto.FromString(file.read_bytes())
    pieces = [(piece.piece, piece.score) for piece in stored.pieces]
    trainer = stored.trainer_spec
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, trainer.unk_id, trainer.byte_fallback))
    if table := stored.normalizer_spec.precompiled_charsmap:
        backend.normalizer = tokenizers.normalizers.Precompiled(table)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"$A {end}", pair=f"$A {end} $B {end}", special_tokens=[(end, backend.token_to_id(end))]
    )
    return backend


def _no_tokenizer(name: str) -> InputError:
    return InputError(
        f"The text tower needs a tokenizer, and {name} comes without a usable one. Save the processor that it was "
        "trained with beside it, with save_pretrained."
    )
