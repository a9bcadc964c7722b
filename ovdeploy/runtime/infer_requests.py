"""Runs single calls of a compiled model, and keeps idle infer requests for the next."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence

import openvino as ov

from ovdeploy.bundle.openvino_internals import native_infer
from ovdeploy.errors import InputError, gist
from ovdeploy.runtime import lifecycle
from ovdeploy.runtime.builds import Build
from ovdeploy.signature import Array, format_shape

# How the name of the output that `range_checks` adds begins. The rest says what each check is, so that a model from
# the compile cache explains itself.
RANGE_CHECKS = "ovdeploy range checks "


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
        """Return an idle infer request, or a new one if all are busy. After using it, append it to `request.idle`."""
        try:
            return self.idle.pop()
        except IndexError:
            with lifecycle.in_openvino(), self._renewing:
                if self._is_spoilt:
                    self._compiled = lifecycle.kept_after_fork(self._build.fresh_copy())
                    self._is_spoilt = False
                return InferRequest(self._compiled, self._checks, self.idle, self._note_failure)

    def _note_failure(self) -> None:
        """Note that a call failed. On the CPU, later calls then run on a fresh copy of the compiled model.

        The CPU plugin keeps the shapes of a call that failed halfway, and applies them to later calls of any request.
        """
        if self._build.device == "CPU":
            with self._renewing:
                self._is_spoilt = True
                self.idle = deque()


def _range_checks(compiled: ov.CompiledModel) -> Callable[[list[Array]], list[Array]] | None:
    """Return a function that checks a call's outputs for integers that went out of range, or None if the model was
    compiled without such checks.

    The function raises InputError if one did, and otherwise returns the outputs without the one that the checks added.
    """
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
        """Run the model, wait, and return its outputs.

        For a model with one input, that array can be passed as `only_input`. Otherwise call `fill` with the inputs
        first.
        """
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
        """Start running the model on the inputs given to `fill`, and return at once. `finish` gives the outputs."""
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
