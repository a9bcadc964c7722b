"""Makes the variants of a model that `sensitivity` scores, each with one layer compressed."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import openvino as ov

from ovdeploy.analysis.graph_layers import GraphLayer
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.calibration.fitting import Calibration
from ovdeploy.calibration.plan import PrecisionPlan
from ovdeploy.calibration.planning import initial_config, normalised, postprocessing_nodes
from ovdeploy.data.dataset import Indexed, shuffled
from ovdeploy.data.splits import CALIBRATION_SAMPLES, checked_calibration
from ovdeploy.errors import InputError, choose

Level = float | str

_SPARSITIES = (0.25, 0.5, 0.75, 0.9)
_USUAL_LEVELS: dict[str, tuple[Level, ...]] = {
    "element": _SPARSITIES,
    "filter": _SPARSITIES,
    "channel": _SPARSITIES,
    "bits": (8, 6, 4, 3, 2),
    "int8": ("int8",),
}


@dataclass(frozen=True)
class Sweep:
    """What is done to each layer in turn.

    Attributes:
        by: The kind of compression, as `--by` names it.
        levels: The levels to try, from mild to harsh, without that of the untouched model.
    """

    by: str
    levels: tuple[Level, ...]

    @classmethod
    def of(cls, by: str, levels: Sequence[float] | None) -> Sweep:
        """Check the user's `--by` and `--levels`, and return their sweep. Without levels, it has the usual ones."""
        by = choose("kind of sensitivity", by, _USUAL_LEVELS)
        if levels is None:
            return cls(by, _USUAL_LEVELS[by])
        if by == "int8":
            raise InputError("--by int8 has one level, so it takes no --levels. For other widths, use --by bits.")
        given: list[Any] = list(levels) if hasattr(levels, "__iter__") else [levels]
        if by == "bits":
            wanted = "whole bit widths from 2 to 32, such as 8,4"
            fits = all(isinstance(level, numbers.Real) and level in range(2, 33) for level in given)
        else:
            wanted = "sparsities up to 1, such as 0.5,0.9"
            fits = all(isinstance(level, numbers.Real) and 0 <= float(level) <= 1 for level in given)
        if not fits or not any(given):
            raise InputError(f"With --by {by}, --levels takes {wanted}; got {levels!r}.")
        values = {float(level) for level in given if level}
        return cls(by, tuple(sorted(map(int, values), reverse=True) if by == "bits" else sorted(values)))

    @property
    def untouched(self) -> Level:
        """The level that means no compression, for the unchanged model's score: "float", or a sparsity of 0."""
        return "float" if self.by in ("bits", "int8") else 0.0


@dataclass(frozen=True)
class Variant:
    """One layer to test, or several that can only be compressed together.

    `build` takes a level, such as a bit width, and returns the graph with only these layers compressed to it.
    """

    layers: tuple[GraphLayer, ...]
    build: Callable[[Level], ov.Model]


def weight_variants(model: ov.Model, layers: Sequence[GraphLayer], by: str) -> list[Variant]:
    """Return one variant for each layer, in which that layer's weights are pruned or rounded."""
    from ovdeploy.analysis.weight_edits import with_edited_weights

    def variant(layer: GraphLayer) -> Variant:
        return Variant((layer,), lambda level: with_edited_weights(model, layer, by, float(level)))

    return [variant(layer) for layer in layers if layer.weights]


def int8_variants(
    model: ov.Model, layers: Sequence[GraphLayer], manifest: Manifest, data: Indexed, device: str
) -> list[Variant]:
    """Return one variant for each layer, in which only that layer is in INT8.

    All come from one calibration, the one that `quantize` starts from. Layers that read the same tensor share a
    quantizer, and so a variant.
    """
    calibration = checked_calibration(data.subset(shuffled(len(data))[:CALIBRATION_SAMPLES]), manifest)
    model = normalised(model)
    config = initial_config(model, frozenset(postprocessing_nodes(model, manifest)), device, None)
    calibrated = Calibration(model, manifest.signature, calibration, config).fitted(config)
    everything = {group.name for group in calibrated.groups}
    grouped: dict[frozenset[str], list[GraphLayer]] = {}
    for layer in layers:
        nodes = {node.get_friendly_name() for node in layer.nodes}
        groups = frozenset(group.name for group in calibrated.groups if nodes & set(group.layers))
        if groups:
            grouped.setdefault(groups, []).append(layer)

    def variant(groups: frozenset[str]) -> Variant:
        return Variant(
            tuple(grouped[groups]), lambda _: calibrated.build(PrecisionPlan.with_float(everything - groups))
        )

    return list(map(variant, grouped))
