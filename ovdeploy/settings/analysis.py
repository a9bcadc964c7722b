"""The settings of the verbs that examine a model: `evaluate`, `compare`, `inspect` and `sensitivity`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ovdeploy.settings.fields import setting
from ovdeploy.settings.parsing import (
    fraction,
    fractions,
)


@dataclass(frozen=True)
class EvaluateSettings:
    """How many samples `evaluate` scores, and whether it shows which classes are confused."""

    samples: int | None = setting(None, "Use only this many samples. Default: all.", type=int, metavar="N")
    confusion: bool = setting(False, "Show the confusion matrix.")


@dataclass(frozen=True)
class CompareSettings:
    """Whether `compare` gives a verdict on two models' accuracy, or else how closely it looks at their outputs."""

    drop: float | None = setting(
        None,
        "Judge accuracy instead of outputs: the most that SECOND may lose against FIRST; 0.01 or 1% is one point.",
        type=float,
        metavar="N",
        parse=fraction,
    )
    layers: bool = setting(False, "Find the first module whose outputs differ.")
    tolerance: float | None = setting(
        None, "The error allowed, relative to the largest output value.", type=float, metavar="FRACTION"
    )


@dataclass(frozen=True)
class InspectSettings:
    """How many samples `inspect` measures activations on."""

    samples: int = setting(100, "The number of samples to run.", metavar="N")


@dataclass(frozen=True)
class SensitivitySettings:
    """What `sensitivity` does to each layer, and which layers it tests."""

    by: str = setting(
        "element", "element, filter or channel for sparsity; bits for fixed point; or int8.", metavar="KIND"
    )
    levels: Sequence[float] | None = setting(
        None, "Sparsities, such as 0.5,0.9, or bit widths, such as 8,4.", metavar="N,N", parse=fractions
    )
    only: str | Sequence[str] = setting(
        (), "Test only this module or glob; repeatable.", type=list[str], metavar="PATTERN"
    )
