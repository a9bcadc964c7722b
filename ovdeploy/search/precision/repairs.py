"""Proposes other ways to calibrate, which keep every layer in INT8. Each is proposed only if its symptom shows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from ovdeploy.calibration.backend import CalibratedGraph
from ovdeploy.calibration.quantizer import QuantizationConfig
from ovdeploy.search.precision.ranking import noisiest

# The outputs count as shifted if more than this share of their error is the same on every sample.
_SYSTEMATIC = 0.2
# The weights count as noisy if they cause this share of all noise.
_FROM_WEIGHTS = 0.25
# A group whose noise is above this share of its signal has lost whole channels.
_WIPED_OUT = 0.5


@dataclass(frozen=True)
class Diagnosis:
    """What is known of a graph that missed the budget.

    Attributes:
        calibrated: The graph that missed.
        config: The settings that it was calibrated with.
        offset_share: The share of the outputs' error that is the same on every sample.
        harms_rare_classes: Whether a class is harmed, and some classes are rare.
    """

    calibrated: CalibratedGraph
    config: QuantizationConfig
    offset_share: float
    harms_rare_classes: bool = False


@dataclass(frozen=True)
class Repair:
    """Another way to calibrate.

    Attributes:
        title: Its name in messages and results.
        config: The settings to calibrate with.
    """

    title: str
    config: QuantizationConfig


def _unknown_cause(diagnosis: Diagnosis) -> Repair | None:
    """Propose ranges that clip nothing, if the back end cannot say where the noise comes from.

    The other repairs are only for back ends that can.
    """
    if diagnosis.calibrated.noise_causes is not None:
        return None
    return Repair("unclipped ranges", replace(diagnosis.config, ranges="MINMAX"))


def _clipped_rare_classes(diagnosis: Diagnosis) -> Repair | None:
    """Propose to calibrate on the rare classes too if one is harmed, since the usual samples may lack its values."""
    if diagnosis.calibrated.noise_causes is None or not diagnosis.harms_rare_classes:
        return None
    return Repair("ranges that cover the rare classes", replace(diagnosis.config, ranges="MINMAX", rare_classes=True))


def _wrong_ranges(diagnosis: Diagnosis) -> Repair | None:
    """Propose wider ranges if clipping does more harm than rounding, or tighter ones if spikes have set a range."""
    causes = diagnosis.calibrated.noise_causes
    if causes is None:
        return None
    if causes.clipping > causes.rounding and diagnosis.config.ranges != "MINMAX":
        return Repair("wider ranges", replace(diagnosis.config, ranges="MINMAX"))
    # A range that is set by a few extreme values leaves the usual ones only a step or two.
    if causes.has_heavy_tails:
        return Repair("tighter ranges", replace(diagnosis.config, ranges="MEAN_QUANTILE"))
    return None


def _noisy_weights(diagnosis: Diagnosis) -> Repair | None:
    """Propose GPTQ rounding if the weights cause much of the noise, and it is not in use yet."""
    causes = diagnosis.calibrated.noise_causes
    if causes is None or causes.uses_gptq or causes.weights < _FROM_WEIGHTS * causes.total:
        return None
    return Repair("GPTQ rounding", replace(diagnosis.config, gptq=True))


def _shifted_outputs(diagnosis: Diagnosis) -> Repair | None:
    """Propose full bias correction if much of the outputs' error is the same on every sample."""
    if diagnosis.calibrated.noise_causes is None:
        return None
    if diagnosis.offset_share > _SYSTEMATIC and not _wipes_out_channels(diagnosis.calibrated):
        return Repair("full bias correction", replace(diagnosis.config, full_bias_correction=True))
    return None


def _wipes_out_channels(calibrated: CalibratedGraph) -> bool:
    """Return whether some group loses most of its signal. That shifts the outputs too, but no bias can undo it."""
    noise = calibrated.noise()
    return any(noise[name] > _WIPED_OUT for name in noisiest(noise))


# In the order in which they are tried.
REPAIRS: tuple[Callable[[Diagnosis], Repair | None], ...] = (
    _unknown_cause,
    _clipped_rare_classes,
    _wrong_ranges,
    _noisy_weights,
    _shifted_outputs,
)
