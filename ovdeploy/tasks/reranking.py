"""Reranking: one score for a query and a passage, which orders the query's passages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ovdeploy.modalities.image_graph import Axes
from ovdeploy.signature import Array, Tensors, TensorSpec
from ovdeploy.symbolic import Symbols
from ovdeploy.tasks import ranking
from ovdeploy.tasks.abilities import DecodesInGraph, Ranks, ReportsChanges
from ovdeploy.tasks.array_ops import NUMPY
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import Answer, AnswerPairs, Changes
from ovdeploy.tasks.graph_decoding import Decoded, relevance_score
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.output_error import OutputError
from ovdeploy.tasks.outputs import first_output
from ovdeploy.tasks.prediction import Prediction
from ovdeploy.tasks.reporting import PLAIN_NUMBERS, changes_in_words
from ovdeploy.tasks.samples import Judgements, Sample, Similarity
from ovdeploy.tasks.scores import relevance_scores

# A pair that stands alone is ordered against so many others.
_RIVALS = 32


class Reranking(Task, Ranks, ReportsChanges, DecodesInGraph):
    """Scores how relevant a passage is to a query."""

    name = "reranking"
    needs = "a first output with one score for each pair of texts, or two classes: irrelevant and relevant"
    label_type = Judgements
    takes_pairs = True
    decodes_first_output = True
    metrics: ClassVar = {
        "ndcg": lambda task: ranking.ndcg(task.scores),
        "mrr": lambda task: ranking.mrr(task.scores),
        "recall": lambda task: ranking.recall(task.scores),
        "spearman": lambda task: ranking.spearman(task.scores),
    }

    @classmethod
    def accepts(cls, outputs: Sequence[TensorSpec]) -> bool:
        return outputs[0].dtype.startswith("float") and outputs[0].shape[1:] in ((), (1,), (2,))

    def relevance(self, outputs: Tensors) -> Array:
        scores = first_output(outputs)
        if scores.ndim == 2:
            scores = relevance_scores(NUMPY, scores, are_probabilities=self.manifest.probabilities)
        return scores.reshape(-1)

    def scores(self, outputs: Tensors, _: Sample) -> Array:
        """Return a copy of the relevance of each of a sample's passages."""
        return self.relevance(outputs).copy()

    def decode(self, outputs: Tensors, context: Any, **options: Any) -> Prediction:
        score = self.relevance(outputs)[:1].copy()
        return Prediction(("relevance",), (float(score[0]),), (0,), values=score)

    def decode_in_graph(self, outputs: Symbols, axes: Axes | None) -> Decoded | None:
        return relevance_score(self.manifest, outputs)

    def default_metric(self, targets: Sequence[Any]) -> str:
        if isinstance(targets[0], Similarity | Judgements):
            return "spearman" if isinstance(targets[0], Similarity) else "ndcg"
        return "agreement"

    def agreement_metric(self) -> Metric:
        """Return the share of pairs of passages that keep their order, each weighted by the gap in its float scores.

        Of a query's passages, only the pairs count that hold one of the float model's top ten.
        """

        def record(outputs: Tensors, sample: Sample) -> Array:
            return np.stack([sample.target, self.relevance(outputs)]).astype(np.float64)

        return Metric("agreement", record, _order_kept, imitate=self.scores, is_gradual=True)

    def distance(self, reference: Sequence[Tensors], outputs: Sequence[Tensors]) -> float:
        sides = ([{"": self.relevance(one)} for one in side] for side in (reference, outputs))
        return OutputError([TensorSpec("", (None,), "float32", 0)]).between(*sides)[""]

    def answer(self, outputs: Tensors, sample: Sample, metric: Metric) -> Answer:
        scores = self.relevance(outputs)
        if len(scores) == 1:
            return Answer(sample.name, scores.copy())
        top = int(ranking.best_first(scores, 1)[0])
        judged = sample.target
        if not isinstance(judged, Judgements):
            return Answer(sample.name, np.array([f"passage {top + 1} first"]))
        best = max(judged.grades, key=judged.grades.__getitem__)
        return Answer(sample.name, np.array([f"passage {n + 1} first" for n in (top, best)]), judged.grades.get(top, 0))

    def changes(self, pairs: AnswerPairs) -> Changes:
        orders = [pair for pair in pairs if pair[0].values.dtype.kind == "U"]
        return changes_in_words(orders) if orders else PLAIN_NUMBERS.changes(pairs)


def _order_kept(records: Sequence[Array]) -> float:
    """Return the weighted share of pairs that keep their order, from rows of float scores and new scores."""
    gaps = []
    for record in (record for record in records if record.shape[1] > 1):
        ordered = record[:, np.argsort(-record[0], kind="stable")]
        gaps += [ordered[:, [place]] - ordered[:, place + 1 :] for place in range(min(ranking.TOP, record.shape[1]))]
    if alone := [record for record in records if record.shape[1] == 1]:
        scores = np.hstack(alone)
        gaps += [scores - np.roll(scores, step, 1) for step in range(1, _RIVALS + 1)]
    before, after = np.hstack(gaps)
    total = np.abs(before).sum()
    return float(np.abs(before) @ (np.sign(before) == np.sign(after)) / total) if total else 1.0
