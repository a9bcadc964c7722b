"""Embedding: one vector for each text or image, which is compared to others by cosine or as the model says."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.modalities.image_graph import Axes
from ovdeploy.signature import Array, Tensors, TensorSpec
from ovdeploy.symbolic import Symbols
from ovdeploy.tasks import ranking
from ovdeploy.tasks.abilities import DecodesInGraph, Embeds, FindsItsOutputs, RecognisesOutputs, ReportsChanges
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import Answer, AnswerPairs, Changes, SampleChange
from ovdeploy.tasks.graph_decoding import Decoded, embedding_alone
from ovdeploy.tasks.judging import agreement_of
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.output_error import OutputError
from ovdeploy.tasks.prediction import Prediction
from ovdeploy.tasks.reporting import largest_changes
from ovdeploy.tasks.samples import Judgements, Sample, Similarity

EMBEDDING = "embedding"
# The usual names of an embedding, the likeliest first.
_NAMES = (EMBEDDING, "sentence_embedding", "image_embeds", "text_embeds")
# What an encoder gives on the way to its vector.
_ON_THE_WAY = ("last_hidden_state", "hidden_states", "token_embeddings", "pooler_output", "attentions")
COSINE = "cosine"
DOT = "dot"
# The other ways to compare vectors, with scipy's names for them.
DISTANCES = {"euclidean": "euclidean", "manhattan": "cityblock"}
# Neighbours are sought in pools of this size, so that the metric does not change with the amount of data.
_POOL = 512
_NEIGHBOURS = 5
_FLOAT_INDEX = "the search of an index that was built in float"


class Embedding(Task, RecognisesOutputs, Embeds, FindsItsOutputs, ReportsChanges, DecodesInGraph):
    """Gives each text or image a vector, which is near those of similar items."""

    name = "embedding"
    needs = "an output with one vector for each item (export a text encoder from its torch model, which adds pooling)"
    label_type = Similarity
    metrics: ClassVar = {
        "spearman": lambda task: ranking.spearman(task.similarities),
        "ndcg": lambda task: ranking.ndcg(task.similarities),
        "recall": lambda task: ranking.recall(task.similarities),
        "recall100": lambda task: ranking.recall(task.similarities, 100),
        "mrr": lambda task: ranking.mrr(task.similarities),
        **Task.metrics,
    }

    @classmethod
    def accepts(cls, outputs: Sequence[TensorSpec]) -> bool:
        return _vector_in(outputs) is not None

    @classmethod
    def recognises(cls, outputs: Sequence[TensorSpec]) -> bool:
        # Such a name on the first output, or beside class scores, may belong to a classifier.
        spec = _vector_in(outputs) if len(outputs[0].shape) == 3 else None
        return spec is not None and spec.name in _NAMES

    @functools.cached_property
    def embedding_output(self) -> TensorSpec:
        """The output that holds each item's vector."""
        spec = _vector_in(self.outputs)
        if spec is None:
            raise InputError(f"An embedding model needs {self.needs}.")
        return spec

    @property
    def compares_by_cosine(self) -> bool:
        return self.manifest.similarity in (None, COSINE)

    def embedding(self, outputs: Tensors) -> Array:
        return np.array(outputs[self.embedding_output.name][0], np.float32).ravel()

    def embedding_size(self) -> int | None:
        return self.embedding_output.shape[1]

    def compared_vector(self, outputs: Tensors) -> Array:
        """Return one sample's embedding, scaled to a length of one if vectors are compared by their cosine."""
        return self._as_compared(self.embedding(outputs))

    @property
    def decoded_outputs(self) -> list[str]:
        return [self.embedding_output.name]

    def decode(self, outputs: Tensors, context: Any, **options: Any) -> Prediction:
        return Prediction((), (), (), values=self.embedding(outputs))

    def similarities(self, outputs: Tensors, sample: Sample) -> Array:
        """Return how alike the sample's first text is to each document of its corpus, or else to its other texts."""
        vectors = self._as_compared(self._vectors(outputs))
        others = vectors[1:] if sample.corpus is None else sample.context
        return np.asarray(_likeness(others, vectors[:1], self.manifest.similarity)[:, 0])

    def decode_in_graph(self, outputs: Symbols, axes: Axes | None) -> Decoded | None:
        return embedding_alone(self.manifest, outputs, self.embedding_output.name)

    def default_metric(self, targets: Sequence[Any]) -> str:
        if isinstance(targets[0], Similarity | Judgements):
            return "spearman" if isinstance(targets[0], Similarity) else "ndcg"
        return "agreement" if np.size(targets[0]) == 1 else super().default_metric(targets)

    def agreement_metric(self) -> Metric:
        """Return the share of each item's 5 nearest neighbours under the float model that stay among its 10 nearest.

        The same 5 would be too strict: neighbours that are equally near swap places under any rounding.
        """
        arrivals = itertools.count()

        def reference(outputs: Tensors, _: Sample) -> tuple[int, Array]:
            return next(arrivals) // _POOL, self.compared_vector(outputs)

        def record(outputs: Tensors, sample: Sample) -> tuple[int, Array, Array]:
            return sample.target[0], sample.target[1], self.compared_vector(outputs)

        value = functools.partial(_neighbours_kept, similarity=self.manifest.similarity)
        return Metric("agreement", record, value, imitate=reference, is_gradual=True)

    def unscored_metric(self, metric: Metric) -> Metric | None:
        """Return a label-free metric that compares the outputs beside the embedding with the float model's, or None.

        An encoder's intermediate outputs, such as last_hidden_state, are left out.
        """
        others = [spec for spec in self.outputs if spec != self.embedding_output]
        return agreement_of(self, [spec for spec in others if not spec.name.startswith(_ON_THE_WAY)])

    def with_float_index(self, metric: Metric) -> Metric:
        if metric.name not in self.metrics.keys() - Task.metrics.keys():
            return self.with_neighbours_in_float_index(metric)
        name = self.embedding_output.name

        def reference(outputs: Tensors, sample: Sample) -> tuple[Array, Sample]:
            return outputs[name][1:].copy(), dataclasses.replace(sample, inputs={}, more=())

        def record(outputs: Tensors, sample: Sample) -> Any:
            # The float model's sample brings its label, and its vectors of any corpus.
            others, in_float = sample.target
            return metric.record({name: np.concatenate([outputs[name][:1], others])}, in_float)

        mixed = dataclasses.replace(metric, name=_FLOAT_INDEX, record=record, imitate=reference, checks=())
        return dataclasses.replace(metric, unscored=mixed)

    def with_neighbours_in_float_index(self, metric: Metric) -> Metric:
        """Return `metric` with a second one: how well new vectors find their neighbours among the float model's."""
        if metric.unscored and metric.unscored.name == _FLOAT_INDEX:
            return metric
        value = functools.partial(_neighbours_kept, similarity=self.manifest.similarity, in_float_index=True)
        mixed = dataclasses.replace(self.agreement_metric(), name=_FLOAT_INDEX, value=value)
        return dataclasses.replace(metric, unscored=dataclasses.replace(mixed, unscored=metric.unscored))

    def distance(self, reference: Sequence[Tensors], outputs: Sequence[Tensors]) -> float:
        spec = TensorSpec(EMBEDDING, (None, self._vectors(reference[0]).shape[1]), "float32", 0)
        sides = ([{EMBEDDING: self._as_compared(self._vectors(one))} for one in side] for side in (reference, outputs))
        return OutputError([spec], [EMBEDDING]).between(*sides)[EMBEDDING]

    def answer(self, outputs: Tensors, sample: Sample, metric: Metric) -> Answer:
        return Answer(sample.name, np.nan_to_num(_unit(self._vectors(outputs))))

    def changes(self, pairs: AnswerPairs) -> Changes:
        cosines = [(old.values * new.values).sum(1, np.float64).clip(max=1) for old, new in pairs]
        moved = [
            (-own.min(), SampleChange(old.sample, outcome=f"cosine to float {own.min():.4f}"))
            for (old, _), own in zip(pairs, cosines, strict=True)
            if own.min() < 1 - 5e-5
        ]
        every = np.concatenate(cosines)
        figures = {"cosine_to_float": float(every.mean()), "lowest_cosine_to_float": float(every.min())}
        return Changes(
            compared=len(pairs), changed=None, counted=None, classes=(), samples=largest_changes(moved), figures=figures
        )

    def _as_compared(self, vectors: Array) -> Array:
        """Return the vectors as they are compared: with a length of one for the cosine, and otherwise unchanged."""
        return _unit(vectors) if self.compares_by_cosine else vectors

    def _vectors(self, outputs: Tensors) -> Array:
        """Return a sample's vectors, with a row for each of its calls."""
        values = outputs[self.embedding_output.name]
        return values.reshape(len(values), -1)


