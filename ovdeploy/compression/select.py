"""Tests the candidates of a verb's searches on the held-out samples, and chooses the one to publish."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.compression.bf16 import with_bf16_if_it_holds
from ovdeploy.evaluation.budget import Verdict
from ovdeploy.evaluation.limits import StopReason
from ovdeploy.evaluation.paired_scores import PairedScores
from ovdeploy.runtime.kernels import Layer, float_layer_names
from ovdeploy.runtime.loading import LoadedModel
from ovdeploy.transforms.base import Recipe

if TYPE_CHECKING:
    from ovdeploy.compression.session import CompressionSession

# Estimated costs that differ by less than this share count as equal.
_SAME_COST = 0.01


@dataclass(frozen=True)
class Candidate:
    """A model that a search offers for a held-out test.

    Attributes:
        title: What messages call it.
        model: The model as it was saved and loaded again.
        recipe: The transforms that made it, which the manifest records.
        is_unsearched: Whether the search samples had no part in choosing it, so that they count in its test too.
        is_repeat: Whether its test repeats the last one, and so does not widen the next interval.
        objection: Returns the search's own reason, if it has one, to reject the model despite its verdict.
        save_weights: Writes the torch weights behind the model, where those are no longer the source's.
        details: The search's own record of it.
    """

    title: str
    model: LoadedModel
    recipe: Recipe
    is_unsearched: bool = False
    is_repeat: bool = False
    objection: Callable[[Verdict], str | None] | None = None
    save_weights: Callable[[Path], object] | None = None
    details: Any = None


@dataclass(frozen=True)
class EvaluatedModel:
    """A candidate with its verdict, and without its compiled model."""

    title: str
    recipe: Recipe
    bundle: Bundle
    layers: list[Layer]
    verdict: Verdict
    scores: PairedScores | None
    save_weights: Callable[[Path], object] | None
    details: Any
    is_unsearched: bool = False
    # On the model that `select` returns: the title of a faster candidate that more samples might confirm.
    faster_unconfirmed: str | None = None

    @property
    def float_layers(self) -> tuple[str, ...]:
        """The names of the layers that were left in float."""
        return float_layer_names(self.layers, self.bundle.manifest.precision)

    @property
    def is_compressed(self) -> bool:
        """Whether any layer really runs in the precision that was asked for."""
        return any(layer.has_precision(self.bundle.manifest.precision) for layer in self.layers)

    @property
    def passed(self) -> bool:
        """Whether it may be published: it is compressed, and has not missed the budget."""
        return self.verdict.met is not False and self.is_compressed

    @property
    def is_confirmed(self) -> bool:
        """Whether it passed, and is not a model whose drop fits the budget on too few samples to be sure of that."""
        return self.passed and not self.verdict.is_unconfirmed


# Tells which of two models that passed is preferred: the one with the lower number.
Cost = Callable[[EvaluatedModel], float]
# Yields candidates, is sent each one's verdict, and returns why it stopped short, if it did.
Candidates = Generator[Candidate, EvaluatedModel, StopReason | None]


class Pass(Protocol):
    """A search that offers compressed models to `select`, until one has passed or no more are worth a test."""

    def candidates(self, session: CompressionSession, best: EvaluatedModel | None) -> Candidates:
        """Yield candidates for a held-out test, and receive each one's verdict.

        `best` is the best model of the earlier searches. At most `evaluator.tests_left` candidates may be offered.
        """


@dataclass(frozen=True)
class Outcome:
    """The model that `select` chose, and why the search stopped short if it did."""

    # The fastest that is confirmed; else the fastest that passed; else the one that came closest.
    best: EvaluatedModel
    stopped: StopReason | None


def select(passes: Sequence[Pass], session: CompressionSession, cost: Cost | None = None) -> Outcome:
    """Test the candidates of each pass on the held-out samples, send it their verdicts, and return the best model.

    The best is the fastest confirmed one; or else the fastest that passed; or else the closest miss. With `cost`,
    the lowest cost takes the place of the least estimated time. Its float parts are then judged in BF16 too, where
    that is faster.
    """
    cost = cost or (lambda model: session.cost_of(model.bundle))
    best = None
    stopped = None
    unconfirmed: EvaluatedModel | None = None
    for step in passes:
        candidates = step.candidates(session, best)
        try:
            candidate = next(candidates)
            while True:
                evaluated = _test(candidate, session)
                if evaluated.passed and not evaluated.is_confirmed:
                    unconfirmed = evaluated if unconfirmed is None else _faster(unconfirmed, evaluated, cost)
                best = evaluated if best is None else _better(best, evaluated, cost)
                # The pass may search for long, and should not do so beside this compiled model.
                del candidate
                candidate = candidates.send(evaluated)
        except StopIteration as end:
            stopped = end.value or stopped
    assert best is not None
    if best.is_confirmed and unconfirmed and _faster(best, unconfirmed, cost) is unconfirmed:
        best = dataclasses.replace(best, faster_unconfirmed=unconfirmed.title)
    return Outcome(with_bf16_if_it_holds(best, session), stopped)


def is_settled(model: EvaluatedModel, session: CompressionSession) -> bool:
    """Return whether a search can stop at this tested model.

    It can if the model is confirmed, or if it passed and further tests could not confirm even a more accurate one.
    """
    return model.is_confirmed or (model.passed and not session.evaluator.could_confirm())


def _test(candidate: Candidate, session: CompressionSession) -> EvaluatedModel:
    """Test a candidate on the held-out samples, if there is data, and return it with its verdict."""
    title = candidate.title
    model = candidate.model
    verdict = Verdict()
    scores = None
    if session.has_data:
        verdict, scores = session.evaluator_for(model.bundle).test(
            model.engine, title, is_unsearched=candidate.is_unsearched, is_repeat=candidate.is_repeat
        )
        if verdict.is_unconfirmed and session.evaluator.is_original(model.bundle):
            verdict = verdict.without_chance()
    reason = candidate.objection(verdict) if candidate.objection and verdict.met is not False else None
    if reason:
        journal.note(f"Rejected {title}: {reason}")
        verdict = dataclasses.replace(verdict, met=False, faults=(reason,))
    tested = EvaluatedModel(
        title=title,
        recipe=candidate.recipe,
        bundle=model.bundle,
        layers=model.layers,
        verdict=verdict,
        scores=scores,
        save_weights=candidate.save_weights,
        details=candidate.details,
        is_unsearched=candidate.is_unsearched,
    )
    if verdict.met is not False and not tested.is_compressed:
        journal.note(f"Rejected {title}: none of its layers is in {model.bundle.manifest.precision.upper()}")
    return tested


def _better(best: EvaluatedModel, new: EvaluatedModel, cost: Cost) -> EvaluatedModel:
    """Return the model to keep: one that passed before one that missed, then a confirmed one, and then the faster.

    Of two misses, the one with the smaller drop is kept.
    """
    if best.passed and not new.passed:
        journal.note(f"Keeping {best.title}, since {new.title} missed the budget")
    if not (best.passed and new.passed):
        return min(
            best, new, key=lambda m: (not m.is_compressed, not m.passed, np.nan_to_num(m.verdict.drop, nan=np.inf))
        )
    if best.is_confirmed != new.is_confirmed:
        return best if best.is_confirmed else new
    faster = _faster(best, new, cost)
    if faster is best:
        journal.note(f"Keeping {best.title}, since {new.title} is no faster")
    return faster


def _faster(best: EvaluatedModel, new: EvaluatedModel, cost: Cost) -> EvaluatedModel:
    """Return the model with the lower estimated cost, or between equals the one with the smaller bound on its drop.

    The cost is estimated and not timed, so that a busy machine cannot change the choice.
    """
    old_cost = cost(best)
    new_cost = cost(new)
    if math.isclose(old_cost, new_cost, rel_tol=_SAME_COST):
        return new if new.verdict.drop_bound < best.verdict.drop_bound else best
    return new if new_cost < old_cost else best
