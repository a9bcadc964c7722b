"""Reads the graph to choose the first QuantizationConfig, and the nodes that stay in float."""

from __future__ import annotations

import dataclasses
import fnmatch
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.bundle.openvino_internals import fuse_operators
from ovdeploy.calibration.quantizer import QuantizationConfig
from ovdeploy.errors import InputError, choose, nearest
from ovdeploy.graph.attention import has_attention
from ovdeploy.graph.layers import token_wise_layers, weighted_layers
from ovdeploy.graph.names import module_of, node_names, renumber_new_nodes
from ovdeploy.graph.nodes import computing_nodes, operator_kinds
from ovdeploy.graph.operators import ATTENTION, SKEWED_ACTIVATIONS
from ovdeploy.graph.postprocessing import decodes_boxes, tail_nodes
from ovdeploy.runtime.devices import saturates
from ovdeploy.settings.quantization import ScopeSettings
from ovdeploy.tasks.base import Task

# The names by which torch and ONNX users know OpenVINO's operators.
_OPERATOR_ALIASES = {
    "conv": ("convolution", "groupconvolution"),
    "conv2d": ("convolution", "groupconvolution"),
    "linear": ("matmul",),
    "gemm": ("matmul",),
}
# Whether each target's INT8 sums can saturate, and the name of its rules in NNCF.
_TARGETS = {
    "any": (True, "ANY"),
    "cpu": (True, "CPU"),
    "avx2": (True, "CPU"),
    "vnni": (False, "CPU"),
    "gpu": (False, "GPU"),
    "npu": (False, "NPU"),
}
# Begins a key in a node's runtime info, which OpenVINO hands on to the nodes that replace it.
_WAS_NAMED = "ovdeploy layer "


def _target(name: str | None) -> tuple[bool, str]:
    return _TARGETS[choose("target device", name, _TARGETS)] if name else _TARGETS["any"]


def needs_half_range(target: str | None) -> bool:
    """Whether weights must have seven bits. They do by default, so that a verdict holds on every x86 CPU."""
    return _target(target)[0]


def wants_convolutions(model: ov.Model, device: str, target: str | None) -> bool:
    """In place of linear layers. What is faster here says nothing of another kind of device."""
    return needs_half_range(target) and bool(token_wise_layers(model)) and convolutions_are_faster(device)


def config_for(operators: set[str], target: str | None) -> QuantizationConfig:
    """For a graph or a torch model with these kinds of operator, under OpenVINO's names."""
    (half_range, rules), transformer = _target(target), ATTENTION in operators
    return QuantizationConfig(
        transformer, transformer or bool(operators & SKEWED_ACTIVATIONS), half_range, target=rules
    )


def initial_config(model: ov.Model, ignored: frozenset[str], device: str, target: str | None) -> QuantizationConfig:
    operators = operator_kinds(model.get_ops()) | ({ATTENTION} if has_attention(model) else set())
    config = dataclasses.replace(
        config_for(operators, target),
        pointwise=wants_convolutions(model, device, target),
        ignored=ignored,
    )
    choices = [
        *["transformer mode, for its attention"] * config.transformer,
        f"{'asymmetric' if config.asymmetric else 'symmetric'} activations",
        "7-bit weights, which are safe on any x86 CPU" if config.half_range else f"8-bit weights, for {target}",
        *["linear layers as 1×1 convolutions, for speed"] * config.pointwise,
    ]
    journal.note(f"Calibrating with {'; '.join(choices)}")
    if not config.half_range and saturates(device):
        journal.assume(
            f"{target} adds INT8 products exactly. This {device} does not, so accuracy is measured by emulation"
        )
    return config


def normalised(model: ov.Model) -> ov.Model:
    """A copy with SiLU, GELU, layer norm and the like fused. Spelled out, each of their steps would get a quantizer."""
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
        if seen[name] and node.get_type_name() != "Result":
            node.set_friendly_name(f"{name}/{seen[name]}")
        seen[name] += node.get_type_name() != "Result"
    return fused


def postprocessing_nodes(model: ov.Model, manifest: Manifest) -> set[str]:
    """Box decoding and NMS: what follows the last layers of a detector, and what leads up to any NMS."""
    tail = tail_nodes(model)
    if not Task.of(manifest).lists_objects and not decodes_boxes(operator_kinds(tail)):
        return set()
    return {node.get_friendly_name() for node in tail}


def ignored_nodes(model: ov.Model, manifest: Manifest, patterns: Iterable[str]) -> set[str]:
    """A pattern is a module (with all inside it), a glob over modules or nodes, or an operator type."""
    nodes = computing_nodes(model)
    ignored: set[str] = set()
    for pattern in patterns:
        kinds = _OPERATOR_ALIASES.get(pattern.lower(), (pattern.lower(),))
        by_name = {n.get_friendly_name() for n in nodes if _is_named(n.get_friendly_name(), manifest, pattern)}
        matched = by_name or {n.get_friendly_name() for n in nodes if n.get_type_name().lower() in kinds}
        if not matched:
            known = {*manifest.modules.values(), *(node.get_type_name() for node in nodes)}
            raise InputError(
                f"--ignore '{pattern}' matches no module, node or operator type.{nearest(pattern, known)} "
                "'ovdeploy inspect --layers' lists the layers."
            )
        ignored |= matched
    return ignored


def _is_named(node_name: str, manifest: Manifest, pattern: str) -> bool:
    module = module_of(node_name, manifest.modules)
    return (
        any(fnmatch.fnmatchcase(module or node_name, glob) for glob in (pattern, f"{pattern}.*"))
        or node_name == pattern
    )


@dataclass(frozen=True)
class QuantizationScope(ScopeSettings):
    """Where quantizers go."""

    @property
    def patterns(self) -> list[str]:
        return [self.ignore] if isinstance(self.ignore, str) else list(self.ignore)

    def float_nodes(self, graph: ov.Model, manifest: Manifest, *, calibrates: bool = True) -> frozenset[str]:
        spares_tail = calibrates and not self.quantize_postprocessing
        tail = postprocessing_nodes(graph, manifest) if spares_tail else set()
        return frozenset(ignored_nodes(graph, manifest, self.patterns) | tail)


def convolutions_are_faster(device: str) -> bool:
    """Without VNNI, an INT8 matrix product may be no quicker than in float, and a convolution twice as quick."""
    return saturates(device)
