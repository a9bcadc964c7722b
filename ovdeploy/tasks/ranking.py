"""Metrics of how well a model ranks, such as nDCG and Spearman's correlation, which embedding and reranking share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.signature import Array, Tensors
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.samples import Judgements, Sample, Similarity

# One sample's score for each of its passages; or for its pair of texts, as an array of one.
Scoring = Callable[[Tensors, Sample], Array]
_TOP = 10


def spearman(scoring: Scoring) -> Metric:
    """Return the metric that is the rank correlation between the model's scores and the labelled similarities."""

    def record(outputs: Tensors, sample: Sample) -> tuple[float, float]:
        if not isinstance(sample.target, Similarity):
            raise InputError("spearman needs pairs of texts with a score each: a table with those three columns.")
        return float(scoring(outputs, sample)[0]), sample.target.score

    def value(records: Sequence[tuple[float, float]]) -> float:
        given, wanted = (ranks - ranks.mean() for ranks in map(_ranks, np.array(records).T))
        if not wanted.any():
            return math.nan
        return float(given @ wanted / math.sqrt((given @ given) * (wanted @ wanted))) if given.any() else 0.0

    return Metric("spearman", record, value, is_gradual=True)


def ndcg(scoring: Scoring) -> Metric:
    """Return the metric nDCG at 10, with each grade as its own gain, as trec_eval and BEIR have it."""

    def gain(grades: Array) -> float:
        return float((grades / np.log2(np.arange(len(grades)) + 2)).sum())

    return _of_order("ndcg", scoring, _TOP, lambda found, best: gain(found) / gain(best[:_TOP]))


def mrr(scoring: Scoring) -> Metric:
    """Return the metric that is the reciprocal rank of the first relevant passage among the top 10."""
    return _of_order("mrr", scoring, _TOP, lambda found, _: 1 / (int((found > 0).argmax()) + 1) if found.any() else 0.0)


def recall(scoring: Scoring, top: int = _TOP) -> Metric:
    """Return the metric that is the share of the relevant passages that are among the `top` best."""
    name = "recall" if top == _TOP else f"recall{top}"
    return _of_order(name, scoring, top, lambda found, best: np.count_nonzero(found) / len(best))


def best_first(scores: Array, top: int) -> Array:
    """Return the indices of the `top` highest scores, best first.

    Ties are broken by a fixed shuffle, since data often lists the relevant passages first.
    """
    scores = np.nan_to_num(scores, nan=-np.inf)
    near = np.flatnonzero(scores >= np.partition(scores, -top)[-top]) if len(scores) > top else np.arange(len(scores))
    return np.asarray(near[np.lexsort(((near + 1) * 0.618034 % 1, -scores[near]))][:top])


def _of_order(name: str, scoring: Scoring, top: int, measure: Callable[[Array, Array], float]) -> Metric:
    """Return a metric that scores the order in which the model puts a query's passages.

    `measure` gets the grades of the top passages in the model's order, and all grades above 0, best first.
    """

    def record(outputs: Tensors, sample: Sample) -> float:
        judged = sample.target
        if not isinstance(judged, Judgements):
            raise InputError(f"{name} needs queries with judged passages, such as a folder in BEIR's layout.")
        order = [place for place in best_first(scoring(outputs, sample), top + 1).tolist() if place != judged.skipped]
        found = np.array([max(judged.grades.get(place, 0), 0) for place in order[:top]], float)
        return float(measure(found, -np.sort([-grade for grade in judged.grades.values() if grade > 0])))

    return Metric(name, record)


def _ranks(values: Array) -> Array:
    """Return each value's rank, from 1 for the smallest. Tied values share their mean rank."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - (counts - 1) / 2)[codes])
