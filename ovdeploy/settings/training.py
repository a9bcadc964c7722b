"""The settings that say how to train, and in how many processes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ovdeploy.errors import InputError
from ovdeploy.settings.checks import must, one_of, one_of_or_code, whole_from
from ovdeploy.settings.fields import Checked, Holds, Range, StrPath, setting
from ovdeploy.settings.parsing import (
    numbers,
    policy_specs,
)

AUGMENTATIONS = ("auto", "none", "shift", "shift-flip")
OPTIMIZERS = ("adam", "sgd")
SCHEDULERS = ("cosine", "constant")
LAUNCHERS = ("local", "ray")


@dataclass(frozen=True)
class TrainingSettings(Checked):
    """How to train. Every verb that trains takes these."""

    epochs: int = setting(10, "The maximum number of epochs.", check=whole_from(0), searchable=True, metavar="N")
    min_epochs: int = setting(
        0, "Train at least this many epochs, even if the budget is met.", check=whole_from(0), metavar="N"
    )
    epoch_size: int | None = setting(
        None, "Samples per epoch. Default: all.", check=whole_from(1), searchable=True, type=int, metavar="N"
    )
    batch_size: int = setting(
        32, "The total batch size over all processes.", check=whole_from(1), searchable=True, metavar="N"
    )
    # Its usual search range lies around the rate that suits the model's weights.
    lr: float | None = setting(
        None,
        "The learning rate. Default: scaled to the magnitude of the weights.",
        check=must(lambda rate: 0 < rate < math.inf, "it must be above zero"),
        searchable=True,
        type=float,
        metavar="RATE",
    )
    patience: int = setting(
        3,
        "Epochs without improvement before the learning rate is halved.",
        check=whole_from(1),
        searchable=True,
        metavar="N",
    )
    optimizer: Any = setting(
        "adam",
        "adam, sgd or file.py:factory.",
        check=one_of_or_code("optimizer", OPTIMIZERS),
        searchable=True,
        metavar="NAME",
        holds=Holds.CODE,
    )
    scheduler: Any = setting(
        "cosine",
        "cosine, constant or file.py:factory.",
        check=one_of_or_code("scheduler", SCHEDULERS),
        searchable=True,
        metavar="NAME",
        holds=Holds.CODE,
    )
    loss: Any = setting(
        None, "Your own loss, as file.py:function, called with (outputs, labels).", metavar="SPEC", holds=Holds.CODE
    )
    exit_weights: Sequence[float] | None = setting(
        None,
        "The loss weight of each output of an early-exit network.",
        metavar="W,W",
        parse=numbers,
        holds=Holds.PUBLIC,
    )
    policies: Sequence[Any] = setting(
        (),
        "A compression policy, such as magnitude,sparsity=0.8,end-epoch=6; repeatable.",
        type=list[str],
        metavar="NAME,KEY=VALUE",
        parse=policy_specs,
        flag="policy",
        holds=Holds.CODE,
    )
    distill: bool = setting(True, "Train on a teacher model's outputs.")
    teacher: Any = setting(
        None, "The teacher's checkpoint. Default: the float model.", metavar="MODEL", holds=Holds.PATH
    )
    teacher_arch: str | None = setting(
        None, "The teacher's architecture, as for --arch.", metavar="SPEC", holds=Holds.CODE
    )
    temperature: float = setting(4.0, "The softmax temperature.", search=Range(1.0, 6.0), metavar="T")
    distill_weight: float = setting(1.0, "The weight of the distillation loss.", searchable=True, metavar="W")
    label_weight: float = setting(
        0.1, "The weight of the label loss while distilling.", search=Range(0.0, 1.0), metavar="W"
    )
    distill_start: int = setting(
        0, "The epoch at which distillation starts, counting from 0.", searchable=True, metavar="N"
    )
    augment: str = setting(
        "auto",
        "Image augmentation: auto, none, shift or shift-flip.",
        check=one_of("augmentation", AUGMENTATIONS),
        searchable=True,
        metavar="NAME",
        holds=Holds.PUBLIC,
    )
    batch_norm: str | None = setting(
        None,
        "frozen or adapt. Default: frozen, except as sparsity rises and after --rewind.",
        check=one_of("BatchNorm mode", ("frozen", "adapt")),
        searchable=True,
        metavar="MODE",
        holds=Holds.PUBLIC,
    )
    seed: int = setting(
        0, "The random seed for shuffling and augmentation.", check=whole_from(0), searchable=True, metavar="N"
    )
    bf16: bool | None = setting(None, "Train with BF16 autocast. Default: on if the hardware supports it.", type=bool)
    train_device: str = setting("cpu", "The torch device to train on: cpu or cuda.", metavar="NAME", holds=Holds.PUBLIC)
    checkpoints: StrPath | None = setting(
        None,
        "Where to save the last and best checkpoints and the history.",
        metavar="DIR",
        holds=Holds.PATH,
        in_recipe=False,
        per_command=True,
    )
    save_initial: StrPath | None = setting(
        None, "Save the initial weights, for prune --rewind.", metavar="FILE", holds=Holds.PATH
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_epochs > self.epochs:
            raise InputError(f"--min-epochs {self.min_epochs} is more than --epochs {self.epochs}.")
        if self.distill and not self.label_weight and (self.loss is not None or self.exit_weights):
            raise InputError("--label-weight 0 turns off --loss and --exit-weights. Drop one of them.")
        if self.teacher_arch and self.teacher is None:
            raise InputError("--teacher-arch needs the teacher's weights as well: pass --teacher.")


@dataclass(frozen=True)
class LauncherSettings(Checked):
    """How the processes that share a job are started."""

    launcher: str = setting(
        "local",
        "How worker processes are started: local or ray.",
        check=one_of("launcher", LAUNCHERS),
        metavar="NAME",
        holds=Holds.PUBLIC,
    )


@dataclass(frozen=True)
class FinetuneSettings(LauncherSettings):
    """What `finetune` trains for, where it starts, and how many processes share the work."""

    precision: str = setting(
        "int8",
        "int8, or fp32 to train without quantizers.",
        check=one_of("precision", ("int8", "fp32")),
        metavar="TYPE",
        holds=Holds.PUBLIC,
    )
    resume: bool | StrPath = setting(
        False,
        "Continue this command's last run, or the one at PATH.",
        type=str,
        metavar="[PATH]",
        in_recipe=False,
        per_command=True,
    )
    processes: int = setting(1, "Train in this many processes, with DDP.", metavar="N")
    cores: str | Sequence[str | Sequence[int]] | None = setting(
        None,
        "The CPU cores of each process, such as 0-3,4-7. Default: an even split.",
        metavar="RANGES",
        holds=Holds.PUBLIC,
    )
