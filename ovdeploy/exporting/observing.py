"""Watches one forward pass: which module calls each operator, and where Python reads an input's values or a size."""

from __future__ import annotations

import contextlib
import dis
import functools
import operator
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from ovdeploy.checkpoints.torch_internals import PACK
from ovdeploy.exporting import size_log
from ovdeploy.exporting.flattening import FlatModule
from ovdeploy.exporting.size_log import Kind, Place, SizeLog
from ovdeploy.exporting.value_log import COUNTS, READS, ValueLog
from ovdeploy.signature import Limit, Tensors

# torch reads values for its own checks, and the lengths of packed sequences, which are traced in another way.
_HARMLESS_READERS = ("torch", "torch.nn.utils.rnn", "torch.nn.modules.rnn")
_PASSING_ON = ("torch._tensor", "torch.overrides", "torch.functional")
# These give the values that they are given.
_MOVES = frozenset({"to", "cpu", "long", "int", "sort", "view", "reshape", "flatten", "squeeze", "contiguous"})
_COMPARISONS = re.compile(r"(__)?(eq|ne|lt|le|gt|ge)(__)?")
# What a call costs beside its elements.
_CALL_COST = 2000
# How many weights cost as much as one element of an activation.
_WEIGHTS_PER_ELEMENT = 4
# An element of an input or an output is also made up, kept and compared.
_KEPT_COST = 32


