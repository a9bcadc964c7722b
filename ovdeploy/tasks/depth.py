"""Depth maps. A model may give depth or its inverse, in any units, so a map is fitted to its target to be scored."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
from PIL import Image

from ovdeploy.errors import InputError, gist
from ovdeploy.modalities.orientation import upright
from ovdeploy.signature import Array, format_shape, to_array

_CLOSE = 1.25


def read_depth(source: Any) -> Array:
    """Read a depth map as [1, height, width] in its own units. Unmeasured pixels, stored as 0, become NaN."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "A target"
    try:
        if not isinstance(source, str | os.PathLike):
            values = to_array(source)
        elif name.lower().endswith(".npy"):
            values = np.load(source)
        else:
            with Image.open(source) as image:
                values = np.asarray(upright(image))
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"{name} cannot be read as a depth map: {gist(error)}.") from error
    values = values.squeeze()
    if values.ndim == 3 and values.shape[2] in (3, 4) and (values[..., :3] == values[..., :1]).all():
        values = values[..., 0]
    if values.ndim != 2 or values.dtype.kind not in "iuf":
        raise InputError(
            f"{name} must hold one depth for each pixel; it is {format_shape(values.shape)} {values.dtype}."
        )
    depths = values.astype(np.float32)
    return np.where(np.isfinite(depths) & (depths != 0), depths, np.float32("nan"))[None]


def fitted(depths: Array, target: Array) -> Array:
    """Return predicted `depths` in the units of `target`, by the least-squares scale and shift.

    Predictions that fall as the target rises are taken for inverse depth: they are fitted to 1 / target, and inverted.
    """
    is_known = np.isfinite(target)
    given = depths[is_known].astype(np.float64)
    wanted = target[is_known].astype(np.float64)
    is_inverse = _line(given, wanted)[0] < 0 and wanted.min() > 0
    slope, offset = _line(given, 1 / wanted if is_inverse else wanted)
    line = depths * slope + offset
    return np.asarray(1 / np.maximum(line, 1 / wanted.max()) if is_inverse else line, np.float32)


def _line(x: Array, y: Array) -> tuple[float, float]:
    """Return the slope and the offset of the least-squares line through these points."""
    centred = x - x.mean()
    slope = float(centred @ y) / max(float(centred @ centred), 1e-30)
    return slope, float(y.mean() - slope * x.mean())


def delta1(depths: Array, target: Array) -> float:
    """Return the share of the measured pixels that are within a factor of 1.25 of the target."""
    is_known = np.isfinite(target)
    ratios = depths[is_known] / target[is_known]
    return float(np.mean((ratios < _CLOSE) & (ratios > 1 / _CLOSE)))
