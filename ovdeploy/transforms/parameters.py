"""Declares a transform's settings as search parameters: what values each takes, and what a search tries by default."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ovdeploy.errors import InputError, choose

_KEY = "search parameter"


@dataclass(frozen=True)
class Parameter:
    """A setting that `--search NAME=...` can vary. Its name is that of the field that declares it.

    Attributes:
        kind: `int`, `float` or `str`. Numbers are never negative.
        choices: The words that a `str` may be. If there are none, it may be any word.
        usual: What a search tries unless the user says otherwise: a value, a list of choices, or a dict of `low`,
            `high` and `log`. With None, only the user's own `--search` varies it.
        is_share: Whether it must be below 1.
        is_bisected: Whether a search's first trials close in on its largest value that meets the budget.
        is_for_recovery: Whether its usual range suits only the training that follows damage, such as pruning.
        check: Called with the name and a value, to raise InputError if the value is not allowed.
    """

    kind: type
    choices: Sequence[str] = ()
    usual: Any = None
    is_share: bool = False
    is_bisected: bool = False
    is_for_recovery: bool = False
    check: Callable[[str, Any], object] | None = None

    def parse(self, name: str, value: Any) -> Any:
        """Return one value, which may be as the user typed it, in the parameter's own type.

        Raises:
            ValueError: If it is not a number of the right kind.
            InputError: If it is of the right kind, but not allowed.
        """
        if self.choices:
            return choose(name.replace("_", " "), value, self.choices)
        parsed = str(value) if self.kind is str else self._number(value)
        if self.is_share and float(parsed) >= 1:
            raise InputError(f"'{name}' is a share below 1; got {parsed}.")
        if self.check:
            self.check(name, parsed)
        return parsed

    def _number(self, value: Any) -> float:
        number = float(value)
        if not math.isfinite(number) or number < 0 or (self.kind is int and not number.is_integer()):
            raise ValueError(value)
        return int(number) if self.kind is int else number


def searchable(default: Any, kind: type, **more: Any) -> Any:
    """Return a dataclass field that is also a search parameter. `kind` and `more` are the fields of `Parameter`."""
    return dataclasses.field(default=default, metadata={_KEY: Parameter(kind, **more)})


def parameters_of(transform: Any) -> dict[str, Parameter]:
    """Return the search parameters that a transform or its class declares, by name."""
    return {field.name: field.metadata[_KEY] for field in dataclasses.fields(transform) if _KEY in field.metadata}


# The one parameter that is no transform's setting: it chooses which transform gives a trial its precision.
QUANTIZATION = "quantization"
BY_CALIBRATION = "calibrate"
BY_TRAINING = "train"
IN_FLOAT = "none"
QUANTIZATIONS = (BY_CALIBRATION, BY_TRAINING, IN_FLOAT)
