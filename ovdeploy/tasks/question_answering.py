"""Extractive question answering: two outputs score each token of the context as the answer's start and end."""

from __future__ import annotations

import math
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.modalities.text import UNSPACED, TokenWindows
from ovdeploy.signature import Array, Tensors, TensorSpec
from ovdeploy.tasks.abilities import ChoosesAmongScores, ExplainsOutputs, FindsItsOutputs, ReportsChanges
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import Answer, AnswerPairs, Changes
from ovdeploy.tasks.judging import agreement_of
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.prediction import Prediction
from ovdeploy.tasks.reporting import changes_in_words
from ovdeploy.tasks.samples import Answers, Sample

_NAMES = ("start_logits", "end_logits")
# In tokens.
_LONGEST_ANSWER = 30
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class QuestionAnswering(Task, ChoosesAmongScores, FindsItsOutputs, ReportsChanges, ExplainsOutputs):
    """Finds the span of a context that answers a question."""

    name = "question-answering"
    needs = "two outputs that score each token, as the answer's start and as its end"
    output_meaning = (
        "The answer is the span of the context's tokens with the highest start score plus end score; the tokenizer's "
        "offsets give its text."
    )
    label_type = Answers
    reads_in_windows = True
    takes_pairs = True
    metrics: ClassVar = {
        "f1": lambda task: task.best_match("f1", _word_f1),
        "exact-match": lambda task: task.best_match("exact-match", list.__eq__),
    }

    @classmethod
    def accepts(cls, outputs: Sequence[TensorSpec]) -> bool:
        return len(outputs) > 1 and all(len(s.shape) == 2 and s.dtype.startswith("float") for s in outputs[:2])

    @property
    def answer_outputs(self) -> list[str]:
        names = [spec.name for spec in self.outputs]
        return list(_NAMES) if set(_NAMES) <= set(names) else names[:2]

    def competing_outputs(self) -> list[str]:
        return self.answer_outputs

    @property
    def decoded_outputs(self) -> list[str]:
        return self.answer_outputs

    def decode(
        self, outputs: Tensors, context: Any, *, top_k: int = 5, threshold: float | None = None, **_: Any
    ) -> Prediction:
        """Return the `top_k` best answer spans, or none if the model scores "no answer" highest.

        With `threshold`, return instead those of them whose score reaches it. A score is the probability of the span's
        start times that of its end.
        """
        spans, declines = self._spans(outputs, context, top_k)
        if threshold is None:
            threshold = math.inf if declines else 0.0
        spans = {span: score for span, score in spans.items() if score >= threshold}
        texts = tuple(context.text[start:end] for start, end in spans)
        return Prediction(
            texts, tuple(spans.values()), tuple(range(len(texts))), spans=tuple(spans), text=texts[0] if texts else ""
        )

    def said(self, outputs: Tensors, sample: Sample) -> str:
        """Return the model's best answer to a sample, or an empty text where it declines."""
        return self.decode(outputs, sample.context, top_k=1).text or ""

    def default_metric(self, targets: Sequence[Any]) -> str:
        return "f1"

    def best_match(self, name: str, match: Callable[[list[str], list[str]], float], **more: Any) -> Metric:
        """Return a metric that scores the model's answer against the closest of the right answers, as SQuAD does.

        `match` is called with both answers' words, in lower case and without punctuation or articles. `more` goes to
        `Metric`.
        """

        def record(outputs: Tensors, sample: Sample) -> float:
            if not isinstance(sample.target, Answers):
                raise InputError(f"The label of {sample.name} holds no answer. {self.label_type.advice}")
            return _best(match, self.said(outputs, sample), sample.target)

        return Metric(name, record, **more)

    def agreement_metric(self) -> Metric:
        """Return the F1 of each answer's words against those of the float model's answer."""

        def imitate(outputs: Tensors, sample: Sample) -> Answers:
            return Answers((self.said(outputs, sample),))

        return self.best_match("agreement", _word_f1, imitate=imitate)

    def unscored_metric(self, metric: Metric) -> Metric | None:
        return agreement_of(self, [spec for spec in self.outputs if spec.name not in self.answer_outputs])

    def answer(self, outputs: Tensors, sample: Sample, metric: Metric) -> Answer:
        said = self.said(outputs, sample)
        right = sample.target
        if not isinstance(right, Answers):
            return Answer(sample.name, np.array([said]))
        return Answer(sample.name, np.array([said, *(right.texts[:1] or [""])]), _best(_word_f1, said, right))

    def changes(self, pairs: AnswerPairs) -> Changes:
        return changes_in_words(pairs)

    def _spans(self, outputs: Tensors, tokens: Any, count: int) -> tuple[dict[tuple[int, int], float], bool]:
        """Return the `count` best answers' places and scores, and whether the model would rather give no answer."""
        if not isinstance(tokens, TokenWindows):
            raise InputError("Answers are found in texts, and this is a tensor. Give texts, or name another --task.")
        if not tokens.size:
            return {}, True
        sides = [_finite(outputs[name]) for name in self.answer_outputs]
        starts, ends = map(tokens.own, sides)
        # "No answer" is the first token's score, in the window that is surest of having one.
        null = np.stack([side[:, tokens.padding] for side in sides])
        null = null[:, null.sum(0).argmin()]
        total = sum(_log_total(side, own, tokens) for side, own in zip((starts, ends), null, strict=True))
        reach = np.full((len(ends), ends.shape[1] + _LONGEST_ANSWER - 1), -np.inf)
        reach[:, : ends.shape[1]] = ends
        scores = starts[..., None] + np.lib.stride_tricks.sliding_window_view(reach, _LONGEST_ANSWER, 1)
        found: dict[tuple[int, int], float] = {}
        # Windows overlap and tokens may be blank, so more are looked at than are wanted.
        looked_at = min(4 * count + 16, scores.size)
        best = np.argpartition(-scores, looked_at - 1, None)[:looked_at]
        best = best[np.argsort(-scores.flat[best], kind="stable")]
        places = (axis.tolist() for axis in np.unravel_index(best, scores.shape))
        for score, window, start, length in zip(scores.flat[best].tolist(), *places, strict=True):
            if len(found) == count or score == -math.inf:
                break
            first = tokens.starts[window] + start
            span = tokens.span(first, first + length)
            if span[0] < span[1]:
                found.setdefault(span, min(float(np.exp(score - total)), 1.0))
        return found, bool(null.sum() > scores.max())


