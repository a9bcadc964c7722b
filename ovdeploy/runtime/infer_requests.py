"""Runs single calls of a compiled model, and keeps idle infer requests for the next."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence

import openvino as ov

from ovdeploy.bundle.openvino_internals import native_infer
from ovdeploy.errors import InputError, gist
from ovdeploy.graph.steps import shorten_state
from ovdeploy.runtime import lifecycle
from ovdeploy.runtime.builds import Build
from ovdeploy.signature import Array, format_shape

# How the name of the output that `range_checks` adds begins. The rest says what each check is, so that a model from
# the compile cache explains itself.
RANGE_CHECKS = "ovdeploy range checks "
# A smaller array is copied sooner than OpenVINO is told where it is.
_SHARED_BYTES = 100_000
_SHARED_TYPES = (ov.Type.f32, ov.Type.u8)


class Pool:
    """Keeps a compiled model's idle infer requests, and makes another whenever calls overlap.

    deque's pop and append are atomic, so the usual path needs no lock.
    """

    def __init__(self, build: Build) -> None:
        self._build = build
        self._compiled = build.compiled
        self._checks = _range_checks(build.compiled)
        self.idle = self._new_idle()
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
                on_cpu = self._build.device == "CPU"
                return InferRequest(self._compiled, self._checks, self.idle, _weakly(self._note_failure), on_cpu=on_cpu)

    def _note_failure(self) -> None:
        """Note that a call failed. On the CPU, later calls then run on a fresh copy of the compiled model.

        The CPU plugin keeps the shapes of a call that failed halfway, and applies them to later calls of any request.
        """
        if self._build.device == "CPU":
            with self._renewing:
                self._is_spoilt = True
                self.idle = self._new_idle()

    def _new_idle(self) -> deque[InferRequest]:
        """Return an empty queue for idle requests, which is emptied again when the pool goes.

        Each request points back to its queue, and that cycle would keep hundreds of megabytes until a full collection.
        """
        idle: deque[InferRequest] = deque()
        weakref.finalize(self, idle.clear).atexit = False
        return idle


def _weakly(method: Callable[[], None]) -> Callable[[], None]:
    """Return a function that calls a method without keeping its object alive, and does nothing once that has gone."""
    reference = weakref.WeakMethod(method)

    def call() -> None:
        if alive := reference():
            alive()

    return call


def own_output_count(compiled: ov.CompiledModel) -> int:
    """Return how many outputs a compiled model has, not counting one that range checks added."""
    return len(compiled.outputs) - bool(_range_checks(compiled))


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

    On the CPU, `run` lets the model read a large input where it is. Other inputs are copied into its own buffers, and
    outputs out of them: given the caller's memory for an output, OpenVINO may answer wrongly, and overwrite an input.
    """

    def __init__(
        self,
        compiled: ov.CompiledModel,
        checks: Callable[[list[Array]], list[Array]] | None,
        idle: deque[InferRequest],
        note_failure: Callable[[], None],
        *,
        on_cpu: bool,
    ) -> None:
        self._checks = checks
        # Where it waits between calls. After a failure its pool no longer looks there.
        self.idle = idle
        self._note_failure = note_failure
        self._request = lifecycle.kept_after_fork(compiled.create_infer_request())
        self._types = [port.element_type for port in compiled.inputs]
        self._inputs: list[Array | None] = [None] * len(self._types)
        self._output_indices = range(len(compiled.outputs))
        self._on_cpu = on_cpu
        # On one thread, OpenVINO's `infer` swallows an error and gives the outputs of the call before. `wait` does not.
        self._must_wait = on_cpu and compiled.get_property("INFERENCE_NUM_THREADS") == 1
        self._shared_types = [kind.to_dtype() if on_cpu and kind in _SHARED_TYPES else None for kind in self._types]

    def fill(self, arrays: Sequence[Array]) -> None:
        """Copy the inputs of the next call into the request's buffers."""
        for index, array in enumerate(arrays):
            view = self._inputs[index]
            if view is None or view.shape != array.shape:
                view = self._new_buffer(index, array.shape)
            view[...] = array

    def run(self, arrays: Sequence[Array] = (), kept: Sequence[int] | None = None) -> list[Array]:
        """Run the model on `arrays`, or without them on the inputs given to `fill`, and return its outputs.

        `kept` has the positions of the outputs to return. The default is all.
        """
        for index, array in enumerate(arrays):
            view = self._inputs[index]
            if array.nbytes >= _SHARED_BYTES and self._can_share(index, array):
                self._set_input(index, ov.Tensor(array, shared_memory=True))
            elif view is not None and view.shape == array.shape:
                view[...] = array
            else:
                self._new_buffer(index, array.shape)[...] = array
        # lifecycle.in_openvino, written out: this is the path whose microseconds count.
        lifecycle.inside.append(None)
        try:
            if lifecycle.is_unsafe:
                lifecycle.require_safe()
            if self._must_wait:
                self._request.start_async()
                self._request.wait()
                return self._results(kept)
            outputs = [*native_infer(self._request, {}, kept is not None, False).values()]
        except RuntimeError as error:
            raise self._failure(error, arrays or self._inputs) from error
        finally:
            lifecycle.inside.pop()
        if self._checks:
            outputs = self._checks(outputs)
        return outputs if kept is None else [outputs[index].copy() for index in kept]

    def start(self) -> None:
        """Start running the model on the inputs given to `fill`, and return at once. `finish` gives the outputs."""
        with lifecycle.in_openvino():
            self._request.start_async()

    def finish(self, kept: Sequence[int] | None = None) -> list[Array]:
        """Wait for the call that `start` began, and return its outputs, or those at the positions `kept`.

        It waits and uses no callback, since an exception in OpenVINO's callback aborts the process.
        """
        try:
            with lifecycle.in_openvino():
                self._request.wait()
        except RuntimeError as error:
            raise self._failure(error, self._inputs) from error
        return self._results(kept)

    def _results(self, kept: Sequence[int] | None) -> list[Array]:
        """Return copies of the outputs of the call that has ended, or of those at the positions `kept`."""
        views = [self._request.get_output_tensor(index).data for index in self._output_indices]
        if self._checks:
            views = self._checks(views)
        return [views[index].copy() for index in (range(len(views)) if kept is None else kept)]

    def reset_state(self) -> None:
        """Make a model that keeps a state forget its earlier calls."""
        with lifecycle.in_openvino():
            self._request.reset_state()

    def shorten_state(self, count: int) -> None:
        """Make a causal model forget its last `count` calls."""
        with lifecycle.in_openvino():
            shorten_state(self._request, count)

    def cancel(self) -> None:
        if not lifecycle.is_unsafe:
            self._request.cancel()

    def _can_share(self, index: int, array: Array) -> bool:
        """Return whether the model can read this input from the array's own memory."""
        dtype = self._shared_types[index]
        return dtype is not None and array.dtype == dtype and array.flags.carray

    def _new_buffer(self, index: int, shape: tuple[int, ...]) -> Array:
        """Give an input a buffer of this shape, and return it."""
        # A request's first tensor is memory that a GPU reads without another copy.
        tensor = None if self._on_cpu or self._inputs[index] is not None else self._request.get_input_tensor(index)
        if tensor is None or tuple(tensor.shape) != shape:
            tensor = ov.Tensor(self._types[index], shape)
            self._set_input(index, tensor)
        view: Array = tensor.data
        self._inputs[index] = view
        return view

    def _set_input(self, index: int, tensor: ov.Tensor) -> None:
        try:
            self._request.set_input_tensor(index, tensor)
        except RuntimeError as error:
            shape = format_shape(tuple(tensor.shape))
            raise InputError(f"The model cannot take the shape {shape}: {gist(error)}.") from error
        self._inputs[index] = None

    def _failure(self, error: RuntimeError, inputs: Sequence[Array | None]) -> InputError:
        self._note_failure()
        shapes = ", ".join(format_shape(array.shape) for array in inputs if array is not None)
        return InputError(f"The model cannot run on inputs of shape {shapes}: {gist(error)}.")
