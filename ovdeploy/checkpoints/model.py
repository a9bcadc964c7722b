"""Defines `TorchModel`, a loaded torch module together with what is known about it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ovdeploy.checkpoints.metadata import ModelMetadata
from ovdeploy.checkpoints.nncf_internals import quantizers
from ovdeploy.checkpoints.torch_internals import uses_torch_ao


@dataclass(frozen=True)
class TorchModel:
    """A loaded torch module, with its architecture's name, its metadata and the file that it came from."""

    module: torch.nn.Module = field(repr=False)
    architecture: str
    metadata: ModelMetadata = field(default_factory=ModelMetadata)
    # What builds the same architecture again; None where that is not plain data.
    arguments: Mapping[str, Any] | None = field(default=None, repr=False)
    path: Path | None = None
    # A copy from before `module` was rounded to float32, if it had float64 tensors.
    in_float64: torch.nn.Module | None = field(default=None, repr=False)
    # The parameters that its author excluded from training.
    frozen: frozenset[str] = field(default=frozenset(), repr=False)
    # The whole-number arguments of the user's factory that were left at their defaults.
    default_sizes: Mapping[str, int] = field(default_factory=dict, repr=False)
    # The further towers of a model such as CLIP, by the kind of item that each embeds. `module` is its image tower.
    towers: Mapping[str, TorchModel] = field(default_factory=dict, repr=False)


def precision_of(module: torch.nn.Module) -> str:
    """Return "int8" if the module quantizes its activations or simulates that, and "fp32" otherwise."""
    if uses_torch_ao(module):
        from ovdeploy.checkpoints.ao_quantizers import rounds_activations

        if rounds_activations(module):
            return "int8"
    return "int8" if quantizers(module) else "fp32"
