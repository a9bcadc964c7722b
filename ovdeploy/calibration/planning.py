"""Reads the graph to choose the first QuantizationConfig, and the nodes that stay in float."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.bundle.openvino_internals import fuse_operators
from ovdeploy.calibration.free_pools import layers_after_free_pools
from ovdeploy.calibration.quantizer import QuantizationConfig
from ovdeploy.errors import InputError, choose, nearest
from ovdeploy.graph.attention import has_attention
from ovdeploy.graph.layers import token_wise_layers, weighted_layers
from ovdeploy.graph.name_patterns import OPENVINO_ALIASES, match_pattern
from ovdeploy.graph.names import module_of, node_names, renumber_new_nodes
from ovdeploy.graph.nodes import computing_nodes, operator_kinds
from ovdeploy.graph.operators import ATTENTION, SKEWED_ACTIVATIONS
from ovdeploy.graph.postprocessing import decodes_boxes, tail_nodes
from ovdeploy.runtime.devices import saturates
from ovdeploy.settings.quantization import ScopeSettings
from ovdeploy.tasks.abilities import ListsObjects
from ovdeploy.tasks.base import Task


class _Target(NamedTuple):
    """What calibration needs to know of a target device."""

    # Whether its INT8 sums can saturate.
    may_saturate: bool
    # The name of its rules in NNCF.
    rules: str


_TARGETS = {
    "any": _Target(may_saturate=True, rules="ANY"),
    "cpu": _Target(may_saturate=True, rules="CPU"),
    "avx2": _Target(may_saturate=True, rules="CPU"),
    "vnni": _Target(may_saturate=False, rules="CPU"),
    "gpu": _Target(may_saturate=False, rules="GPU"),
    "npu": _Target(may_saturate=False, rules="NPU"),
}
# Begins a key in a node's runtime info, which OpenVINO hands on to the nodes that replace it.
_WAS_NAMED = "ovdeploy layer "


def _target(name: str | None) -> _Target:
    return _TARGETS[choose("target device", name, _TARGETS)] if name else _TARGETS["any"]


def needs_half_range(target: str | None) -> bool:
    """Return whether weights for `target` must have only seven bits, so that their sums cannot saturate.

    They must by default, so that a verdict holds on every x86 CPU.
    """
    return _target(target).may_saturate


def wants_convolutions(model: ov.Model, device: str, target: str | None) -> bool:
    """Return whether the model has linear layers that would be faster in INT8 as 1×1 convolutions on `device`.

    The answer is no if `target` is "vnni", "gpu" or "npu", since what is faster here says nothing of those.
    """
    return needs_half_range(target) and bool(token_wise_layers(model)) and convolutions_are_faster(device)


def config_for(operators: set[str], target: str | None) -> QuantizationConfig:
    """Return the usual calibration settings for a model with these kinds of operator, under OpenVINO's names."""
    transformer = ATTENTION in operators
    return QuantizationConfig(
        transformer=transformer,
        asymmetric=transformer or bool(operators & SKEWED_ACTIVATIONS),
        half_range=needs_half_range(target),
        target=_target(target).rules,
    )


def initial_config(model: ov.Model, ignored: frozenset[str], device: str, target: str | None) -> QuantizationConfig:
    """Choose the settings of plain INT8 from the graph and the devices, report them, and return them."""
    operators = operator_kinds(model.get_ops()) | ({ATTENTION} if has_attention(model) else set())
    after_pools = layers_after_free_pools(model)
    config = dataclasses.replace(
        config_for(operators, target),
        pointwise=wants_convolutions(model, device, target),
        ignored=ignored | after_pools,
    )
    choices = [
        f"{'asymmetric' if config.asymmetric else 'symmetric'} activations",
        "7-bit weights, which are safe on any x86 CPU" if config.half_range else f"8-bit weights, for {target}",
    ]
    if config.transformer:
        choices.insert(0, "transformer mode, for its attention")
    if config.pointwise:
        choices.append("linear layers as 1×1 convolutions, for speed")
    if after_pools:
        choices.append(f"{len(after_pools)} layer(s) in float, whose pooled inputs grow as the image gets smaller")
    journal.note(f"Calibrating with {'; '.join(choices)}")
    if not config.half_range and saturates(device):
        journal.assume(
            f"{target} adds INT8 products exactly. This {device} does not, so accuracy is measured by emulation"
        )
    return config


