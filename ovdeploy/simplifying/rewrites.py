"""Lists the exact rewrites, applies them to a graph, and checks the result against the original."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np
import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.bundle.shareable import REWRITES_NOTE
from ovdeploy.errors import InputError, gist
from ovdeploy.evaluation.parity import TOLERANCES, compare_outputs
from ovdeploy.graph.names import node_names, renumber_new_nodes
from ovdeploy.graph.precision import graph_precision
from ovdeploy.parity import Parity
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.several_graphs import feeds_by_graph
from ovdeploy.signature import Signature, Tensors
from ovdeploy.simplifying.cell_rows import transpose_before_joining
from ovdeploy.simplifying.fixed_sizes import store_fixed_sizes
from ovdeploy.simplifying.last_block import skip_unread_tokens
from ovdeploy.simplifying.masks import narrow_masks, remove_nan_guards
from ovdeploy.simplifying.scales import join_attention_scales
from ovdeploy.simplifying.stems import fold_space_to_depth

# Each changes a graph in place, and returns whether it found anything to change. They run in this order, and a manifest
# records them by these names.
REWRITES: dict[str, Callable[[ov.Model], bool]] = {
    "fixed-sizes": store_fixed_sizes,
    "narrow-masks": narrow_masks,
    "no-nan-guards": remove_nan_guards,
    "joined-scales": join_attention_scales,
    "unread-tokens": skip_unread_tokens,
    "strided-stem": fold_space_to_depth,
    "cell-rows": transpose_before_joining,
}
# These write sizes into the graph, which could then not be reshaped for another size of input.
_FIXING_SIZES = ("fixed-sizes", "unread-tokens")
# After these, a graph's heads can no longer be found and removed.
HIDING_HEADS = ("no-nan-guards",)
# A wrong rewrite is wrong on nearly every call, so a few are enough.
_CHECKED_CALLS = 3
# A sum in another order is rounded otherwise, and a deep network magnifies that, also in outputs near zero. So any
# output may move by this share of the largest, or of 1 where the largest is more.
_REORDERED_SUMS = 2e-4


def simplified(model: ov.Model, names: Iterable[str] = REWRITES) -> ov.Model:
    """Return a copy of the graph with the named rewrites, or with all. Nothing is run, so the result is not checked.

    Layers keep their names. A rewrite that OpenVINO refuses is left out.
    """
    result = model.clone()
    applied = rewrites_in(model)
    for name in names:
        attempt = result.clone()
        try:
            is_changed = REWRITES[name](attempt)
        except RuntimeError as error:
            journal.log.info("The rewrite %s does not suit this graph: %s", name, gist(error))
            continue
        if is_changed:
            result = attempt
            applied.append(name)
    if applied:
        result.set_rt_info(" ".join(applied), REWRITES_NOTE)
        renumber_new_nodes(result, node_names(model))
    return result


def rewrites_for(signature: Signature) -> list[str]:
    """Return the names of the rewrites that a graph with this signature may have."""
    return [name for name in REWRITES if not (signature.other_shapes and name in _FIXING_SIZES)]


def rewrites_in(model: ov.Model) -> list[str]:
    """Return the names of the rewrites that a graph has had. It keeps them when it is quantized and saved."""
    if not model.has_rt_info(REWRITES_NOTE):
        return []
    return [name for name in model.get_rt_info(REWRITES_NOTE).astype(str).split() if name in REWRITES]


def simplified_graphs(
    graphs: Mapping[str, ov.Model], manifest: Manifest, feed: Tensors, without: Collection[str] = ()
) -> dict[str, ov.Model]:
    """Return a model's graphs by name, each rewritten and checked on what it gets when the model runs on `feed`."""
    feeds = feeds_by_graph(graphs, manifest, feed, "CPU")
    return {
        name: simplified_and_checked(graph, manifest.signatures[name], feeds[name], without)
        for name, graph in graphs.items()
    }


def simplified_and_checked(
    model: ov.Model, signature: Signature, feeds: Iterable[Tensors], without: Collection[str] = ()
) -> ov.Model:
    """Return a copy of the graph with each rewrite that leaves its outputs as they are on the first few `feeds`.

    The rewrites named in `without` are not tried.
    """
    result = simplified(model, [name for name in rewrites_for(signature) if name not in without])
    found = rewrites_in(result)[len(rewrites_in(model)) :]
    if not found:
        return result
    calls = list(itertools.islice(feeds, _CHECKED_CALLS))
    expected = _outputs(model, signature, calls)
    # A rounding error can tip a quantized value over to the next integer.
    tolerance = TOLERANCES["int8" if graph_precision(model) == "int8" else "fp32"]

    def agrees(graph: ov.Model) -> bool:
        actual = _outputs(graph, signature, calls)
        if not expected or not actual:
            return False
        pairs = zip(expected, actual, strict=True)
        cases = [compare_outputs(wanted, got, "a sample", tolerance, _rounding_in(wanted)) for wanted, got in pairs]
        return Parity.of(cases).passed

    if agrees(result):
        return result
    kept: list[str] = []
    for name in found:
        if agrees(simplified(model, [*kept, name])):
            kept.append(name)
        else:
            journal.log.info("The rewrite %s changes this model's outputs, so it is left out", name)
    return simplified(model, kept)


def _rounding_in(outputs: Tensors) -> Tensors:
    """Return how far rounding alone may move the values of each float output."""
    floats = {name: np.nan_to_num(array) for name, array in outputs.items() if array.dtype.kind == "f"}
    return {name: _REORDERED_SUMS * np.abs(array).clip(max=1).max(initial=0) for name, array in floats.items()}


def _outputs(model: ov.Model, signature: Signature, feeds: Sequence[Tensors]) -> list[Tensors]:
    """Return a graph's outputs for each feed, computed in FP32 on the CPU. The list is empty if it does not run."""
    try:
        engine = Engine(model, signature, Settings())
        return [engine(feed) for feed in feeds]
    except InputError as error:
        journal.log.info("A graph could not be run to check its rewrites: %s", error)
        return []
