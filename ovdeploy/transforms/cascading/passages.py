"""A reranker's exits, at which the work stops on passages that cannot reach the top.

A head on an inner block estimates where the pair's score will lie among those of the fitting data. The test looks at
one pair alone, so a score does not depend on the other passages. A stopped passage gets one of the lowest scores that
the model gives, so it outranks no finished passage that the model finds at all relevant.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov
from openvino import opset13 as ops
from scipy.optimize import minimize
from scipy.stats import rankdata

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.errors import InputError
from ovdeploy.evaluation.cost import bundle_cost
from ovdeploy.evaluation.memory import release_memory
from ovdeploy.evaluation.scoring import run_over
from ovdeploy.signature import Array
from ovdeploy.symbolic import Symbol, concatenate
from ovdeploy.tasks.answers import ranker_of
from ovdeploy.tasks.ranking import as_logits
from ovdeploy.transforms.base import Context
from ovdeploy.transforms.cascading.exits import as_output, spread_over_work
from ovdeploy.transforms.cascading.places import Place, find_places, masked_mean, padding_mask
from ovdeploy.transforms.cascading.shortcuts import Shortcut, engine_for
from ovdeploy.transforms.fitting_data import FittingData
from ovdeploy.transforms.model import Model
from ovdeploy.transforms.ridge import Ridge

_LEAST_PAIRS = 100
_MOST_PAIRS = 4096
# The most that running the fitting pairs may cost, in estimated microseconds.
_FITTING_COST = 30e6
# Stopped passages get scores between these quantiles of the model's own.
_STOPPED_QUANTILES = (0.005, 0.1)
# A pair's relevance rises from 0 to 1 between these.
_RELEVANCE_QUANTILES = (0.25, 0.99)


class PassageExits:
    """Makes the exits of a reranker."""

    def applies_to(self, model: Model, context: Context) -> str | None:
        if not context.session.evaluator.orders_passages:
            return "only a reranker that is given several passages for a query can stop work on some"
        return None

    def require_data(self, context: Context) -> None:
        if sum(1 for _ in itertools.islice(context.once(FittingData).calls(), _LEAST_PAIRS)) < _LEAST_PAIRS:
            raise InputError(
                f"exits would need {_LEAST_PAIRS} pairs of a query and a passage to be fitted to; "
                "--calibration-data takes more, without labels"
            )

    def make(self, graph: ov.Model, model: Model, context: Context) -> list[Shortcut]:
        mask = padding_mask(graph, model.manifest.signature)
        places = spread_over_work(find_places(graph, has_positions_of_input=mask is not None), graph, model, context)
        query = _query_mask(graph, model, mask)
        features = [_features(place, mask, query) for place in places]
        rows, scores = _fitting_rows(graph, features, model, context)
        release_memory()
        # Raw scores would let the few clear matches decide the fit, and it is the order below them that is in doubt.
        standings = (rankdata(scores) / len(scores)).astype(np.float32)
        low, high = np.quantile(scores, _RELEVANCE_QUANTILES)
        if not low < high:
            raise InputError("it gives nearly all pairs of the fitting data the same score")
        relevance = ((scores - low) / (high - low)).clip(0, 1)

        exits = []
        for own, own_rows in zip(journal.track(features, "Fitting exits"), rows, strict=True):
            context.limits.check(0)
            ridge, unseen = Ridge.fit(own_rows, standings[:, None])
            standing, distance = ridge.nodes(own, "early_exit")
            risk = _Logistic.fit(unseen[:, 0], relevance).nodes(standing[:, 0])
            exits.append(Shortcut("exit", _stopped_output(standing, scores, model), risk, distance))
        return exits


@dataclass(frozen=True)
class _Logistic:
    """A logistic curve, which gives the relevance that is expected of a pair from a head's estimate."""

    slope: float
    offset: float

    @classmethod
    def fit(cls, estimates: Array, relevance: Array) -> _Logistic:
        """Fit the curve to relevances from 0 to 1."""

        def cross_entropy(line: Array) -> float:
            logits = line[0] * estimates.astype(np.float64) + line[1]
            return float(np.mean(np.logaddexp(0, logits) - relevance * logits))

        return cls(*map(float, minimize(cross_entropy, np.zeros(2), bounds=[(0, 50), (-50, 50)]).x))

    def nodes(self, estimates: Symbol) -> Symbol:
        """Build the curve on a tensor of estimates."""
        logits: Symbol = estimates * self.slope + self.offset
        return logits.apply(ops.sigmoid)


def _query_mask(graph: ov.Model, model: Model, mask: Symbol | None) -> Symbol | None:
    """Return [batch, tokens] with 1 for each token before the first separator, or None if the texts have none."""
    names = [spec.name for spec in model.manifest.signature.inputs]
    markers = Encoder.of(model.stored.bundle).resources.encode("").ids if "input_ids" in names else []
    if mask is None or not markers:
        return None
    is_separator = Symbol(graph.input(names.index("input_ids"))).equals(markers[-1]).astype(np.float32) * mask
    return (is_separator.apply(ops.cum_sum, np.int64(1)) < 0.5).astype(np.float32) * mask


def _features(place: Place, mask: Symbol | None, query: Symbol | None) -> Symbol:
    """Return what a head reads of a pair. The query's tokens show early which of them the passage has matched."""
    features = place.for_each_item(mask)
    if query is None or place.sizes is not None:
        return features
    return concatenate([features, masked_mean(place.for_each_position, query)], 1)


def _fitting_rows(
    graph: ov.Model, features: Sequence[Symbol], model: Model, context: Context
) -> tuple[list[Array], Array]:
    """Run the fitting pairs, and return the rows of each of `features`, and the model's own scores as logits.

    Stopped passages are ranked among those that this very model finishes, so the float model need not run.
    """
    session = context.session
    cost = bundle_cost(model.stored.bundle, session.feed, session.settings.device)
    count = int(np.clip(_FITTING_COST / cost, 5 * _LEAST_PAIRS, _MOST_PAIRS))
    engine = engine_for(graph, [*features, Symbol(graph.get_results()[0].input_value(0))], model, context)
    calls = itertools.islice(context.once(FittingData).calls(), count)
    found = {}
    for position, _, outputs in journal.track(run_over(engine, calls), "Reading the inner blocks"):
        context.limits.check(0)
        found[position] = [np.nan_to_num(array) for array in outputs.values()]
    *rows, answers = map(np.concatenate, zip(*(found[position] for position in sorted(found)), strict=True))
    scores = ranker_of(session.evaluator.task).relevance({model.manifest.signature.outputs[0].name: answers})
    return rows, as_logits(scores, are_probabilities=model.manifest.probabilities)


def _stopped_output(standing: Symbol, scores: Array, model: Model) -> Symbol:
    """Return the output for stopped passages: among the lowest of `scores`, in the order of their estimates."""
    lowest, highest = np.quantile(scores, _STOPPED_QUANTILES)
    score = (standing * 4 - 2).apply(ops.sigmoid) * (highest - lowest) + lowest
    has_two_classes = model.manifest.signature.outputs[0].shape[1:] == (2,)
    logits = score * np.array([-0.5, 0.5]) if has_two_classes else score
    return as_output(logits, model, is_yes_or_no=not has_two_classes)
