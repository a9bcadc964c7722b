"""Compiles a graph, and runs it on checked tensors from any number of threads."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.openvino_internals import native_infer
from ovdeploy.bundle.stream_safety import safe_for_streams
from ovdeploy.errors import InputError, gist
from ovdeploy.runtime import devices, lifecycle
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.inputs import InputChecker, in_batches, joined, split
from ovdeploy.runtime.read_ahead import ThreadQuota, submitted
from ovdeploy.signature import Array, Signature, Tensors, TensorSpec, format_shape

# How the name of the output that `range_checks` adds begins. The rest says what each check is, so that a model from
# the compile cache explains itself.
RANGE_CHECKS = "ovdeploy range checks "


@dataclass(frozen=True)
class Build:
    """A compiled model, and how it came about.

    Attributes:
        compiled: OpenVINO's compiled model.
        device: The device that it was compiled for.
        fresh_copy: Makes a copy of `compiled` that has never run.
        cached: Whether it came from the compile cache.
        tuned: Whether it has the settings that tuning found.
        batch: The size at which a free batch axis was fixed for speed, if it was.
        for_any_batch: Builds the model with that axis free again, or gives None if it cannot.
        squeezed: The outputs that lost their batch axis to a squeeze().
    """

    compiled: ov.CompiledModel
    device: str
    fresh_copy: Callable[[], ov.CompiledModel]
    cached: bool = False
    tuned: bool = False
    batch: int | None = None
    for_any_batch: Callable[[], Build | None] | None = None
    squeezed: frozenset[str] = frozenset()

    @property
    def inference_precision(self) -> str:
        """The precision that the model's float layers compute in, according to the device."""
        precision = self.compiled.get_property("INFERENCE_PRECISION_HINT")
        # A GPU's model from the cache gives its properties back as they were passed.
        return precision if isinstance(precision, str) else str(precision.get_type_name())

    @property
    def streams(self) -> int | None:
        return self._number("NUM_STREAMS")

    @property
    def threads(self) -> int | None:
        return self._number("INFERENCE_NUM_THREADS")

    @property
    def pinning(self) -> bool | None:
        return bool(self._number("ENABLE_CPU_PINNING")) if self.device == "CPU" else None

    def _number(self, name: str) -> int | None:
        supported = self.compiled.get_property("SUPPORTED_PROPERTIES")
        return int(self.compiled.get_property(name)) if name in supported else None


def on_first_device(name: str, build: Callable[[str], Build]) -> Build:
    """Build a model on the first device that `name` allows and that accepts it, warning of each that does not."""
    *preferred, last = devices.device_choices(name)
    for device in preferred:
        try:
            return build(device)
        except InputError as error:
            journal.warn_aloud(f"Skipping {device}: {error}")
    return build(last)


def compile_graph(model: ov.Model, device: str, settings: Settings) -> Build:
    """Compile a graph for one device with these settings. Raise InputError if OpenVINO refuses."""
    properties = settings.properties(device)
    free = [port for port in model.inputs if port.partial_shape.is_dynamic] if devices.kind_of(device) == "NPU" else []
    if free:
        raise InputError(
            f"An NPU needs fixed shapes, and the model has an input of shape {free[0].partial_shape}. "
            "Export it with a number for each axis in --input-shape."
        )
    if device == "CPU" and (settings.mode != "latency" or settings.streams not in (None, 1) or settings.extra):
        # Saved files are safe already, but earlier bundles, others' files and graphs in memory are not.
        model = safe_for_streams(model)
    try:
        with lifecycle.in_openvino():
            compiled = devices.core().compile_model(model, device, properties)
    except (RuntimeError, TypeError) as error:
        advice = f" Check the properties {', '.join(settings.extra)}." if settings.extra else ""
        raise InputError(f"OpenVINO cannot compile the model for {device}: {gist(error)}.{advice}") from error

    def fresh_copy() -> ov.CompiledModel:
        return devices.core().import_model(compiled.export_model(), device, properties)

    return Build(lifecycle.kept_after_fork(compiled), device, fresh_copy)


def _compile_unless_npu(model: ov.Model, settings: Settings, device: str) -> Build:
    if devices.kind_of(device) == "NPU":
        raise InputError(
            "An NPU has no f32 arithmetic and does not show its layers, so only evaluate, benchmark, predict and serve "
            "run on one. Leave out --device. To quantize for an NPU, pass --target-device npu."
        )
    return compile_graph(model, device, settings)


