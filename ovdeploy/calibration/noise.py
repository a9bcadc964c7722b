"""How much of each channel's signal a quantizer destroys, for all quantizers in one pass.

Noise is set against signal channel by channel. Over a whole tensor, one outsized channel would hide
that all the others round to zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy import journal
from ovdeploy.bundle.graph import CONVOLUTIONS, consumers
from ovdeploy.bundle.signature import Array, Signature, Tensors
from ovdeploy.calibration.sites import Calibrated
from ovdeploy.runtime.engine import Engine, Settings

_SPIKE = 20


@dataclass(frozen=True)
class ChannelNoise:
    signal: Array
    noise: Array
    peak: Array
    # The part of the noise that comes from values outside the range.
    clipped: Array
    # The count of values that are not zero.
    active: Array

    @property
    def lost_share(self) -> float:
        return float(self.noise.sum() / max(self.signal.sum(), 1e-30))

    @property
    def clipped_share(self) -> float:
        return float(self.clipped.sum() / max(self.signal.sum(), 1e-30))

    @property
    def is_heavy_tailed(self) -> bool:
        """Whether values far above the usual size occur within channels, where no equalising reaches them."""
        live = self.signal > 0
        return bool(live.any() and np.median(self.peak[live] / np.sqrt(self.signal[live] / self.active[live])) > _SPIKE)

    @property
    def score(self) -> float:
        """From 0, harmless, to 1, where every channel is lost."""
        live = self.signal > 0
        return float(np.minimum(self.noise[live] / self.signal[live], 1).mean()) if live.any() else 0.0


def measure_noise(calibrated: Calibrated, signature: Signature, feeds: Sequence[Tensors]) -> dict[str, ChannelNoise]:
    names = [site.name for site in calibrated.sites if not site.is_table]
    if not names:
        return {}
    # Each quantizer sees the float model's own values, on a side branch.
    model = calibrated.editable([site.name for site in calibrated.sites])
    nodes = {node.get_friendly_name(): node for node in model.get_ops()}
    quantizers = {node.get_friendly_name(): node for node in calibrated.quantized.get_ops()}
    probes = [_probe(quantizers[name], nodes) for name in names]
    graph = ov.Model(probes, model.get_parameters(), "noise")
    engine = Engine.of_any_outputs(graph, signature, Settings())
    runs = [list(engine(feed).values()) for feed in journal.track(feeds, "Measuring each quantizer's noise")]
    stacked = (np.nan_to_num(np.stack(site_runs).astype(np.float64)) for site_runs in zip(*runs, strict=True))
    return {
        name: ChannelNoise(
            rows[:, 0].sum(0), rows[:, 1].sum(0), rows[:, 2].max(0), rows[:, 3].sum(0), rows[:, 4].sum(0)
        )
        for name, rows in zip(names, stacked, strict=True)
    }


def _probe(quantizer: ov.Node, nodes: dict[str, ov.Node]) -> ov.Node:
    """A node that gives the fields of ChannelNoise as rows."""
    source = quantizer.input_value(0)
    while source.get_node().get_type_name() == "FakeQuantize":
        source = source.get_node().input_value(0)
    values = nodes[source.get_node().get_friendly_name()].output(source.get_index())
    limits = [opset13.constant(quantizer.input_value(port).get_node().get_data()) for port in range(1, 5)]
    rounded = opset13.fake_quantize(values, *limits, quantizer.get_attributes()["levels"])
    error = opset13.subtract(rounded, values)
    excess = opset13.subtract(opset13.minimum(opset13.maximum(values, limits[0]), limits[1]), values)
    rank, channel = len(values.get_partial_shape()), channel_axis(quantizer)
    others = np.array([axis for axis in range(rank) if axis != channel], np.int64)
    rows = (
        opset13.reduce_sum(opset13.multiply(values, values), others),
        opset13.reduce_sum(opset13.multiply(error, error), others),
        opset13.reduce_max(opset13.absolute(values), others),
        opset13.reduce_sum(opset13.multiply(excess, excess), others),
        opset13.reduce_sum(opset13.sign(opset13.absolute(values)), others),
    )
    return opset13.concat([opset13.reshape(row, np.array([1, -1]), False) for row in rows], 0)


def channel_axis(quantizer: ov.Node) -> int | None:
    shape = quantizer.get_output_partial_shape(0)
    kinds = {node.get_type_name() for node in consumers(quantizer)}
    axis = len(shape) - 1 if "MatMul" in kinds or (len(shape) == 3 and not kinds & CONVOLUTIONS) else 1
    return axis if len(shape) > 1 and shape[axis].is_static else None
