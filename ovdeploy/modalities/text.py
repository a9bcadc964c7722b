"""Texts and pairs of texts, tokenized with the bundle's tokenizer.json."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.imports import import_extra
from ovdeploy.modalities.base import Encoded, Encoder, Modality, pad_and_stack
from ovdeploy.signature import Array, Tensors

TOKENIZER_FILE = "tokenizer.json"
TOKEN_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


@dataclass(frozen=True)
class TextPreprocessing(Modality):
    max_length: int
    pad_id: int = 0
    pad_side: str = "right"
    kind: str = "text"

    columns = ("text", "sentence", "review", "content", "comment", "tweet", "message", "body")
    column_pairs = (
        ("sentence1", "sentence2"),
        ("premise", "hypothesis"),
        ("question1", "question2"),
        ("question", "sentence"),
    )
    files = (TOKENIZER_FILE,)
    # About nine in ten of the tokens and their pairs are the same.
    copy_distance = 0.3

    def __str__(self) -> str:
        return f"the bundle's tokenizer, at most {self.max_length} tokens"

    def encode(self, item: Any, encoder: Encoder, **options: Any) -> Encoded:
        parts = item if isinstance(item, tuple) and len(item) == 2 else (item,)
        if not all(isinstance(part, str) for part in parts):
            raise InputError(f"This model takes a text or a pair of texts, not {type(item).__name__}.")
        try:
            "".join(parts).encode()
        except UnicodeEncodeError as error:
            around = error.object[max(error.start - 20, 0) : error.end + 20]
            raise InputError(
                f"The text {around!a} is not valid Unicode: a character is cut in half, or in another encoding."
            ) from None
        tokens = encoder.resources.encode(*parts)
        return Encoded({s.name: np.array([getattr(tokens, TOKEN_FIELDS[s.name])], s.dtype) for s in encoder.inputs})

    def collate(self, items: Sequence[Tensors]) -> Tensors:
        fills, before = {name: self.pad_id if name == "input_ids" else 0 for name in items[0]}, self.pad_side == "left"
        return {name: pad_and_stack([item[name] for item in items], fills[name], before=before) for name in fills}

    def features(self, inputs: Tensors) -> Array:
        """The set of tokens and of neighbouring pairs, hashed to a vector of length one."""
        ids = next(iter(inputs.values())).ravel().astype(np.uint64)
        hashes = np.unique(np.concatenate([ids, (ids[:-1] + 1 << 32) + ids[1:]])) * np.uint64(0x9E3779B97F4A7C15)
        hashes = (hashes ^ hashes >> 32) * np.uint64(0x9E3779B97F4A7C15)
        vector = np.bincount((hashes >> 54).astype(np.int64), (hashes >> 53 & 1) * 2.0 - 1, 1024)
        return np.asarray(vector / max(float(np.linalg.norm(vector)), 1), np.float32)

    def load_resources(self, encoder: Encoder) -> Any:
        stored = encoder.files[TOKENIZER_FILE].decode()
        tokenizer = import_extra("tokenizers", "text", "A text model").Tokenizer.from_str(stored)
        fixed_length = encoder.inputs[0].shape[1]
        tokenizer.enable_truncation(fixed_length or self.max_length)
        tokenizer.no_padding()
        if fixed_length:
            tokenizer.enable_padding(direction=self.pad_side, pad_id=self.pad_id, length=fixed_length)
        return tokenizer
