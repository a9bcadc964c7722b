"""What a checkpoint holds, shown without its architecture."""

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
    name: str
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class CheckpointSummary(Result):
    model: str
    kind: str
    format: str
    size_bytes: int
    # The set of weights that is described, and every set in the file.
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
    """The description, and the weights that it describes."""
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
