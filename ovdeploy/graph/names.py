"""Maps node names to torch modules, and gives new nodes names that are the same in every run.

OpenVINO names a new node after its type and a count of all the nodes that the process has made, as in Constant_4711.
Such names would make two saved copies of one graph differ, and change any order that rests on names.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping

import openvino as ov

# Ends the name of a linear layer that runs as a 1×1 convolution.
AS_CONVOLUTION = "as_convolution"
# The start of such a name. The stable names have a zero before their number, so they never match.
_AUTOMATIC = re.compile(r"[A-Z][A-Za-z0-9]*_[1-9]\d*")
_STABLE = re.compile(r"[A-Z][A-Za-z0-9]*_0(\d+)")
WITH_BODIES = ("If", "Loop", "TensorIterator")


def module_of(node_name: str, modules: Mapping[str, str]) -> str | None:
    """Return the name of the torch module that made a node, or None if `modules` does not know the node.

    OpenVINO and NNCF name the nodes that they add `original/suffix`, so those belong to the original's module.
    """
    while node_name:
        if node_name in modules:
            return modules[node_name]
        node_name = node_name.rpartition("/")[0]
    return None


def node_names(model: ov.Model) -> list[str]:
    """Return the friendly names of all the nodes, those inside loops and branches included."""
    return [node.get_friendly_name() for node in all_nodes(model)]


def renumber_new_nodes(model: ov.Model, given: Iterable[str] = ()) -> None:
    """Rename the nodes that OpenVINO named itself, such as Constant_4711, so that every run gives the same names.

    They are numbered in running order, in place. `given` are the names that the graph came with. Those stay, since
    users and manifests may know them.
    """
    kept = {match[0] for name in given if (match := _AUTOMATIC.match(name))}
    numbers = [int(match[1]) for name in node_names(model) if (match := _STABLE.match(name))]
    first_free = max(numbers, default=0) + 1
    renamed: dict[str, str] = {}
    for node in all_nodes(model):
        name = node.get_friendly_name()
        match = _AUTOMATIC.match(name)
        if match is None or match[0] in kept:
            continue
        kind = match[0].partition("_")[0]
        start = renamed.setdefault(match[0], f"{kind}_0{first_free + len(renamed)}")
        node.set_friendly_name(start + name[match.end() :])
    for graph in all_graphs(model):
        if re.fullmatch(r"Model\d+", graph.get_friendly_name()):
            graph.set_friendly_name("model")


def all_nodes(model: ov.Model) -> Iterator[ov.Node]:
    """Yield all the nodes, those inside loops and branches included."""
    for graph in all_graphs(model):
        yield from graph.get_ordered_ops()


def all_graphs(model: ov.Model) -> Iterator[ov.Model]:
    """Yield the model, and the bodies of its loops and branches."""
    yield model
    for node in model.get_ordered_ops():
        if node.get_type_name() == "If":
            yield from all_graphs(node.get_then_body())
            yield from all_graphs(node.get_else_body())
        elif node.get_type_name() in WITH_BODIES:
            yield from all_graphs(node.get_function())
