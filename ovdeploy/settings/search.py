"""The settings of `optimize`: what its search aims for, what it tries, and where it keeps its study."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ovdeploy.settings.checks import at_least, one_of
from ovdeploy.settings.fields import Holds, StrPath, setting
from ovdeploy.settings.parsing import (
    key_values,
    search_range,
)
from ovdeploy.settings.runtime import ModeSettings
from ovdeploy.settings.training import LauncherSettings

OBJECTIVES = ("speed", "size", "accuracy")


@dataclass(frozen=True)
class SearchSettings(ModeSettings, LauncherSettings):
    """What the search of `optimize` aims for, and how it runs."""

    objective: str = setting(
        "speed",
        "What to optimize within the budget: speed, size or accuracy.",
        check=one_of("objective", OBJECTIVES),
        metavar="NAME",
        holds=Holds.PUBLIC,
    )
    allow_resize: bool = setting(False, "Also try smaller inputs. The bundle's preprocessing follows.")
    cascade: bool = setting(True, "Let easy inputs leave early. With --no-cascade, every input takes the same work.")
    specialize: bool = setting(False, "Prune even where the model could lose classes or scripts that the data lacks.")
    max_trials: int | None = setting(
        None, "The number of trials to run after the fixed candidates.", check=at_least(0), type=int, metavar="N"
    )
    sampler: str = setting(
        "tpe",
        "The Optuna sampler: tpe, random, gp or qmc.",
        check=one_of("sampler", ("tpe", "random", "gp", "qmc")),
        metavar="NAME",
        holds=Holds.PUBLIC,
    )
    search: Mapping[str, Any] | None = setting(
        None,
        "A search range, such as macs=0.2..0.5, lr=1e-4..1e-2:log or epochs=4,8; repeatable.",
        type=list[str],
        metavar="NAME=RANGE",
        parse=partial(key_values, "macs=0.2..0.5", search_range),
        holds=Holds.WORDS,
    )
    study: StrPath | None = setting(
        None, "Where to keep the study. Default: beside the output.", metavar="DIR", holds=Holds.PATH, per_command=True
    )
    resume: bool = setting(
        False, "Continue the study without repeating finished trials.", in_recipe=False, per_command=True
    )
    parallel: int = setting(1, "Run this many trials at a time.", check=at_least(1), metavar="N")
    baseline: str | None = setting(
        None,
        "onnxruntime: also show ONNX Runtime's own INT8 result.",
        check=one_of("baseline", ["onnxruntime"]),
        metavar="NAME",
        holds=Holds.PUBLIC,
    )
