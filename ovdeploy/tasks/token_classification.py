"""Token classification: a tag for each token, read as whole entities with their places in the text."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from ovdeploy.errors import InputError, first_few
from ovdeploy.modalities.base import stitched
from ovdeploy.modalities.text import UNSPACED, TokenWindows
from ovdeploy.signature import Array, Tensors
from ovdeploy.tasks.abilities import ChecksParts, Decides, ExplainsOutputs, ReportsChanges
from ovdeploy.tasks.changes import Answer, AnswerPairs, Changes
from ovdeploy.tasks.class_metrics import tally
from ovdeploy.tasks.decisions import Decisions
from ovdeploy.tasks.metrics import Check, Metric
from ovdeploy.tasks.outputs import first_output, softmax
from ovdeploy.tasks.prediction import Prediction
from ovdeploy.tasks.reporting import changes_in_words
from ovdeploy.tasks.samples import Entities, Sample
from ovdeploy.tasks.sequence_labelling import SequenceLabelling
from ovdeploy.tasks.tags import chunks

# A token of WordPiece that goes on with a word, whose tag is that of its first token.
_REST_OF_WORD = re.compile(r"##[A-Za-z0-9]+")


class TokenClassification(SequenceLabelling, Decides, ChecksParts, ReportsChanges, ExplainsOutputs):
    """Finds the entities in a text, each with its type and its place."""

    name = "token-classification"
    needs = "a first output with a score for each token and tag"
    output_meaning = "Take each token's best tag, and join the tokens of an entity by the tokenizer's offsets."
    label_type = Entities
    reads_in_windows = True
    metrics: ClassVar = {"f1": lambda task: task.f1("f1")}

    @property
    def tags(self) -> tuple[str, ...]:
        """The name of each class, such as B-PER. A model without names raises InputError."""
        if not self.manifest.labels:
            raise InputError(
                "The model's tags have no names. Export it with --labels and a file of O, B-PER and so on."
            )
        return self.manifest.labels

    @functools.cached_property
    def types(self) -> list[str]:
        """The types of entity that the tags stand for, in alphabetical order."""
        return sorted({kind for tag in self.tags for kind, _, _ in chunks([tag])})

    def decode(self, outputs: Tensors, context: Any, *, threshold: float | None = None, **options: Any) -> Prediction:
        least = threshold or 0.0
        found = [entity for entity in self._entities(outputs, context) if entity[1] >= least]
        labels, scores, indices, spans = zip(*found, strict=True) if found else [()] * 4
        return Prediction(labels, scores, indices, spans=spans)

    def decisions(self) -> Decisions | None:
        kinds = tuple(next((kind for kind, _, _ in chunks([tag])), tag) for tag in self.tags)
        return Decisions(kinds, is_for_each_token=True, reads_token=lambda token: not _REST_OF_WORD.fullmatch(token))

    def found(self, outputs: Tensors, sample: Sample) -> Entities:
        """Return the entities that the model finds in a sample. If its label divides the text into words, those are
        used.
        """
        words = getattr(sample.target, "words", None)
        entities = self._entities(outputs, sample.context, words)
        return Entities(tuple((kind, *span) for kind, _, _, span in entities), words)

    def default_metric(self, targets: Sequence[Any]) -> str:
        return "f1"

    def f1(self, name: str, **more: Any) -> Metric:
        """Return the metric that is the F1 over all entities, as in seqeval. `more` goes to `Metric`.

        An entity counts as right only if its type, its start and its end all match.
        """

        def step(records: Sequence[tuple[Entities, Entities]]) -> float:
            return 1 / max(sum(len(wanted.spans) for wanted, _ in records), 1)

        return Metric(name, self._wanted_and_found, _f1, step=step, **more)

    def checks(self, metric: Metric, targets: Sequence[Any]) -> tuple[Check, ...]:
        if metric.name not in self.metrics:
            return ()
        return self._by_type(), Check.of_baseline(lambda _, __, record: record, _mismatch)

    def agreement_metric(self) -> Metric:
        """Return the F1 of the entities against those that the float model finds."""
        return self.f1("agreement", imitate=self.found, checks=(self._by_type(),))

    def answer(self, outputs: Tensors, sample: Sample, metric: Metric) -> Answer:
        found = self.found(outputs, sample)
        text = sample.context.text
        sides = [found, sample.target] if isinstance(sample.target, Entities) else [found]
        told = ["; ".join(f"{text[start:end]} ({kind})" for kind, start, end in side.spans) for side in sides]
        return Answer(sample.name, np.array(told), _f1([(sides[-1], found)]))

    def changes(self, pairs: AnswerPairs) -> Changes:
        return changes_in_words(pairs)

    def _wanted_and_found(self, outputs: Tensors, sample: Sample) -> tuple[Entities, Entities]:
        if not isinstance(sample.target, Entities):
            raise InputError(f"The label of {sample.name} holds no entities. {self.label_type.advice}")
        # Without the words, which would be most of a record.
        return Entities(sample.target.spans), Entities(self.found(outputs, sample).spans)

    def _by_type(self) -> Check:
        """Return the check of each entity type's F1."""

        def record(_: Tensors, __: Sample, sides: tuple[Entities, Entities]) -> Array:
            wanted, given = (set(side.spans) for side in sides)
            kinds = ([kind for kind, *_ in spans] for spans in (wanted & given, wanted, given))
            return tally(*(np.array([own.count(kind) for kind in self.types]) for own in kinds))

        return Check(lambda index: f"type {self.types[index]!r}", "F1", record, class_count=len(self.types))

    def _entities(
        self, outputs: Tensors, tokens: Any, words: Sequence[tuple[int, int]] | None = None
    ) -> Iterator[tuple[str, float, int, tuple[int, int]]]:
        """Yield each entity's type, score, first class and span. A word takes the tag of its first token."""
        if not isinstance(tokens, TokenWindows):
            raise InputError("Entities are found in texts, and this is a tensor. Give texts, or name another --task.")
        if not len(tokens.offsets):
            return
        scores = stitched(tokens.own(first_output(outputs)), tokens.starts)
        words = _words_of(tokens) if words is None else words
        # The first token that ends inside the word. The tokenizer may have dropped the word.
        starts, ends = np.array(words, np.int64).reshape(-1, 2).T
        firsts = np.searchsorted(np.maximum.accumulate(tokens.offsets[:, 1]), starts, "right").clip(max=len(scores) - 1)
        shares = scores[firsts] if self.manifest.probabilities else softmax(scores[firsts])
        classes = shares.argmax(1).tolist()
        has_token = (tokens.offsets[firsts, 0] < ends) & (tokens.offsets[firsts, 1] > starts)
        tags = self.tags
        best = shares.max(1)
        for kind, first, last in chunks(
            tags[index] if own else "O" for index, own in zip(classes, has_token.tolist(), strict=True)
        ):
            score = float(best[first:last].mean() if last - first > 1 else best[first])
            yield kind, score, classes[first], (words[first][0], words[last - 1][1])


