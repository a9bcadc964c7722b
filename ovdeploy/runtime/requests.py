"""Infer requests, each serving one call at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import openvino as ov

from ovdeploy.bundle.openvino_internals import native_infer
from ovdeploy.errors import InputError, gist
from ovdeploy.runtime import lifecycle
from ovdeploy.signature import Array, format_shape


class Pool:
    """Grows to the number of calls that overlap. deque's pop and append are atomic, so it needs no lock."""

    def __init__(self, compiled: ov.CompiledModel) -> None:
        self._compiled = compiled
        self.idle: deque[Request] = deque()

    def take(self) -> Request:
        try:
            return self.idle.pop()
        except IndexError:
            with lifecycle.in_openvino():
                return Request(self._compiled)


class Request:
    """Inputs are copied into its own buffers and outputs out of them, so it never shares a caller's array."""

    def __init__(self, compiled: ov.CompiledModel) -> None:
        self._request = lifecycle.kept_after_fork(compiled.create_infer_request())
        self._types = [port.element_type for port in compiled.inputs]
        self._inputs: list[Array | None] = [None] * len(self._types)
        self._output_indices = range(len(compiled.outputs))

    def fill(self, arrays: Sequence[Array]) -> None:
        for index, array in enumerate(arrays):
            view = self._inputs[index]
            if view is None or view.shape != array.shape:
                view = self._inputs[index] = self._buffer(index, array.shape)
            view[...] = array

    def run(self) -> list[Array]:
        # lifecycle.in_openvino, written out: this is the path whose microseconds count.
        lifecycle.inside.append(None)
        try:
            if lifecycle.is_unsafe:
                lifecycle.require_safe()
            views = native_infer(self._request, {}, True, False)
        except RuntimeError as error:
            raise self._failure(error) from error
        finally:
            lifecycle.inside.pop()
        return [view.copy() for view in views.values()]

    def start(self) -> None:
        with lifecycle.in_openvino():
            self._request.start_async()

    def finish(self) -> list[Array]:
        """Waits rather than being called back: an exception in OpenVINO's callback aborts the process."""
        try:
            with lifecycle.in_openvino():
                self._request.wait()
        except RuntimeError as error:
            raise self._failure(error) from error
        return [self._request.get_output_tensor(index).data.copy() for index in self._output_indices]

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
        shapes = ", ".join(format_shape(view.shape) for view in self._inputs if view is not None)
        return InputError(f"The model cannot run on inputs of shape {shapes}: {gist(error)}.")
