"""Divides the data so that a verdict never rests on samples that shaped the model."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from ovdeploy import journal
from ovdeploy.data.dataset import Indexed, shuffled
from ovdeploy.errors import InputError
from ovdeploy.tasks.samples import Sample

# Ranges are means over samples, and settle well before this.
CALIBRATION_SAMPLES = 128
MIN_SAMPLES = 4
_SEARCH_SHARE = 0.4
_MAX_SEARCH_SAMPLES = 2000


@dataclass(frozen=True)
class Split:
    """`search` and `held_out` index the judged data, in random order, and neither overlaps calibration."""

    calibration: Indexed
    search: list[int]
    held_out: list[int]

    @property
    def outside_calibration(self) -> list[int]:
        return self.search + self.held_out


def split_data(data: Indexed, calibration: Indexed | None = None) -> Split:
    order = shuffled(len(data))
    if calibration is None:
        count = min(CALIBRATION_SAMPLES, len(order) // 4)
        calibration, order = data.subset(order[:count]), order[count:]
    used, offered = {fingerprint(sample) for sample in calibration}, len(order)
    if used:
        samples = journal.track(data.subset(order), "Reading the data")
        order = [index for sample, index in zip(samples, order, strict=True) if fingerprint(sample) not in used]
    twins = f"{offered - len(order)} sample(s) are the same as calibration samples, and are not judged."
    if len(data) < MIN_SAMPLES or len(order) < MIN_SAMPLES - 1:
        raise InputError(
            f"There are only {len(order)} sample(s) to judge on; a few hundred make a useful verdict."
            + f" {twins}" * (len(order) < offered)
        )
    if len(order) < offered:
        journal.warn(twins)
    searched = min(round(len(order) * _SEARCH_SHARE), _MAX_SEARCH_SAMPLES)
    return Split(calibration, order[:searched], order[searched:])


def fingerprint(sample: Sample) -> bytes:
    digest = hashlib.sha256()
    for array in sample.inputs.values():
        digest.update(array.tobytes())
    return digest.digest()
