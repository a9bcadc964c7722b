"""Describes what a checkpoint holds, without building its architecture."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ovdeploy.checkpoints.compression import find_compression
from ovdeploy.checkpoints.formats import detect_format
from ovdeploy.checkpoints.loading import load_model
from ovdeploy.checkpoints.reading import Checkpoint, Weights, read_checkpoint
from ovdeploy.results import Result


@dataclass(frozen=True)
class StoredTensor:
    """One tensor in a checkpoint.

    Attributes:
        name: Its name in the state dict.
        shape: The size of each axis.
        dtype: torch's name for the type of its elements, such as "float32".
    """

    name: str
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class CheckpointSummary(Result):
    """What `inspect` reports of a checkpoint whose architecture it does not build.

    Attributes:
        model: The file's path.
        kind: Always "checkpoint", which tells this result from the others of `inspect`.
        format: How the file is stored, such as "safetensors" or "torch (zip)".
        size_bytes: The file's size.
        key: The key of the set of weights that is described; "" for a bare state dict.
        keys: The key of every set of weights in the file.
        pickled_class: The module's class, if it was pickled whole.
        values: The number of elements in all of the tensors.
        tensors: The name, shape and type of each tensor.
        metadata: The numbers and texts that were saved beside the weights, under dotted keys.
        nncf_compressed: Whether the file holds NNCF's quantizers or masks.
        nncf_api: The major version of NNCF that made those, if any.
        nncf_config: NNCF's config as text, if the file has one.
    """

    model: str
    kind: str
    format: str
    size_bytes: int
    key: str
    keys: tuple[str, ...]
    pickled_class: str | None
    values: int
    tensors: tuple[StoredTensor, ...] = field(repr=False)
    metadata: dict[str, Any]
    nncf_compressed: bool
    nncf_api: int | None
    nncf_config: str | None = field(repr=False)


def summarise(path: Path, key: str | None) -> tuple[CheckpointSummary, Weights]:
    """Return a description of a checkpoint, and the weights that it describes: those under `key`, or the usual ones."""
    kind = detect_format(path)
    if kind in ("torchscript", "pt2"):
        checkpoint = Checkpoint(path, kind, {"": dict(load_model(path, {}).module.state_dict())}, {})
    else:
        checkpoint = read_checkpoint(path)
    key, weights = checkpoint.choose(checkpoint.usual_keys[0] if key is None else key)
    compression = find_compression(checkpoint, weights)
    summary = CheckpointSummary(
        model=str(path),
        kind="checkpoint",
        format=checkpoint.format,
        size_bytes=path.stat().st_size,
        key=key,
        keys=tuple(checkpoint.state_dicts),
        pickled_class=checkpoint.pickled_classes.get(key),
        values=sum(tensor.numel() for tensor in weights.values()),
        tensors=tuple(StoredTensor(n, tuple(t.shape), str(t.dtype).removeprefix("torch.")) for n, t in weights.items()),
        metadata=checkpoint.metadata,
        nncf_compressed=compression is not None,
        nncf_api=compression.api if compression else None,
        nncf_config=compression.text if compression else None,
    )
    return summary, weights
