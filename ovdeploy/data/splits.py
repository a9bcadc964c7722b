"""Divides the data into calibration, search and held-out samples, and checks that they are fit for that."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.folder import Manifest
from ovdeploy.data.dataset import Indexed, shuffled
from ovdeploy.data.options import DataOptions
from ovdeploy.data.sources import open_data
from ovdeploy.errors import InputError, first_few
from ovdeploy.modalities.base import Encoder
from ovdeploy.tasks.samples import Sample

# Ranges are means over samples, and settle well before this.
CALIBRATION_SAMPLES = 128
MIN_SAMPLES = 4
_SEARCH_SHARE = 0.4
_MAX_SEARCH_SAMPLES = 2000
_WILD = 100


@dataclass(frozen=True)
class Split:
    """`search` and `held_out` index `data`, in random order, and neither overlaps calibration."""

    data: Indexed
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
    duplicates = f"{offered - len(order)} sample(s) are the same as calibration samples, and are not evaluated."
    if len(data) < MIN_SAMPLES or len(order) < MIN_SAMPLES - 1:
        raise InputError(
            f"There are only {len(order)} sample(s) to evaluate on; a few hundred make a useful verdict."
            + f" {duplicates}" * (len(order) < offered)
        )
    if len(order) < offered:
        journal.warn(duplicates)
    searched = min(round(len(order) * _SEARCH_SHARE), _MAX_SEARCH_SAMPLES)
    return Split(data, calibration, order[:searched], order[searched:])


def fingerprint(sample: Sample) -> bytes:
    digest = hashlib.sha256()
    for array in sample.inputs.values():
        digest.update(array.tobytes())
    return digest.digest()


def open_splits(
    data: Any,
    calibration_data: Any,
    encoder: Encoder,
    options: DataOptions,
    scope: contextlib.ExitStack,
    *,
    calibrates: bool,
) -> Split:
    """The user's data, read, checked and divided. It lasts until `scope` closes."""
    samples = open_data(data, encoder, options).stored(scope).mapped(require_finite)
    if not calibrates:
        return split_data(samples, samples.subset([]))
    calibration = None
    if calibration_data is not None:
        calibration = open_data(calibration_data, encoder, options, labelled=False).stored(scope, CALIBRATION_SAMPLES)
    split = split_data(samples, calibration)
    return dataclasses.replace(split, calibration=checked_calibration(split.calibration, encoder.manifest))


def require_finite(sample: Sample) -> Sample:
    for name, array in sample.inputs.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise InputError(f"Input '{name}' of {sample.name} holds NaN or infinity. Repair or remove that sample.")
    return sample


def checked_calibration(data: Indexed, manifest: Manifest) -> Indexed:
    """The samples that are fit to calibrate on. NNCF would silently turn others into a model with constant outputs."""
    first, names, extremes, varies = data[0], [], [], False
    for sample in journal.track(data, "Checking the calibration data"):
        names.append(require_finite(sample).name)
        extremes.append([(a.min(), a.max()) if a.size else (0, 0) for a in sample.inputs.values()])
        varies = varies or not all(np.array_equal(a, first.inputs[name]) for name, a in sample.inputs.items())
    lows, highs = np.array(extremes, np.float64).transpose(2, 0, 1)
    if (len(data) > 1 and not varies) or (np.array_equal(lows, highs) and lows.min() == highs.max()):
        raise InputError(f"The calibration data is constant: all {len(data)} samples are the same. Give real samples.")
    is_float = np.array([array.dtype.kind == "f" for array in first.inputs.values()])
    peaks = np.maximum(np.abs(lows), np.abs(highs))
    usual = np.quantile(peaks, 0.75, axis=0)
    is_wild = ((peaks > _WILD * usual) & (usual > 0) & is_float).any(1)
    if is_wild.any():
        journal.warn(
            f"Left {is_wild.sum()} sample(s) out of calibration for extreme outliers, up to {peaks[is_wild].max():.3g} "
            f"where {usual.max():.3g} is usual."
        )
        journal.note(f"The outliers are in {first_few(np.array(names)[is_wild], 3)}")
    if is_float[0] and first.context is None:
        manifest.modality.check_range(lows[~is_wild].min(), highs[~is_wild].max())
    return data.subset(np.flatnonzero(~is_wild).tolist())
