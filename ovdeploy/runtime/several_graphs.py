"""Runs a model of several graphs as an `Engine` runs one: each graph has its own engine, and a flow joins them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import openvino as ov

from ovdeploy.bundle.manifest import ONLY_GRAPH, Manifest
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.flows import flow_of
from ovdeploy.runtime.inputs import InputChecker, in_batches
from ovdeploy.runtime.read_ahead import ThreadQuota
from ovdeploy.signature import Array, Tensors


class FlowEngine:
    """Runs the compiled graphs of one model together, from any number of threads.

    Args:
        engines: The engine of each graph, by the graph's name.
        manifest: The model's manifest, which has its signature and names its flow.

    Attributes:
        build: How the first graph was compiled. All are compiled with the same settings.
    """

    def __init__(self, engines: Mapping[str, Engine], manifest: Manifest) -> None:
        self.engines = engines
        self.signature = manifest.signature
        self.build = next(iter(engines.values())).build
        self.device = self.build.device
        self.parallel_requests = max(engine.parallel_requests for engine in engines.values())
        self._flow = flow_of(manifest)
        self._batch = self.build.batch or self.signature.fixed_batch
        self._check = InputChecker(self.signature, any_batch=self._batch is not None, narrow_integers=True)
        self.quota = ThreadQuota()

    @property
    def quota(self) -> ThreadQuota:
        """The limit on busy threads, which the engines of all graphs share with any code that decodes their inputs."""
        return self._quota

    @quota.setter
    def quota(self, quota: ThreadQuota) -> None:
        """The limit on busy threads, which the engines of all graphs share with any code that decodes their inputs."""
        self._quota = quota
        for engine in self.engines.values():
            engine.quota = quota

    def __call__(self, inputs: Any) -> Tensors:
        return self._flow.run(self.engines, self._named(self._check(inputs)))

    def in_order(self, inputs: Any) -> list[Array]:
        """Run the model once, and return its outputs in the signature's order."""
        return list(self(inputs).values())

    def map(self, stream: Iterable[Any]) -> Iterator[Tensors]:
        """Yield the outputs for each set of inputs, in order. The next inputs are made while earlier ones run."""
        # Copied, since a later graph may read an input after the caller has filled its buffer again.
        feeds = (self._named([array.copy() for array in self._check(inputs)]) for inputs in stream)
        return self._flow.map(self.engines, feeds)

    def map_samples(self, samples: Iterable[Tensors]) -> Iterator[Tensors]:
        """Yield the outputs for each sample, in order. A sample is the inputs for a batch of one.

        If the model was compiled for a larger batch, samples are stacked to that size and their outputs split again.
        """
        if self._batch in (None, 1):
            return self.map(samples)
        return in_batches(self.map, map(self._check, samples), self._batch or 1, self.signature)

    def feeds_by_graph(self, feeds: Iterable[Tensors]) -> dict[str, list[Tensors]]:
        """Run the model on each feed, and return the inputs of every call that each graph then got."""
        recorders = {name: _Recorder(engine) for name, engine in self.engines.items()}
        for feed in feeds:
            self._flow.run(recorders, self._named(self._check(feed)))
        return {name: recorder.feeds for name, recorder in recorders.items()}

    def _named(self, arrays: list[Array]) -> Tensors:
        return {spec.name: array for spec, array in zip(self.signature.inputs, arrays, strict=True)}


class _Recorder:
    """Runs a graph for a flow, and keeps the inputs of each call."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.feeds: list[Tensors] = []

    def __call__(self, inputs: Tensors) -> Tensors:
        self.feeds.append(inputs)
        return self._engine(inputs)

    def map(self, stream: Iterable[Tensors]) -> Iterator[Tensors]:
        return map(self, stream)


# Runs a model under OpenVINO, however many graphs it has.
ModelEngine = Engine | FlowEngine


def joined_engines(manifest: Manifest, engine_for: Callable[[str], Engine]) -> ModelEngine:
    """Call `engine_for(name)` for each graph in the manifest, and return one engine that runs the whole model.

    That is the graph's own engine if there is only one, and otherwise a `FlowEngine`.
    """
    if not manifest.graphs:
        return engine_for(ONLY_GRAPH)
    return FlowEngine({name: engine_for(name) for name in manifest.signatures}, manifest)


def engine_of(graphs: Mapping[str, ov.Model], manifest: Manifest, settings: Settings) -> ModelEngine:
    """Compile each of a model's graphs as it is, and return the engine that runs the model."""
    return joined_engines(manifest, lambda name: Engine(graphs[name], manifest.signatures[name], settings))


def engines_in(engine: ModelEngine) -> Mapping[str, Engine]:
    """Return the engine of each of a model's graphs, by the graph's name."""
    return engine.engines if isinstance(engine, FlowEngine) else {ONLY_GRAPH: engine}


def feeds_by_graph(
    graphs: Mapping[str, ov.Model], manifest: Manifest, feed: Tensors, device: str
) -> dict[str, list[Tensors]]:
    """Return the inputs of every call that each graph gets when the model runs on `feed`."""
    if not manifest.graphs:
        return {ONLY_GRAPH: [feed]}
    engines = {name: Engine(graph, manifest.signatures[name], Settings(device)) for name, graph in graphs.items()}
    return FlowEngine(engines, manifest).feeds_by_graph([feed])
