"""The types of the `**options` that the verbs which train take. `settings/training.py` declares their defaults."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypedDict

from ovdeploy.bundle.folder import StrPath
from ovdeploy.exporting.options import ModelOptions


class TrainingOptions(TypedDict, total=False):
    """The keywords that say how to train, for type checkers and editors."""

    epochs: int
    min_epochs: int
    epoch_size: int | None
    batch_size: int
    lr: float | None
    patience: int
    optimizer: Any
    scheduler: Any
    loss: Any
    exit_weights: Sequence[float] | None
    policies: Sequence[Any]
    distill: bool
    teacher: Any
    teacher_arch: str | None
    temperature: float
    distill_weight: float
    label_weight: float
    distill_start: int
    augment: str
    batch_norm: str | None
    seed: int
    bf16: bool | None
    train_device: str
    checkpoints: StrPath | None
    save_initial: StrPath | None


class TrainingModelOptions(ModelOptions, TrainingOptions, total=False):
    """The keywords for exporting, reading data and training, with `original`."""

    # The model that the budget counts from, where the verb cannot find it.
    original: Any