class ForwardObserver(TorchFunctionMode):
    """Records what a torch model does in one forward pass, which `watch` runs.

    Above all it notes where Python code reads a tensor's values or sizes, since tracing turns the results into
    constants. It also notes which module calls each operator, and which input values torch would refuse.
    """

    def __init__(self) -> None:
        super().__init__()
        # None where the model failed.
        self.outputs: Tensors | None = None
        self.values = ValueLog()
        # The whole numbers that the inputs' values are compared with.
        self.thresholds: set[int] = set()
        self.sizes = SizeLog(self._place_of_arithmetic)
        # The lengths of the embedding tables. Unlike indexing, they take no negative ids.
        self.embedding_rows: set[int] = set()
        # What torch demands of an input's values, where the graph does not show it.
        self.limits: dict[str, Limit] = {}
        # The first line that computes in float64.
        self.float64: Place | None = None
        # For each BatchNorm, the module that made its input.
        self.normalised_layers: dict[str, str] = {}
        # A recurrent module's name, once for each of its layers, in the order they ran.
        self.recurrent_layers: list[str] = []
        self._makers: dict[int, str] = {}
        self._callers: dict[str, str] = {}
        self._running = [""]
        # The integer tensors that hold an input's own values, with that input's name.
        self._copies: list[tuple[torch.Tensor, str]] = []

    @classmethod
    def watch(cls, flat: FlatModule, example: Tensors) -> ForwardObserver:
        """Run the model once on `example`, and return what was observed. If the model fails, `outputs` stays None."""
        observer = cls()
        # What is seen here only improves messages and checks, so a model that objects is still exported.
        with contextlib.suppress(Exception), contextlib.ExitStack() as hooks:
            hooks.callback(observer.sizes.close)
            for name, module in flat.inner.named_modules():
                if isinstance(module, torch.jit.ScriptModule):
                    # Through the base class, because TorchScript hides this method.
                    hooks.enter_context(torch.nn.Module.register_forward_hook(module, observer._leave_script))
                    if module.original_name in ("Embedding", "EmbeddingBag"):
                        observer.embedding_rows.add(len(module.weight))
                elif name:
                    hooks.enter_context(module.register_forward_pre_hook(observer._entering(name)))
                    hooks.enter_context(module.register_forward_hook(observer._leave))
            observer.outputs = flat.run(example, functools.partial(observer._watching, list(example)))
            observer.values.add_uses_of_sizes(observer.sizes)
            observer.sizes.activations += _KEPT_COST * sum(
                a.size for a in (*example.values(), *observer.outputs.values())
            )
        return observer

    @property
    def reads(self) -> list[Place]:
        """Return the lines at which the model's Python read a value from its inputs, which tracing would freeze."""
        return [reading.place for reading in self.values.readings]

    def called(self, function: str) -> bool:
        return function in self._callers

    def caller_of(self, operator: str) -> str | None:
        """Return the first module that called an operator such as `aten::fft_fft` or `aten.cummax.default`, or None."""
        names = re.split(r"::|\.", operator)[1:] or [operator]
        called = {re.sub(r"^_*(linalg_|special_)?", "", key): module for key, module in self._callers.items()}
        stem = re.sub(r"^_*(linalg_|special_)?", "", names[0])
        return called.get(stem, next((m for key, m in called.items() if len(key) > 3 and key in stem), None))

    def _watching(self, names: list[str], tensors: tuple[torch.Tensor, ...]) -> ForwardObserver:
        self._copies = [
            (tensor, name) for tensor, name in zip(tensors, names, strict=True) if not tensor.is_floating_point()
        ]
        self.values.start(tensors)
        return self

    def _entering(self, name: str) -> Any:
        def enter(module: torch.nn.Module, args: tuple[Any, ...]) -> None:
            self._count_loop(_caller("torch.nn.modules.module"))
            self._running.append(name)
            if isinstance(module, torch.nn.RNNBase):
                # The two directions of a packed sequence become a layer each.
                apart = module.bidirectional and any(isinstance(arg, PackedSequence) for arg in args)
                layer_count = 2 * module.num_layers if apart else module.num_layers
                self.recurrent_layers += [name] * layer_count
            if hasattr(module, "running_var") and args and id(args[0]) in self._makers:
                self.normalised_layers[name] = self._makers[id(args[0])]

        return enter

    def _leave(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        name = self._running.pop()
        if getattr(getattr(module, "weight", None), "ndim", 0) > 1:
            self._makers = {id(output): name}

    def _leave_script(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        """Mark a TorchScript module's outputs as derived from the model's inputs, if its arguments are.

        This is a forward hook, which is needed because the calls inside such a module cannot be watched.
        """
        self.values.follow("", list(_tensors(args)), list(_tensors(output)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        kwargs = kwargs or {}
        self._callers.setdefault(name, self._running[-1])
        result = func(*args, **kwargs)
        frame = _caller(*_PASSING_ON)
        given = list(_tensors((args, kwargs)))
        made = list(_tensors(result))
        self.values.lines.add((frame.f_code.co_filename, frame.f_lineno))
        if self.values.follow(name, given, made):
            self._log_reading(name, given[0], result, frame)
            if _COMPARISONS.fullmatch(name) and not given[0].is_floating_point():
                self.thresholds.update(value for value in args if type(value) is int)
        if made:
            self._follow_values(name, given, made[0])
            self._count_loop(frame)
            self._count_cost(name, given, made)
        if name in ("embedding", "embedding_bag"):
            self.embedding_rows.add(len(max(given[:2], key=torch.is_floating_point)))
        elif name == "one_hot":
            self.embedding_rows.add(result.shape[-1])
        if not self.float64 and any(tensor.dtype == torch.float64 for tensor in made):
            self.float64 = self._place(frame)
        is_shape = name == "__get__" and getattr(func.__self__, "__name__", "") == "shape"
        known = len(self.sizes.reads)
        result = self._with_sizes_logged("size" if is_shape else name, args, kwargs, result, frame)
        length = self.values.selection_length(given[0]) if given else None
        if length is not None:
            new = list(self.sizes.reads.items())[known:]
            self.values.note_sizes(key for key, size in new if size == length or name == "numel")
        return result

    def _log_reading(self, name: str, tensor: torch.Tensor, result: Any, frame: FrameType) -> None:
        place = Place(self._running[-1], frame.f_code.co_filename, frame.f_lineno)
        if name in READS and _module_of(frame) not in _HARMLESS_READERS:
            self.values.read(place, result)
        elif name == "unbind" and not place.in_library and self.values.selection_length(tensor) == len(result):
            # A loop over the selected elements.
            self.values.read(place, len(result))

    def _follow_values(self, name: str, given: list[torch.Tensor], made: torch.Tensor) -> None:
        if not given or name not in (*_MOVES, PACK, "embedding_bag"):
            return
        watched = given[-1] if name == PACK else given[0]
        origin = next((origin for tensor, origin in self._copies if tensor is watched), None)
        if origin is None:
            return
        if name == PACK:
            reason = "a packed sequence has at least one step"
            self.limits[origin] = Limit(origin, axis=None, least=1, most=None, reason=reason)
        elif name == "embedding_bag":
            rows = len(given[1])
            reason = f"its embedding table has {rows:,} rows"
            self.limits[origin] = Limit(origin, axis=None, least=0, most=rows - 1, reason=reason)
        else:
            self._copies.append((made, origin))

    def _with_sizes_logged(self, name: str, args: Any, kwargs: Any, result: Any, frame: FrameType) -> Any:
        if name not in ("size", "numel", "__len__", "__getitem__", "split"):
            return result
        place = self._place(frame)
        if place is None:
            return result
        if name in ("__getitem__", "split"):
            # A loop over pieces runs once while the axis is shorter than one piece.
            kind: Kind = "pieces" if name == "split" else "division"
            cuts = _split(*args, **kwargs) if name == "split" else _slices_past_the_end(args[0].shape, args[1])
            for size, stop in cuts:
                self.sizes.apply(operator.gt, (self.sizes.read(size, place), stop), kind, place)
            return result
        if isinstance(result, torch.Size):
            return torch.Size([self.sizes.read(size, place) for size in result])
        size = self.sizes.read(result, place)
        return self.sizes.apply(int, (size,), "number", place) if name == "__len__" else size

    def _count_cost(self, name: str, given: list[torch.Tensor], made: list[torch.Tensor]) -> None:
        self.sizes.activations += _CALL_COST + sum(tensor.numel() for tensor in made)
        if "attention" in name and given[0].ndim > 1:
            self.sizes.activations += given[0].numel() * max(given[0].shape[:-1]) // max(given[0].shape[-1], 1)
        self.sizes.weights += sum(t.numel() for t in given if isinstance(t, torch.nn.Parameter)) // _WEIGHTS_PER_ELEMENT

    def _count_loop(self, frame: FrameType) -> None:
        line = _loop_around(frame.f_code, frame.f_lasti) if self._place(frame) else None
        if line:
            self.sizes.loops[Place(self._running[-1], frame.f_code.co_filename, line)] += 1

    def _place_of_arithmetic(self) -> Place | None:
        frame = sys._getframe(1)
        while frame.f_back and _module_of(frame) == size_log.__name__:
            frame = frame.f_back
        return self._place(frame)

    def _place(self, frame: FrameType) -> Place | None:
        """Return the model's line that `frame` is running, or None if the frame is in torch's code or in ours."""
        if _module_of(frame).startswith(("torch.", "ovdeploy.exporting.")):
            return None
        return Place(self._running[-1], frame.f_code.co_filename, frame.f_lineno)


class TracedReads(TorchFunctionMode):
    """A torch mode that collects the (file, line) of each place where Python reads a tensor's values or length.

    It is active while a model is traced, since libraries often skip then the reads that they make in an ordinary run.
    """

    def __init__(self) -> None:
        super().__init__()
        self.lines: set[tuple[str, int]] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").partition(".")[0] in READS | COUNTS:
            frame = _caller(*_PASSING_ON)
            self.lines.add((frame.f_code.co_filename, frame.f_lineno))
        return func(*args, **(kwargs or {}))


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _caller(*passed_through: str) -> FrameType:
    frame = sys._getframe(2)
    while frame.f_back and _module_of(frame) in passed_through:
        frame = frame.f_back
    return frame


def _loop_around(code: CodeType, offset: int) -> int | None:
    """Return the line of the innermost `for` loop around a bytecode instruction, or None if it is in no loop."""
    return next((line for start, end, line in reversed(_loops(code)) if start < offset < end), None)


@functools.lru_cache(maxsize=512)
def _loops(code: CodeType) -> list[tuple[int, int, int | None]]:
    steps = dis.get_instructions(code)
    return [(s.offset, s.argval, s.positions.lineno) for s in steps if s.opname == "FOR_ITER" and s.positions]


def _split(tensor: torch.Tensor, *rest: Any, dim: int = 0, **named: Any) -> Iterator[tuple[int, int]]:
    """Yield the axis's size and one piece's size for a call of `Tensor.split`, if all its pieces have one size."""
    piece, dim = (*rest, *named.values(), dim)[:2]
    if type(piece) is int:
        yield tensor.shape[dim], piece


def _slices_past_the_end(shape: torch.Size, index: Any) -> Iterator[tuple[int, int]]:
    parts = [part for part in (index if isinstance(index, tuple) else (index,)) if part is not None]
    from_end = False
    for position, part in enumerate(parts):
        from_end |= part is Ellipsis
        if isinstance(part, slice) and isinstance(part.stop, int):
            size = shape[position - len(parts) if from_end else position]
            if part.stop > size:
                yield size, part.stop


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from _tensors(item)
