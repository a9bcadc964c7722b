"""The options that say how to train, shared by every verb that does."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ovdeploy.bundle.folder import StrPath
from ovdeploy.errors import InputError, choose

AUGMENTATIONS = ("auto", "none", "shift", "shift-flip")
OPTIMIZERS, SCHEDULERS = ("adam", "sgd"), ("cosine", "constant")


@dataclass(frozen=True)
class TrainingConfig:
    """The training options with their defaults; docs/fine-tuning.md describes each."""

    epochs: int = 10
    min_epochs: int = 0
    epoch_size: int | None = None
    batch_size: int = 32
    lr: float | None = None
    patience: int = 3
    optimizer: Any = "adam"
    scheduler: Any = "cosine"
    loss: Any = None
    exit_weights: Sequence[float] | None = None
    policies: Sequence[Any] = ()
    distill: bool = True
    teacher: Any = None
    teacher_arch: str | None = None
    temperature: float = 4.0
    distill_weight: float = 1.0
    label_weight: float = 0.1
    distill_start: int = 0
    augment: str = "auto"
    batch_norm: str | None = None
    seed: int = 0
    bf16: bool | None = None
    train_device: str = "cpu"
    checkpoints: StrPath | None = None
    save_initial: StrPath | None = None

    def __post_init__(self) -> None:
        least = {"epochs": 0, "min_epochs": 0, "epoch_size": 1, "batch_size": 1, "patience": 1, "seed": 0}
        for name, bound in least.items():
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value >= bound):
                raise InputError(f"--{name.replace('_', '-')} is {value}; it must be a whole number from {bound} up.")
        if self.lr is not None and not 0 < self.lr < math.inf:
            raise InputError(f"--lr is {self.lr}; it must be above zero.")
        if self.min_epochs > self.epochs:
            raise InputError(f"--min-epochs {self.min_epochs} is more than --epochs {self.epochs}.")
        if self.distill and not self.label_weight and (self.loss is not None or self.exit_weights):
            raise InputError("--label-weight 0 turns off --loss and --exit-weights. Drop one of them.")
        if self.teacher_arch and self.teacher is None:
            raise InputError("--teacher-arch needs the teacher's weights as well: pass --teacher.")
        object.__setattr__(self, "augment", choose("augmentation", self.augment, AUGMENTATIONS))
        for name, known in (("optimizer", OPTIMIZERS), ("scheduler", SCHEDULERS)):
            if isinstance(value := getattr(self, name), str) and ":" not in value:
                choose(name, value, known)
        if self.batch_norm is not None:
            object.__setattr__(self, "batch_norm", choose("BatchNorm mode", self.batch_norm, ("frozen", "adapt")))

    def described(self) -> dict[str, Any]:
        """What shapes the weights, as plain data without paths."""
        fields = (field.name for field in dataclasses.fields(self) if field.name not in ("checkpoints", "save_initial"))
        # Our own schedules can be stretched when a run is resumed; the user's was made for its length.
        length = {} if self.scheduler in SCHEDULERS else {"epochs_of_the_scheduler": self.epochs}
        return {name: describe(getattr(self, name)) for name in fields} | length


def describe(value: Any) -> Any:
    """An option's value as it is stored: objects by their names, and paths by their last part."""
    if isinstance(value, str | os.PathLike):
        return os.fspath(value).replace("\\", "/").rpartition("/")[2]
    if isinstance(value, Mapping):
        return {str(key): describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, int | float | None):
        return value
    return f"<{getattr(value, '__name__', type(value).__name__)}>"
