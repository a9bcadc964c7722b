"""Runs a compiled graph on checked tensors from any number of threads."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import math
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import openvino as ov

from ovdeploy.errors import InputError
from ovdeploy.graph.steps import in_steps, step_of
from ovdeploy.runtime import devices, lifecycle
from ovdeploy.runtime.builds import Build, at_other_shape, compile_graph, on_first_device
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.infer_requests import InferRequest, Pool
from ovdeploy.runtime.inputs import InputChecker, in_batches, joined, split
from ovdeploy.runtime.read_ahead import ThreadQuota, submitted
from ovdeploy.runtime.steps import RequestSteps, Steps
from ovdeploy.runtime.towers import LazyTower
from ovdeploy.signature import Array, Signature, Tensors, TensorSpec

# Each request under way, with the function that waits for its outputs and the one that gives it up.
_Running = deque[tuple[InferRequest, Callable[[], list[Array]], Callable[[], object]]]


def _compile_unless_npu(model: ov.Model, signature: Signature, settings: Settings, device: str) -> Build:
    if devices.kind_of(device) == "NPU":
        raise InputError(
            "An NPU has no f32 arithmetic and does not show its layers, so only evaluate, benchmark, predict and serve "
            "run on one. Leave out --device. To quantize for an NPU, pass --target-device npu."
        )
    if not signature.stepped:
        return compile_graph(model, device, settings)
    prelude, step = (compile_graph(part, device, settings) for part in in_steps(model, signature.stepped))
    return dataclasses.replace(step, prelude=prelude)


class Engine:
    """Runs one compiled graph on checked inputs, from any number of threads.

    Args:
        model: A compiled model, or a graph, which is then compiled as it is and not cached. For the signature's other
            shapes, a graph is compiled when they are first met.
        signature: The graph's inputs and outputs.
        settings: How to compile a graph.
    """

    def __init__(self, model: ov.Model | Build, signature: Signature, settings: Settings) -> None:
        if isinstance(model, Build):
            self.build = model
        else:
            self.build = on_first_device(
                settings.device, functools.partial(_compile_unless_npu, model, signature, settings)
            )
        self.signature = signature
        self.compiled = self.build.compiled
        self.device = self.build.device
        self.parallel_requests = int(self.compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS"))
        self._output_names = [spec.name for spec in signature.outputs]
        self._batch = 1 if self.build.squeezed else self.build.batch or signature.fixed_batch
        self._check = InputChecker(signature, any_batch=self._batch is not None, narrow_integers=True)
        self._pool = Pool(self.build)
        self._prelude_pool = Pool(self.build.prelude) if self.build.prelude else None
        self._usual: tuple[tuple[int, ...], np.dtype[Any]] | None = None
        self._any_batch_pool: Pool | None = None
        self._build_any_batch = self.build.for_any_batch
        self._building = threading.Lock()
        self._other_shapes = signature.other_shapes
        self._engines_by_shape: dict[tuple[int, ...], Engine] = {}
        self._graph = model.clone() if self._other_shapes and not isinstance(model, Build) else None
        self._settings = settings
        # An engine made by `only` gives the outputs at these positions, and runs on the requests of this other engine.
        self._kept: list[int] | None = None
        self._whole: Engine | None = None
        # Set by an owner that decodes beside `map` and `map_samples`, on the same threads.
        self.quota = ThreadQuota()
        # Set by an owner that calls with a dict of checked arrays in the signature's order, as a cascade does.
        self.trusts_inputs = False
        # Set by whoever compiles a model that has further towers, so that scoring uses those that ship with it.
        self.towers: Mapping[str, LazyTower] = {}

    @classmethod
    def of_any_outputs(cls, model: ov.Model, signature: Signature, settings: Settings) -> Engine:
        """Compile `model` and return its engine, using only the inputs of `signature`.

        It is for a graph whose outputs were changed, such as to show inner tensors. They are named "0", "1" and so on.
        """
        outputs = tuple(TensorSpec(str(index), (), "float32") for index in range(len(model.outputs)))
        return cls(model, Signature(signature.inputs, outputs), settings)

    def only(self, names: Collection[str]) -> Engine:
        """Return an engine on the same compiled model that gives only the named outputs, and copies no other."""
        engine = copy.copy(self)
        engine._whole = self
        engine._kept = [index for index, name in enumerate(self._output_names) if name in names]
        engine.signature = self.signature.with_outputs(names)
        engine._output_names = [spec.name for spec in engine.signature.outputs]
        return engine

    def __call__(self, inputs: Any) -> Tensors:
        return self._named(self.in_order(inputs))

    def in_order(self, inputs: Any) -> list[Array]:
        """Run the model once, and return its outputs in the signature's order."""
        # A model leaves the processor's caches cold, and each function on the way then takes microseconds. So one
        # array like the last goes straight to a request.
        if type(inputs) is np.ndarray and (inputs.shape, inputs.dtype) == self._usual:
            request = self._pool.take()
            outputs = request.run((inputs,), self._kept)
            request.idle.append(request)
            return outputs
        arrays = list(inputs.values()) if self.trusts_inputs else self._check(inputs)
        pool = self._pool_for(arrays)
        if pool is self._pool and len(arrays) == 1 and not self._check.reads_values:
            self._usual = arrays[0].shape, arrays[0].dtype
        if pool is None:
            return list(self._in_parts(arrays).values())
        request = pool.take()
        outputs = request.run(arrays, self._kept)
        request.idle.append(request)
        return outputs

    @contextlib.contextmanager
    def sequence(self, constant: Tensors) -> Iterator[Steps]:
        """Begin a sequence on a causal graph, and yield what runs its steps. `constant` has the inputs that stay."""
        assert self._prelude_pool is not None
        request = self._prelude_pool.take()
        handed = request.run([constant[spec.name] for spec in self.signature.inputs[len(self.signature.stepped) :]])
        request.idle.append(request)
        request = self._pool.take()
        yield RequestSteps(request, self.signature, handed)
        request.idle.append(request)

    def map(self, stream: Iterable[Any]) -> Iterator[Tensors]:
        """Yield the outputs for each set of inputs, in order. The next inputs are made while earlier ones run."""
        yield from map(self._named, self._pipelined(map(self._check, stream)))

    def map_samples(self, samples: Iterable[Tensors]) -> Iterator[Tensors]:
        """Yield the outputs for each sample, in order. A sample is the inputs for a batch of one.

        If the model was compiled for a larger batch, samples are stacked to that size and their outputs split again.
        """
        # A deeper queue than `map` has, so that no stream waits while a sample is made.
        spare = self.parallel_requests if self.parallel_requests > 1 else 0

        def run(calls: Iterator[list[Array]]) -> Iterator[Tensors]:
            return map(self._named, self._pipelined(calls, spare))

        checked = map(self._check, samples)
        size = self._batch or 1
        yield from run(checked) if size == 1 else in_batches(run, checked, size, self.signature)

    def _named(self, outputs: Sequence[Array]) -> Tensors:
        return dict(zip(self._output_names, outputs, strict=True))

    def _pipelined(self, source: Iterator[list[Array]], spare: int = 0) -> Iterator[list[Array]]:
        """Run the model on each list of input arrays from `source`, several at a time, and yield the outputs in order.

        It keeps as many calls started as the device can run in parallel, and `spare` more waiting behind them.
        """
        running: _Running = deque()
        # Only a thread that waits for a request can give its share of a quota back the moment that it ends.
        is_counted = self.quota.is_limited and self.device == "CPU"
        waiters = ThreadPoolExecutor(self.parallel_requests, "ovdeploy-infer") if is_counted else None
        share = math.ceil((self.build.threads or 1) / (self.build.streams or 1)) if is_counted else 0

        def start(request: InferRequest) -> tuple[Callable[[], list[Array]], Callable[[], object]]:
            if waiters:
                future = submitted(waiters, self.quota.counted(functools.partial(request.run, (), self._kept), share))
                return future.result, future.cancel
            request.start()
            return functools.partial(request.finish, self._kept), request.cancel

        try:
            while True:
                try:
                    arrays = next(source)
                    pool = self._pool_for(arrays)
                    if pool:
                        request = pool.take()
                        request.fill(arrays)
                        running.append((request, *start(request)))
                except Exception as stop:
                    # What came before a bad item is still delivered.
                    yield from _finished(running, keep=0)
                    if isinstance(stop, StopIteration):
                        return
                    raise
                if pool is None:
                    yield from _finished(running, keep=0)
                    yield list(self._in_parts(arrays).values())
                else:
                    yield from _finished(running, keep=self.parallel_requests + spare)
        finally:
            for *_, cancel in running:
                cancel()
            if waiters:
                waiters.shutdown(wait=False)

    def _pool_for(self, arrays: Sequence[Array]) -> Pool | None:
        """Return the pool of infer requests that can run the batch in `arrays`, or None if it has to run in parts.

        The first batch of another size than was compiled for makes it compile a copy with a free batch axis, if it can.
        """
        if self._whole:
            return self._whole._pool_for(arrays)
        if self.signature.stepped:
            return None
        if self._other_shapes and arrays[0].shape[1:] in self._other_shapes:
            return self._engine_for(arrays[0].shape[1:])._pool_for(arrays)
        if self._batch is None or len(arrays[0]) == self._batch:
            return self._pool
        # After a fork the lock may be held by a thread that is gone.
        lifecycle.require_safe()
        with self._building:
            if self._build_any_batch:
                build = self._build_any_batch()
                self._any_batch_pool = Pool(build) if build else None
                self._build_any_batch = None
        return self._any_batch_pool

    def _engine_for(self, shape: tuple[int, ...]) -> Engine:
        """Return the engine that runs samples of one of the signature's other shapes."""
        if shape not in self._engines_by_shape:
            (spec,) = self.signature.inputs
            spec = dataclasses.replace(spec, shape=(spec.shape[0], *shape), other_shapes=())
            model: ov.Model | Build
            if self._graph is None:
                model = dataclasses.replace(self.build.other_shapes[shape], squeezed=self.build.squeezed)
            else:
                model = at_other_shape(self._graph, shape)
            signature = dataclasses.replace(self.signature, inputs=(spec,))
            # Threads that race here make the same engine twice, which does no harm.
            self._engines_by_shape[shape] = Engine(model, signature, self._settings.settled_on(self.device))
        return self._engines_by_shape[shape]

    def _in_parts(self, arrays: Sequence[Array]) -> Tensors:
        """Run a batch in parts of the size that the model takes, or a sequence in steps, and join their outputs."""
        if self.signature.stepped:
            inputs = {spec.name: array for spec, array in zip(self.signature.inputs, arrays, strict=True)}
            with self.sequence(inputs) as step:
                steps = [step(step_of(inputs, self.signature.stepped, at)) for at in range(arrays[0].shape[1])]
            return {name: np.concatenate([one[name] for one in steps], 1) for name in self._output_names}
        parts = self._pipelined(split(arrays, self._batch or 1))
        return joined(parts, self.signature, len(arrays[0]), self.build.squeezed)


def _finished(running: _Running, keep: int) -> Iterator[list[Array]]:
    """Wait for the oldest running calls and yield their outputs, until only `keep` are left."""
    while len(running) > keep:
        request, finish, _ = running.popleft()
        outputs = finish()
        request.idle.append(request)
        yield outputs
