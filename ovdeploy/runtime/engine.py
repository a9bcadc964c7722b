"""A compiled model that takes checked tensors from any number of threads."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov

from ovdeploy.bundle.signature import Array, Signature, Tensors, TensorSpec, format_shape
from ovdeploy.errors import InputError, OvdeployError, choose, gist
from ovdeploy.runtime.devices import core, resolve_device
from ovdeploy.runtime.inputs import by_position, checked

MODES = ("latency", "throughput")


@dataclass(frozen=True)
class Settings:
    device: str = "CPU"
    mode: str = "latency"
    # Always named: left alone, newer Xeons pick bf16 and GPUs f16, at which nothing was judged.
    inference_precision: str = "f32"
    threads: int | None = None
    profile: bool = False

    def properties(self, device: str) -> dict[str, Any]:
        properties: dict[str, Any] = {
            "PERFORMANCE_HINT": choose("mode", self.mode, MODES).upper(),
            "INFERENCE_PRECISION_HINT": self.inference_precision,
            "PERF_COUNT": self.profile,
        }
        if device == "CPU":
            # The default keeps kernels for thousands of input shapes, half a gigabyte of them.
            properties["CPU_RUNTIME_CACHE_CAPACITY"] = "256"
        if self.threads is not None:
            if self.threads < 1 or device != "CPU":
                raise InputError(f"threads must be 1 or more, on the CPU; got {self.threads} on {device}.")
            properties["INFERENCE_NUM_THREADS"] = self.threads
        return properties


class _Request:
    """An infer request with views of its own input buffers, so that it never holds a caller's array."""

    def __init__(self, compiled: ov.CompiledModel, input_count: int) -> None:
        self.request = compiled.create_infer_request()
        self.views: list[Array | None] = [None] * input_count

    def fill(self, arrays: Sequence[Array]) -> None:
        for index, array in enumerate(arrays):
            view = self.views[index]
            if view is None or view.shape != array.shape:
                tensor = ov.Tensor(self.request.get_input_tensor(index).element_type, array.shape)
                self.request.set_input_tensor(index, tensor)
                view = self.views[index] = tensor.data
            view[...] = array

    def outputs(self, names: Sequence[str]) -> Tensors:
        return {name: self.request.get_output_tensor(index).data.copy() for index, name in enumerate(names)}


class Engine:
    def __init__(self, model: ov.Model, signature: Signature, settings: Settings) -> None:
        self.signature = signature
        self.device = resolve_device(settings.device)
        try:
            self.compiled = core().compile_model(model, self.device, settings.properties(self.device))
        except RuntimeError as error:
            raise InputError(f"OpenVINO cannot compile the model for {self.device}: {gist(error)}.") from error
        self.parallel_requests = int(self.compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS"))
        self._output_names = [spec.name for spec in signature.outputs]
        self._fixed_batch = signature.fixed_batch
        # A request serves one call at a time. deque's pop and append are atomic, so no lock is needed.
        self._idle: deque[_Request] = deque()
        self._process = os.getpid()

    @classmethod
    def of_any_outputs(cls, model: ov.Model, signature: Signature, settings: Settings) -> Engine:
        """For a graph with the inputs of `signature` and other outputs, which are then named by position."""
        outputs = tuple(TensorSpec(str(index), (), "float32") for index in range(len(model.outputs)))
        return cls(model, Signature(signature.inputs, outputs), settings)

    def __call__(self, inputs: Any) -> Tensors:
        arrays = self._check(inputs)
        return self._infer_in_parts(arrays) if self._needs_parts(arrays) else self._infer(arrays)

    def map(self, stream: Iterable[Any]) -> Iterator[Tensors]:
        """Results in order, with the next inputs being made while earlier ones run.

        Requests are waited for, not called back: an exception in OpenVINO's callback aborts the process.
        """
        running: deque[tuple[_Request, list[Array]]] = deque()
        source = iter(stream)
        try:
            while True:
                try:
                    arrays = self._check(next(source))
                except Exception as stop:
                    # What came before a bad item is still delivered.
                    yield from self._finish(running, keep=0)
                    if isinstance(stop, StopIteration):
                        return
                    raise
                if self._needs_parts(arrays):
                    yield from self._finish(running, keep=0)
                    yield self._infer_in_parts(arrays)
                    continue
                slot = self._take(arrays)
                slot.request.start_async()
                running.append((slot, arrays))
                yield from self._finish(running, keep=self.parallel_requests)
        finally:
            for slot, _ in running:
                slot.request.cancel()

    def _finish(self, running: deque[tuple[_Request, list[Array]]], keep: int) -> Iterator[Tensors]:
        while len(running) > keep:
            slot, arrays = running.popleft()
            try:
                slot.request.wait()
            except RuntimeError as error:
                raise _failure(arrays, error) from error
            yield self._release(slot)

    def _check(self, inputs: Any) -> list[Array]:
        if os.getpid() != self._process:
            raise OvdeployError(
                "This model was loaded before a fork, and OpenVINO's threads do not survive one. "
                "Use the 'spawn' start method, or load it only after the fork."
            )
        specs, any_batch = self.signature.inputs, self._fixed_batch is not None
        values = by_position(self.signature, inputs)
        arrays = [checked(spec, value, any_batch=any_batch) for spec, value in zip(specs, values, strict=True)]
        if len(arrays) > 1 and self.signature.batched and len({len(array) for array in arrays}) > 1:
            sizes = ", ".join(f"{spec.name} {len(array)}" for spec, array in zip(specs, arrays, strict=True))
            raise InputError(f"The inputs have different batch sizes: {sizes}.")
        return arrays

    def _needs_parts(self, arrays: Sequence[Array]) -> bool:
        return self._fixed_batch is not None and len(arrays[0]) != self._fixed_batch

    def _take(self, arrays: Sequence[Array]) -> _Request:
        try:
            slot = self._idle.pop()
        except IndexError:
            slot = _Request(self.compiled, len(arrays))
        slot.fill(arrays)
        return slot

    def _release(self, slot: _Request) -> Tensors:
        outputs = slot.outputs(self._output_names)
        self._idle.append(slot)
        return outputs

    def _infer(self, arrays: Sequence[Array]) -> Tensors:
        slot = self._take(arrays)
        try:
            slot.request.infer(share_outputs=True)
        except RuntimeError as error:
            raise _failure(arrays, error) from error
        return self._release(slot)

    def _infer_in_parts(self, arrays: Sequence[Array]) -> Tensors:
        """Any batch size on a fixed-batch model; the last part is filled with repeats."""
        size, total = self._fixed_batch or 1, len(arrays[0])
        rows = (np.arange(start, start + size).clip(max=total - 1) for start in range(0, total, size))
        parts = [self._infer([array[part] for array in arrays]) for part in rows]
        return {
            spec.name: np.concatenate([part[spec.name] for part in parts], spec.batch_axis).take(
                np.arange(total), spec.batch_axis
            )
            for spec in self.signature.outputs
        }


def _failure(arrays: Sequence[Array], error: RuntimeError) -> InputError:
    shapes = ", ".join(format_shape(array.shape) for array in arrays)
    return InputError(f"The model cannot run on inputs of shape {shapes}: {gist(error)}.")