def _vector_in(outputs: Sequence[TensorSpec]) -> TensorSpec | None:
    """Return the output that most likely holds an embedding, if any has that shape."""
    vectors = [
        spec
        for spec in outputs
        if spec.dtype.startswith("float") and len(spec.shape) > 1 and spec.shape[1] != 1 and set(spec.shape[2:]) <= {1}
    ]
    # A text encoder's pooler was trained for something else. An image encoder has a fixed number of tokens.
    if len(outputs[0].shape) == 3 and outputs[0].shape[1] is None:
        vectors = [spec for spec in vectors if spec.name != "pooler_output"]
    return min(vectors, key=lambda spec: (*_NAMES, spec.name).index(spec.name), default=None)


def _unit(vectors: Array) -> Array:
    """Scale each vector to a length of one."""
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12), np.float32)


def _likeness(rows: Array, columns: Array, similarity: str | None) -> Array:
    """Return how alike each of `rows` is to each of `columns`. For the cosine, they have a length of one already."""
    if similarity not in DISTANCES:
        return np.asarray(rows @ columns.T)
    from scipy.spatial.distance import cdist

    return np.asarray(-cdist(rows, columns, DISTANCES[similarity]))


def _neighbours_kept(
    records: Sequence[tuple[int, Array, Array]], similarity: str | None = None, *, in_float_index: bool = False
) -> float:
    """Return the mean share of each item's nearest neighbours under the float model that stay near under the new one.

    Each record is an item's pool number, float vector and new vector. Neighbours are sought only within a pool:
    among the new vectors, or with `in_float_index` among the float ones.
    """
    pools = defaultdict(list)
    for pool, *vectors in records:
        pools[pool].append(vectors)
    # A few left over have no neighbours to speak of.
    most = max(map(len, pools.values()))
    kept = [_kept(np.array(pool), similarity, in_float_index) for pool in pools.values() if 10 * len(pool) >= most]
    return float(np.concatenate(kept).mean())


def _kept(pool: Array, similarity: str | None, in_float_index: bool) -> Array:
    """Return, for each item, the share of its nearest neighbours under the float model that stay near.

    `pool` has the shape [items, 2, size], with each item's float vector and its new vector.
    """
    if np.array_equal(pool[:, 0], pool[:, 1]) or len(pool) < 3:
        return np.ones(len(pool))
    count = min(max(len(pool) // 10, 1), _NEIGHBOURS)
    old, new = pool.swapaxes(0, 1)
    before = _likeness(old, old, similarity)
    after = _likeness(new, old if in_float_index else new, similarity)
    for side in (before, after):
        np.fill_diagonal(side, -np.inf)
    nearest = np.argpartition(-before, count - 1)[:, :count]
    # Those that are as near as the last one count only up to the 10 places that there are.
    ahead = (after[:, None] > np.take_along_axis(after, nearest, 1)[..., None]).sum(2)
    level = (after[:, None] == np.take_along_axis(after, nearest, 1)[..., None]).sum(2)
    return np.asarray(((min(2 * count, len(pool) - 2) - ahead) / level).clip(0, 1).mean(1))
