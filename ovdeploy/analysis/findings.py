"""What `inspect` finds inside a model: its table by module, with totals, and its activations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ovdeploy.analysis.activations import Activations
from ovdeploy.signature import Shape

# The name of the row for what the model's own forward holds or computes.
OWN_FORWARD = "(model)"
WEIGHTED_KINDS = ("convolution", "linear", "recurrent", "embedding")


@dataclass(frozen=True)
class ModuleRow:
    """What a module holds and computes itself, without the modules inside it. None is not known."""

    name: str
    kind: str
    parameters: int
    # Of the weights that multiply: biases and scales are left out.
    weight_shape: Shape | None
    weight_count: int
    sparsity: float | None
    # What it computes in, and what its weights are stored in.
    precision: str | None
    weights: str | None
    input_shape: Shape | None = None
    output_shape: Shape | None = None
    # For one sample, over all of the module's calls.
    multiply_adds: int | None = None

    @property
    def is_quantized(self) -> bool:
        return any(name and name.startswith("int") for name in (self.precision, self.weights))


@dataclass(frozen=True)
class KindCount:
    layers: int
    quantized: int


@dataclass(frozen=True)
class Totals:
    parameters: int
    multiply_adds: int | None
    sparsity: float | None
    kinds: dict[str, KindCount]

    @classmethod
    def of(cls, rows: Sequence[ModuleRow]) -> Totals:
        weights = sum(row.weight_count for row in rows)
        zeros = sum((row.sparsity or 0) * row.weight_count for row in rows)
        counted = [row.multiply_adds for row in rows if row.multiply_adds is not None]
        by_kind = {kind: [row.is_quantized for row in rows if row.kind == kind] for kind in WEIGHTED_KINDS}
        return cls(
            parameters=sum(row.parameters for row in rows),
            multiply_adds=sum(counted) if len(counted) == len(rows) else None,
            sparsity=zeros / weights if weights else None,
            kinds={kind: KindCount(len(flags), sum(flags)) for kind, flags in by_kind.items() if flags},
        )


@dataclass(frozen=True, kw_only=True)
class Findings:
    totals: Totals
    modules: tuple[ModuleRow, ...] = field(repr=False)
    activations: Activations | None = field(default=None, repr=False)
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
