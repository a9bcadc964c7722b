"""Early exits: light heads on a model's inner blocks, fitted without labels to the float model's own outputs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.errors import InputError, first_few
from ovdeploy.evaluation.cost import bundle_cost
from ovdeploy.evaluation.scoring import run_over
from ovdeploy.graph.layers import weighted_layers
from ovdeploy.graph.nodes import last_operator
from ovdeploy.signature import Array
from ovdeploy.symbolic import Symbol, symbol
from ovdeploy.tasks.abilities import Decides
from ovdeploy.tasks.decisions import Decisions
from ovdeploy.tasks.outputs import first_output
from ovdeploy.tasks.samples import Sample
from ovdeploy.transforms.base import Context
from ovdeploy.transforms.cascading.heads import Head
from ovdeploy.transforms.cascading.places import Place, find_places, padding_mask
from ovdeploy.transforms.cascading.shortcuts import Shortcut, Work, engine_for, feed_for
from ovdeploy.transforms.fitting_data import FittingData, size_of
from ovdeploy.transforms.model import Model

# Exits are tried between these shares of the model's work. Earlier ones know little, and later ones save little.
_FIRST_SHARE = 0.15
_LAST_SHARE = 0.82
_MOST_PLACES = 8
# The most that the float model's answers to the fitting data may cost, in estimated microseconds.
_FITTING_COST = 200e6
# The most memory that those answers may take, and the most that the heads' features may.
_ANSWER_BYTES = 50e6
_FEATURE_BYTES = 400e6
# The most items, or for a tagger tokens, that a head is fitted to.
_MOST_ROWS = 40_000
# A head would never give an answer of which it has seen fewer examples.
_LEAST_EXAMPLES = 5
# A model may mask a score with an infinite logit.
LARGEST_LOGIT = 1000.0


class Exits:
    """Makes the exits of a classifier, a multi-label model or a tagger."""

    def applies_to(self, model: Model, context: Context) -> str | None:
        task = context.session.evaluator.task
        if not isinstance(task, Decides) or task.decisions() is None:
            return "it is no classifier, multi-label model or tagger"
        return None if len(weighted_layers(model.graph)) > 2 else "it has too few layers for an exit"

    def require_data(self, context: Context) -> None:
        """Raise InputError if the float model seldom or never gives one of its answers on the fitting data.

        An exit would take such an input for one of the others, and be sure of it. Such data cannot show that.
        """
        decisions = decisions_of(context)
        least = _LEAST_EXAMPLES * len(decisions.names)
        if not decisions.is_for_each_token and not decisions.is_yes_or_no:
            enough = itertools.islice(context.once(FittingData).calls(), least)
            if context.once(_most_samples) < least or sum(1 for _ in enough) < least:
                raise InputError(f"exits for {len(decisions.names):,} classes would need {least:,} samples or more")
        rows = np.concatenate([_as_rows(answer, decisions) for answer in context.once(float_logits)])
        lacking = [name for name, count in decisions.count_answers(rows).items() if count < _LEAST_EXAMPLES]
        if lacking:
            raise InputError(
                f"the data has fewer than {_LEAST_EXAMPLES} examples of {first_few(lacking)}, which exits would miss; "
                "--calibration-data takes more, without labels"
            )

    def make(self, graph: ov.Model, model: Model, context: Context) -> list[Shortcut]:
        decisions = decisions_of(context)
        mask = padding_mask(graph, model.manifest.signature)
        places = find_places(graph, has_positions_of_input=mask is not None or decisions.is_for_each_token)
        places = spread_over_work(places, graph, model, context)
        if decisions.is_for_each_token:
            features = [place.for_each_position for place in places]
            counted = _counted_tokens(graph, model, decisions) * (1 if mask is None else mask)
        else:
            features = [place.for_each_item(mask) for place in places]
            counted = None
        rows, logits, is_counted = fitting_rows(graph, features, model, context, counted=counted, mask=mask)

        exits = []
        for own in journal.track(features, "Fitting exits"):
            context.limits.check(0)
            head = Head.fit(np.concatenate(rows.pop(0)), logits, is_counted, is_yes_or_no=decisions.is_yes_or_no)
            scores, risk, distance = head.nodes(own, "early_exit")
            if counted is not None:
                risk = (risk * counted).sum(1)
                distance = (distance * counted).sum(1) / counted.sum(1).at_least(1)
            answer = as_output(scores, model, is_yes_or_no=decisions.is_yes_or_no)
            exits.append(Shortcut("exit", answer, risk, distance))
        return exits


def decisions_of(context: Context) -> Decisions:
    """Return how the scores of the run's model decide its answers."""
    task = context.session.evaluator.task
    decisions = task.decisions() if isinstance(task, Decides) else None
    assert decisions is not None
    return decisions


def shares_of_work(places: Sequence[Place], graph: ov.Model, model: Model, context: Context) -> Array:
    """Return the share of the graph's work that has been done at each place."""
    work = Work(graph, [*([place.tensor] for place in places), [graph.get_results()[0].input_value(0)]], model, context)
    *costs, whole = (work.so_far([number])[0] for number in range(len(places) + 1))
    return np.asarray(np.divide(costs, whole))


def spread_over_work(places: Sequence[Place], graph: ov.Model, model: Model, context: Context) -> list[Place]:
    """Return the few places that divide the middle of the model's work most evenly, or raise InputError."""
    done = enumerate(shares_of_work(places, graph, model, context))
    shares = {number: share for number, share in done if _FIRST_SHARE <= share <= _LAST_SHARE}
    if not shares:
        raise InputError("it has no inner block that an exit could follow")
    if len(shares) <= _MOST_PLACES:
        return [places[number] for number in shares]
    wanted = np.linspace(min(shares.values()), max(shares.values()), _MOST_PLACES)
    nearest = np.abs(np.subtract.outer(wanted, list(shares.values()))).argmin(1)
    return [places[number] for number in np.unique(np.array(list(shares))[nearest])]


