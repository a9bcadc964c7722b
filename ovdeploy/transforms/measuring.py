"""Measures what a rewrite saves and what it costs, against the run's float model, without labels."""

from __future__ import annotations

import functools
import math
from collections import Counter
from dataclasses import dataclass

from ovdeploy import journal
from ovdeploy.data.dataset import Indexed
from ovdeploy.evaluation.scoring import outputs_in_order
from ovdeploy.graph.multiply_adds import multiply_adds_by_node
from ovdeploy.runtime.several_graphs import engine_of, feeds_by_graph
from ovdeploy.signature import Tensors
from ovdeploy.tasks.abilities import ListsObjects
from ovdeploy.tasks.judging import disagreement
from ovdeploy.transforms.base import Context, Recipe, Transform
from ovdeploy.transforms.model import Model
from ovdeploy.transforms.resized_samples import resampled
from ovdeploy.transforms.resizing import resampled_inputs

# Distances need far fewer samples than a metric does.
_SAMPLES = 24


@dataclass(frozen=True)
class Level:
    """One strength of one transform, as measured on the float model with no other transform.

    Attributes:
        transform: The transform, with its settings.
        work: The share of the multiply-adds that is left.
        distance: The error that it causes in the model's outputs.
    """

    transform: Transform
    work: float
    distance: float


class Yardstick:
    """Measures a rewritten model's remaining work and output error against the run's float model.

    `context.once(Yardstick)` returns the one instance that a run shares.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._session = context.session
        self._source = context.source

    def level(self, transform: Transform) -> Level:
        """Apply a transform to the float model, and measure the work that is left and the error in the outputs."""
        model = Recipe((transform,)).apply(self._source, self._context)
        work = self._work_of(model)
        is_resized = self._is_resized(model)
        has_other_outputs = model.manifest.signature.outputs != self._source.manifest.signature.outputs
        if has_other_outputs or (is_resized and isinstance(self._session.evaluator.task, ListsObjects)):
            # Its outputs cannot be compared with the float model's, so it is ranked by the work that it saves.
            return Level(transform, work, 1 - work)
        samples = resampled(self.samples, model.manifest) if is_resized else self.samples
        with journal.progress(f"Measuring {transform.title}"):
            outputs = outputs_in_order(engine_of(model.graphs, model.manifest, self._session.settings), samples)
        return Level(transform, work, self.distance(outputs))

    def work(self, rewrites: Recipe) -> float:
        """Return the share of the float model's multiply-adds that these rewrites leave."""
        return self._work_of(rewrites.apply(self._source, self._context)) if rewrites else 1.0

    def distance(self, outputs: list[Tensors]) -> float:
        """Return how far `outputs`, a model's outputs on the first few of `samples`, are from the float model's."""
        distance = disagreement(self._session.evaluator.task, self._float_outputs[: len(outputs)], outputs)
        return distance if math.isfinite(distance) else math.inf

    @functools.cached_property
    def samples(self) -> Indexed:
        """The few search samples on which distances are measured."""
        samples = self._session.evaluator.search_samples
        return samples.subset(range(min(len(samples), _SAMPLES)))

    @functools.cached_property
    def float_multiply_adds(self) -> dict[str, int]:
        """The multiply-adds of each of the float model's nodes, by name."""
        return self._multiply_adds(self._source)

    @functools.cached_property
    def _float_outputs(self) -> list[Tensors]:
        return outputs_in_order(self._session.evaluator.reference, self.samples)

    def _work_of(self, model: Model) -> float:
        left = sum(self._multiply_adds(model).values())
        whole = sum(self.float_multiply_adds.values())
        return left / whole if left and whole else 1.0

    def _multiply_adds(self, model: Model) -> dict[str, int]:
        feed = self._session.feed
        if self._is_resized(model):
            feed = resampled_inputs(feed, model.manifest)
        counts: Counter[str] = Counter()
        for name, calls in feeds_by_graph(model.graphs, model.manifest, feed, self._session.settings.device).items():
            prefix = model.manifest.node_prefix(name)
            for call in calls:
                own = multiply_adds_by_node(model.graphs[name], [array.shape for array in call.values()])
                counts.update({prefix + node: count for node, count in own.items()})
        return dict(counts)

    def _is_resized(self, model: Model) -> bool:
        return model.manifest.preprocessing != self._source.manifest.preprocessing
