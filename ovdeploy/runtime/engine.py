"""A compiled model that takes checked tensors from any number of threads."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import openvino as ov

from ovdeploy.runtime import lifecycle
from ovdeploy.runtime.building import Build, compile_graph, on_first_device
from ovdeploy.runtime.inputs import InputChecker
from ovdeploy.runtime.parts import groups, joined, split
from ovdeploy.runtime.requests import Pool, Request
from ovdeploy.runtime.settings import Settings
from ovdeploy.signature import Array, Signature, Tensors, TensorSpec

_Running = deque[tuple[Pool, Request]]


class Engine:
    """Given a graph, it compiles it as it is and caches nothing. `loading.Loader` makes a Predictor's."""

    def __init__(self, model: ov.Model | Build, signature: Signature, settings: Settings) -> None:
        if isinstance(model, Build):
            self.build = model
        else:
            self.build = on_first_device(settings.device, lambda device: compile_graph(model, device, settings))
        self.signature, self.compiled, self.device = signature, self.build.compiled, self.build.device
        self.parallel_requests = int(self.compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS"))
        self._output_names = [spec.name for spec in signature.outputs]
        self._batch = 1 if self.build.squeezed else self.build.batch or signature.fixed_batch
        self._check = InputChecker(signature, any_batch=self._batch is not None, narrow_integers=True)
        self._pool = Pool(self.compiled)
        self._any_batch_pool: Pool | None = None
        self._build_any_batch, self._building = self.build.for_any_batch, threading.Lock()

    @classmethod
    def of_any_outputs(cls, model: ov.Model, signature: Signature, settings: Settings) -> Engine:
        """For a graph with the inputs of `signature` and other outputs, which are then named by position."""
        outputs = tuple(TensorSpec(str(index), (), "float32") for index in range(len(model.outputs)))
        return cls(model, Signature(signature.inputs, outputs), settings)

    def __call__(self, inputs: Any) -> Tensors:
        return self._named(self.in_order(inputs))

    def in_order(self, inputs: Any) -> list[Array]:
        """The outputs, in the signature's order."""
        arrays = self._check(inputs)
        pool = self._pool_for(arrays)
        if pool is None:
            return list(self._in_parts(arrays).values())
        request = pool.take()
        request.fill(arrays)
        outputs = request.run()
        pool.idle.append(request)
        return outputs

    def map(self, stream: Iterable[Any]) -> Iterator[Tensors]:
        """Results in order, with the next inputs being made while earlier ones run."""
        yield from map(self._named, self._pipelined(map(self._check, stream)))

    def map_samples(self, samples: Iterable[Tensors]) -> Iterator[Tensors]:
        """`map` for single samples that are slow to make. They run in the batches that the model was compiled for."""
        checked, size = map(self._check, samples), self._batch or 1
        # A deeper queue, so that no stream waits while a sample is made.
        spare = self.parallel_requests if self.parallel_requests > 1 else 0
        if size == 1:
            yield from map(self._named, self._pipelined(checked, spare))
            return
        counts: deque[int] = deque()

        def batches() -> Iterator[list[Array]]:
            for group in groups(checked, size):
                counts.append(len(group))
                yield from split([np.concatenate(rows) for rows in zip(*group, strict=True)], size)

        for outputs in map(self._named, self._pipelined(batches(), spare)):
            for row in range(counts.popleft()):
                yield {spec.name: outputs[spec.name].take([row], spec.batch_axis) for spec in self.signature.outputs}

    def _named(self, outputs: Sequence[Array]) -> Tensors:
        return dict(zip(self._output_names, outputs, strict=True))

    def _pipelined(self, source: Iterator[list[Array]], spare: int = 0) -> Iterator[list[Array]]:
        running: _Running = deque()
        try:
            while True:
                try:
                    arrays = next(source)
                    if pool := self._pool_for(arrays):
                        request = pool.take()
                        request.fill(arrays)
                        request.start()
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
                    running.append((pool, request))
                    yield from _finished(running, keep=self.parallel_requests + spare)
        finally:
            for _, request in running:
                request.cancel()

    def _pool_for(self, arrays: Sequence[Array]) -> Pool | None:
        """None where the batch has to be split."""
        if self._batch is None or len(arrays[0]) == self._batch:
            return self._pool
        # After a fork the lock may be held by a thread that is gone.
        lifecycle.require_safe()
        with self._building:
            if self._build_any_batch:
                build = self._build_any_batch()
                self._any_batch_pool = Pool(build.compiled) if build else None
                self._build_any_batch = None
        return self._any_batch_pool

    def _in_parts(self, arrays: Sequence[Array]) -> Tensors:
        parts = self._pipelined(split(arrays, self._batch or 1))
        return joined(parts, self.signature, len(arrays[0]), self.build.squeezed)


def _finished(running: _Running, keep: int) -> Iterator[list[Array]]:
    while len(running) > keep:
        pool, request = running.popleft()
        outputs = request.finish()
        pool.idle.append(request)
        yield outputs
