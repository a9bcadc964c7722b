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
    """Finds the torch module behind a node name of the legacy ONNX exporter.

    For example, /layer1/layer1.0/conv1/Conv comes from layer1.0.conv1. Each part between slashes is a module's own
    name, with any list indices after it. A container that is never called has no part, and a module's second call gets
    a suffix such as _1.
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
    """Guess the torch module behind a node name of the legacy exporter, where the model's modules are not known."""
    path = ""
    steps = node_name.split("/")[1:-1] if node_name.startswith("/") else []
    for step in steps:
        head, dot, _ = step.partition(".")
        repeated = re.search(rf"(^|\.){re.escape(head)}(\.\d+)*$", path) if dot else None
        path = f"{path[: repeated.start()] if repeated else path}.{step}".lstrip(".")
    return path


def onnx_modules(model: onnx.ModelProto, module_names: Iterable[str] | None) -> dict[str, str]:
    """Return a map from each node name and tensor name of an ONNX model to the name of the torch module that made it.

    `module_names` lists the torch model's modules. If it is None, they are guessed from the node names.
    """
    from_name = _guessed_module if module_names is None else _Scopes(module_names).module
    found: dict[str, str] = {}
    for node in model.graph.node:
        recorded = next((p.value for p in node.metadata_props if p.key == "pkg.torch.onnx.name_scopes"), None)
        if recorded:
            # The last scope is the operator itself, and the one before it is its module.
            scopes = re.findall(r"'([^']*)'", recorded)
            path = scopes[-2] if len(scopes) > 1 else ""
        else:
            path = from_name(node.name)
        module = _without_wrapper(path)
        if module:
            found |= dict.fromkeys((node.name, *node.output), module)
    return found


def graph_modules(model: ov.Model, from_onnx: dict[str, str] | None) -> dict[str, str]:
    """Return a map from the names of an OpenVINO graph's nodes to the names of the torch modules that made them.

    `from_onnx` is such a map for the ONNX model that the graph was converted from. If it is None, the modules are
    guessed from the node names. Nodes without a known module are left out.
    """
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
    """Return a corrected copy of `modules`, the map from node names to torch module names.

    A layer with weights that has no module gets that of a node just after it. A layer that is listed under a BatchNorm
    which was folded into it gets its own module back: `layer_before` maps each BatchNorm to the module before it.
    Recurrent layers get the names in `recurrent`, in order.
    """
    restored = dict(modules)
    for layer in weighted_layers(model):
        names = [node.get_friendly_name() for node in (layer, *folded_followers(layer))]
        if layer.get_type_name() not in RECURRENT and (known := _nearest_module(layer, modules)):
            restored |= dict.fromkeys(names if known in layer_before else names[:1], layer_before.get(known, known))
    # Nothing near a recurrent layer keeps its name, so those go by their order.
    nodes = [layer.get_friendly_name() for layer in weighted_layers(model) if layer.get_type_name() in RECURRENT]
    if len(nodes) == len(recurrent):
        restored.update(zip(nodes, recurrent, strict=True))
    return restored


def _nearest_module(layer: ov.Node, modules: Mapping[str, str]) -> str | None:
    """Return the torch module that `modules` lists for `layer`, or else for one of the next few nodes; None if there is
    none.

    When conversion splits an operator into several nodes, only a later one may keep the operator's name.
    """
    nodes = [layer]
    for _ in range(_UNNAMED_RUN):
        names = (node.get_friendly_name() for node in nodes)
        known = next((modules[name] for name in names if name in modules), None)
        if known:
            return known
        # A node that kept a name, but has no module, belongs to the model's own forward.
        nodes = [after for node in nodes if not _is_own_forward(node) for after in consumers(node)]
    return None


def _is_own_forward(node: ov.Node) -> bool:
    return str(node.get_friendly_name()).startswith(("/", "node_", "aten::", "__module"))


def _without_wrapper(path: str) -> str:
    return re.sub(rf"^{INNER}(\.|$)", "", path)
