"""Which sites to put back to float first: those that buy the most accuracy for the least latency."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ovdeploy import journal
from ovdeploy.calibration.sites import Calibrated, Site
from ovdeploy.calibration.trials import Trials
from ovdeploy.runtime.profiling import profile, seconds_by_layer

_STANDOUT_NOISE = 0.01
_STANDOUT_GAP = 3
_MEASURED_ALONE = 12
_MEASURED_GROUPS = 6


def standouts(noise: Mapping[str, float]) -> list[str]:
    """The sites whose noise is several times that of all the rest, and enough to matter."""
    ranked = sorted(noise, key=noise.__getitem__, reverse=True)
    for count in range(max(len(ranked) // 4, 1) if len(ranked) > 1 else 0, 0, -1):
        last, following = noise[ranked[count - 1]], noise[ranked[count]]
        if last >= _STANDOUT_NOISE and last >= _STANDOUT_GAP * following:
            return ranked[:count]
    return []


def measure_damage(
    calibrated: Calibrated, sites: Sequence[Site], noise: Mapping[str, float], trials: Trials
) -> dict[str, float]:
    """The error in the model's outputs when only one site is quantized; such errors roughly add up.

    Local noise cannot tell how much a layer matters further on. The noisiest sites are therefore
    measured one by one, and the rest in groups whose error is shared out by their noise.
    """
    names = sorted((site.name for site in sites), key=lambda name: noise.get(name, 1.0), reverse=True)
    rest = np.array_split(np.array(names[_MEASURED_ALONE:], object), _MEASURED_GROUPS)
    groups = [[name] for name in names[:_MEASURED_ALONE]] + [list(group) for group in rest if len(group)]
    everything, damage = {site.name for site in calibrated.sites}, dict[str, float]()
    for group in journal.track(groups, "Measuring each layer's effect on the outputs"):
        trials.check_limits()
        error = trials.probe(trials.compile(calibrated, everything - set(group))).divergence
        weights = np.array([noise.get(name, 1.0) for name in group]) + 1e-12
        damage |= dict(zip(group, (error * weights / weights.sum()).tolist(), strict=True))
    return damage


def measure_costs(calibrated: Calibrated, trials: Trials) -> dict[str, float]:
    """The seconds that each site adds to a call when it goes back to float."""
    layers, feed = calibrated.int8_layers(()), trials.probe_feeds[0]
    slow, fast = (
        seconds_by_layer(profile(model, trials.signature, feed, trials.settings), layers)
        for model in (calibrated.source, calibrated.build())
    )
    # A site without layers still costs a conversion.
    floor = max(0.1 * sum(slow.values()) / max(len(calibrated.sites), 1), 1e-9)
    return {
        site.name: floor + sum(max(slow[layer] - fast[layer], 0) for layer in site.layers) for site in calibrated.sites
    }


def by_benefit(damage: Mapping[str, float], costs: Mapping[str, float]) -> list[str]:
    return sorted(damage, key=lambda name: damage[name] / costs[name], reverse=True)


def keeping_some_int8(calibrated: Calibrated, reverted: Collection[str], order: Sequence[str]) -> list[str]:
    """`order` without the sites that would leave no layer in INT8."""
    kept: list[str] = []
    for name in order:
        if calibrated.int8_layers({*reverted, *kept, name}):
            kept.append(name)
    return kept