class Pool:
    """Keeps a compiled model's idle infer requests, and makes another whenever calls overlap.

    deque's pop and append are atomic, so the usual path needs no lock.
    """

    def __init__(self, build: Build) -> None:
        self._build = build
        self._compiled = build.compiled
        self._checks = _range_checks(build.compiled)
        self.idle: deque[InferRequest] = deque()
        self._is_spoilt = False
        self._renewing = threading.Lock()

    def take(self) -> InferRequest:
        """Return an idle request, or a new one. The caller puts it back in the request's `idle` queue."""
        try:
            return self.idle.pop()
        except IndexError:
            with lifecycle.in_openvino(), self._renewing:
                if self._is_spoilt:
                    self._compiled = lifecycle.kept_after_fork(self._build.fresh_copy())
                    self._is_spoilt = False
                return InferRequest(self._compiled, self._checks, self.idle, self._note_failure)

    def _note_failure(self) -> None:
        """Have later calls run on a fresh copy of the model.

        The CPU plugin keeps the shapes of a call that failed halfway, and applies them to later calls of any request.
        """
        if self._build.device == "CPU":
            with self._renewing:
                self._is_spoilt = True
                self.idle = deque()


def _range_checks(compiled: ov.CompiledModel) -> Callable[[list[Array]], list[Array]] | None:
    """Return the function that reads the model's range checks, or None if it was compiled without any."""
    name = next((name for name in compiled.outputs[-1].names if name.startswith(RANGE_CHECKS)), None)
    if name is None:
        return None
    from ovdeploy.runtime.range_checks import RangeChecks

    return RangeChecks(name)


class InferRequest:
    """Runs one call at a time on a compiled model.

    Inputs are copied into its own buffers and outputs out of them, so it never shares a caller's array.
    """

    def __init__(
        self,
        compiled: ov.CompiledModel,
        checks: Callable[[list[Array]], list[Array]] | None,
        idle: deque[InferRequest],
        note_failure: Callable[[], None],
    ) -> None:
        self._checks = checks
        # Where it waits between calls. After a failure its pool no longer looks there.
        self.idle = idle
        self._note_failure = note_failure
        self._request = lifecycle.kept_after_fork(compiled.create_infer_request())
        self._types = [port.element_type for port in compiled.inputs]
        self._inputs: list[Array | None] = [None] * len(self._types)
        self._output_indices = range(len(compiled.outputs))

    def fill(self, arrays: Sequence[Array]) -> None:
        """Copy the inputs of the next call into the request's buffers."""
        for index, array in enumerate(arrays):
            view = self._inputs[index]
            if view is None or view.shape != array.shape:
                view = self._inputs[index] = self._buffer(index, array.shape)
            view[...] = array

    def run(self, only_input: Array | None = None) -> list[Array]:
        """Run the model and return its outputs. It reads `only_input` if given, or else what `fill` copied in."""
        if only_input is not None:
            view = self._inputs[0]
            if view is not None and view.shape == only_input.shape:
                view[...] = only_input
            else:
                self.fill([only_input])
        # lifecycle.in_openvino, written out: this is the path whose microseconds count.
        lifecycle.inside.append(None)
        try:
            if lifecycle.is_unsafe:
                lifecycle.require_safe()
            outputs = [*native_infer(self._request, {}, False, False).values()]
        except RuntimeError as error:
            raise self._failure(error) from error
        finally:
            lifecycle.inside.pop()
        return self._checks(outputs) if self._checks else outputs

    def start(self) -> None:
        """Begin a call on what `fill` copied in, without waiting for it."""
        with lifecycle.in_openvino():
            self._request.start_async()

    def finish(self) -> list[Array]:
        """Wait for the call that `start` began, and return its outputs.

        It waits and uses no callback, since an exception in OpenVINO's callback aborts the process.
        """
        try:
            with lifecycle.in_openvino():
                self._request.wait()
        except RuntimeError as error:
            raise self._failure(error) from error
        outputs = [self._request.get_output_tensor(index).data.copy() for index in self._output_indices]
        return self._checks(outputs) if self._checks else outputs

    def cancel(self) -> None:
        if not lifecycle.is_unsafe:
            self._request.cancel()

    def _buffer(self, index: int, shape: tuple[int, ...]) -> Array:
        # A request's own tensor is memory that the device reads without another copy, which counts on a GPU.
        tensor = self._request.get_input_tensor(index)
        if self._inputs[index] is not None or tuple(tensor.shape) != shape:
            tensor = ov.Tensor(self._types[index], shape)
            try:
                self._request.set_input_tensor(index, tensor)
            except RuntimeError as error:
                raise InputError(f"The model cannot take the shape {format_shape(shape)}: {gist(error)}.") from error
        view: Array = tensor.data
        return view

    def _failure(self, error: RuntimeError) -> InputError:
        self._note_failure()
        shapes = ", ".join(format_shape(view.shape) for view in self._inputs if view is not None)
        return InputError(f"The model cannot run on inputs of shape {shapes}: {gist(error)}.")


