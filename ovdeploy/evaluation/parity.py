"""Whether two models give the same outputs, up to rounding."""

from __future__ import annotations

import math

import numpy as np

from ovdeploy.parity import OutputParity
from ovdeploy.signature import Array, Tensors, format_shape
from ovdeploy.tasks.heads import has_decoded_boxes, is_object_table
from ovdeploy.tasks.outputs import first_output

# The error allowed, as a share of the output's largest value. FP32 conversions land near 1e-6.
TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2, "int8": 1e-1}
_NOISE_FLOOR = 1e-7
# Rounding in the layers before a value near zero is not in proportion to it. So no value counts as smaller than this
# share of the largest, or of 1 where the largest is more.
NEAR_ZERO = 0.01
_UNPAIRED_SHARE = 0.05
_MOVED = 0.01


def compare_outputs(
    expected: Tensors, actual: Tensors, case: str, tolerance: float, noise: Tensors | None = None
) -> list[OutputParity]:
    """Compare two models' outputs on one input, and return each output's error against its tolerance.

    Outputs are paired by position, and named as in `expected`. `noise` is a further error allowed for each element.
    """
    if len(actual) != len(expected):
        return failed(expected, case, f"is one of {len(expected)} outputs, but there are {len(actual)}")
    if np.ndim(expected.get("scores", 0)) == 1 and has_decoded_boxes(expected):
        expected, actual = _paired_detections(expected, dict(zip(expected, actual.values(), strict=True)), tolerance)
        noise = None
    elif [array.ndim for array in expected.values()] == [3] and is_object_table(first_output(expected)):
        tables = _paired_tables(first_output(expected), first_output(actual), tolerance)
        if tables:
            expected = dict.fromkeys(expected, tables[0])
            actual = dict.fromkeys(actual, tables[1])
            noise = None
    return [
        _compare(name, wanted, got, case, tolerance, (noise or {}).get(name, 0.0))
        for (name, wanted), got in zip(expected.items(), actual.values(), strict=True)
    ]


def _paired_detections(expected: Tensors, actual: Tensors, tolerance: float) -> tuple[Tensors, Tensors]:
    """Return two detectors' objects in the same order, where only rounding has reordered or replaced some.

    Rounding swaps objects with nearly equal scores, decides which of them make the cut, and tips an
    overlap past the NMS threshold. So a few may lack a partner, as may those tied for last place.
    """
    sides = (expected, actual)
    if any(len(array) != len(side["scores"]) or not len(array) for side in sides for array in side.values()):
        return expected, actual
    distance = np.abs(expected["boxes"][:, None] - actual["boxes"]).max(-1)
    distance[expected["labels"][:, None] != actual["labels"]] = np.inf
    close = distance <= tolerance * np.abs(expected["boxes"]).max()
    last_place = min(side["scores"].min() for side in sides) + tolerance * expected["scores"].max()
    for side, paired in zip(sides, (close.any(1), close.any(0)), strict=True):
        if paired.mean() < 0.5 or np.mean(~paired & (side["scores"] > last_place)) > _UNPAIRED_SHARE:
            return expected, actual
    rows = np.flatnonzero(close.any(1))
    partners = (np.where(close, 0, np.inf) + np.abs(expected["scores"][:, None] - actual["scores"]))[rows].argmin(1)
    if "masks" in expected:
        # A mask is pasted at whole pixels, so rounding in its box can move it by one.
        pairs = zip(rows, partners, strict=True)
        stays = np.array([np.abs(expected["masks"][a] - actual["masks"][b] * 1.0).max() < _MOVED for a, b in pairs])
        rows, partners = (rows[stays], partners[stays]) if np.mean(~stays) <= _UNPAIRED_SHARE else (rows, partners)
    return {name: a[rows] for name, a in expected.items()}, {name: a[partners] for name, a in actual.items()}


def _paired_tables(expected: Array, actual: Array, tolerance: float) -> tuple[Array, Array] | None:
    """Put two detectors' tables of box, score and class in the same order of objects, and return both.

    Return None if the tables match already, or differ in shape.
    """
    if expected.shape != actual.shape or np.allclose(expected, actual, rtol=tolerance, atol=tolerance):
        return None
    paired = []
    for tables in zip(expected, actual, strict=True):
        sides = [{"boxes": t[:, :4], "scores": t[:, 4], "labels": t[:, 5], "rows": t} for t in tables]
        paired.append([side["rows"] for side in _paired_detections(sides[0], sides[1], tolerance)])
    wanted, got = map(np.concatenate, zip(*paired, strict=True))
    return wanted, got


def failed(expected: Tensors, case: str, problem: str) -> list[OutputParity]:
    return [OutputParity(name, case, math.inf, math.inf, 0.0, problem) for name in expected]


def _compare(name: str, wanted: Array, got: Array, case: str, tolerance: float, noise: Array | float) -> OutputParity:
    if wanted.shape != got.shape:
        problem = f"has shape {format_shape(got.shape)} instead of {format_shape(wanted.shape)}"
        return OutputParity(name, case, math.inf, math.inf, 0.0, problem)
    is_float = wanted.dtype.kind == "f"
    wanted, got = wanted.astype(np.float64), got.astype(np.float64)
    finite = np.isfinite(wanted)
    if not np.isfinite(got[finite]).all() or not np.array_equal(wanted[~finite], got[~finite], equal_nan=True):
        return OutputParity(name, case, math.inf, math.inf, 0.0, "has NaN or infinity in other places")
    if not finite.any():
        return OutputParity(name, case, 0.0, 0.0, 0.0)
    errors = np.abs(wanted[finite] - got[finite])
    sizes = np.abs(wanted[finite])
    scales = np.full_like(sizes, sizes.max())
    if tolerance < TOLERANCES["int8"] and sizes.any():
        # Pixel boxes beside scores, or a mask of -1e9, must not excuse every error in the small values.
        scales = np.minimum(scales, 10 * (sizes + np.quantile(sizes[sizes > 0], 0.25)))
    scales = np.maximum(scales, NEAR_ZERO * min(sizes.max(), 1))
    allowed = (tolerance * scales + _NOISE_FLOOR) * is_float + np.broadcast_to(noise, finite.shape)[finite]
    worst = (errors / allowed if is_float else errors - allowed).argmax()
    return OutputParity(name, case, float(errors.max()), float(errors[worst]), float(allowed[worst]))
