"""Other ways to calibrate, which keep every layer in INT8. Each is tried only when its diagnostic fires."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from ovdeploy.calibration.groups import CalibratedGraph
from ovdeploy.calibration.quantizer import QuantizationConfig
from ovdeploy.search.precision.mixed_precision import noisiest

_SYSTEMATIC, _FROM_WEIGHTS = 0.2, 0.25


@dataclass(frozen=True)
class Diagnosis:
    calibrated: CalibratedGraph
    config: QuantizationConfig
    # The share of the outputs' error that is the same on every sample.
    offset_share: float
    # Whether a class is harmed, and some classes are rare.
    harms_rare_classes: bool = False

    def total(self, cause: str) -> float:
        return sum(min(getattr(ranges, cause), 1.0) for ranges in self.calibrated.ranges.values())

    @property
    def wipes_out_channels(self) -> bool:
        """Then the outputs shift too, but no rounding or bias brings the signal back."""
        noise = self.calibrated.noise()
        return any(noise[name] > 0.5 for name in noisiest(noise))


@dataclass(frozen=True)
class Repair:
    title: str
    config: QuantizationConfig


def _with(diagnosis: Diagnosis, title: str, **changes: object) -> Repair:
    return Repair(title, dataclasses.replace(diagnosis.config, **changes))  # type: ignore[arg-type]


def _clipped_rare_classes(diagnosis: Diagnosis) -> Repair | None:
    """The calibration samples may lack the large values that mark a rare class."""
    if not diagnosis.harms_rare_classes:
        return None
    return _with(diagnosis, "ranges that cover the rare classes", ranges="MINMAX", rare_classes=True)


def _wrong_ranges(diagnosis: Diagnosis) -> Repair | None:
    if diagnosis.total("clipping") > diagnosis.total("rounding") and diagnosis.config.ranges != "MINMAX":
        return _with(diagnosis, "wider ranges", ranges="MINMAX")
    # A range that is set by a few extreme values leaves the usual ones only a step or two.
    if any(ranges.is_heavy_tailed for ranges in diagnosis.calibrated.ranges.values()):
        return _with(diagnosis, "tighter ranges", ranges="MEAN_QUANTILE")
    return None


def _noisy_weights(diagnosis: Diagnosis) -> Repair | None:
    if diagnosis.calibrated.uses_gptq or diagnosis.total("weight_noise") < _FROM_WEIGHTS * diagnosis.total("noise"):
        return None
    return _with(diagnosis, "GPTQ rounding", gptq=True)


def _shifted_outputs(diagnosis: Diagnosis) -> Repair | None:
    if diagnosis.offset_share > _SYSTEMATIC and not diagnosis.wipes_out_channels:
        return _with(diagnosis, "full bias correction", full_bias_correction=True)
    return None


REPAIRS: tuple[Callable[[Diagnosis], Repair | None], ...] = (
    _clipped_rare_classes,
    _wrong_ranges,
    _noisy_weights,
    _shifted_outputs,
)
