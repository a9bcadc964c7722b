"""The head of an exit: a ridge regression from a block's features to the float model's logits.

It also says how likely its answer is to differ from the float model's, and how far the features lie from those that it
was fitted to. Both are judged by leave-one-out predictions, which a ridge regression gives for free.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import numpy as np
from openvino import opset13 as ops
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from ovdeploy.signature import Array
from ovdeploy.symbolic import Symbol
from ovdeploy.tasks.outputs import softmax
from ovdeploy.transforms.ridge import Ridge

# A factor on the logits is fitted to at most so many of them.
_MOST_LOGITS = 500_000


@dataclass(frozen=True)
class Head:
    """A fitted head.

    Attributes:
        ridge: Gives the logits, which are calibrated to the float model's probabilities.
        sharpness: The factor on the logits at which their probabilities are those of agreeing with the float model.
        is_yes_or_no: Whether each logit is a decision of its own. Otherwise the highest is the answer.
    """

    ridge: Ridge
    sharpness: float
    is_yes_or_no: bool

    @classmethod
    def fit(
        cls, features: Array, logits: Array, counted: Array, *, is_yes_or_no: bool, favours_top: bool = False
    ) -> Head:
        """Fit a head to the float model's `logits`, a row for each row of `features`.

        `counted` marks the rows whose answers matter, on which the probabilities are calibrated. With `favours_top`,
        the gaps between competing classes count for less the further they lie from the top.
        """
        targets = -np.log1p(-log_softmax(logits, axis=1)) if favours_top and not is_yes_or_no else logits
        ridge, unseen = Ridge.fit(features, targets)
        wanted, got = (_competing(one[counted], is_yes_or_no=is_yes_or_no) for one in (logits, unseen))
        scale = _best_factor(got, softmax(wanted))
        sharpness = _best_factor(got, np.eye(wanted.shape[1])[wanted.argmax(1)])
        affine = np.vstack([ridge.weights, ridge.bias])
        # The level that competing logits share is no part of their probabilities, and stays as it was fitted.
        level = 0 if is_yes_or_no else affine.mean(1, keepdims=True)
        affine = level + scale * (affine - level)
        return cls(dataclasses.replace(ridge, weights=affine[:-1], bias=affine[-1]), sharpness / scale, is_yes_or_no)

    def nodes(self, features: Symbol, name: str) -> tuple[Symbol, Symbol, Symbol]:
        """Build the head on the last axis of `features`, and return its logits, risk and distance.

        The risk is the expected number of answers that differ from the float model's. `name` names the one layer.
        """
        last = features.ndim - 1
        logits, distance = self.ridge.nodes(features, name)
        if self.is_yes_or_no:
            risk = (logits.apply(ops.absolute) * -self.sharpness).apply(ops.sigmoid).sum(last)
        else:
            risk = 1 - (logits * self.sharpness).apply(ops.softmax, last).max(last)
        return logits, risk, distance


@dataclass(frozen=True)
class OwnHead:
    """Calibrates the logits that a cheap form of a model gives with the model's own last layer.

    It treats all classes alike and keeps their order, so it holds for those that the data lacks too.

    Attributes:
        scale: The factor on the logits at which their probabilities come closest to the float model's.
        shift: What is then added, so that the top logit is as high as the float model's.
        sharpness: The factor on a margin that makes it the log odds of agreeing with the float model.
        is_yes_or_no: Whether each logit is a decision of its own. Otherwise the highest is the answer.
    """

    scale: float
    shift: float
    sharpness: float
    is_yes_or_no: bool

    @classmethod
    def fit(cls, given: Array, logits: Array, *, is_yes_or_no: bool) -> OwnHead:
        """Calibrate the logits that were `given` to the float model's `logits` on the same samples."""
        wanted, got = (_competing(one.astype(np.float32), is_yes_or_no=is_yes_or_no) for one in (logits, given))
        scale = _best_factor(got, softmax(wanted))
        shift = 0.0 if is_yes_or_no else float(wanted.max(1).mean() - scale * got.max(1).mean())
        is_changed = got.argmax(1) != wanted.argmax(1)
        best_two = -np.sort(-got, axis=1)[:, :2]
        return cls(scale, shift, _best_factor(best_two, np.eye(2)[is_changed.astype(int)]), is_yes_or_no)

    def nodes(self, given: Symbol) -> tuple[Symbol, Symbol]:
        """Return the calibrated [batch, logits], and the expected number of answers that differ from the model's."""
        if self.is_yes_or_no:
            margins = given.apply(ops.absolute)
        else:
            best_two = given.top(2, 1)[0]
            margins = best_two[:, :1] - best_two[:, 1:]
        return given * self.scale + self.shift, (margins * -self.sharpness).apply(ops.sigmoid).sum(1)


def _competing(logits: Array, *, is_yes_or_no: bool) -> Array:
    """Return the logits with a row for each decision, in which a yes competes with a zero. Too many are thinned out."""
    if is_yes_or_no:
        logits = np.stack([np.zeros(logits.size, np.float32), logits.ravel()], 1)
    return logits[np.random.default_rng(0).permutation(len(logits))[: _MOST_LOGITS // logits.shape[1]]]


def _best_factor(logits: Array, shares: Array) -> float:
    """Return the factor on the logits at which their probabilities come closest to `shares`."""
    # As if one more row were wrong, so that a head without a mistake is not infinitely sure.
    smoothed = (shares * len(shares) + 1 / shares.shape[1]) / (len(shares) + 1)

    def cross_entropy(power: float) -> float:
        return -float((smoothed * log_softmax(logits * math.exp(power), axis=1)).sum())

    return math.exp(minimize_scalar(cross_entropy, bounds=(-7, 7), method="bounded", options={"xatol": 0.01}).x)
