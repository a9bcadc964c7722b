"""Measures what a rewrite saves and what it costs, against the run's float model, without labels."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.dataset import Indexed
from ovdeploy.evaluation.cost import cost_in_int8
from ovdeploy.evaluation.scoring import outputs_in_order
from ovdeploy.graph.cost import GraphCost
from ovdeploy.graph.multiply_adds import multiply_adds_by_node
from ovdeploy.modalities.image import Geometry
from ovdeploy.runtime.sequences import Runner
from ovdeploy.runtime.several_graphs import engine_of, feeds_by_graph
from ovdeploy.signature import Tensors
from ovdeploy.simplifying.rewrites import rewrites_for, simplified
from ovdeploy.tasks.abilities import ChoosesAmongScores, ListsObjects
from ovdeploy.tasks.divergence import Divergence
from ovdeploy.tasks.judging import disagreement
from ovdeploy.tasks.samples import Sample
from ovdeploy.transforms.base import Context, Level, Recipe, Transform
from ovdeploy.transforms.model import Model
from ovdeploy.transforms.resized_samples import resampled, trimmed

# Distances need far fewer samples than a metric does: as many calls as take so many multiply-adds...
_MULTIPLY_ADDS = 3e11
# ...but between so many.
_LEAST_CALLS = 24
_MOST_CALLS = 192
# Their inputs and outputs stay in memory, so large ones stop at the least.
_SMALL_SAMPLE_BYTES = 1e5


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
        work = self.work_of(model)
        with journal.progress(f"Measuring {transform.title}"):
            distance = self.error_of(engine_of(model.graphs, model.manifest, self._session.settings), model.manifest)
        # Outputs that cannot be compared with the float model's are ranked by the work that is saved.
        return Level(transform, work, 1 - work if math.isnan(distance) else distance)

    def error_of(self, engine: Runner, manifest: Manifest) -> float:
        """Return how far a model that was made from the source is from it on `samples`; NaN if that cannot be told."""
        source = self._source.manifest
        is_resized = manifest.modality.size != source.modality.size
        samples = trimmed(resampled(self.samples, manifest) if is_resized else self.samples, manifest)
        task = self._session.evaluator.task
        if isinstance(task, ListsObjects) and (is_resized or manifest.signature.other_shapes):
            before = _with_geometry(self._float_outputs, list(self.samples))
            distance = task.object_distance(before, _with_geometry(outputs_in_order(engine, samples), list(samples)))
            return math.nan if distance is None else distance
        if manifest.signature.outputs != source.signature.outputs:
            return math.nan
        return self.distance(outputs_in_order(engine, samples))

    def distance(self, outputs: list[Tensors]) -> float:
        """Return how far `outputs`, a model's outputs on the first few of `samples`, are from the float model's."""
        task = self._session.evaluator.task
        reference = self._float_outputs[: len(outputs)]
        if isinstance(task, ChoosesAmongScores) and task.competing_outputs():
            return Divergence(task, reference).between(reference, outputs)
        distance = disagreement(task, reference, outputs)
        return distance if math.isfinite(distance) else math.inf

    def work_of(self, model: Model) -> float:
        """Return the time that a float model is estimated to take once it is in INT8, as a share of the source's."""
        return self._time_of(model) / self._source_time

    def kernel_costs(self, model: Model) -> GraphCost:
        """Return the estimated time of each kernel of a float model, once it is in INT8, with its graph's prefix."""
        manifest = model.manifest
        graphs = {name: simplified(graph) for name, graph in model.graphs.items()}
        kernels = defaultdict[str, float](float)
        for name, call in self._calls(model, self._session.feed):
            stepped = manifest.signatures[name].stepped
            cost = cost_in_int8(graphs[name], call, self._session.settings.device, stepped=stepped)
            for kernel, time in cost.kernels.items():
                kernels[manifest.node_prefix(name) + kernel] += time
        return GraphCost(dict(kernels))

    @functools.cached_property
    def samples(self) -> Indexed:
        """The few search samples on which distances are measured. No transform is fitted to them."""
        samples = self._session.evaluator.steering_samples
        first = samples[0]
        affordable = _MULTIPLY_ADDS / max(sum(self.float_multiply_adds.values()), 1)
        is_small = sum(array.nbytes for array in first.inputs.values()) < _SMALL_SAMPLE_BYTES
        calls = min(max(affordable, _LEAST_CALLS), _MOST_CALLS if is_small else _LEAST_CALLS)
        # A sample may take many calls, as a query's passages do.
        count = max(math.ceil(calls / (1 + len(first.more))), 3)
        return samples.subset(range(min(len(samples), count)))

    @functools.cached_property
    def float_multiply_adds(self) -> dict[str, int]:
        """The multiply-adds of each of the float model's nodes, by name."""
        counts: dict[str, int] = {}
        for name, call in self._calls(self._source, self._session.feed):
            own = multiply_adds_by_node(self._source.graphs[name], [array.shape for array in call.values()])
            for node, count in own.items():
                key = self._source.manifest.node_prefix(name) + node
                counts[key] = counts.get(key, 0) + count
        return counts

    @functools.cached_property
    def _float_outputs(self) -> list[Tensors]:
        return outputs_in_order(self._session.evaluator.reference, self.samples)

    @functools.cached_property
    def _source_time(self) -> float:
        return self._time_of(self._source)

    def _time_of(self, model: Model) -> float:
        rewrites = rewrites_for(model.manifest.signature)
        graphs = {name: simplified(graph, rewrites) for name, graph in model.graphs.items()}
        device = self._session.settings.device
        return math.fsum(
            share * cost_in_int8(graphs[name], call, device, stepped=model.manifest.signatures[name].stepped).total
            for feed, share in self._session.costed_feeds(model.manifest)
            for name, call in self._calls(model, feed)
        )

    def _calls(self, model: Model, feed: Tensors) -> list[tuple[str, Tensors]]:
        """Return each call of one of the model's graphs that `feed` leads to, with the graph's name."""
        by_graph = feeds_by_graph(model.graphs, model.manifest, feed, self._session.settings.device)
        return [(name, call) for name, calls in by_graph.items() for call in calls]


def _with_geometry(outputs: Sequence[Tensors], samples: Sequence[Sample]) -> list[tuple[Tensors, Geometry | None]]:
    geometries = [sample.context if isinstance(sample.context, Geometry) else None for sample in samples]
    return list(zip(outputs, geometries, strict=True))
