"""Sums the weighted means and covariances of a layer's activations over many batches."""

from __future__ import annotations

import torch
from torch import Tensor

from ovdeploy.pruning.products import quick_products

# A product over fewer rows than this spends its time on moving the sums through memory.
_ROWS_AT_ONCE = 256
# The covariance is symmetric, so only its upper part is summed, in bands of this height.
_BAND = 384


class Moments:
    """The weighted covariance of some inputs with each other and, if those are given, with some targets.

    Attributes:
        weight: The sum of the rows' weights.
    """

    def __init__(self, inputs: int, targets: int = 0) -> None:
        self._inputs = inputs
        self._products = torch.zeros(inputs, inputs + targets)
        self._sums = torch.zeros(inputs + targets, dtype=torch.float64)
        # Rows are summed as distances from the first ones' mean, so that a large mean costs no precision.
        self._origin: Tensor | None = None
        self._waiting: list[Tensor] = []
        self._squared_weights = 0.0
        self.weight = 0.0

    def add(self, weights: Tensor, inputs: Tensor, targets: Tensor | None = None) -> None:
        """Add rows of inputs and of targets, with a weight for each row."""
        rows = inputs if targets is None else torch.cat([inputs, targets], 1)
        if self._origin is None:
            self._origin = rows.mean(0)
        rows = rows - self._origin
        self._sums += weights @ rows
        self.weight += float(weights.sum())
        self._squared_weights += float(weights.square().sum())
        self._waiting.append(rows.mul_(weights.sqrt()[:, None]))
        if sum(map(len, self._waiting)) >= _ROWS_AT_ONCE:
            self._multiply()

    @property
    def effective_rows(self) -> float:
        """The number of equally weighted rows that would tell as much as these (Kish)."""
        return self.weight**2 / max(self._squared_weights, 1e-300)

    def means(self) -> tuple[Tensor, Tensor]:
        """Return the mean of the inputs, and that of the targets."""
        assert self._origin is not None
        means = self._origin + self._shift
        return means[: self._inputs], means[self._inputs :]

    def covariances(self) -> tuple[Tensor, Tensor]:
        """Return the covariance of the inputs with each other, and with the targets."""
        self._multiply()
        shift = self._shift
        both = torch.addr(self._products / max(self.weight, 1e-30), shift[: self._inputs], shift, alpha=-1)
        own = both[:, : self._inputs]
        return own.triu() + own.triu(1).T, both[:, self._inputs :].clone()

    @property
    def _shift(self) -> Tensor:
        return (self._sums / max(self.weight, 1e-30)).float()

    def _multiply(self) -> None:
        if not self._waiting:
            return
        rows = torch.cat(self._waiting)
        self._waiting = []
        with quick_products():
            for start in range(0, self._inputs, _BAND):
                stop = min(start + _BAND, self._inputs)
                self._products[start:stop, start:].addmm_(rows[:, start:stop].T, rows[:, start:])
