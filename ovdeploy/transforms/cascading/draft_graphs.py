"""Makes the cheap forms of an image model that serve as its drafts.

A convolutional network's finished graph takes a smaller image as it is, since its INT8 ranges hold there too. A vision
transformer's draft is made from the float model, with merged tokens as well, and is calibrated by itself.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov

from ovdeploy import journal
from ovdeploy.calibration.ir_backend import IrBackend
from ovdeploy.data.dataset import Indexed
from ovdeploy.errors import InputError
from ovdeploy.evaluation.cost import cost_in_int8, graph_cost
from ovdeploy.graph.names import node_names, renumber_new_nodes
from ovdeploy.signature import Tensors
from ovdeploy.simplifying.rewrites import simplified
from ovdeploy.transforms import resizing
from ovdeploy.transforms.base import Context
from ovdeploy.transforms.cascading.pictures import Pictures
from ovdeploy.transforms.cascading.shortcuts import feed_for, room_for_shortcuts
from ovdeploy.transforms.merged_graph import mergeable, with_kept_tokens
from ovdeploy.transforms.model import Model
from ovdeploy.transforms.resized_samples import resampled
from ovdeploy.transforms.resizing import Size
from ovdeploy.transforms.token_merging import TokenMerging

# The smaller drafts' sides, as shares of the largest one's.
_FURTHER_SIDES = (0.75, 0.5)
# A draft's side is at most this share of the model's, and has at least so many pixels.
_LARGEST_SIDE = 0.72
_LEAST_PIXELS = 16
# A draft that takes more than this share of the model's time cannot pay for the inputs that it passes on.
_MOST_WORK = 0.6
# A transformer's draft keeps these shares of its patches after the first, second and third quarter of its blocks.
_KEPT_IN_A_SMALL_IMAGE = (0.7, 0.45, 0.25)
_KEPT_AT_FULL_SIZE = (0.35, 0.15, 0.08)
_CALIBRATION_SAMPLES = 48


@dataclass(frozen=True)
class DraftGraph:
    """A cheap form of a model, which takes images of `size` and gives what the model gives."""

    graph: ov.Model
    size: Size


@dataclass(frozen=True)
class _CalibrationData:
    calibration: Indexed
    rare_samples: Indexed
    feeds: Sequence[Tensors]


def draft_graphs(model: Model, pictures: Pictures, context: Context) -> list[DraftGraph]:
    """Return the drafts that are worth a try, the costliest first; or raise InputError with why there are none."""
    device = context.session.settings.device
    feed = feed_for(model, context.session.feed, context)
    whole = graph_cost(model.graph, feed, device).total
    added = pictures.added_nodes(model.graph.input(0), (pictures.size[0] // 2, pictures.size[1] // 2))
    most = whole * min(room_for_shortcuts(model, context), _MOST_WORK) - graph_cost(added, feed, device).total
    if not context.once(_is_mergeable):
        return _smaller(model, pictures, most, context)
    if context.once(_cost_of_merged) > most:
        raise InputError("a draft would take nearly as long as the model")
    if model.manifest.precision == "int8":
        return [context.once(_merged_in_int8)]
    return [_merged(context)]


def why_no_drafts(model: Model, pictures: Pictures, context: Context) -> str | None:
    """Return None if the model can take a smaller image or merge its tokens, or else why it can do neither."""
    if context.once(_is_mergeable):
        return None
    manifest = pictures.described_in(model.manifest)
    reason = "its images are too small for a draft"
    for size in _sizes(model, pictures):
        try:
            resizing.resized_graph(model.graph, manifest, size)
            return None
        except InputError as error:
            reason = str(error)
    return reason


def _sizes(model: Model, pictures: Pictures) -> list[Size]:
    """Return the sizes that a draft could have, largest first."""
    manifest = pictures.described_in(model.manifest)
    side = min(pictures.size)
    step = resizing.step_between_sizes(model.graph, manifest)
    sides = range(int(side * _LARGEST_SIDE) // step * step, _LEAST_PIXELS - 1, -step)
    return [resizing.size_for(one, model.graph, manifest) for one in sides]


def _smaller(model: Model, pictures: Pictures, most: float, context: Context) -> list[DraftGraph]:
    """Return the model at the largest size that takes at most `most` microseconds, and at a few smaller sizes."""
    manifest = pictures.described_in(model.manifest)
    drafts = []
    for size in _sizes(model, pictures):
        # A feature pyramid takes only some sizes.
        with contextlib.suppress(InputError):
            drafts.append(DraftGraph(resizing.resized_graph(model.graph, manifest, size), size))
    device = context.session.settings.device
    largest = next((one for one in drafts if graph_cost(one.graph, _feed(one, context), device).total <= most), None)
    if largest is None:
        raise InputError("a smaller image would save too little of its time")
    sides = np.array([min(one.size) for one in drafts])
    nearest = {int(np.abs(sides - share * min(largest.size)).argmin()) for share in (1, *_FURTHER_SIDES)}
    return [drafts[number] for number in sorted(nearest)]


def _is_mergeable(context: Context) -> bool:
    try:
        mergeable(context.source.graph)
    except InputError:
        return False
    return Pictures.of(context.source.manifest) is not None


def _merged(context: Context) -> DraftGraph:
    """Return the run's float transformer with merged tokens, and for a smaller image too if it can take one."""
    source = context.source
    pictures = Pictures.of(source.manifest)
    assert pictures is not None
    graph = source.graph
    size = pictures.size
    kept = _KEPT_AT_FULL_SIZE
    for smaller in _sizes(source, pictures)[:1]:
        with contextlib.suppress(InputError):
            graph = resizing.resized_graph(graph, pictures.described_in(source.manifest), smaller)
            size = smaller
            kept = _KEPT_IN_A_SMALL_IMAGE
    count = len(mergeable(graph).blocks)
    quarters = [min(4 * number // count, len(kept)) for number in range(1, count + 1)]
    merged = with_kept_tokens(graph, [(1.0, *kept)[quarter] for quarter in quarters])
    renumber_new_nodes(merged, node_names(source.graph))
    return DraftGraph(merged, size)


def _cost_of_merged(context: Context) -> float:
    draft = _merged(context)
    return cost_in_int8(simplified(draft.graph), _feed(draft, context), context.session.settings.device).total


def _merged_in_int8(context: Context) -> DraftGraph:
    """Return the transformer's draft in INT8, calibrated at its own size."""
    session = context.session
    draft = _merged(context)
    pictures = Pictures.of(context.source.manifest)
    assert pictures is not None
    manifest = resizing.resized_manifest(pictures.described_in(context.source.manifest), draft.size, draft.graph)
    samples = session.evaluator.calibration
    samples = resampled(samples.subset(range(min(len(samples), _CALIBRATION_SAMPLES))), manifest)
    data = _CalibrationData(samples, samples.subset([]), [_feed(draft, context)])
    scope = dataclasses.replace(context.scope, ignore=[*context.scope.patterns, *TokenMerging.float_patterns])
    context.limits.check(0)
    with journal.progress("Calibrating a draft"), journal.muted():
        backend = IrBackend(draft.graph, manifest.signature, manifest, data, scope, session.settings)
        return DraftGraph(backend.calibrate(backend.config).build(), draft.size)


def _feed(draft: DraftGraph, context: Context) -> Tensors:
    """Return the inputs of a typical call, at the size that the draft takes."""
    pictures = Pictures.of(context.source.manifest)
    assert pictures is not None
    manifest = dataclasses.replace(pictures, size=draft.size).described_in(context.source.manifest)
    return resizing.resampled_inputs(context.session.feed, manifest)
