"""Speech to text with a model that writes tokens, as Whisper does. Its flow gives the tokens and their segments."""

from __future__ import annotations

import difflib
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.signature import Array, Tensors, TensorSpec
from ovdeploy.tasks.abilities import FindsItsOutputs
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.prediction import Prediction, Segment
from ovdeploy.tasks.speech_to_text import SpeechToText
from ovdeploy.tasks.spoken_text import normalised
from ovdeploy.tasks.transcription_rules import (
    HEARD_LANGUAGE,
    PROBABILITIES,
    SEGMENT_ENDS,
    SEGMENT_TIMES,
    TOKENS,
    TranscriptionRules,
)

# A segment with so many tokens that only repeat the phrase before them is a loop, of a phrase up to half as long.
_LOOP_TOKENS = 100
# A shorter stretch of repeated tokens, such as "very, very", is no part of a loop.
_LEAST_REPEATED = 8


class Transcription(SpeechToText, FindsItsOutputs):
    """Writes down what is said in a recording, with its language and the times of its segments."""

    name = "transcription"
    needs = "a Whisper model from transformers"

    @classmethod
    def accepts(cls, outputs: Sequence[TensorSpec]) -> bool:
        return {TOKENS, SEGMENT_TIMES} <= {spec.name for spec in outputs}

    @property
    def rules(self) -> TranscriptionRules:
        """The model's special tokens, languages and vocabulary."""
        if self.manifest.transcription is None:
            raise InputError(f"--task {self.name} needs {self.needs}.")
        return self.manifest.transcription

    def transcript(self, outputs: Tensors, context: Any) -> str:
        segments = np.split(outputs[TOKENS], outputs[SEGMENT_ENDS][:-1])
        return self._written(np.concatenate([_without_loop(tokens) for tokens in segments]))

    def unscored_metric(self, metric: Metric) -> None:
        """Return None. The other outputs follow from the tokens, and cannot be compared where those differ."""

    def as_compared(self, text: str) -> str:
        return normalised(text)

    def _written(self, tokens: Array) -> str:
        """Return the text of some tokens, without the special ones and the spaces around it."""
        pieces = _pieces_of(self.rules.vocabulary)
        spelled = "".join(pieces[token] for token in tokens.tolist() if token < len(pieces))
        return spelled.translate(_BYTES).encode("latin-1").decode("utf-8", "replace").strip()

    def decode(self, outputs: Tensors, context: Any, **options: Any) -> Prediction:
        tokens = outputs[TOKENS]
        segments = []
        bounds = itertools.pairwise([0, *outputs[SEGMENT_ENDS].tolist()])
        for (first, stop), (start, end) in zip(bounds, outputs[SEGMENT_TIMES].tolist(), strict=True):
            if text := self._written(_without_loop(tokens[first:stop])):
                of_text = outputs[PROBABILITIES][first:stop][tokens[first:stop] < self.rules.end]
                segments.append(Segment(round(start, 2), round(end, 2), text, float(np.exp(np.log(of_text).mean()))))
        language = int(outputs[HEARD_LANGUAGE][0])
        return Prediction(
            (),
            (),
            (),
            text=self.transcript(outputs, context),
            segments=tuple(segments),
            language=self.rules.languages[language] if language >= 0 else None,
        )

    def distance(self, reference: Sequence[Tensors], outputs: Sequence[Tensors]) -> float:
        """Return the mean squared change in the probability of the tokens that either model wrote.

        A token that only one of them wrote has a probability of 0 in the other, so an unsure one counts for little.
        """
        squares = 0.0
        count = 0
        for pair in zip(reference, outputs, strict=True):
            texts = [one[TOKENS][one[TOKENS] < self.rules.end].tolist() for one in pair]
            before, after = (one[PROBABILITIES][one[TOKENS] < self.rules.end] for one in pair)
            blocks = difflib.SequenceMatcher(None, texts[0], texts[1], autojunk=False).get_matching_blocks()
            shared = sum(float(before[a : a + size] @ after[b : b + size]) for a, b, size in blocks)
            # A loop must not outweigh all the other samples.
            squares += min(float(before @ before + after @ after) - 2 * shared, 2.0 * max(len(before), 1))
            count += len(before)
        return max(squares, 0.0) / max(count, 1)


def _without_loop(tokens: Array) -> Array:
    """Return a segment's tokens with a phrase only once, where the model was caught in repeating it.

    A loop need not be perfect, or last to the end: a token may differ now and then, and the phrase may change.
    """
    periods = range(1, _LOOP_TOKENS // 2)
    if len(tokens) > _LOOP_TOKENS and any(_repeats(tokens, period).sum() >= _LOOP_TOKENS for period in periods):
        for period in periods:
            tokens = tokens[~_repeats(tokens, period)]
    return tokens


def _repeats(tokens: Array, period: int) -> Array:
    """Return a mask of the stretches that say the `period` tokens before them again."""
    mask = np.zeros(len(tokens), bool)
    edges = np.flatnonzero(np.diff(tokens[period:] == tokens[:-period], prepend=False, append=False)) + period
    for first, stop in edges.reshape(-1, 2).tolist():
        if stop - first >= max(period, _LEAST_REPEATED):
            # Only whole phrases go, so that what follows still fits.
            mask[first : stop if stop == len(tokens) else stop - (stop - first) % period] = True
    return mask


@functools.lru_cache(maxsize=4)
def _pieces_of(vocabulary: str) -> list[str]:
    return vocabulary.split(" ")


def _bytes_by_character() -> dict[int, int]:
    """Return the byte for each character that GPT-2's vocabulary has in the place of an unprintable one."""
    unprintable = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
    return {256 + index: byte for index, byte in enumerate(unprintable)}


_BYTES = _bytes_by_character()
