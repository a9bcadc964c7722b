"""Turns an image or a text into a model's inputs, as its bundle prescribes."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.bundle.preprocessing import TOKENIZER_FILE, ImagePreprocessing, TextPreprocessing
from ovdeploy.bundle.signature import Tensors
from ovdeploy.errors import InputError
from ovdeploy.imports import import_extra
from ovdeploy.runtime.images import Geometry, load_image, preprocess_image

TOKEN_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


@dataclass(frozen=True)
class Encoded:
    inputs: Tensors
    geometry: Geometry | None = None


class Encoder:
    def __init__(self, manifest: Manifest, tokenizer_json: str | None = None) -> None:
        self.manifest = manifest
        self._tokenizer_json = tokenizer_json

    @classmethod
    def of(cls, bundle: Bundle) -> Encoder:
        has_text = isinstance(bundle.manifest.preprocessing, TextPreprocessing)
        return cls(bundle.manifest, bundle.read_file(TOKENIZER_FILE).decode() if has_text else None)

    def __call__(self, item: Any, *, bgr: bool = False) -> Encoded:
        spec = self.require_preprocessing()
        if isinstance(spec, TextPreprocessing):
            return Encoded(self._tokenize(item))
        tensor, geometry = preprocess_image(load_image(item, bgr=bgr), spec)
        target = self.manifest.signature.inputs[0]
        tensor = tensor[None] if len(target.shape) == 4 else tensor
        return Encoded({target.name: tensor.astype(target.dtype, copy=False)}, geometry)

    def require_preprocessing(self) -> ImagePreprocessing | TextPreprocessing:
        if self.manifest.preprocessing is None:
            inputs = ", ".join(map(str, self.manifest.signature.inputs))
            raise InputError(
                f"This model has no image or text preprocessing; it takes tensors ({inputs}). Call a Predictor "
                "with those, or export it as a bundle with --mean, --std and --resize."
            )
        return self.manifest.preprocessing

    def _tokenize(self, text: Any) -> Tensors:
        is_pair = isinstance(text, tuple) and len(text) == 2
        parts = text if is_pair else (text,)
        if not all(isinstance(part, str) for part in parts):
            raise InputError(f"This model takes a text or a pair of texts, not {type(text).__name__}.")
        try:
            "".join(parts).encode()
        except UnicodeEncodeError as error:
            around = error.object[max(error.start - 20, 0) : error.end + 20]
            raise InputError(
                f"The text {around!a} is not valid Unicode: a character is cut in half, or in another encoding."
            ) from None
        tokens = self._tokenizer.encode(*parts)
        return {
            spec.name: np.array([getattr(tokens, TOKEN_FIELDS[spec.name])], spec.dtype)
            for spec in self.manifest.signature.inputs
        }

    @functools.cached_property
    def _tokenizer(self) -> Any:
        spec = self.manifest.preprocessing
        assert isinstance(spec, TextPreprocessing)
        tokenizer = import_extra("tokenizers", "text", "A text model").Tokenizer.from_str(self._tokenizer_json)
        fixed_length = self.manifest.signature.inputs[0].shape[1]
        tokenizer.enable_truncation(fixed_length or spec.max_length)
        tokenizer.no_padding()
        if fixed_length:
            tokenizer.enable_padding(direction=spec.pad_side, pad_id=spec.pad_id, length=fixed_length)
        return tokenizer
