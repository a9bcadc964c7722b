"""Reads a torch pickle without importing or calling anything that it names.

`weights_only=True` refuses much of what real checkpoints hold: a Namespace, NumPy scalars, dict
subclasses, whole modules, other pickle protocols. Here the few constructors that make tensors and plain
values are allowed, and every other name becomes an inert stand-in that only keeps its arguments.
"""

from __future__ import annotations

import collections
import io
import pickle
import types
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import torch

from ovdeploy.checkpoints.torch_internals import tensor_rebuilders


class StandIn(dict[Any, Any]):
    """An inert dict in place of a pickled object whose class was not imported. It holds its attributes and items."""

    class_name = ""
    # torch's legacy loader asks this of every pickled module class.
    dump_patches = False
    arguments: tuple[Any, ...]
    elements: list[Any]

    def __new__(cls, *arguments: Any, **_: Any) -> StandIn:
        made = super().__new__(cls)
        made.arguments = arguments
        made.elements = []
        return made

    def __init__(self, *arguments: Any, **_: Any) -> None:
        if arguments and isinstance(arguments[0], dict):
            self.update(arguments[0])

    def __setstate__(self, state: Any) -> None:
        parts = state if isinstance(state, tuple) else (state,)
        for part in parts:
            if isinstance(part, dict):
                self.update(part)

    def append(self, item: Any) -> None:
        self.elements.append(item)

    def extend(self, items: Any) -> None:
        self.elements.extend(items)

    add = append

    def __call__(self, *arguments: Any) -> StandIn:
        return type(self)(*arguments)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __repr__(self) -> str:
        return f"<{self.class_name}>"


class _Array(StandIn):
    """A stand-in for a pickled NumPy array, which reads the bytes itself because NumPy's unpickling trusts the file."""

    class_name = "numpy.ndarray"

    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, fortran_order, content = state
        if isinstance(content, bytes):
            self["array"] = _from_bytes(content, dtype, shape, "F" if fortran_order else "C")


def _from_bytes(content: bytes, dtype: Any, shape: Any, order: Any, *_: Any) -> Any:
    kind = np.dtype(dtype.arguments[0])
    return np.frombuffer(content, kind).reshape(shape, order=order) if kind.kind in "biufcSU" else None


def _scalar(dtype: Any, content: Any) -> Any:
    array = _from_bytes(content, dtype, (), "C") if isinstance(content, bytes) else None
    return None if array is None else array.item()


def _allowed() -> dict[str, Callable[..., Any]]:
    allowed: dict[str, Callable[..., Any]] = {
        "collections.OrderedDict": collections.OrderedDict,
        "builtins.set": set,
        "builtins.frozenset": frozenset,
        "_codecs.encode": lambda text, _: str.encode(text, "latin1"),
        "copyreg._reconstructor": lambda cls, *_: cls(),
        "torch.Size": tuple,
        **tensor_rebuilders(lambda content: read_pickle(io.BytesIO(content))),
    }
    for core in ("numpy.core", "numpy._core"):
        allowed[f"{core}.multiarray.scalar"] = _scalar
        allowed[f"{core}.multiarray._reconstruct"] = lambda *_: _Array()
        allowed[f"{core}.numeric._frombuffer"] = _from_bytes
    return allowed


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = {"__builtin__": "builtins", "copy_reg": "copyreg"}.get(module, module)
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return types.SimpleNamespace(dtype=torch.uint8)
        function = _allowed().get(f"{module}.{name}")
        if function:
            # A new wrapper each time, because a pickle can set attributes on what it is given.
            return lambda *arguments: function(*arguments)
        return type("StandIn", (StandIn,), {"class_name": f"{module}.{name}"})


def _load(file: IO[bytes], **options: Any) -> Any:
    return _Unpickler(file, **options).load()


def read_pickle(file: IO[bytes]) -> Any:
    """Return what `torch.save` or `pickle.dump` wrote, with inert stand-ins for objects of other classes."""
    start = file.read(32)
    file.seek(0)
    torch_magic_number = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
    if start.startswith(b"\x80") and torch_magic_number not in start:
        return _load(file)
    restricted = types.SimpleNamespace(__name__="restricted", Unpickler=_Unpickler, load=_load)
    return torch.load(file, map_location="cpu", pickle_module=restricted, weights_only=False)


def plain_array(value: Any) -> Any:
    """Return the NumPy array behind a stand-in for one, and any other value as it is."""
    return value.get("array") if isinstance(value, _Array) else value


def plain_data(value: Any) -> Any:
    """Return unpickled nested data with the placeholders for NumPy arrays turned into real arrays.

    Raise TypeError if it holds a placeholder for an object of any other class.
    """
    value = plain_array(value)
    if isinstance(value, StandIn) or (isinstance(value, type) and issubclass(value, StandIn)):
        raise TypeError(value.class_name)
    if type(value) in (dict, collections.OrderedDict):
        return type(value)((plain_data(key), plain_data(item)) for key, item in value.items())
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(map(plain_data, value))
    return value.copy() if isinstance(value, np.ndarray) else value
