"""A loaded torch model."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from ovdeploy.checkpoints.conventions import Conventions


@dataclass(frozen=True)
class TorchModel:
    module: torch.nn.Module = field(repr=False)
    architecture: str
    conventions: Conventions = field(default_factory=Conventions)