# Each request under way, with the function that waits for its outputs and the one that gives it up.
_Running = deque[tuple[InferRequest, Callable[[], list[Array]], Callable[[], object]]]


class Engine:
    """Runs one compiled graph on checked inputs, from any number of threads.

    Args:
        model: A compiled model, or a graph, which is then compiled as it is and not cached.
        signature: The graph's inputs and outputs.
        settings: How to compile a graph.
    """

    def __init__(self, model: ov.Model | Build, signature: Signature, settings: Settings) -> None:
        if isinstance(model, Build):
            self.build = model
        else:
            self.build = on_first_device(settings.device, lambda device: _compile_unless_npu(model, settings, device))
        self.signature = signature
        self.compiled = self.build.compiled
        self.device = self.build.device
        self.parallel_requests = int(self.compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS"))
        self._output_names = [spec.name for spec in signature.outputs]
        self._batch = 1 if self.build.squeezed else self.build.batch or signature.fixed_batch
        self._check = InputChecker(signature, any_batch=self._batch is not None, narrow_integers=True)
        self._pool = Pool(self.build)
        self._usual: tuple[tuple[int, ...], np.dtype[Any]] | None = None
        self._any_batch_pool: Pool | None = None
        self._build_any_batch = self.build.for_any_batch
        self._building = threading.Lock()
        # Set by an owner that decodes beside `map` and `map_samples`, on the same threads.
        self.quota = ThreadQuota()

    @classmethod
    def of_any_outputs(cls, model: ov.Model, signature: Signature, settings: Settings) -> Engine:
        """Return an engine for a graph with the inputs of `signature` but other outputs, named by position."""
        outputs = tuple(TensorSpec(str(index), (), "float32") for index in range(len(model.outputs)))
        return cls(model, Signature(signature.inputs, outputs), settings)

    def __call__(self, inputs: Any) -> Tensors:
        return self._named(self.in_order(inputs))

    def in_order(self, inputs: Any) -> list[Array]:
        """Run the model once, and return its outputs in the signature's order."""
        # A model leaves the processor's caches cold, and each function on the way then takes microseconds. So one
        # array like the last goes straight to a request.
        if type(inputs) is np.ndarray and (inputs.shape, inputs.dtype) == self._usual:
            request = self._pool.take()
            outputs = request.run(inputs)
            request.idle.append(request)
            return outputs
        arrays = self._check(inputs)
        pool = self._pool_for(arrays)
        if pool is self._pool and len(arrays) == 1 and not self._check.reads_values:
            self._usual = arrays[0].shape, arrays[0].dtype
        if pool is None:
            return list(self._in_parts(arrays).values())
        request = pool.take()
        request.fill(arrays)
        outputs = request.run()
        request.idle.append(request)
        return outputs

    def map(self, stream: Iterable[Any]) -> Iterator[Tensors]:
        """Yield the outputs for each set of inputs, in order. The next inputs are made while earlier ones run."""
        yield from map(self._named, self._pipelined(map(self._check, stream)))

    def map_samples(self, samples: Iterable[Tensors]) -> Iterator[Tensors]:
        """Yield the outputs for each single sample, running the samples in the batches that were compiled for."""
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
        """Yield each call's outputs in order, with as many calls under way as the device can run, plus `spare`."""
        running: _Running = deque()
        # Only a thread that waits for a request can give its share of a quota back the moment that it ends.
        is_counted = self.quota.is_limited and self.device == "CPU"
        waiters = ThreadPoolExecutor(self.parallel_requests, "ovdeploy-infer") if is_counted else None
        share = math.ceil((self.build.threads or 1) / (self.build.streams or 1)) if is_counted else 0

        def start(request: InferRequest) -> tuple[Callable[[], list[Array]], Callable[[], object]]:
            if waiters:
                future = submitted(waiters, self.quota.counted(request.run, share))
                return future.result, future.cancel
            request.start()
            return request.finish, request.cancel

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
        """Return the pool whose model takes this batch size, or None if the batch has to be split."""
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

    def _in_parts(self, arrays: Sequence[Array]) -> Tensors:
        """Run a batch in parts of the size that the model takes, and join their outputs."""
        parts = self._pipelined(split(arrays, self._batch or 1))
        return joined(parts, self.signature, len(arrays[0]), self.build.squeezed)


def _finished(running: _Running, keep: int) -> Iterator[list[Array]]:
    """Wait for the oldest running calls and yield their outputs, until only `keep` are left."""
    while len(running) > keep:
        request, finish, _ = running.popleft()
        outputs = finish()
        request.idle.append(request)
        yield outputs
