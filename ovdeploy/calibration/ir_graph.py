"""An IR graph with fitted quantizers, from which a runnable graph is built for any precision plan."""

from __future__ import annotations

from collections.abc import Sequence

import openvino as ov

from ovdeploy.bundle.openvino_internals import store_weights_as_integers
from ovdeploy.calibration.backend import NoiseCauses
from ovdeploy.calibration.dynamic import make_dynamic
from ovdeploy.calibration.placement import bypass
from ovdeploy.calibration.plan import ALL_INT8, PrecisionPlan, QuantizerGroup, Scheme
from ovdeploy.calibration.pointwise import rewrite_as_convolutions
from ovdeploy.calibration.ranges import Ranges
from ovdeploy.calibration.wiring import Wiring
from ovdeploy.graph.layers import bias_input
from ovdeploy.graph.names import node_names, renumber_new_nodes
from ovdeploy.graph.nodes import constant_nodes, consumers

# These end the names of the two nodes that smooth a quantizer's input.
SCALED = "/scaled"
SHIFTED = "/shifted"
# This ends the name of a node that gives a quantizer's channels their scales back.
RESCALED = "/rescaled"


class IrGraph:
    """A calibrated OpenVINO graph, whose groups can each run in INT8, in dynamic INT8 or in float.

    Args:
        source: The float graph.
        quantized: The graph with every quantizer placed and fitted. Its weights are still floats.
        fits: Each group's wiring, with the ranges that were chosen for it.
        pointwise: Whether `build` rewrites linear layers as 1×1 convolutions.
        uses_gptq: Whether the weights were rounded so that their errors cancel.
    """

    def __init__(
        self,
        source: ov.Model,
        quantized: ov.Model,
        fits: Sequence[tuple[Wiring, Ranges]],
        *,
        pointwise: bool = False,
        uses_gptq: bool = False,
    ) -> None:
        self.source = source
        self.quantized = quantized
        self.uses_gptq = uses_gptq
        self.ranges = {_group_name(wiring): ranges for wiring, ranges in fits}
        self.groups = [_group_of(wiring) for wiring, _ in fits] + _table_groups(quantized)
        self._pointwise = pointwise
        self._fitted = {weights.layer for wiring, _ in fits for weights, *_ in wiring.weights}

    def noise(self) -> dict[str, float]:
        """Return, by group name, the squared error that quantizing the group is expected to add to its layers' outputs.

        Each is a share of their signal, from 0 to 1.
        """
        return {name: min(ranges.noise, 1.0) for name, ranges in self.ranges.items()}

    @property
    def noise_causes(self) -> NoiseCauses:
        """The expected quantization error of all groups, summed separately for clipping, rounding and weights.

        Each group adds at most 1, its whole signal, to each sum.
        """
        fitted = self.ranges.values()
        return NoiseCauses(
            clipping=sum(min(ranges.clipping, 1.0) for ranges in fitted),
            rounding=sum(min(ranges.rounding, 1.0) for ranges in fitted),
            weights=sum(min(ranges.weight_noise, 1.0) for ranges in fitted),
            total=sum(min(ranges.noise, 1.0) for ranges in fitted),
            has_heavy_tails=any(ranges.is_heavy_tailed for ranges in fitted),
            uses_gptq=self.uses_gptq,
        )

    @property
    def dynamic_gains(self) -> dict[str, float]:
        """The share of each group's noise that dynamic INT8 is expected to remove."""
        return {name: ranges.dynamic_gain for name, ranges in self.ranges.items()}

    def build(self, plan: PrecisionPlan = ALL_INT8) -> ov.Model:
        """Return a new graph that computes as `plan` says, with its INT8 weights stored as integers."""
        model = self.quantized.clone()
        if plan.schemes:
            self._apply(plan, model)
        if self._pointwise:
            rewrite_as_convolutions(model)
        store_weights_as_integers(model)
        renumber_new_nodes(model, node_names(self.source))
        return model

    def _apply(self, plan: PrecisionPlan, model: ov.Model) -> None:
        """Change `model`, a copy of the quantized graph, so that each group has the scheme that `plan` gives it."""
        nodes = {node.get_friendly_name(): node for node in model.get_ops()}
        originals = {node.get_friendly_name(): node for node in self.source.clone().get_ops()}
        in_float = plan.groups_in(Scheme.FLOAT, self.groups)
        for name in sorted({name for group in in_float for name in group.nodes} & nodes.keys()):
            bypass(nodes[name])
        for group in plan.groups_in(Scheme.DYNAMIC_INT8, self.groups):
            centres = self.ranges[group.name].centres
            assert centres is not None
            make_dynamic(nodes[group.name], [nodes[layer] for layer in group.layers], centres)
        constant = constant_nodes(model)
        for name in sorted({layer for group in in_float for layer in group.layers}):
            if name in self._fitted:
                _restore(nodes[name], originals[name])
            for port in nodes[name].inputs():
                source = port.get_source_output().get_node()
                if source.get_type_name() == "FakeQuantize" and source.get_name() in constant:
                    port.replace_source_output(source.input_value(0))
        model.validate_nodes_and_infer_types()


def _group_name(wiring: Wiring) -> str:
    """Return the name of the first quantizer in `wiring`, which serves as the name of their group."""
    return next(iter(wiring.quantizers))


def _group_of(wiring: Wiring) -> QuantizerGroup:
    """Return the group that holds a wiring's quantizers, their smoothing nodes and the layers that read them."""
    quantizers = [name + suffix for name in wiring.quantizers for suffix in ("", SCALED, SHIFTED)]
    rescalers = [f"{name}/{port}{RESCALED}" for name, port, _ in wiring.others]
    return QuantizerGroup(_group_name(wiring), layers=tuple(wiring.layers), nodes=(*quantizers, *rescalers))


def _table_groups(quantized: ov.Model) -> list[QuantizerGroup]:
    """Return one group for each quantized lookup table, such as an embedding."""
    constant = constant_nodes(quantized)
    names = [
        node.get_friendly_name()
        for node in quantized.get_ordered_ops()
        if node.get_type_name() == "FakeQuantize"
        and node.get_name() in constant
        and any(reader.get_type_name() == "Gather" for reader in consumers(node))
    ]
    return [QuantizerGroup(name, layers=(), nodes=(name,)) for name in names]


def _restore(layer: ov.Node, original: ov.Node) -> None:
    """Give a layer its float weights and bias back, in place of those that were fitted to its quantizer."""
    layer.input(1).replace_source_output(original.input_value(1))
    bias = bias_input(layer)
    float_bias = bias_input(original)
    if bias is not None and float_bias is not None:
        bias.replace_source_output(float_bias.get_source_output())
