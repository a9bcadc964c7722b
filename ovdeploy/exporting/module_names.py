"""Maps the nodes of a converted graph back to the torch modules that made them."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterable

import onnx
import openvino as ov

from ovdeploy.bundle.graph import constant_nodes, module_of
from ovdeploy.exporting.flattening import INNER


class _Scopes:
    """The legacy exporter names a node by the modules being called: /layer1/layer1.0/conv1/Conv.

    Each step is a module's last name with any indices behind it. Containers that are never called
    leave no step, and a module's second call gets a suffix.
    """

    def __init__(self, module_names: Iterable[str]) -> None:
        self._by_step: dict[str, list[str]] = defaultdict(list)
        for name in sorted((f"{INNER}.{name}".rstrip(".") for name in module_names), key=len):
            self._by_step[re.sub(r"^.*\.(?=[^.]*[^.\d][^.]*(\.\d+)*$)", "", name)].append(name)

    def module(self, node_name: str) -> str:
        path = INNER
        for step in node_name.split("/")[1:-1]:
            options = self._by_step.get(step, []) + self._by_step.get(re.sub(r"_\d+$", "", step), [])
            inside = [name for name in options if f"{name}.".startswith(f"{path}.")]
            path = next(iter(inside or options), path)
        return path


def onnx_modules(model: onnx.ModelProto, module_names: Iterable[str]) -> dict[str, str]:
    """The module behind each node name and each tensor name."""
    scopes, found = _Scopes(module_names), dict[str, str]()
    for node in model.graph.node:
        recorded = next((p.value for p in node.metadata_props if p.key == "pkg.torch.onnx.name_scopes"), None)
        path = ["", *ast.literal_eval(recorded)][-2] if recorded else scopes.module(node.name)
        if module := path.removeprefix(INNER).lstrip("."):
            found |= dict.fromkeys((node.name, *node.output), module)
    return found


def graph_modules(model: ov.Model, from_onnx: dict[str, str]) -> dict[str, str]:
    constant, found = constant_nodes(model), {}
    for node in model.get_ordered_ops():
        name = node.get_friendly_name()
        if node.get_name() in constant or node.get_type_name() in ("Parameter", "Result"):
            continue
        # Direct conversion names a node __module.layer1.0.conv1/aten::_convolution/Convolution.
        traced = re.match(rf"__module\.{INNER}\.([^/]+)/", name)
        if module := traced[1] if traced else module_of(name, from_onnx):
            found[name] = module
    return found
