"""Chooses the numbers of tokens for which a text model is also compiled, since fixed shapes run short texts faster.

With a free length, each node works out its shapes and looks up its kernel on every call. That takes as long as a
dozen tokens do, so a text gains from being padded to a fixed length that is nearer than that.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.compression.session import CompressionSession
from ovdeploy.data.dataset import mixed_calls, stack
from ovdeploy.errors import InputError, gist
from ovdeploy.evaluation.cost import graph_cost, sized_like
from ovdeploy.runtime.arithmetic import judged_precision
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.lengths import can_fix_lengths, for_single_calls, takes_length
from ovdeploy.runtime.loading import Loader
from ovdeploy.runtime.several_graphs import feeds_by_graph
from ovdeploy.signature import Array, Tensors
from ovdeploy.tasks.outputs import first_output

_SAMPLES = 256
_STEP = 4
# Each length holds its own copy of the weights, and takes a compilation when the model is loaded.
_MOST_LENGTHS = 6
_MOST_BYTES = 400e6
# The shares of the time that each further length must save, and all of them together.
_LEAST_GAIN_OF_ONE = 0.01
_LEAST_GAIN = 0.08
# At each length, so many texts must come out about as close to the float model as they do with a free length.
_CHECKED_TEXTS = 8
_MORE_ERROR = 2.0
_ROUNDING = 1e-3


def with_lengths_that_pay(bundle: Bundle, session: CompressionSession) -> Bundle:
    """Return the bundle with the lengths that make the search samples fastest one by one, if any gain enough."""
    manifest = bundle.manifest
    if session.settings.device != "CPU" or bundle.backend != "openvino" or not can_fix_lengths(manifest):
        return bundle
    # A reranker's passages come in batches.
    if session.evaluator.orders_passages:
        return bundle
    feeds = sorted((stack([call]) for call in mixed_calls(session.evaluator.search_samples, _SAMPLES)), key=_length)
    tokens = np.array([_length(feed) for feed in feeds])
    (short, short_free), (long, long_free) = (_costs(bundle, feed) for feed in (feeds[0], feeds[-1]))
    rounded_up = np.unique(tokens + -tokens % _STEP).tolist()
    lengths = cheapest_lengths(
        tokens,
        offered=[length for length in rounded_up if takes_length(manifest, length)],
        costs=np.interp(np.arange(tokens[-1] + _STEP), tokens[[0, -1]], [short, long]),
        for_a_free_length=(short_free - short + long_free - long) / 2,
        most=min(_MOST_LENGTHS, int(_MOST_BYTES / bundle.size_bytes)),
    )
    if not lengths:
        return bundle
    fixed = bundle.with_lengths(lengths)
    try:
        _require_same_answers(fixed, feeds, session)
    except (InputError, RuntimeError) as error:
        journal.note(f"Single texts run with a free length: {gist(error)}")
        return bundle
    return fixed


def cheapest_lengths(
    tokens: Array, *, offered: Sequence[int], costs: Array, for_a_free_length: float, most: int
) -> list[int]:
    """Return up to `most` of the offered lengths under which texts take the least time, or none if they gain little.

    Args:
        tokens: The length of each text. A text runs at the first chosen length that holds it, or else with a free one.
        offered: The lengths to choose from, in rising order.
        costs: The time of a call at each fixed length, from 0 on.
        for_a_free_length: How much longer a call takes with a free length.
        most: The most lengths.
    """

    def time_with(lengths: Sequence[int]) -> float:
        places = np.searchsorted(lengths, tokens)
        padded = costs[np.array([*lengths, 0])[places]]
        return float(np.where(places < len(lengths), padded, costs[tokens] + for_a_free_length).mean())

    best: list[int] = []
    # For each length, the best lengths that end with it. Each round allows one more.
    ending_in = {length: [length] for length in offered}
    for _ in range(most):
        longer = min(ending_in.values(), key=time_with, default=best)
        if time_with(longer) > time_with(best) - _LEAST_GAIN_OF_ONE * time_with([]):
            break
        best = longer
        ending_in = {
            last: min(([*own, last] for end, own in ending_in.items() if end < last), key=time_with, default=[last])
            for last in offered
        }
    return best if time_with(best) <= (1 - _LEAST_GAIN) * time_with([]) else []


def _length(feed: Tensors) -> int:
    return int(next(iter(feed.values())).shape[1])


def _costs(bundle: Bundle, feed: Tensors) -> tuple[float, float]:
    """Return the estimated microseconds of a call on `feed`, if compiled for its length and with a free length."""
    graphs = bundle.read_graphs()
    fixed = 0.0
    free = 0.0
    for name, (own,) in feeds_by_graph(graphs, bundle.manifest, feed, "CPU").items():
        share = bundle.manifest.share_of(name)
        fixed += share * graph_cost(sized_like(graphs[name], own), own, "CPU").total
        free += share * graph_cost(graphs[name], own, "CPU").total
    return fixed, free


def _require_same_answers(bundle: Bundle, feeds: Sequence[Tensors], session: CompressionSession) -> None:
    """Raise InputError if some length's kernels stray further from the float model than those that were judged."""
    lengths = bundle.manifest.lengths
    loader = Loader(bundle, use_tuning=False)
    settings = Settings(inference_precision=judged_precision(bundle.manifest, "CPU"))
    free = loader.model_engine(settings)
    fixed = for_single_calls(free, loader, settings)
    for place, length in enumerate(lengths):
        own = [feed for feed in feeds if np.searchsorted(lengths, _length(feed)) == place][:_CHECKED_TEXTS]
        wanted = [first_output(session.evaluator.reference(feed)) for feed in own]
        # The median, since a text at the threshold of an exit may leave under one and stay under the other.
        error, judged_error = (
            np.median([np.abs(first_output(run(feed)) - one).mean() for feed, one in zip(own, wanted, strict=True)])
            for run in (fixed, free)
        )
        if not error <= _MORE_ERROR * judged_error + _ROUNDING * np.mean([np.abs(one).mean() for one in wanted]):
            raise InputError(f"compiled for {length} tokens, the model gives other answers")
