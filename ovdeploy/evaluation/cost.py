"""Estimates the time of one call on a given device, so that a choice between models never rests on a timing."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.graph.cost import GraphCost, estimate_cost
from ovdeploy.graph.shapes import with_input_shapes
from ovdeploy.graph.steps import step_of, stepping_nodes
from ovdeploy.runtime.devices import saturates
from ovdeploy.runtime.kernels import runs_int8
from ovdeploy.runtime.several_graphs import feeds_by_graph
from ovdeploy.signature import Tensors

# How many times as fast as FP32 the INT8 multiply-adds are.
USUAL_INT8_GAIN = 4.0
_INT8_GAIN_WITHOUT_VNNI = 2.1
# The microseconds that it takes to go on from one stage of a cascade to the next, besides their kernels.
STAGE_COST = 100.0


def bundle_cost(bundle: Bundle, feed: Tensors, device: str) -> float:
    """Return the estimated microseconds of one call of a bundle on `feed`. The lower of two costs is the faster.

    For a cascade it is the mean: each stage counts by the share of the inputs that reach it.
    """
    manifest = bundle.manifest
    graphs = bundle.read_graphs()
    precision = manifest.inference_precision
    costs = [
        manifest.share_of(name)
        * graph_cost(graphs[name], own_feed, device, precision, stepped=manifest.signatures[name].stepped).total
        for name, feeds in feeds_by_graph(graphs, manifest, feed, device).items()
        for own_feed in feeds
    ]
    if manifest.is_cascade:
        costs += [stage.share * STAGE_COST for stage in manifest.graphs[1:]]
    return math.fsum(costs)


def graph_cost(
    model: ov.Model, feed: Tensors, device: str, inference_precision: str = "f32", *, stepped: Sequence[str] = ()
) -> GraphCost:
    """Estimate each kernel's time on inputs of the shapes of `feed`, with float layers in `inference_precision`.

    `stepped` names the inputs that a causal graph is given one token at a time.
    """
    is_16_bit = inference_precision in ("bf16", "f16")
    return _cost(
        functools.partial(estimate_cost, int8_gain=int8_gain(device), is_16_bit=is_16_bit), model, feed, stepped
    )


def cost_in_int8(model: ov.Model, feed: Tensors, device: str, *, stepped: Sequence[str] = ()) -> GraphCost:
    """Estimate the time that each kernel of a float graph would take if its layers with weights were in INT8."""
    return _cost(
        functools.partial(estimate_cost, int8_gain=int8_gain(device), as_if_quantized=True), model, feed, stepped
    )


def _cost(estimate: Callable[..., GraphCost], model: ov.Model, feed: Tensors, stepped: Sequence[str]) -> GraphCost:
    """Return what `estimate` gives for one call, or for all the steps of a sequence, which each read the weights."""
    if not stepped:
        return estimate(sized_like(model, feed), shapes_vary=_has_free_size(model))
    sized = sized_like(model, step_of(feed, stepped, 0))
    stepping = stepping_nodes(sized, stepped)
    runs = {
        node.get_friendly_name(): feed[stepped[0]].shape[1] for node in sized.get_ops() if node.get_name() in stepping
    }
    return GraphCost({name: cost * runs.get(name, 1) for name, cost in estimate(sized).kernels.items()})


def _has_free_size(model: ov.Model) -> bool:
    """Return whether an input has a free axis other than the first, which is the batch."""
    shapes = (port.partial_shape for port in model.inputs if port.partial_shape.rank.is_static)
    return any(size.is_dynamic for shape in shapes for size in list(shape)[1:])


def sized_like(model: ov.Model, feed: Tensors) -> ov.Model:
    """Return the graph with its inputs fixed to the shapes of `feed`, or as it is if it cannot be reshaped."""
    try:
        return with_input_shapes(model, [array.shape for array in feed.values()])
    except RuntimeError as error:
        journal.log.info("Costs are estimated without the inputs' shapes: %s", error)
        return model


@functools.cache
def int8_gain(device: str) -> float:
    """Return how many times as fast as FP32 the device's INT8 multiply-adds are, from what it can do."""
    if not runs_int8(device):
        return 1.0
    return _INT8_GAIN_WITHOUT_VNNI if device == "CPU" and saturates(device) else USUAL_INT8_GAIN
