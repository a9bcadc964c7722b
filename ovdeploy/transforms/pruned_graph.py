"""Says which of a model's graphs is pruned, and what it is run on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from ovdeploy.runtime.several_graphs import FlowEngine, feeds_by_graph
from ovdeploy.signature import Tensors
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.samples import Sample
from ovdeploy.transforms.base import Context
from ovdeploy.transforms.fitting_data import FittingData
from ovdeploy.transforms.model import Model

# An encoder's calls are found from so many of the model's at a time.
_CALLS_AT_ONCE = 64


def pruned_graph(model: Model) -> str | None:
    """Return the name of the model's only graph, or of the encoder that its decoder reads. Otherwise return None."""
    names = [name for name, signature in model.manifest.signatures.items() if not signature.stepped]
    return names[0] if len(names) == 1 else None


class PrunedGraph:
    """The graph of a model that is pruned. An encoder is held to its own outputs, as plain numbers.

    Attributes:
        name: The graph's name.
        graph: The graph.
        manifest: The manifest of that graph alone.
        task: What its outputs mean.
    """

    def __init__(self, model: Model, context: Context) -> None:
        name = pruned_graph(model)
        assert name is not None
        self.name = name
        self.graph = model.graphs[name]
        self.manifest = model.manifest.of_graph(name)
        self.task = Task.of(self.manifest) if model.manifest.graphs else context.session.evaluator.task
        self._model = model
        self._context = context

    def typical_feed(self) -> Tensors:
        """Return the graph's inputs on a typical call of the model."""
        session = self._context.session
        return feeds_by_graph(self._model.graphs, self._model.manifest, session.feed, session.settings.device)[
            self.name
        ][0]

    def calls_with_sources(self) -> Iterator[tuple[str, Sample]]:
        """Yield the graph's unlabelled calls, each after the name of the argument that gave it."""
        calls = self._context.once(FittingData).calls_with_sources()
        engine = self._context.session.evaluator.reference
        if not isinstance(engine, FlowEngine):
            yield from calls
            return
        for source, own in itertools.groupby(calls, lambda pair: pair[0]):
            while feeds := [call.inputs for _, call in itertools.islice(own, _CALLS_AT_ONCE)]:
                yield from ((source, Sample(feed)) for feed in engine.calibration_feeds(feeds)[self.name])
