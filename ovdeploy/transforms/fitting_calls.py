"""Chooses the unlabelled calls that pruned layers are fitted to, and how many of them there is time for."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence

from ovdeploy import journal
from ovdeploy.graph.linear_weights import matrix_size
from ovdeploy.graph.multiply_adds import multiply_adds_by_node
from ovdeploy.graph.units import UnitLayer
from ovdeploy.runtime.devices import usable_cpus
from ovdeploy.tasks.samples import Sample
from ovdeploy.transforms.base import Context
from ovdeploy.transforms.fitting_data import size_of
from ovdeploy.transforms.pruned_graph import PrunedGraph
from ovdeploy.transforms.varied_texts import has_texts, varied_texts

# The fit reads as many tokens as the float model runs in so many multiply-adds...
_FITTING_MULTIPLY_ADDS = 1.6e12
# ...and between so many tokens for each input of the widest layer.
_LEAST_TOKENS_PER_INPUT = 7
_MOST_TOKENS_PER_INPUT = 24
# Under a timeout it reads fewer: for each second and core, what the float model runs in so many multiply-adds.
_MULTIPLY_ADDS_PER_SECOND = 2e9
# At least this share of a text model's tokens are in varied copies.
_LEAST_VARIED = 0.15
# The inputs of the fit stay in memory, and take at most so many bytes.
_FITTING_BYTES = 256 * 2**20


def _weights_in(layers: Sequence[UnitLayer]) -> int:
    """Return the number of weights in the layers, which is also their multiply-adds for each token."""
    return sum(math.prod(matrix_size(one)) for layer in layers for one in (*layer.up, layer.down))


def usual_tokens(layers: Sequence[UnitLayer]) -> int:
    """Return how many tokens the fit reads where the user gives that many, and time is no limit."""
    widest = max(layer.count * layer.width for layer in layers)
    affordable = _FITTING_MULTIPLY_ADDS / _weights_in(layers)
    # A small model is cheap to fit, and still needs samples of every kind.
    return int(min(max(affordable, _LEAST_TOKENS_PER_INPUT * widest), _MOST_TOKENS_PER_INPUT * max(widest, 512)))


def tokens_in_time(layers: Sequence[UnitLayer], context: Context) -> int:
    """Return the most tokens that can be fitted to well within the run's timeout, or 0 if the usual number can."""
    if not context.limits.timeout:
        return 0
    tokens = context.limits.timeout * usable_cpus() * _MULTIPLY_ADDS_PER_SECOND / _weights_in(layers)
    return max(int(round(tokens, -3)), 1000) if tokens < usual_tokens(layers) else 0


def fitting_calls(
    part: PrunedGraph, layers: Sequence[UnitLayer], context: Context, most_tokens: int
) -> tuple[list[Sample], dict[str, int]]:
    """Return the calls to fit to, which are all up to so many tokens, and how many each argument gave.

    Texts are followed by varied copies: as many again where there is room, and a few in any case.
    """
    feed = part.typical_feed()
    multiply_adds = multiply_adds_by_node(part.graph, [array.shape for array in feed.values()])
    in_layers = sum(
        multiply_adds[one.product.get_friendly_name()] for layer in layers for one in (*layer.up, layer.down)
    )
    tokens_per_value = max(in_layers / _weights_in(layers), 1) / size_of(feed)

    def tokens_in(call: Sample) -> float:
        return tokens_per_value * size_of(call.inputs)

    is_varied = has_texts(context.session.source)
    calls, sources = first_calls(part, most_tokens * (1 - _LEAST_VARIED if is_varied else 1), tokens_in)
    tokens = sum(map(tokens_in, calls))
    journal.note(f"Fitting heads and neurons to {len(calls):,} unlabelled inputs, about {tokens:,.0f} tokens")
    if is_varied:
        room = min(tokens, most_tokens - tokens)
        varied = varied_texts(list(calls), context.session.source)
        while room > 0:
            calls.append(next(varied))
            room -= tokens_in(calls[-1])
    return calls, sources


def first_calls(
    part: PrunedGraph, most: float, amount_of: Callable[[Sample], float]
) -> tuple[list[Sample], dict[str, int]]:
    """Return the first unlabelled calls, until their amounts add up to `most`, and how many each argument gave."""
    calls = []
    amount = 0.0
    held_bytes = 0
    sources = Counter[str]()
    for source, call in part.calls_with_sources():
        sources[source] += 1
        calls.append(call)
        amount += amount_of(call)
        held_bytes += sum(array.nbytes for array in call.inputs.values())
        if amount >= most or held_bytes >= _FITTING_BYTES:
            break
    return calls, dict(sources)
