"""Gives a Whisper model's decoder its tokens, and gets the scores of the next ones from its output layer."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ovdeploy.runtime.steps import Steps
from ovdeploy.signature import Array, Tensors
from ovdeploy.tasks.transcription_rules import TranscriptionRules

# The decoder reads `READ_TOKENS` and their `POSITIONS`, and gives `LOGITS`. Where its output layer is a graph of its
# own, it gives that `HIDDEN`.
READ_TOKENS = "read_tokens"
POSITIONS = "positions"
HIDDEN = "hidden"
LOGITS = "logits"

# The whole output layer reads its weights once for up to so many tokens.
_MOST_GUESSES = 8


class Decoder:
    """Runs a decoder on one window's tokens, and keeps its output for each.

    Attributes:
        most_guesses: How many tokens in a row may be chosen by `draft`, before `scores` checks them.
    """

    most_guesses = 0

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._outputs: list[Tensors] = []

    def read(self, token: int) -> None:
        """Give the decoder its next token."""
        position = np.array([[len(self._outputs)]], np.int32)
        self._outputs.append(self._steps({READ_TOKENS: np.array([[token]], np.int32), POSITIONS: position}))
        # Only the latest outputs are asked for, and logits are large.
        if len(self._outputs) > _MOST_GUESSES + 1:
            self._outputs[-_MOST_GUESSES - 2] = {}

    def scores(self, count: int = 1) -> Array:
        """Return a row of scores for what follows each of the last `count` tokens. The caller may change them."""
        return np.concatenate([outputs[LOGITS][0] for outputs in self._outputs[-count:]])

    def draft(self) -> Array:
        """Return scores for what follows the last token, which may be wrong but cost little."""
        raise NotImplementedError

    def take_back(self, count: int) -> None:
        """Forget the last `count` tokens, which were guessed wrongly, and guess less from now on."""
        del self._outputs[-count:]
        self._steps.take_back(count)
        self.most_guesses //= 2


class DraftingDecoder(Decoder):
    """A decoder with two output layers: the whole one, and a draft that knows only the common tokens and the special.

    Args:
        steps: The decoder without its output layer.
        output: The whole output layer.
        draft: The draft's.
        rules: The model's rules.
    """

    most_guesses = _MOST_GUESSES

    def __init__(
        self,
        steps: Steps,
        output: Callable[[Tensors], Tensors],
        draft: Callable[[Tensors], Tensors],
        rules: TranscriptionRules,
    ) -> None:
        super().__init__(steps)
        self._output = output
        self._draft = draft
        self._common = rules.draft_tokens
        self._rare = np.full(rules.end - rules.draft_tokens, -np.inf, np.float32)

    def scores(self, count: int = 1) -> Array:
        hidden = np.concatenate([outputs[HIDDEN] for outputs in self._outputs[-count:]], 1)
        return np.asarray(self._output({HIDDEN: hidden})[LOGITS][0])

    def draft(self) -> Array:
        scores = self._draft(self._outputs[-1])[LOGITS].reshape(-1)
        return np.concatenate([scores[: self._common], self._rare, scores[self._common :]])
