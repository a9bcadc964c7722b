"""The transform that drops the residual blocks, x + f(x), that matter least, and fits the last layer again."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy import journal
from ovdeploy.data.dataset import stack, unstack
from ovdeploy.errors import InputError
from ovdeploy.graph.nodes import reroute
from ovdeploy.graph.residuals import find_residuals
from ovdeploy.runtime.engine import Engine
from ovdeploy.settings.fields import setting
from ovdeploy.signature import Array, Signature
from ovdeploy.transforms.base import Context, Rewrite, Stage
from ovdeploy.transforms.coverage import may_try
from ovdeploy.transforms.last_layer import LastLayerFit, up_to_last_layer
from ovdeploy.transforms.measuring import Yardstick
from ovdeploy.transforms.model import Model, Removal

# Every block is tried, so each gets only a few samples.
_SAMPLES = 6
_GATES = "ovdeploy gates"


@dataclass(frozen=True)
class DroppedBlocks(Rewrite):
    """Drops the blocks whose loss changes the outputs least for the work that it saves."""

    name = "dropped-blocks"
    plural = "dropped blocks"
    specializes = True
    stage = Stage.LAYERS
    is_fitted = True
    # It costs several times the accuracy of the other rewrites for the same work, and more than its distance shows.
    # Pruning does its job better too, as training follows.
    is_last_resort = True

    dropped_blocks: int = setting(0, "The number of residual blocks to drop.", searchable=True)

    @classmethod
    def applies_to(cls, model: Model, context: Context) -> str | None:
        """Return None for a model of one graph with residual blocks, or else the reason why none can be dropped."""
        if len(model.graphs) > 1:
            return "it has several graphs"
        return None if find_residuals(model.graph) else "it has no residual blocks"

    @classmethod
    def levels(cls, model: Model, context: Context) -> Iterator[Self]:
        """Yield the transform with 1, 2, 3 and more dropped blocks, up to half of the blocks that can be dropped."""
        if not may_try(cls.plural, context):
            return
        for count in range(1, len(context.once(_ranked_blocks)) // 2 + 1):
            yield cls(count)

    @property
    def title(self) -> str:
        """The count in words, such as "2 blocks dropped"."""
        return "1 block dropped" if self.dropped_blocks == 1 else f"{self.dropped_blocks} blocks dropped"

    def apply(self, model: Model, context: Context) -> Model:
        """Return the model without the blocks, and with its last layer fitted again where that helps."""
        shorter = super().apply(model, context)
        fit = context.once(LastLayerFit.of)
        fitted_to = fit.fitted_to if fit and fit.apply(shorter.graph, context) else {}
        blocks = len(find_residuals(model.graph))
        branches = blocks - self.dropped_blocks, blocks
        removed = Removal(heads=(0, 0), neurons=(0, 0), branches=branches, fitted_to=fitted_to)
        return dataclasses.replace(shorter, removed=removed)

    def rewrite(self, graph: ov.Model, model: Model, context: Context) -> ov.Model:
        """Return the graph without its `dropped_blocks` least important blocks. Raise InputError if it has too few."""
        ranked = context.once(_ranked_blocks)
        if self.dropped_blocks > len(ranked):
            raise InputError(f"it has only {len(ranked)} residual block(s) that can be dropped")
        return without_blocks(graph, ranked[: self.dropped_blocks])


def without_blocks(model: ov.Model, dropped: Collection[int]) -> ov.Model:
    """Return a copy of the graph in which the residual blocks x + f(x) at the indices `dropped` just give x.

    The indices are into the list that `find_residuals` returns.
    """
    model = model.clone()
    for number, block in enumerate(find_residuals(model)):
        if number not in dropped:
            continue
        readers = block.add.output(0).get_target_inputs()
        # The sum stays in place if it is an output, whose name it carries.
        if any(port.get_node().get_type_name() == "Result" for port in readers):
            zero = opset13.constant(0, block.add.get_element_type())
            block.add.input(1 - block.skip_port).replace_source_output(zero.output(0))
        else:
            reroute(readers, block.skip)
    model.validate_nodes_and_infer_types()
    return model


def _with_gates(model: ov.Model) -> ov.Model:
    """Return a copy of the graph with an extra input: a vector that scales f(x) in each residual block x + f(x).

    A factor of 0 drops that block, so one compiled model can try the loss of each.
    """
    model = model.clone()
    blocks = find_residuals(model)
    gates = opset13.parameter([len(blocks)], np.float32, name=_GATES)
    gates.output(0).set_names({_GATES})
    for number, block in enumerate(blocks):
        port = block.add.input(1 - block.skip_port)
        gate = opset13.convert(opset13.gather(gates, number, 0), port.get_element_type())
        port.replace_source_output(opset13.multiply(port.get_source_output(), gate).output(0))
    model.add_parameters([gates])
    model.validate_nodes_and_infer_types()
    return model


def _ranked_blocks(context: Context) -> list[int]:
    """Return the indices of the float model's residual blocks that can be dropped, the least important first.

    They are ordered by the output error that dropping each causes, for the work that it saves. A block with a layer
    that the user ignores is left out.
    """
    source = context.source
    yardstick = context.once(Yardstick)
    ignored = context.scope.float_nodes(source.graph, source.manifest, calibrates=False)
    blocks = find_residuals(source.graph)
    saved_work = {}
    for number, block in enumerate(blocks):
        names = [node.get_friendly_name() for node in block.branch]
        work = sum(yardstick.float_multiply_adds.get(name, 0) for name in names)
        if work and ignored.isdisjoint(names):
            saved_work[number] = work
    if not saved_work:
        return []

    error_under = _error_meter(_with_gates(source.graph), context)
    costs = {}
    for number in journal.track(saved_work, "Ranking the blocks"):
        costs[number] = error_under((np.arange(len(blocks)) != number).astype(np.float32)) / saved_work[number]
    return sorted(costs, key=costs.__getitem__)


def _error_meter(gated: ov.Model, context: Context) -> Callable[[Array], float]:
    """Return a function that gives the output error under some gates, less what a new last layer could make up for."""
    if fit := context.once(LastLayerFit.of):
        tapped = up_to_last_layer(gated, context)
        return lambda factors: fit.error_left(tapped, {_GATES: factors}, context)

    signature = context.source.manifest.signature
    yardstick = context.once(Yardstick)
    gates = Signature.of(gated).inputs[-1]
    engine = Engine(gated, Signature((*signature.inputs, gates), signature.outputs), context.session.settings)
    feeds = [stack([sample], signature.fixed_batch) for sample in itertools.islice(yardstick.samples, _SAMPLES)]

    def error_under(factors: Array) -> float:
        batches = engine.map(feed | {_GATES: factors} for feed in feeds)
        return yardstick.distance([unstack(batch, signature, signature.fixed_batch or 1)[0] for batch in batches])

    return error_under
