"""Runs a model of several graphs as an `Engine` runs one: each graph has its own engine, and a flow joins them."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import openvino as ov

from ovdeploy.bundle.manifest import CASCADE, ONLY_GRAPH, TRANSCRIBING, Manifest
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.flows import Cascade, flow_of
from ovdeploy.runtime.inputs import InputChecker, in_batches
from ovdeploy.runtime.read_ahead import ThreadQuota, read_ahead
from ovdeploy.runtime.steps import RecordedSteps, Steps
from ovdeploy.runtime.transcribing import Transcribing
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
        return self._flow.map(self.engines, self._copied(stream))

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

    def calibration_feeds(self, feeds: Iterable[Tensors]) -> dict[str, list[Tensors]]:
        """Return the inputs that each graph is calibrated on, given the model's. By default it is all of them."""
        return self.feeds_by_graph(feeds)

    def _copied(self, stream: Iterable[Any]) -> Iterator[Tensors]:
        """Yield a checked copy of each set of inputs. A graph may read it after the caller has refilled its buffer."""
        return (self._named([array.copy() for array in self._check(inputs)]) for inputs in stream)

    def _named(self, arrays: list[Array]) -> Tensors:
        return {spec.name: array for spec, array in zip(self.signature.inputs, arrays, strict=True)}


class _CallByCallEngine(FlowEngine):
    """Runs a flow that chooses its next graph by the last one's outputs, so that only whole calls can overlap."""

    def map(self, stream: Iterable[Any]) -> Iterator[Tensors]:
        """Yield the outputs for each set of inputs, in order. Each of the device's streams takes a call at a time."""
        threads = math.ceil((self.build.threads or 1) / (self.build.streams or 1)) if self.device == "CPU" else 0
        run = self.quota.counted(lambda inputs: self._flow.run(self.engines, inputs), threads)
        return read_ahead(run, self._copied(stream), self.parallel_requests, can_wait=lambda _: True)


class CascadeEngine(_CallByCallEngine):
    """Runs the stages of a cascade, and counts the rows that each of them answers."""

    _flow: Cascade

    def __init__(self, engines: Mapping[str, Engine], manifest: Manifest) -> None:
        super().__init__(engines, manifest)
        self._manifest = manifest
        # The model's inputs are checked once, and the rest of what a stage takes comes from the stages before it.
        for engine in engines.values():
            engine.trusts_inputs = True

    @property
    def answered(self) -> dict[str, int]:
        """How many rows each stage has answered so far, by the stage's name."""
        return self._flow.answered

    def counting_anew(self) -> CascadeEngine:
        """Return an engine for the same compiled stages, whose counts start from zero."""
        return self._with_flow(Cascade(self._manifest))

    def without_shortcuts(self) -> CascadeEngine:
        """Return an engine for the same compiled stages that takes every row through them all: the worst case."""
        return self._with_flow(Cascade(self._manifest, takes_shortcuts=False))

    def _with_flow(self, flow: Cascade) -> CascadeEngine:
        other = copy.copy(self)
        other._flow = flow
        return other

    def feeds_by_graph(self, feeds: Iterable[Tensors]) -> dict[str, list[Tensors]]:
        """Return the inputs that each stage gets for each feed, if no row leaves early."""
        return FlowEngine.feeds_by_graph(self.without_shortcuts(), feeds)


class TranscribingEngine(_CallByCallEngine):
    """Runs a Whisper model's encoder and decoder."""

    _flow: Transcribing

    def __init__(self, engines: Mapping[str, Engine], manifest: Manifest) -> None:
        super().__init__(engines, manifest)
        self._manifest = manifest

    def feeds_by_graph(self, feeds: Iterable[Tensors]) -> dict[str, list[Tensors]]:
        """Return the inputs that each graph gets for each feed, if no clip is heard again in the whole window."""
        usual = copy.copy(self)
        usual._flow = Transcribing(self._manifest, doubts_short_windows=False)
        return FlowEngine.feeds_by_graph(usual, feeds)

    def calibration_feeds(self, feeds: Iterable[Tensors]) -> dict[str, list[Tensors]]:
        """Return what each graph gets for some clips and for one long recording, with the tokens that are written."""
        return FlowEngine.feeds_by_graph(self, self._flow.calibration_inputs(feeds))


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

    @contextlib.contextmanager
    def sequence(self, constant: Tensors) -> Iterator[Steps]:
        """Run a sequence step by step, and keep it as one call with all of its tokens."""
        with self._engine.sequence(constant) as steps:
            recorded = RecordedSteps(steps)
            yield recorded
        self.feeds.append(recorded.joined() | constant)


# Runs a model under OpenVINO, however many graphs it has.
ModelEngine = Engine | FlowEngine


def joined_engines(manifest: Manifest, engine_for: Callable[[str], Engine]) -> ModelEngine:
    """Call `engine_for(name)` for each graph in the manifest, and return one engine that runs the whole model.

    That is the graph's own engine if there is only one, and otherwise a `FlowEngine`.
    """
    if not manifest.graphs:
        return engine_for(ONLY_GRAPH)
    return flow_engine({name: engine_for(name) for name in manifest.signatures}, manifest)


def flow_engine(engines: Mapping[str, Engine], manifest: Manifest) -> FlowEngine:
    """Return the engine that runs the graphs of `engines` together, as the manifest's flow says."""
    kinds: dict[str | None, type[FlowEngine]] = {CASCADE: CascadeEngine, TRANSCRIBING: TranscribingEngine}
    return kinds.get(manifest.flow, FlowEngine)(engines, manifest)


def engine_of(graphs: Mapping[str, ov.Model], manifest: Manifest, settings: Settings) -> ModelEngine:
    """Compile each of a model's graphs as it is, and return the engine that runs the model."""
    return joined_engines(manifest, lambda name: Engine(graphs[name], manifest.signatures[name], settings))


def engines_in(engine: ModelEngine) -> Mapping[str, Engine]:
    """Return the engine of each of a model's graphs, by the graph's name."""
    return engine.engines if isinstance(engine, FlowEngine) else {ONLY_GRAPH: engine}


def stage_shares(counts: Mapping[str, float]) -> dict[str, float]:
    """Return the share of the rows that each stage of a cascade has answered, from their numbers."""
    return {name: count / max(sum(counts.values()), 1) for name, count in counts.items()}


def feeds_by_graph(
    graphs: Mapping[str, ov.Model], manifest: Manifest, feed: Tensors, device: str
) -> dict[str, list[Tensors]]:
    """Return the inputs of every call that each graph gets when the model runs on `feed`.

    A cascade runs all its stages. Each graph's `share` in the manifest says how often it usually does.
    """
    if not manifest.graphs:
        return {ONLY_GRAPH: [feed]}
    engines = {name: Engine(graph, manifest.signatures[name], Settings(device)) for name, graph in graphs.items()}
    return flow_engine(engines, manifest).feeds_by_graph([feed])
