"""Holds what `inspect` finds inside a model: its table by module, with totals, and its activations."""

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
    """What one module holds and computes itself, without the modules inside it. None stands for not known.

    Attributes:
        name: The module's name, or "(model)" for the model's own forward.
        kind: Its kind, such as "convolution", "linear" or "normalisation".
        parameters: The number of its parameters. Shared ones count for the first module that has them.
        weight_shape: The shape of the weights that multiply.
        weight_count: The number of the weights that multiply, without biases and scales.
        sparsity: The share of those weights that are zero.
        precision: The precision that it computes in.
        weights: The precision that its weights are stored in.
        input_shape: The shape of its input.
        output_shape: The shape of its output.
        multiply_adds: Its multiply-adds for one sample, over all of its calls.
    """

    name: str
    kind: str
    parameters: int
    weight_shape: Shape | None
    weight_count: int
    sparsity: float | None
    precision: str | None
    weights: str | None
    input_shape: Shape | None = None
    output_shape: Shape | None = None
    multiply_adds: int | None = None

    @property
    def is_quantized(self) -> bool:
        """Whether the module computes in integers or stores its weights as integers."""
        return any(name and name.startswith("int") for name in (self.precision, self.weights))


@dataclass(frozen=True)
class KindCount:
    """The number of layers of one kind.

    Attributes:
        layers: How many the model has.
        quantized: How many of them are quantized.
    """

    layers: int
    quantized: int


@dataclass(frozen=True)
class Totals:
    """The sums over all of a model's modules.

    Attributes:
        parameters: The number of parameters.
        multiply_adds: The multiply-adds for one sample, or None if those of some module are not known.
        sparsity: The share of the weights that are zero, or None if there are no weights.
        kinds: The number of layers of each kind that has weights.
    """

    parameters: int
    multiply_adds: int | None
    sparsity: float | None
    kinds: dict[str, KindCount]

    @classmethod
    def of(cls, rows: Sequence[ModuleRow]) -> Totals:
        """Add up the rows of a table by module."""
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
    """What `inspect` finds in a model of any format.

    Attributes:
        totals: The sums over all modules.
        modules: One row for each module.
        activations: The statistics of each layer's input and output, if they were asked for.
        assumptions: What was guessed on the way, as sentences.
        warnings: The warnings that were given, as sentences.
    """

    totals: Totals
    modules: tuple[ModuleRow, ...] = field(repr=False)
    activations: Activations | None = field(default=None, repr=False)
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
