"""Encodes a whole recording for a model that transcribes it, together with what the caller asks of the transcript."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovdeploy.errors import InputError, nearest
from ovdeploy.modalities.audio import AudioPreprocessing, LengthCheck
from ovdeploy.modalities.base import Encoded, ItemEncoder
from ovdeploy.signature import Array, Tensors

# The model's inputs: the sound, the index of its language, and whether even a short clip is to be cut into segments.
WAVEFORM = "waveform"
LANGUAGE = "language"
TIMESTAMPS = "timestamps"
# The index that asks the model to detect the language.
DETECT = -1
# The seconds of a made-up clip.
_USUAL_SECONDS = 5


@dataclass(frozen=True)
class RecordingPreprocessing(AudioPreprocessing):
    """The modality of a model that takes a recording of any length in one call, with its language."""

    kind: str = "recording"
    # The codes of the model's languages, such as "en".
    languages: tuple[str, ...] = ()
    # The language of a recording for which the caller names none. None detects it.
    default_language: str | None = None

    def __str__(self) -> str:
        language = f"in '{self.default_language}'" if self.default_language else "with its language detected"
        return f"{super().__str__()}, {language}"

    def encode(
        self,
        item: Any,
        encoder: ItemEncoder,
        *,
        check_length: LengthCheck | None = None,
        language: str | None = None,
        timestamps: bool = False,
        **options: Any,
    ) -> Encoded:
        """Return the model's inputs for a recording. The context is its length in seconds."""
        index = self.language_index(language)
        wave = self._waveform(item, math.inf, check_length)
        inputs = {
            WAVEFORM: wave.astype(np.float32, copy=False)[None],
            LANGUAGE: np.array([index], np.int32),
            TIMESTAMPS: np.array([timestamps], np.int32),
        }
        return Encoded(inputs, len(wave) / self.sample_rate)

    def language_index(self, language: str | None) -> int:
        """Return the model's index for a code such as "en" or "en-US". Raise InputError if it lacks that language."""
        language = language or self.default_language
        if language is None:
            return DETECT
        code = str(language).strip().lower().replace("_", "-").partition("-")[0]
        if code not in self.languages:
            raise InputError(
                f"The model knows no language '{language}'.{nearest(code, self.languages)} "
                f"Give one of its codes: {', '.join(sorted(self.languages))}."
            )
        return self.languages.index(code)

    def features(self, inputs: Tensors) -> Array:
        return inputs[WAVEFORM].ravel()

    def made_up_sample(self, encoder: ItemEncoder) -> tuple[str, Tensors]:
        noise = np.random.default_rng(0).uniform(-0.5, 0.5, _USUAL_SECONDS * self.sample_rate)
        return "a made-up clip", encoder(noise).inputs
