"""Other ways to calibrate, which keep every layer in INT8. Each costs a calibration, so each needs a symptom."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import openvino as ov

from ovdeploy.calibration.equalising import Uneven, added_nodes, equalise, noisy_sites, scalable_kinds
from ovdeploy.calibration.noise import ChannelNoise
from ovdeploy.calibration.quantizer import Recipe
from ovdeploy.calibration.ranking import standouts
from ovdeploy.calibration.sites import Calibrated

_SYSTEMATIC = 0.5


@dataclass(frozen=True)
class Diagnosis:
    calibrated: Calibrated
    recipe: Recipe
    noise: Mapping[str, ChannelNoise]
    # The share of the outputs' error that is the same on every sample.
    offset_share: float

    @property
    def scores(self) -> dict[str, float]:
        return {name: channels.score for name, channels in self.noise.items()}


@dataclass(frozen=True)
class Repair:
    title: str
    model: ov.Model
    recipe: Recipe


def _with(diagnosis: Diagnosis, title: str, **changes: object) -> Repair:
    return Repair(title, diagnosis.calibrated.source, dataclasses.replace(diagnosis.recipe, **changes))  # type: ignore[arg-type]


def equalised(source: ov.Model, recipe: Recipe, sites: Sequence[Uneven]) -> Repair | None:
    model, changed = equalise(source, sites, scalable_kinds(recipe))
    recipe = dataclasses.replace(recipe, ignored=recipe.ignored | added_nodes(model))
    return Repair("equalised channels", model, recipe) if changed else None


def _uneven_channels(diagnosis: Diagnosis) -> Repair | None:
    calibrated = diagnosis.calibrated
    return equalised(calibrated.source, diagnosis.recipe, noisy_sites(calibrated, diagnosis.noise))


def _wrong_ranges(diagnosis: Diagnosis) -> Repair | None:
    sites = diagnosis.noise.values()
    clipping = sum(site.clipping_score for site in sites)
    rounding = sum(site.score for site in sites) - clipping
    if clipping > rounding:
        return _with(diagnosis, "wider ranges", ranges="MINMAX")
    # A range that is set by a few extreme values leaves the usual ones only a step or two.
    if any(site.is_heavy_tailed for site in sites):
        return _with(diagnosis, "tighter ranges", ranges="MEAN_QUANTILE")
    return None


def _over_smoothing(diagnosis: Diagnosis) -> Repair | None:
    """NNCF's strength of 0.95 moves nearly all the difficulty into the weights."""
    return _with(diagnosis, "SmoothQuant at 0.5", smoothing=0.5) if diagnosis.recipe.transformer else None


def _shifted_outputs(diagnosis: Diagnosis) -> Repair | None:
    # Where a quantizer wipes out channels, outputs shift too, but no bias brings the signal back.
    is_intact = not standouts(diagnosis.scores)
    if diagnosis.offset_share > _SYSTEMATIC and is_intact and not diagnosis.recipe.transformer:
        return _with(diagnosis, "full bias correction", full_bias_correction=True)
    return None


REPAIRS: tuple[Callable[[Diagnosis], Repair | None], ...] = (
    _uneven_channels,
    _wrong_ranges,
    _over_smoothing,
    _shifted_outputs,
)
