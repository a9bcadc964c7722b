"""Holds the result of comparing two models' outputs, which a `ParityError` carries."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class OutputParity:
    """How far one output is from the original's, on the input where it came closest to failing the check.

    Attributes:
        name: The output's name.
        case: That input, in words.
        max_abs_error: The largest difference in any element.
        error: The difference in the element that came closest to its tolerance.
        tolerance: The difference that was allowed in that element.
        problem: Why the outputs could not be compared, such as another shape; None if they could.
    """

    name: str
    case: str
    max_abs_error: float
    error: float
    tolerance: float
    problem: str | None = None

    @property
    def excess(self) -> float:
        """Return the error as a multiple of the tolerance. Above 1, the output fails the check."""
        if self.tolerance:
            return self.error / self.tolerance
        return math.inf if self.error else 0.0

    def __str__(self) -> str:
        problem = self.problem or f"differs by {self.error:.3g}, where {self.tolerance:.3g} is allowed"
        return f"on {self.case}, output '{self.name}' {problem}"


@dataclass(frozen=True)
class Parity:
    """The result of checking that a converted model gives the original's outputs, up to rounding.

    Attributes:
        passed: Whether every output was within its tolerance on every input.
        max_abs_error: The largest difference in any output on any input.
        inputs_checked: The number of inputs that both models were run on.
        outputs: The worst comparison of each output.
    """

    passed: bool
    max_abs_error: float
    inputs_checked: int
    outputs: tuple[OutputParity, ...]

    @property
    def worst(self) -> OutputParity:
        """Return the comparison of the output that did worst: the one with the highest ratio of error to tolerance."""
        return max(self.outputs, key=lambda output: output.excess)

    @classmethod
    def of(cls, cases: Sequence[Sequence[OutputParity]]) -> Parity:
        """Combine the comparisons of several inputs, each a list with one entry for each output, into one result."""
        everything = [output for case in cases for output in case]
        worst = {output.name: output for output in sorted(everything, key=lambda output: output.excess)}
        return cls(
            passed=all(output.excess <= 1 for output in everything),
            max_abs_error=max(output.max_abs_error for output in everything),
            inputs_checked=len(cases),
            outputs=tuple(worst[name] for name in dict.fromkeys(output.name for output in everything)),
        )
