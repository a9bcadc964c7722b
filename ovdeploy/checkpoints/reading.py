"""Finds the weights, and what was saved beside them, in a checkpoint file."""

from __future__ import annotations

import dataclasses
import json
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ovdeploy import journal
from ovdeploy.checkpoints.formats import detect_format
from ovdeploy.checkpoints.own_format import HEADER_KEY, Stored, parse_checkpoint
from ovdeploy.checkpoints.torch_internals import EXTRA_STATE, is_module_state, layer_versions, module_tensors
from ovdeploy.checkpoints.unpickling import StandIn, plain_array, read_pickle
from ovdeploy.errors import InputError, first_few, gist, nearest

Weights = dict[str, torch.Tensor]

_USUAL_KEYS = ("", "state_dict", "model", "model_state_dict", "model_state", "net", "network", "weights")
_NOT_WEIGHTS = re.compile(r"optim|sched|scaler|rng|random_state|callbacks|loops", re.IGNORECASE)
_MAX_DEPTH = 3


class StateDict(Weights):
    """A dict of a checkpoint's tensors by name, which also carries the rest of what load_state_dict reads.

    `others` holds the entries that are not tensors, and `versions` the version that torch noted for each layer.
    """

    def __init__(self, tensors: Weights, others: Mapping[str, Any], versions: Mapping[str, Any]) -> None:
        super().__init__(tensors)
        self.others = others
        self.versions = versions

    @classmethod
    def of(cls, weights: Weights) -> StateDict:
        return weights if isinstance(weights, StateDict) else cls(weights, {}, {})

    def renamed(self, rename: Callable[[str], str | None]) -> StateDict:
        """Return a copy with each entry renamed by `rename`, leaving out the entries for which it gives None."""

        def moved(entries: Mapping[str, Any]) -> dict[str, Any]:
            return {new: item for name, item in entries.items() if (new := rename(name)) is not None}

        versions = moved({f"{layer}.".lstrip("."): facts for layer, facts in self.versions.items()})
        return StateDict(moved(self), moved(self.others), {name.rstrip("."): v for name, v in versions.items()})

    def under(self, prefix: str) -> StateDict:
        """Return the entries whose names begin with `prefix`, with that prefix removed."""
        return self.renamed(lambda name: name.removeprefix(prefix) if name.startswith(prefix) else None)


