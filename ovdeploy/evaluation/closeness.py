"""How close outputs are to a reference: the squared error over the reference's variance across samples.

The variance, not the energy, because a constant offset would make a ruined regressor look close.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ovdeploy.bundle.signature import Array, Tensors

# Larger outputs are centred as a whole, so that a record stays small.
_CENTRED_BY_ELEMENT = 4096


@dataclass(frozen=True)
class Gap:
    """One output on one sample."""

    error: float
    energy: float
    totals: Array
    size: int


def gaps(reference: Tensors, outputs: Tensors) -> dict[str, Gap]:
    found = {}
    for name, array in reference.items():
        wanted = array.astype(np.float64).ravel()
        energy = float(wanted @ wanted)
        error = np.square(outputs[name].ravel() - wanted).sum() if outputs[name].shape == array.shape else np.nan
        totals = wanted if wanted.size <= _CENTRED_BY_ELEMENT else wanted.sum(keepdims=True)
        found[name] = Gap(float(error) if np.isfinite(error) else energy, energy, totals, wanted.size)
    return found


def unexplained_by_output(records: Sequence[dict[str, Gap]]) -> dict[str, float]:
    """For each output, 0 where it is equal and 1 where it is no better than its mean."""
    shares = {}
    for name in records[0]:
        rows = [record[name] for record in records]
        energy, size = sum(row.energy for row in rows), sum(row.size for row in rows)
        if all(row.totals.size == row.size == rows[0].size for row in rows):
            of_the_mean = np.square(np.sum([row.totals for row in rows], 0)).sum() / len(rows)
        else:
            of_the_mean = sum(row.totals.sum() for row in rows) ** 2 / size
        # An output that is the same on every sample has only its size to go by.
        variance = energy - of_the_mean if energy - of_the_mean > 1e-12 * energy else energy
        shares[name] = float(np.nan_to_num(sum(row.error for row in rows) / max(variance, 1e-30), nan=1.0))
    return shares


def unexplained(records: Sequence[dict[str, Gap]]) -> float:
    return float(np.mean(list(unexplained_by_output(records).values())))
