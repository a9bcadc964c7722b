"""Drafts: a cheap form of an image model answers first, and the whole model runs only where that is unsure.

A draft answers with the model's own last layer, which knows every class. Where the data has every class, heads that
are fitted to the draft's inner blocks answer too, which is sooner and more often right.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovdeploy import journal
from ovdeploy.errors import InputError
from ovdeploy.graph.nodes import reroute
from ovdeploy.signature import Array
from ovdeploy.symbolic import Symbol, concatenate
from ovdeploy.tasks.abilities import Decides
from ovdeploy.transforms.base import Context
from ovdeploy.transforms.cascading.draft_graphs import DraftGraph, draft_graphs, why_no_drafts
from ovdeploy.transforms.cascading.exits import (
    LARGEST_LOGIT,
    Exits,
    as_output,
    decisions_of,
    fitting_rows,
    float_logits,
    shares_of_work,
)
from ovdeploy.transforms.cascading.heads import Head, OwnHead
from ovdeploy.transforms.cascading.pictures import VIEWS, Pictures
from ovdeploy.transforms.cascading.places import Place, find_places
from ovdeploy.transforms.cascading.shortcuts import Shortcut
from ovdeploy.transforms.model import Model

# So many samples choose how much of an image the drafts see.
_SAMPLES_FOR_THE_VIEW = 128
# The model's own last layer needs only a few numbers fitted, for which the first are enough and the second plenty.
_LEAST_SAMPLES = 32
_MOST_SAMPLES = 512
# It is tried on so many of the largest drafts. In smaller ones it is too often wrong.
_DRAFTS_WITH_OWN_HEADS = 2
# Heads follow the blocks that are nearest to these shares of a draft's work.
_HEAD_SHARES = (0.5, 0.7, 0.9)


class Drafts:
    """Makes the drafts of a classifier or a multi-label model that takes images."""

    def applies_to(self, model: Model, context: Context) -> str | None:
        task = context.session.evaluator.task
        decisions = task.decisions() if isinstance(task, Decides) else None
        pictures = Pictures.of(model.manifest)
        if decisions is None or decisions.is_for_each_token or pictures is None:
            return "it does not classify images of one size"
        return why_no_drafts(model, pictures, context)

    def require_data(self, context: Context) -> None:
        """Raise InputError if there are too few samples to tell how sure a draft must be."""
        if len(context.once(float_logits)) < _LEAST_SAMPLES:
            raise InputError(f"drafts need {_LEAST_SAMPLES} samples to be fitted to; --calibration-data takes more")

    def make(self, graph: ov.Model, model: Model, context: Context) -> list[Shortcut]:
        pictures = Pictures.of(model.manifest)
        assert pictures is not None
        drafts = draft_graphs(model, pictures, context)
        has_heads = _has_every_class(context)
        view = _best_view(drafts[0], pictures, graph, model, context)
        shortcuts = []
        for number, draft in enumerate(journal.track(drafts, "Fitting drafts")):
            has_own_head = number < _DRAFTS_WITH_OWN_HEADS
            if has_heads or has_own_head:
                hung = _hung_on(graph, draft, pictures, view)
                places = _places_for_heads(hung, model, context) if has_heads else []
                shortcuts += _answers_of(hung, places, model, context, has_own_head=has_own_head)
        return shortcuts


def _has_every_class(context: Context) -> bool:
    try:
        Exits().require_data(context)
    except InputError:
        return False
    return True


def _hung_on(graph: ov.Model, draft: DraftGraph, pictures: Pictures, view: float) -> ov.Model:
    """Return a copy of the draft that reads the input of `graph`, and sees the share `view` of an image's sides."""
    copy = draft.graph.clone()
    for node in copy.get_ops():
        # What follows the last slash does not hide a node's torch module.
        node.set_friendly_name(f"{node.get_friendly_name()}/draft_{min(draft.size)}")
    small = pictures.shrunk(Symbol(graph.input(0)), draft.size, view)
    reroute(copy.input(0).get_target_inputs(), small.port)
    hung = ov.Model([ops.result(copy.get_results()[0].input_value(0))], graph.get_parameters())
    hung.validate_nodes_and_infer_types()
    return hung


def _logits_of(hung: ov.Model, model: Model, context: Context) -> Symbol:
    """Return a draft's own output as [batch, logits], also where that holds probabilities."""
    count = context.once(float_logits)[0].size
    scores = Symbol(hung.get_results()[0].input_value(0)).astype(np.float32).reshape(0, count)
    if model.manifest.probabilities:
        shares = scores.clip(1e-12, 1 - 1e-7)
        scores = (shares / (1 - shares) if decisions_of(context).is_yes_or_no else shares).apply(ops.log)
    return scores.clip(-LARGEST_LOGIT, LARGEST_LOGIT)


def _best_view(draft: DraftGraph, pictures: Pictures, graph: ov.Model, model: Model, context: Context) -> float:
    """Return the view in which a draft's logits are most like the float model's. Its few mistakes would not tell."""
    logits = [_logits_of(_hung_on(graph, draft, pictures, view), model, context) for view in VIEWS]
    rows, wanted, _ = fitting_rows(graph, logits, model, context, most=_SAMPLES_FOR_THE_VIEW)
    return VIEWS[int(np.argmax([_likeness(np.concatenate(pieces), wanted) for pieces in rows]))]


def _likeness(logits: Array, wanted: Array) -> float:
    """Return the cosine between two sets of logits, without the level that each row's logits share."""
    first, second = (one.astype(np.float64) for one in (logits, wanted))
    if wanted.shape[1] > 1:
        first, second = (one - one.mean(1, keepdims=True) for one in (first, second))
    return float(np.vdot(first, second) / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-30))


def _places_for_heads(hung: ov.Model, model: Model, context: Context) -> list[Place]:
    """Return the few inner blocks of a draft that get a head."""
    places = find_places(hung, has_positions_of_input=False)
    if not places:
        return []
    nearest = np.abs(np.subtract.outer(_HEAD_SHARES, shares_of_work(places, hung, model, context))).argmin(1)
    return [places[number] for number in np.unique(nearest)]


def _answers_of(
    hung: ov.Model, places: Sequence[Place], model: Model, context: Context, *, has_own_head: bool
) -> list[Shortcut]:
    """Fit a head at each of a draft's `places`, and its own last layer if that is wanted, and return their answers."""
    is_yes_or_no = decisions_of(context).is_yes_or_no
    features = [place.for_each_item(None) for place in places]
    own = [_logits_of(hung, model, context)] if has_own_head else []
    if not features and not own:
        return []
    rows, logits, counted = fitting_rows(
        hung, [*features, *own], model, context, most=None if places else _MOST_SAMPLES
    )
    answers: list[tuple[Symbol, Symbol, Symbol | None]] = []
    for number in range(len(features)):
        context.limits.check(0)
        # In a small image the late blocks have few pixels left, so a head also reads the place before its own.
        read = slice(max(number - 1, 0), number + 1)
        given = np.hstack([np.concatenate(pieces) for pieces in rows[read]])
        head = Head.fit(given, logits, counted, is_yes_or_no=is_yes_or_no, favours_top=True)
        answers.append(head.nodes(concatenate(features[read], 1), "draft_head"))
    for one in own:
        own_head = OwnHead.fit(np.concatenate(rows[-1]), logits, is_yes_or_no=is_yes_or_no)
        answers.append((*own_head.nodes(one), None))
    return [
        Shortcut("draft", as_output(scores, model, is_yes_or_no=is_yes_or_no), risk, distance, is_second_opinion=True)
        for scores, risk, distance in answers
    ]