@dataclass(frozen=True)
class Checkpoint:
    """The content of a checkpoint file: its sets of weights, and what was saved beside them."""

    path: Path
    format: str
    # Every state dict in the file, under its dotted key; "" is the file itself.
    state_dicts: dict[str, Weights] = field(repr=False)
    # Everything else, as plain data with stand-ins for objects.
    extras: Mapping[Any, Any] = field(repr=False)
    # The class of each state dict that was pickled as a whole module.
    pickled_classes: Mapping[str, str] = field(default_factory=dict)
    # Set for a checkpoint that ovdeploy wrote.
    own: Stored | None = None

    @property
    def usual_keys(self) -> list[str]:
        """Return the keys in `state_dicts` that could be the default weights: one, or several if none stands out.

        A usual name such as "state_dict" wins, and averaged (EMA) weights come last.
        """
        keys = list(self.state_dicts)
        usual = [key for name in _USUAL_KEYS for key in keys if key == name]
        return usual[:1] or [key for key in keys if "ema" not in key.lower()] or keys

    def choose(self, key: str | None = None) -> tuple[str, Weights]:
        """Return a key and the weights under it: those that `key` names, or else the file's default set.

        `key` may go on into a prefix of the weights' names, as in "state_dict.backbone". Raise InputError if it matches
        nothing, or if it is None and no set stands out.
        """
        if key is not None:
            return key, self._under(key)
        keys = list(self.state_dicts)
        candidates = self.usual_keys
        if len(candidates) > 1:
            raise InputError(f"{self.path} holds several sets of weights: {first_few(keys)}. Choose with --key.")
        return candidates[0], self.state_dicts[candidates[0]]

    def _under(self, key: str) -> Weights:
        if key in self.state_dicts:
            return self.state_dicts[key]
        for outer, weights in self.state_dicts.items():
            prefix = key.removeprefix(f"{outer}.").rstrip(".") + "."
            inner = StateDict.of(weights).under(prefix)
            if inner:
                return inner
        keys = [name for name in self.state_dicts if name]
        present = f"it has {first_few(keys)}" if keys else "it is a bare state dict"
        raise InputError(f"{self.path} has no weights under '{key}'; {present}.{nearest(key, keys)}")

    @property
    def metadata(self) -> dict[str, Any]:
        """Return the numbers and texts that were saved beside the weights, such as the epoch, under dotted keys."""
        return dict(_scalars(self.extras, "", _MAX_DEPTH))


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a pickle or safetensors file as a `Checkpoint`, without running any code from it."""
    kind = detect_format(path)
    content = read_content(path)
    header = _safetensors_header(path) if kind == "safetensors" else {}
    if HEADER_KEY in header:
        return _own(path, header[HEADER_KEY], content)
    checkpoint = checkpoint_of(content, path)
    if kind == "safetensors":
        return dataclasses.replace(checkpoint, format=kind, extras=header)
    return dataclasses.replace(checkpoint, format=f"torch ({'zip' if zipfile.is_zipfile(path) else 'legacy'})")


def checkpoint_of(content: Any, path: Path) -> Checkpoint:
    """Find the state dicts in `content`, which is what torch.load would return, and return them as a `Checkpoint`."""
    found = dict(_state_dicts(content, "", _MAX_DEPTH))
    modules = {key: item for key, item in found.items() if is_module_state(item)}
    state_dicts = found | {key: dict(module_tensors(item)) for key, item in modules.items()}
    if not state_dicts:
        held = f"the keys {first_few(content)}" if isinstance(content, Mapping) and content else "no named tensors"
        raise InputError(f"{path} holds no model weights; it has {held}. Save model.state_dict() with torch.save.")
    extras: Mapping[Any, Any] = {}
    if isinstance(content, Mapping) and not is_module_state(content):
        extras = {key: item for key, item in content.items() if key not in state_dicts.get("", ())}
    classes = {key: getattr(item, "class_name", "") for key, item in modules.items()}
    return Checkpoint(path=path, format="torch", state_dicts=state_dicts, extras=extras, pickled_classes=classes)


def was_written_by_a_verb(path: Path) -> bool:
    """Return whether a verb such as `prune` or `finetune` wrote this checkpoint.

    It is False for a file that the user wrote with save_checkpoint, and for one that cannot be read.
    """
    try:
        return "verb" in json.loads(_safetensors_header(path)[HEADER_KEY])["recipe"]
    # safetensors has an error type of its own.
    except Exception:
        return False


def _safetensors_header(path: Path) -> dict[str, str]:
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        return file.metadata() or {}


def _own(path: Path, header: str, tensors: Weights) -> Checkpoint:
    weights, stored = parse_checkpoint(path, header, tensors)
    shown = {"architecture": stored.architecture, "resumable": stored.training is not None}
    extras = shown | {"recipe": stored.recipe, "versions": stored.versions} | dict(stored.nncf_config or {})
    return Checkpoint(path, "ovdeploy", {"": weights}, extras, own=stored)


def read_content(path: Path) -> Any:
    """Return whatever a pickle or safetensors file holds, with inert stand-ins for objects of other classes."""
    kind = detect_format(path)
    try:
        with journal.quiet():
            if kind == "safetensors":
                from safetensors.torch import load_file

                # Copies, as the tensors would keep the file mapped, and Windows cannot replace a mapped file.
                return {name: tensor.clone() for name, tensor in load_file(path).items()}
            if kind != "pickle":
                raise ValueError(f"it is a {kind} program")
            with path.open("rb") as file:
                return read_pickle(file)
    # A damaged pickle can fail in any way at all.
    except Exception as error:
        raise InputError(
            f"{path} cannot be read as a PyTorch checkpoint: it is cut short, damaged or another kind of "
            f"file ({gist(error, 100)}). Check that it was copied whole."
        ) from error


def _state_dicts(value: Any, key: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the content of each state dict and each pickled module inside `value`."""
    if is_module_state(value):
        yield key, value
        return
    if isinstance(value, list | tuple) and not key:
        value = {str(position): item for position, item in enumerate(value)}
    if not isinstance(value, Mapping) or not depth:
        return
    nested = [
        found
        for name, item in value.items()
        if isinstance(name, str) and not _NOT_WEIGHTS.search(name) and not name.endswith(EXTRA_STATE)
        for found in _state_dicts(item, f"{key}.{name}".lstrip("."), depth - 1)
    ]
    items = {name: plain_array(item) for name, item in value.items() if isinstance(name, str)}
    tensors = {name: item for name, item in items.items() if _is_numbers(item)}
    # A best accuracy or a loss history is often a tensor too; a layer's tensors have other names.
    is_all_of_it = not nested and len(tensors.keys() - {EXTRA_STATE}) == len(value.keys() - {EXTRA_STATE})
    versions = layer_versions(value)
    has_layer_names = any("." in name or name == "weight" for name in tensors)
    if tensors and (versions or has_layer_names or (is_all_of_it and key in _USUAL_KEYS)):
        others = {name: item for name, item in items.items() if name not in tensors}
        weights = {n: t if isinstance(t, torch.Tensor) else torch.tensor(t) for n, t in tensors.items()}
        yield key, StateDict(weights, others, versions)
    yield from nested


def _is_numbers(item: Any) -> bool:
    return isinstance(item, torch.Tensor) or (isinstance(item, np.ndarray) and item.dtype.kind in "biuf")


def _scalars(value: Any, key: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        if value.ndim == 0:
            yield key, value.item()
    elif isinstance(value, str | int | float):
        yield key, value
    elif isinstance(value, list | tuple):
        if all(isinstance(item, str | int | float) for item in value):
            yield key, list(value)
    elif isinstance(value, StandIn) and not value:
        yield key, repr(value)
    elif isinstance(value, Mapping) and depth and not is_module_state(value):
        for name, item in value.items():
            if isinstance(name, str) and "." not in name and not _NOT_WEIGHTS.search(key):
                yield from _scalars(item, f"{key}.{name}".lstrip("."), depth - 1)
