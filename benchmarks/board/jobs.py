"""How an application calls a Predictor for each task, and how its answers are scored.

The third set goes through the calls that an application makes, and not through ovdeploy's evaluation. So a fault that
the verdict cannot see, such as a shortcut that only `rerank` takes, shows in the drop.
"""

from __future__ import annotations

import math
import re
import statistics
import string
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ovdeploy import Prediction, Predictor
from ovdeploy.tasks import coco
from ovdeploy.tasks.boxes import Detections
from ovdeploy.tasks.samples import Objects

_JACKKNIFE_PARTS = 50


class Job:
    """A task as an application runs it. The defaults suit a classifier."""

    metric = "top-1"
    # A cascade's time depends on the item, so a mean needs many, however slow the model is.
    least_timed_items = 48
    # Whether `run(encode(item))` does all the model's work for an item.
    is_one_call = True

    def timed_items(self, items: list[Any]) -> list[Any]:
        """Return what `one` and `many` take, from the third set's items."""
        return items

    def one(self, predictor: Predictor, item: Any) -> None:
        """Answer one item."""
        predictor.predict(item)

    def many(self, predictor: Predictor, items: list[Any]) -> None:
        """Answer a list of items at once."""
        list(predictor.predict_many(items))

    def records(self, predictor: Predictor, items: list[Any], truths: list[Any]) -> list[Any]:
        """Return what the metric needs of each item's answer, as JSON data."""
        answers = predictor.predict_many(items)
        return [answer.indices[0] == truth for answer, truth in zip(answers, truths, strict=True)]

    def value(self, records: Sequence[Any]) -> float:
        """Return the metric, from 0 to 1."""
        return statistics.fmean(records)


class Entities(Job):
    """The truth is a tag for each word, and spaces part the words."""

    metric = "F1"

    def records(self, predictor: Predictor, items: list[Any], truths: list[Any]) -> list[Any]:
        from seqeval.metrics.sequence_labeling import get_entities

        records = []
        for text, answer, tags in zip(items, predictor.predict_many(items), truths, strict=True):
            found, wanted = set(get_entities(_word_tags(text, answer))), set(get_entities(tags))
            records.append((len(found & wanted), len(found), len(wanted)))
        return records

    def value(self, records: Sequence[Any]) -> float:
        hits, found, wanted = np.sum(records, axis=0)
        return float(2 * hits / (found + wanted))


class Answers(Job):
    metric = "F1"

    def records(self, predictor: Predictor, items: list[Any], truths: list[Any]) -> list[Any]:
        answers = predictor.predict_many(items)
        return [
            max(_word_f1(answer.text or "", text) for text in truth)
            for answer, truth in zip(answers, truths, strict=True)
        ]


class Embeddings(Job):
    metric = "Spearman"

    def timed_items(self, items: list[Any]) -> list[Any]:
        return [first for first, _ in items]

    def many(self, predictor: Predictor, items: list[Any]) -> None:
        predictor.embed(items)

    def records(self, predictor: Predictor, items: list[Any], truths: list[Any]) -> list[Any]:
        vectors = predictor.embed([text for pair in items for text in pair])
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        cosines = (vectors[::2] * vectors[1::2]).sum(axis=1)
        return list(zip(cosines.tolist(), truths, strict=True))

    def value(self, records: Sequence[Any]) -> float:
        from scipy.stats import spearmanr

        return float(spearmanr(np.array(records)).statistic)


class Reranking(Job):
    """An item is a query with all its passages, of which one is relevant."""

    metric = "nDCG@10"
    least_timed_items = 5
    is_one_call = False

    def one(self, predictor: Predictor, item: Any) -> None:
        predictor.rerank(*item)

    def records(self, predictor: Predictor, items: list[Any], truths: list[Any]) -> list[Any]:
        records = []
        for item, relevant in zip(items, truths, strict=True):
            scores = predictor.rerank(*item)
            # A tie counts against the relevant passage, so that equal scores earn nothing.
            rank = np.count_nonzero(~(scores < scores[relevant]))
            records.append(1 / math.log2(1 + rank) if rank <= 10 else 0.0)
        return records


class Detection(Job):
    metric = "mAP"

    def records(self, predictor: Predictor, items: list[Any], truths: list[Any]) -> list[Any]:
        records = []
        for answer, truth in zip(predictor.predict_many(items, threshold=0.01), truths, strict=True):
            boxes, classes = np.reshape(answer.boxes, (-1, 4)), np.array(answer.indices, int)
            found = Detections(boxes, np.array(answer.scores), classes, rows=np.arange(len(classes)))[:100]
            objects = np.reshape(truth, (-1, 5))
            wanted = Objects(boxes=objects[:, 1:], classes=objects[:, 0].astype(int))
            matches = coco.match(found, wanted, np.linspace(0.5, 0.95, 10))
            records.append([array.tolist() for array in vars(matches).values()])
        return records

    def value(self, records: Sequence[Any]) -> float:
        matches = [
            coco.Matches(np.array(classes), np.array(scores), np.reshape(outcomes, (-1, 10)), np.array(wanted))
            for classes, scores, outcomes, wanted in records
        ]
        return coco.mean_average_precision(matches)


def drop_and_error(
    value: Callable[[Sequence[Any]], float], before: Sequence[Any], after: Sequence[Any], groups: Sequence[Hashable]
) -> tuple[float, float]:
    """Return the drop in points, and its standard error by a jackknife that leaves out whole groups."""

    def drop_on(indices: Sequence[int]) -> float:
        return 100 * (value([before[n] for n in indices]) - value([after[n] for n in indices]))

    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    count = min(_JACKKNIFE_PARTS, len(numbers))
    parts = np.array([numbers[group] % count for group in groups])
    drops = [drop_on(np.flatnonzero(parts != part)) for part in range(count)]
    return drop_on(range(len(groups))), math.sqrt((count - 1) * np.var(drops))


def _word_tags(text: str, answer: Prediction) -> list[str]:
    """Return the tag at each word's first character, since CoNLL does not tag the parts of a word such as "U.N."."""
    tags = {}
    for kind, (start, end) in zip(answer.labels, answer.spans, strict=True):
        tags |= dict.fromkeys(range(start, end), f"I-{kind}") | {start: f"B-{kind}"}
    return [tags.get(word.start(), "O") for word in re.finditer(r"\S+", text)]


def _word_f1(answer: str, truth: str) -> float:
    """Return SQuAD's F1 of an answer's words, which ignores case, punctuation and articles."""

    def words_of(text: str) -> Counter[str]:
        plain = text.lower().translate(str.maketrans("", "", string.punctuation))
        return Counter(re.sub(r"\b(a|an|the)\b", " ", plain).split())

    given, wanted = words_of(answer), words_of(truth)
    shared = (given & wanted).total()
    return 2 * shared / (given.total() + wanted.total()) if shared else 0.0
