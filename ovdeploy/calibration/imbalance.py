"""Finds, before any calibration, the activations in which a few channels would leave the rest almost no levels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.graph import weighted_layers
from ovdeploy.calibration.equalising import Uneven, input_channels, scalable_kinds
from ovdeploy.calibration.quantizer import Recipe
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.settings import Settings
from ovdeploy.signature import Array, Signature, Tensors

# At this ratio of the highest peak to the median one, a typical channel keeps three bits of eight.
_RUINOUS = 32


def ruinous_imbalances(model: ov.Model, signature: Signature, feeds: Sequence[Tensors], recipe: Recipe) -> list[Uneven]:
    """A few float passes, which cost far less than calibrating a model that is bound to miss."""
    model, kinds = model.clone(), scalable_kinds(recipe)
    readers: dict[ov.Output, list[ov.Node]] = defaultdict(list)
    for layer in weighted_layers(model):
        if layer.get_type_name() in kinds and layer.get_friendly_name() not in recipe.ignored and input_channels(layer):
            readers[layer.input_value(0)].append(layer)
    if not readers:
        return []
    engine = Engine.of_any_outputs(ov.Model(list(readers), model.get_parameters(), "peaks"), signature, Settings())
    runs = [
        [_peaks(values, layers[0]) for values, layers in zip(engine.in_order(feed), readers.values(), strict=True)]
        for feed in journal.track(feeds, "Looking for outsized channels")
    ]
    found = (
        Uneven(tuple(layer.get_friendly_name() for layer in layers), np.max(peaks, 0))
        for layers, peaks in zip(readers.values(), zip(*runs, strict=True), strict=True)
    )
    return [site for site in found if _is_ruinous(site.peaks)]


def _peaks(values: Array, reader: ov.Node) -> Array:
    axis = values.ndim - 1 if reader.get_type_name() == "MatMul" else 1
    return np.asarray(np.abs(values).max(tuple(other for other in range(values.ndim) if other != axis), initial=0))


def _is_ruinous(peaks: Array) -> bool:
    live = peaks[peaks > 0]
    return bool(live.size and np.isfinite(peaks).all() and live.max() >= _RUINOUS * np.median(live))
