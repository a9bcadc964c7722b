"""One graph that the precision search tries, and its title."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ovdeploy.calibration.backend import CalibratedGraph
from ovdeploy.calibration.plan import ALL_INT8, PrecisionPlan, Scheme


@dataclass(frozen=True)
class QuantizedGraph:
    """A calibrated graph together with a precision plan for it.

    Attributes:
        calibrated: The model with its fitted quantizers.
        plan: The scheme of each group of layers.
        repairs: The titles of the repairs with which it was calibrated, in order.
    """

    calibrated: CalibratedGraph
    plan: PrecisionPlan = ALL_INT8
    repairs: tuple[str, ...] = ()

    def build(self) -> Any:
        """Return the runnable graph, in the form that its back end compiles."""
        return self.calibrated.build(self.plan)

    @property
    def title(self) -> str:
        """The graph's name in messages and results, such as "INT8, wider ranges, 2 layers in float"."""
        if not self.repairs and not self.plan.schemes:
            return "plain INT8"
        groups = self.calibrated.groups
        dynamic_layers = sum(len(group.layers) for group in self.plan.groups_in(Scheme.DYNAMIC_INT8, groups))
        float_layers = len(ALL_INT8.int8_layers(groups)) - len(self.plan.int8_layers(groups))
        float_groups = len(self.plan.groups_in(Scheme.FLOAT, groups))
        parts = ["INT8", *self.repairs]
        if dynamic_layers:
            parts.append(f"{_counted(dynamic_layers, 'layer')} with dynamic activations")
        if float_layers:
            parts.append(f"{_counted(float_layers, 'layer')} in float")
        elif float_groups:
            parts.append(f"{_counted(float_groups, 'activation')} in float")
        return ", ".join(parts)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