def _words_of(tokens: TokenWindows) -> list[tuple[int, int]]:
    """Return the span of each word in a text, by joining the tokens that split one. Punctuation stands apart."""

    def is_inside(part: str) -> bool:
        """Return whether these characters can lie within one word, which may hold joiners and soft hyphens."""
        if part.isascii():
            return part.isalnum() or not part
        is_letters = all(unicodedata.category(c)[0] in "LMN" or c in "\u200c\u200d\u00ad" for c in part)
        return is_letters and not UNSPACED.search(part)

    words: list[tuple[int, int]] = []
    for start, end in tokens.spans():
        if start == end:
            continue
        # Several tokens may share one character, as the bytes of an emoji do.
        if words and (start < words[-1][1] or is_inside(tokens.text[words[-1][1] - 1 : start + 1])):
            words[-1] = words[-1][0], max(end, words[-1][1])
        else:
            words.append((start, end))
    return words


def _f1(records: Sequence[tuple[Entities, Entities]]) -> float:
    hits = sum(len(set(wanted.spans) & set(given.spans)) for wanted, given in records)
    total = sum(len(wanted.spans) + len(given.spans) for wanted, given in records)
    return 2 * hits / total if total else 1.0


def _mismatch(records: Sequence[tuple[Entities, Entities]]) -> str | None:
    """Return a message if the labels hold no entity, and otherwise None. Each record is (true, found) entities.

    Raise InputError if the model finds entities in the right places, but gives most of them another type.
    """
    if not any(wanted.spans for wanted, _ in records):
        return f"The {len(records):,} samples hold no entity, so they cannot show that any is lost."
    pairs = [
        (said, meant)
        for wanted, given in records
        for said, *place in given.spans
        for meant, *other in wanted.spans
        if place == other
    ]
    wrong = Counter(pair for pair in pairs if pair[0] != pair[1])
    if wrong.total() < max(len(pairs) / 2, 10):
        return None
    told = first_few((f"{said!r} for {meant!r}" for (said, meant), _ in wrong.most_common()), 3)
    raise InputError(
        f"The model finds the entities, but gives most of them another type: {told}. Name the data's tags as the model "
        "does, or export it with --labels in the order that it was trained with."
    )
