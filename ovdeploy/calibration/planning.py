"""Reads the graph to choose how it is first calibrated."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable

import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.graph import constant_nodes, consumers, module_of
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.calibration.quantizer import Recipe
from ovdeploy.errors import InputError, nearest

# The names by which torch and ONNX users know OpenVINO's operators.
_OPERATOR_ALIASES = {
    "conv": ("convolution", "groupconvolution"),
    "conv2d": ("convolution", "groupconvolution"),
    "linear": ("matmul",),
    "gemm": ("matmul",),
}


def first_recipe(model: ov.Model, manifest: Manifest, ignore: Iterable[str]) -> Recipe:
    transformer = has_attention(model)
    if transformer:
        journal.note("The graph has attention, so it is calibrated as a transformer")
    return Recipe(transformer=transformer, ignored=frozenset(ignored_nodes(model, manifest, ignore)))


def has_attention(model: ov.Model) -> bool:
    """A softmax whose result is soon multiplied with another activation."""
    constant = constant_nodes(model)
    for node in model.get_ops():
        if node.get_type_name() == "ScaledDotProductAttention":
            return True
        following = [node] if node.get_type_name() == "Softmax" else []
        for _ in range(4):
            following = [after for before in following for after in consumers(before)]
            for product in (after for after in following if after.get_type_name() == "MatMul"):
                if not any(source.get_node().get_name() in constant for source in product.input_values()):
                    return True
    return False


def ignored_nodes(model: ov.Model, manifest: Manifest, patterns: Iterable[str]) -> set[str]:
    """A pattern is a module (with all inside it), a glob over modules or nodes, or an operator type."""
    constant = constant_nodes(model)
    nodes = [
        n for n in model.get_ops() if n.get_name() not in constant and n.get_type_name() not in ("Parameter", "Result")
    ]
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
