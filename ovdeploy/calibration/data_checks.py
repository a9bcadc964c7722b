"""Catches the calibration data that NNCF would silently turn into a model with constant outputs."""

from __future__ import annotations

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.dataset import Indexed
from ovdeploy.errors import InputError, first_few
from ovdeploy.tasks.samples import Sample

_WILD = 100


def require_finite(sample: Sample) -> Sample:
    for name, array in sample.inputs.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise InputError(f"Input '{name}' of {sample.name} holds NaN or infinity. Repair or remove that sample.")
    return sample


def checked_calibration(data: Indexed, manifest: Manifest) -> Indexed:
    """The samples that are fit to calibrate on."""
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
            f"Left {is_wild.sum()} sample(s) out of calibration for wild outliers, up to {peaks[is_wild].max():.3g} "
            f"where {usual.max():.3g} is usual."
        )
        journal.note(f"The outliers are in {first_few(np.array(names)[is_wild], 3)}")
    if is_float[0] and first.context is None:
        manifest.modality.check_range(lows[~is_wild].min(), highs[~is_wild].max())
    return data.subset(np.flatnonzero(~is_wild).tolist())