def normalised(model: ov.Model) -> ov.Model:
    """Return a copy of the graph with SiLU, GELU, layer norm and the like fused, and with a unique name on each node.

    Spelled out, each step of such an operator would get a quantizer.
    """
    fused = model.clone()
    for layer in weighted_layers(fused):
        layer.get_rt_info()[_WAS_NAMED + layer.get_friendly_name()] = ""
    fuse_operators(fused)
    # A layer that takes in a batch norm gets a new name, but --ignore and the reports know its old one.
    layers = {layer.get_name() for layer in weighted_layers(fused)}
    for node in fused.get_ops():
        marks = [key for key in node.get_rt_info() if key.startswith(_WAS_NAMED)]
        if len(marks) == 1 and node.get_name() in layers:
            node.set_friendly_name(marks[0].removeprefix(_WAS_NAMED))
        for key in marks:
            del node.get_rt_info()[key]
    renumber_new_nodes(fused, node_names(model))
    # Quantizers and statistics find their nodes by name, and some files repeat one.
    seen = Counter[str]()
    for node in fused.get_ordered_ops():
        name = node.get_friendly_name()
        if node.get_type_name() == "Result":
            continue
        if seen[name]:
            node.set_friendly_name(f"{name}/{seen[name]}")
        seen[name] += 1
    return fused


def postprocessing_nodes(model: ov.Model, manifest: Manifest) -> set[str]:
    """Return the names of the nodes that decode a detector's boxes and run its NMS; none for other models."""
    tail = tail_nodes(model)
    if not isinstance(Task.of(manifest), ListsObjects) and not decodes_boxes(operator_kinds(tail)):
        return set()
    return {node.get_friendly_name() for node in tail}


def ignored_nodes(model: ov.Model, manifest: Manifest, patterns: Sequence[str]) -> set[str]:
    """Return the names of the nodes that these `--ignore` patterns match, and refuse one that matches none.

    A pattern is a module (with all inside it), a glob over modules or nodes, or an operator type.
    """
    nodes = computing_nodes(model)
    names = (node.get_friendly_name() for node in nodes)
    modules = {name: module_of(name, manifest.modules) or name for name in names} if patterns else {}
    ignored: set[str] = set()
    for pattern in patterns:
        match = match_pattern(pattern, modules, operator_kinds(nodes), OPENVINO_ALIASES)
        if match is None:
            known = {*manifest.modules.values(), *(node.get_type_name() for node in nodes)}
            raise InputError(
                f"--ignore '{pattern}' matches no module, node or operator type.{nearest(pattern, known)} "
                "'ovdeploy inspect --layers' lists the layers."
            )
        ignored.update(match.parts)
        ignored.update(node.get_friendly_name() for node in nodes if node.get_type_name().lower() in match.operators)
    return ignored


@dataclass(frozen=True)
class QuantizationScope(ScopeSettings):
    """The user's choice of which parts of a model get quantizers, and for which target device."""

    @property
    def patterns(self) -> list[str]:
        """The `--ignore` patterns, as a list even if only one was given."""
        return [self.ignore] if isinstance(self.ignore, str) else list(self.ignore)

    def float_nodes(self, graph: ov.Model, manifest: Manifest, *, calibrates: bool = True) -> frozenset[str]:
        """Return the names of the nodes that must stay in float: the ignored ones, and a detector's postprocessing.

        With `calibrates` false, as when only weights are compressed, the postprocessing is not among them.
        """
        spares_tail = calibrates and not self.quantize_postprocessing
        tail = postprocessing_nodes(graph, manifest) if spares_tail else set()
        return frozenset(ignored_nodes(graph, manifest, self.patterns) | tail)

    def by_graph(self, graphs: Mapping[str, ov.Model], manifest: Manifest) -> dict[str, QuantizationScope]:
        """Return a scope for each of a model's graphs, with only the patterns of --ignore that match in that graph.

        A pattern that begins with a graph's name and a slash is for that graph. Raise InputError if a pattern matches
        in no graph.
        """
        matching: dict[str, list[str]] = {name: [] for name in graphs}
        for pattern in self.patterns:
            refusals = []
            for name, graph in graphs.items():
                own_pattern = pattern.removeprefix(manifest.node_prefix(name))
                try:
                    ignored_nodes(graph, manifest.of_graph(name), [own_pattern])
                except InputError as error:
                    refusals.append(error)
                else:
                    matching[name].append(own_pattern)
            if len(refusals) == len(graphs):
                raise refusals[0]
        return {name: dataclasses.replace(self, ignore=tuple(own)) for name, own in matching.items()}


def convolutions_are_faster(device: str) -> bool:
    """Return whether `device` runs an INT8 convolution faster than the same INT8 matrix product.

    Without VNNI, the product may be no quicker than in float, and the convolution twice as quick.
    """
    return saturates(device)
