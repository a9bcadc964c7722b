"""Maps the nodes of a converted graph back to the torch modules that made them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import onnx
import openvino as ov

from ovdeploy.graph.layers import folded_followers, weighted_layers
from ovdeploy.graph.names import module_of
from ovdeploy.graph.nodes import computing_nodes, consumers
from ovdeploy.graph.operators import RECURRENT

# The attribute under which FlatModule holds the user's module.
INNER = "inner"
_UNNAMED_RUN = 5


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


def _guessed_module(node_name: str) -> str:
    """Without the module tree: a step that repeats the one before it adds only an index."""
    path = ""
    for step in node_name.split("/")[1:-1] if node_name.startswith("/") else ():
        head, dot, _ = step.partition(".")
        repeated = re.search(rf"(^|\.){re.escape(head)}(\.\d+)*$", path) if dot else None
        path = f"{path[: repeated.start()] if repeated else path}.{step}".lstrip(".")
    return path


def onnx_modules(model: onnx.ModelProto, module_names: Iterable[str] | None) -> dict[str, str]:
    """The module behind each node name and each tensor name."""
    from_name = _guessed_module if module_names is None else _Scopes(module_names).module
    found: dict[str, str] = {}
    for node in model.graph.node:
        recorded = next((p.value for p in node.metadata_props if p.key == "pkg.torch.onnx.name_scopes"), None)
        path = ["", "", *re.findall(r"'([^']*)'", recorded)][-2] if recorded else from_name(node.name)
        if module := _without_wrapper(path):
            found |= dict.fromkeys((node.name, *node.output), module)
    return found


def graph_modules(model: ov.Model, from_onnx: dict[str, str] | None) -> dict[str, str]:
    """`from_onnx` is None for a graph of unknown origin."""
    found = {}
    for node in computing_nodes(model):
        name = node.get_friendly_name()
        # Direct conversion names a node __module.layer1.0.conv1/aten::_convolution/Convolution.
        if traced := re.match(r"__module\.([^/]+)/", name):
            module: str | None = _without_wrapper(traced[1])
        elif from_onnx is None:
            module = _without_wrapper(_guessed_module(name.removesuffix("/WithoutBiases")))
        else:
            # The outputs of an operator that has several are numbered.
            module = module_of(name, from_onnx) or from_onnx.get(re.sub(r"\.\d+$", "", name))
        if module:
            found[name] = module
    return found


def with_folded_layers(
    model: ov.Model, modules: dict[str, str], layer_before: Mapping[str, str], recurrent: Sequence[str]
) -> dict[str, str]:
    """Conversion can leave a layer without a name, or with that of a BatchNorm folded into it; restore its own."""
    restored = dict(modules)
    for layer in weighted_layers(model):
        names = [node.get_friendly_name() for node in (layer, *folded_followers(layer))]
        if layer.get_type_name() not in RECURRENT and (known := _nearest_module(layer, modules)):
            restored |= dict.fromkeys(names if known in layer_before else names[:1], layer_before.get(known, known))
    # Nothing near a recurrent layer keeps its name, so those go by their order.
    nodes = [layer.get_friendly_name() for layer in weighted_layers(model) if layer.get_type_name() in RECURRENT]
    return restored | (dict(zip(nodes, recurrent, strict=True)) if len(nodes) == len(recurrent) else {})


def _nearest_module(layer: ov.Node, modules: Mapping[str, str]) -> str | None:
    """An operator that becomes several nodes leaves its name on the last of them."""
    nodes = [layer]
    for _ in range(_UNNAMED_RUN):
        if known := next((modules[name] for node in nodes if (name := node.get_friendly_name()) in modules), None):
            return known
        # A node that kept a name, but has no module, belongs to the model's own forward.
        nodes = [after for node in nodes if not _is_own_forward(node) for after in consumers(node)]
    return None


def _is_own_forward(node: ov.Node) -> bool:
    return str(node.get_friendly_name()).startswith(("/", "node_", "aten::", "__module"))


def _without_wrapper(path: str) -> str:
    return re.sub(rf"^{INNER}(\.|$)", "", path)
