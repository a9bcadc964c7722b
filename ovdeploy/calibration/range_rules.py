"""Decides which kinds of range a group of quantizers may have, given the hardware and the nodes that read it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ovdeploy.calibration.quantizer import QuantizationConfig
from ovdeploy.calibration.statistics import Activation, Statistics
from ovdeploy.calibration.wiring import Wiring

# A map of this size is not expected to shrink to one pixel on other inputs.
_LEAST_PIXELS = 64


@dataclass(frozen=True)
class RangeRules:
    """What the kernels allow of one group's ranges. The range optimiser chooses within these rules.

    Attributes:
        by_channel: Whether the channels may have ranges of different widths.
        scales_move_to_weights: Whether a dense layer reads the group. Such a layer takes integers with one scale, so
            any difference between the channels has to move into its weights.
        is_symmetric: Whether a range must start at zero or be centred on it.
        may_shift: Whether each channel may have its own offset, because the readers' biases can take it back.
        may_be_dynamic: Whether each token could get its own range as the model runs.
    """

    by_channel: bool
    scales_move_to_weights: bool
    is_symmetric: bool
    may_shift: bool
    may_be_dynamic: bool

    @property
    def channels_are_independent(self) -> bool:
        """Whether each channel's range can be chosen by itself, at no cost to any weights."""
        return self.by_channel and not self.scales_move_to_weights


def range_rules(wiring: Wiring, statistics: Mapping[Activation, Statistics], config: QuantizationConfig) -> RangeRules:
    """Return which kinds of range the quantizers in `wiring` may have, such as one for each channel or only symmetric.

    That depends on the nodes that read them, and on the target device in `config`.
    """
    dense = [weights for weights, *_ in wiring.weights if not weights.is_depthwise]
    # The NPU's rules allow only one symmetric range for an operator without weights.
    is_npu = config.target == "NPU"
    by_channel = wiring.by_channel and not (is_npu and wiring.others)
    if wiring.may_be_one_pixel:
        # Where a shape is free and an INT8 convolution gives a 1×1 map, the CPU drops a scale for each channel.
        least = 2 if wiring.weights and not dense else _LEAST_PIXELS
        by_channel = by_channel and all(statistics[key].pixels >= least for key in wiring.quantizers.values())
    return RangeRules(
        by_channel=by_channel,
        scales_move_to_weights=bool(dense),
        is_symmetric=wiring.is_multiplied or not config.asymmetric,
        may_shift=not is_npu and wiring.feeds_only_dense_layers and all(weights.absorbs_offsets for weights in dense),
        may_be_dynamic=wiring.is_token_wise,
    )
