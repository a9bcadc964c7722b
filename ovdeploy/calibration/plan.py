"""A precision plan says how each group of a graph's layers computes: in INT8, in dynamic INT8 or in float."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field


class Scheme(enum.Enum):
    """The ways in which a group of layers can compute."""

    # INT8 weights and activations, with the ranges that calibration chose.
    INT8 = "int8"
    # INT8 weights and activations, with a range for each token that is found as the model runs.
    DYNAMIC_INT8 = "dynamic-int8"
    FLOAT = "float"


@dataclass(frozen=True)
class QuantizerGroup:
    """The smallest part of a graph that can have its own scheme: quantizers of one scale, and the layers they feed.

    A table, such as an embedding, has only its weight quantizer, and is a group of its own.

    Attributes:
        name: The name by which a plan knows the group.
        layers: The convolutions and linear layers that read its quantizers.
        nodes: Its quantizers, and the other nodes that are removed with them.
    """

    name: str
    layers: tuple[str, ...]
    nodes: tuple[str, ...] = ()


@dataclass(frozen=True)
class PrecisionPlan:
    """The scheme of each group of layers in a graph.

    Attributes:
        schemes: The scheme for each group's name. A group that is not named stays in INT8.
    """

    schemes: Mapping[str, Scheme] = field(default_factory=dict)

    @classmethod
    def with_float(cls, names: Iterable[str]) -> PrecisionPlan:
        """Return the plan that puts the named groups in float, and all others in INT8."""
        return cls(dict.fromkeys(names, Scheme.FLOAT))

    def groups_in(self, scheme: Scheme, groups: Sequence[QuantizerGroup]) -> list[QuantizerGroup]:
        """Return the members of `groups` to which this plan gives `scheme`."""
        return [group for group in groups if self.schemes.get(group.name, Scheme.INT8) is scheme]

    def int8_layers(self, groups: Sequence[QuantizerGroup]) -> set[str]:
        """Return the layers of `groups` that this plan keeps in INT8, with fixed or dynamic ranges."""
        in_float = {layer for group in self.groups_in(Scheme.FLOAT, groups) for layer in group.layers}
        return {layer for group in groups for layer in group.layers} - in_float


ALL_INT8 = PrecisionPlan()