def _finite(logits: Array) -> Array:
    """Return the logits in float64, with zero for NaN and the largest numbers for infinity."""
    wide = logits.astype(np.float64)
    return wide if np.isfinite(wide).all() else np.nan_to_num(wide)


def _log_total(logits: Array, null: float, tokens: TokenWindows) -> float:
    """Return the log of a softmax's denominator over the whole context, with each token's best score in any window."""
    best = np.full(len(tokens.offsets), -np.inf)
    for row, start in zip(logits, tokens.starts, strict=True):
        best[start : start + len(row)] = np.maximum(best[start : start + len(row)], row)
    return float(np.logaddexp(np.logaddexp.reduce(best), null))


def _best(match: Callable[[list[str], list[str]], float], said: str, right: Answers) -> float:
    """Return how well an answer matches the closest of the right ones."""
    return max(float(match(_words(said), _words(text))) for text in right.texts or ("",))


def _words(text: str) -> list[str]:
    """Split a text into lower-case words, without punctuation and articles.

    In a script without spaces, each character counts as a word, as in MLQA's scoring.
    """
    if UNSPACED.search(text):
        text = "".join(character for character in text if not unicodedata.category(character).startswith("P"))
        text = UNSPACED.sub(r" \g<0> ", text)
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _word_f1(said: list[str], right: list[str]) -> float:
    return 2 * (Counter(said) & Counter(right)).total() / (len(said) + len(right)) if said or right else 1.0
