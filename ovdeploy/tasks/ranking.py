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
TOP = 10
# A query whose best passages score within about one logit of the others has little order to lose.
_LEAST_GAIN = 1.0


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
    return _of_order("ndcg", scoring, TOP, lambda found, best: _gain(found) / _gain(best[:TOP]))


def top_order(relevance: Callable[[Tensors], Array], *, are_probabilities: bool) -> Metric:
    """Return the label-free metric of how well the float model's top ten passages keep their order.

    It is nDCG at 10, in which a passage's grade is how far its float logit lies above that of the eleventh.
    """

    def grades(outputs: Tensors, _: Sample) -> Array:
        logits = as_logits(relevance(outputs), are_probabilities=are_probabilities)
        return np.asarray((logits - logits[best_first(logits, TOP + 1)[-1]]).clip(0))

    def record(outputs: Tensors, sample: Sample) -> float:
        best, found = (_gain(sample.target[best_first(order, TOP)]) for order in (sample.target, relevance(outputs)))
        return 1 - (best - found) / max(best, _LEAST_GAIN)

    return Metric("the order of the top ten", record, imitate=grades, is_gradual=True)


def as_logits(scores: Array, *, are_probabilities: bool) -> Array:
    """Return scores of relevance as finite logits."""
    scores = np.nan_to_num(scores.astype(np.float64), posinf=1e30, neginf=-1e30)
    if not are_probabilities:
        return scores
    shares = scores.clip(1e-30, 1 - 1e-8)
    return np.asarray(np.log(shares / (1 - shares)))


def mrr(scoring: Scoring) -> Metric:
    """Return the metric that is the reciprocal rank of the first relevant passage among the top 10."""
    return _of_order("mrr", scoring, TOP, lambda found, _: 1 / (int((found > 0).argmax()) + 1) if found.any() else 0.0)


def recall(scoring: Scoring, top: int = TOP) -> Metric:
    """Return the metric that is the share of the relevant passages that are among the `top` best."""
    name = "recall" if top == TOP else f"recall{top}"
    return _of_order(name, scoring, top, lambda found, best: np.count_nonzero(found) / len(best))


def any_found(scoring: Scoring, top: int) -> Metric:
    """Return recall as image and text models report it: the share of samples with an own caption in the `top` best."""
    name = "recall" if top == TOP else f"recall{top}"

    def scores(outputs: Tensors, sample: Sample) -> Array:
        found = scoring(outputs, sample)
        if len(found) <= top:
            raise InputError(
                f"Recall at {top} is always 100% among {len(found)} texts. Give more, or use another metric."
            )
        return found

    return _of_order(name, scores, top, lambda found, _: float(found.any()))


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


def _gain(grades: Array) -> float:
    """Return the discounted cumulative gain of passages with these grades, in this order."""
    return float((grades / np.log2(np.arange(len(grades)) + 2)).sum())


def _ranks(values: Array) -> Array:
    """Return each value's rank, from 1 for the smallest. Tied values share their mean rank."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - (counts - 1) / 2)[codes])
