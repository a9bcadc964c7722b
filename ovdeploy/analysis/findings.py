"""What `inspect` finds inside a model, in whatever form it came."""

from __future__ import annotations

from dataclasses import dataclass, field

from ovdeploy.analysis.activations import Activations
from ovdeploy.analysis.modules import ModuleRow, Totals


@dataclass(frozen=True, kw_only=True)
class Findings:
    totals: Totals
    modules: tuple[ModuleRow, ...] = field(repr=False)
    activations: Activations | None = field(default=None, repr=False)
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
