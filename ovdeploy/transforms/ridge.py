"""A ridge regression that chooses its own penalty, and tells how far features lie from those that it was fitted to."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from openvino import opset13 as ops

from ovdeploy.signature import Array
from ovdeploy.symbolic import Symbol, symbol

# The ridge penalties to try, for each feature.
_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
# The distance allows for the features' spread along so many directions. Along the others it takes them to be alike.
_DIRECTIONS = 32
# No feature's spread counts as less than this share of the mean spread.
_LEAST_SPREAD = 0.05


@dataclass(frozen=True)
class Ridge:
    """A fitted ridge regression. Its arrays act on features that have had `centre` taken off, divided by `spread`.

    Attributes:
        centre: The mean of each feature.
        spread: The standard deviation of each feature.
        weights: The matrix that gives the predictions.
        bias: What is added to them.
        directions: The directions in which the features vary most, scaled as the distance needs them.
    """

    centre: Array
    spread: Array
    weights: Array
    bias: Array
    directions: Array

    @classmethod
    def fit(cls, features: Array, targets: Array) -> tuple[Ridge, Array]:
        """Return the regression from each row of `features` to that of `targets`, and its leave-one-out predictions."""
        rows = features.astype(np.float32)
        centre = rows.mean(0)
        spread = rows.std(0)
        spread += _LEAST_SPREAD * spread.mean() + 1e-12
        rows -= centre
        rows /= spread
        variances, axes = _principal_axes(rows)
        bias = targets.mean(0)
        coefficients, unseen = _ridge(rows @ axes, variances, targets - bias, len(centre))
        directions = _main_directions(variances, axes, len(rows))
        return cls(centre, spread, axes @ coefficients, bias, directions), unseen + bias

    @property
    def as_layer(self) -> tuple[Array, Array]:
        """The weights, as [features, predictions], and the bias of a linear layer that gives the predictions."""
        weights = self.weights / self.spread[:, None]
        return weights, self.bias - self.centre @ weights

    def nodes(self, features: Symbol, name: str) -> tuple[Symbol, Symbol]:
        """Build the regression on the last axis of `features`, and return its predictions and the distance.

        The distance is the square of Mahalanobis's. `name` names the one layer.
        """
        last = features.ndim - 1
        count = len(self.bias)
        standard = (features - self.centre) * (1 / self.spread)
        matrix = symbol(np.hstack([self.weights, self.directions]))
        product = standard.apply(ops.matmul, matrix, False, False, name=name)
        predictions = product[(*[slice(None)] * last, slice(count))] + self.bias
        along = product[(*[slice(None)] * last, slice(count, None))]
        return predictions, (standard * standard).sum(last) - (along * along).sum(last)


def _principal_axes(rows: Array) -> tuple[Array, Array]:
    """Return the centred rows' sums of squares along their principal axes, in rising order, and those axes.

    Rows that are fewer than their features have only as many axes as rows, which are far quicker to find.
    """
    is_wide = len(rows) < rows.shape[1]
    variances, axes = np.linalg.eigh((rows @ rows.T if is_wide else rows.T @ rows).astype(np.float64))
    variances = variances.clip(0).astype(np.float32)
    axes = axes.astype(np.float32)
    if is_wide:
        # The axes along which the rows do not vary come out as good as zero, and so play no part.
        axes = rows.T @ axes / np.sqrt(variances.clip(variances[-1] * 1e-6 + 1e-12))
    return variances, axes


def _ridge(rows: Array, variances: Array, targets: Array, features: int) -> tuple[Array, Array]:
    """Return the coefficients under the best penalty, and each row's prediction by a fit that left that row out.

    The columns of `rows` are uncorrelated, and `variances` are their sums of squares. They were made of so many
    `features`.
    """
    products = rows.T @ targets
    shrinkages = np.stack([1 / (variances + penalty * features) for penalty in _PENALTIES])
    leverages = shrinkages @ np.square(rows).T + 1 / len(rows)

    def errors_under(number: int) -> Array:
        residuals = targets - rows @ (products * shrinkages[number, :, None])
        return np.asarray(residuals / (1 - leverages[number, :, None]).clip(1e-4))

    best = min(range(len(_PENALTIES)), key=lambda number: float(np.square(errors_under(number)).mean()))
    return products * shrinkages[best, :, None], targets - errors_under(best)


def _main_directions(variances: Array, axes: Array, rows: int) -> Array:
    """Return the axes of the largest variances, each scaled so that its square takes off what that variance excuses."""
    count = max(min(_DIRECTIONS, rows // 8, len(axes) // 2), 1)
    rest = variances[:-count].sum() / max(len(axes) - count, 1)
    return np.asarray(axes[:, -count:] * np.sqrt((1 - rest / variances[-count:].clip(1e-12)).clip(0)))