def _counted_tokens(graph: ov.Model, model: Model, decisions: Decisions) -> Symbol:
    """Return [batch, tokens] with 1 for each token whose tag is read, and 0 for the rest of a word and for markers."""
    tokenizer = Encoder.of(model.stored.bundle).resources
    vocabulary = tokenizer.get_vocab()
    table = np.ones(max([max(vocabulary.values()) + 1, *model.manifest.signature.embedding_rows]), np.float32)
    table[[number for token, number in vocabulary.items() if not decisions.reads_token(token)]] = 0
    table[tokenizer.encode("").ids] = 0
    names = [spec.name for spec in model.manifest.signature.inputs]
    return symbol(table).take(Symbol(graph.input(names.index("input_ids"))))


def _most_samples(context: Context) -> int:
    """Return on how many typical samples the float model can be run within the cost that fitting may have."""
    session = context.session
    cost = bundle_cost(session.source, session.feed, session.settings.device)
    return int(_FITTING_COST / cost * (session.source.signature.fixed_batch or 1))


def float_logits(context: Context) -> list[Array]:
    """Return the float model's logits for each of the first calls of the fitting data. Get it through `once`."""
    session = context.session
    typical_size = size_of(session.feed) // (session.source.signature.fixed_batch or 1)
    output = session.source.signature.outputs[0]
    most = min(_MOST_ROWS, int(_ANSWER_BYTES / 4 / math.prod(size or typical_size for size in output.shape[1:])))
    decisions = decisions_of(context)

    def affordable() -> Iterator[Sample]:
        values_left = context.once(_most_samples) * typical_size
        if decisions.is_for_each_token:
            values_left = min(values_left, _MOST_ROWS)
        for call in itertools.islice(context.once(FittingData).calls(), most):
            yield call
            values_left -= size_of(call.inputs)
            if values_left <= 0:
                return

    logits = {}
    answered = run_over(session.evaluator.reference, affordable())
    for position, _, outputs in journal.track(answered, "Running the float model for a cascade"):
        context.limits.check(0)
        scores = first_output(outputs)
        if session.source.manifest.probabilities:
            shares = scores.astype(np.float64).clip(1e-12, 1 - 1e-7)
            scores = np.log(shares / (1 - shares) if decisions.is_yes_or_no else shares)
        logits[position] = np.nan_to_num(scores).clip(-LARGEST_LOGIT, LARGEST_LOGIT).astype(np.float32)
    return [logits[position] for position in sorted(logits)]


def _as_rows(logits: Array, decisions: Decisions) -> Array:
    """Return one call's logits as a row for each token, or as a single row."""
    return logits.reshape(-1, logits.shape[-1] if decisions.is_for_each_token else logits.size)


def fitting_rows(
    graph: ov.Model,
    features: Sequence[Symbol],
    model: Model,
    context: Context,
    *,
    counted: Symbol | None = None,
    mask: Symbol | None = None,
    most: int | None = None,
) -> tuple[list[list[Array]], Array, Array]:
    """Run the fitting samples, and return the rows of each of `features`, their float logits, and which of them count.

    A row is an item, or a token if `counted` says which tokens count. Each feature's rows come in pieces. No
    more than `most` samples are run.
    """
    answers = context.once(float_logits)[:most]
    marks = [] if counted is None else [counted, counted * 0 + 1 if mask is None else mask]
    engine = engine_for(graph, [*features, *marks], model, context)
    widths = sum(one.fixed_size(-1) or 0 for one in features)
    most_rows = min(_MOST_ROWS, _FEATURE_BYTES / 2 / widths)
    totals = np.cumsum([1 if counted is None else answer.shape[1] for answer in answers])
    count = max(int(np.searchsorted(totals, most_rows, "right")), 1)
    calls = itertools.islice(context.once(FittingData).calls(), count)
    samples = (Sample(feed_for(model, call.inputs, context)) for call in calls)

    rows: list[list[Array]] = [[] for _ in features]
    scores = []
    is_counted = []
    largest = np.finfo(np.float16).max
    for position, _, outputs in journal.track(run_over(engine, samples), "Reading the inner blocks", count):
        context.limits.check(0)
        arrays = list(outputs.values())
        kept = arrays[-1] > 0 if marks else np.ones(1, bool)
        for pieces, array in zip(rows, arrays, strict=False):
            pieces.append(np.nan_to_num(array[kept]).clip(-largest, largest).astype(np.float16))
        scores.append(answers[position][kept].reshape(np.count_nonzero(kept), -1))
        is_counted.append(arrays[-2][kept] > 0 if marks else kept)
    return rows, np.concatenate(scores), np.concatenate(is_counted)


def as_output(logits: Symbol, model: Model, *, is_yes_or_no: bool) -> Symbol:
    """Return a head's logits in the form and the shape of the model's own output."""
    spec = model.manifest.signature.outputs[0]
    if model.manifest.probabilities:
        logits = logits.apply(ops.sigmoid) if is_yes_or_no else logits.apply(ops.softmax, logits.ndim - 1)
    elif last_operator(model.graph) == "LogSoftmax":
        logits = logits.apply(ops.log_softmax, logits.ndim - 1)
    if len(spec.shape) != logits.ndim:
        logits = logits.reshape(0, *(size or -1 for size in spec.shape[1:]))
    return logits.astype(np.dtype(spec.dtype))
