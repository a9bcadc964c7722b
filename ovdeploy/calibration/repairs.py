"""Other ways to calibrate, which keep every layer in INT8. Each is tried only when its diagnostic fires."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import openvino as ov

from ovdeploy.calibration.equalising import equalised, noisy_groups
from ovdeploy.calibration.groups import CalibratedGraph
from ovdeploy.calibration.mixed_precision import noisiest
from ovdeploy.calibration.noise import ChannelNoise
from ovdeploy.calibration.quantizer import QuantizationConfig

_SYSTEMATIC = 0.5


@dataclass(frozen=True)
class Diagnosis:
    calibrated: CalibratedGraph
    config: QuantizationConfig
    noise: Mapping[str, ChannelNoise]
    # The share of the outputs' error that is the same on every sample.
    offset_share: float
    # Whether a class is harmed, and some classes are rare.
    harms_rare_classes: bool = False

    @property
    def scores(self) -> dict[str, float]:
        return {name: channels.score for name, channels in self.noise.items()}


@dataclass(frozen=True)
class Repair:
    title: str
    model: ov.Model
    config: QuantizationConfig


def _with(diagnosis: Diagnosis, title: str, **changes: object) -> Repair:
    return Repair(title, diagnosis.calibrated.source, dataclasses.replace(diagnosis.config, **changes))  # type: ignore[arg-type]


def _outlier_channels(diagnosis: Diagnosis) -> Repair | None:
    calibrated = diagnosis.calibrated
    found = equalised(calibrated.source, diagnosis.config, noisy_groups(calibrated, diagnosis.noise))
    return Repair("equalised channels", *found) if found else None


def _clipped_rare_classes(diagnosis: Diagnosis) -> Repair | None:
    """Ranges are means over samples, so they clip the large values that mark a rare class."""
    if not diagnosis.harms_rare_classes:
        return None
    return _with(diagnosis, "ranges that cover the rare classes", ranges="MINMAX", rare_classes=True)


def _wrong_ranges(diagnosis: Diagnosis) -> Repair | None:
    groups = diagnosis.noise.values()
    clipping = sum(group.clipping_score for group in groups)
    rounding = sum(group.score for group in groups) - clipping
    if clipping > rounding and diagnosis.config.ranges != "MINMAX":
        return _with(diagnosis, "wider ranges", ranges="MINMAX")
    # A range that is set by a few extreme values leaves the usual ones only a step or two.
    if any(group.is_heavy_tailed for group in groups):
        return _with(diagnosis, "tighter ranges", ranges="MEAN_QUANTILE")
    return None


def _over_smoothing(diagnosis: Diagnosis) -> Repair | None:
    """NNCF's strength of 0.95 moves nearly all the difficulty into the weights."""
    return _with(diagnosis, "SmoothQuant at 0.5", smoothing=0.5) if diagnosis.config.transformer else None


def _shifted_outputs(diagnosis: Diagnosis) -> Repair | None:
    # Where a quantizer wipes out channels, outputs shift too, but no bias brings the signal back.
    is_intact = not noisiest(diagnosis.scores)
    if diagnosis.offset_share > _SYSTEMATIC and is_intact and not diagnosis.config.transformer:
        return _with(diagnosis, "full bias correction", full_bias_correction=True)
    return None


REPAIRS: tuple[Callable[[Diagnosis], Repair | None], ...] = (
    _outlier_channels,
    _clipped_rare_classes,
    _wrong_ranges,
    _over_smoothing,
    _shifted_outputs,
)
