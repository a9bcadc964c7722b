"""The ways in which the graphs of one bundle run together. A manifest's `flow` names one of them.

A flow only passes tensors between graphs that it is handed. Compiling, caching, timing and calibrating know no flow.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol

from ovdeploy.bundle.manifest import IN_ORDER, Manifest
from ovdeploy.errors import InputError
from ovdeploy.signature import Signature, Tensors


class RunnableGraph(Protocol):
    """The interface through which a flow runs one of a model's graphs, on one set of inputs or on a stream of them."""

    def __call__(self, inputs: Tensors) -> Tensors:
        """Return the graph's outputs for one set of inputs."""

    def map(self, stream: Iterable[Tensors]) -> Iterator[Tensors]:
        """Yield the graph's outputs for each set of inputs, in order. It may read ahead in `stream`."""


class Flow(Protocol):
    """Turns a model's inputs into its outputs by running its graphs, which it gets by name."""

    def run(self, graphs: Mapping[str, RunnableGraph], inputs: Tensors) -> Tensors:
        """Return the model's outputs for one call, in the order of its signature."""

    def map(self, graphs: Mapping[str, RunnableGraph], stream: Iterable[Tensors]) -> Iterator[Tensors]:
        """Yield the model's outputs for each call, in order, keeping the device busy."""


class InOrder:
    """The flow that runs each of a model's graphs once, in the manifest's order.

    Each graph gets its inputs by name, from the model's inputs or from the outputs of the graphs before it.
    """

    def __init__(self, manifest: Manifest) -> None:
        self._signatures = manifest.signatures
        self._outputs = [spec.name for spec in manifest.signature.outputs]
        known = {spec.name for spec in manifest.signature.inputs}
        for name, signature in self._signatures.items():
            missing = [spec.name for spec in signature.inputs if spec.name not in known]
            if missing:
                raise InputError(
                    f"The graph '{name}' reads '{missing[0]}', which is neither an input of the model nor an output "
                    "of an earlier graph. Export the model again."
                )
            known.update(spec.name for spec in signature.outputs)
        missing = [name for name in self._outputs if name not in known]
        if missing:
            raise InputError(f"No graph gives the model's output '{missing[0]}'. Export the model again.")

    def run(self, graphs: Mapping[str, RunnableGraph], inputs: Tensors) -> Tensors:
        known = dict(inputs)
        for name, signature in self._signatures.items():
            known.update(graphs[name](_inputs_for(signature, known)))
        return {name: known[name] for name in self._outputs}

    def map(self, graphs: Mapping[str, RunnableGraph], stream: Iterable[Tensors]) -> Iterator[Tensors]:
        for name, signature in self._signatures.items():
            stream = _with_outputs_of(graphs[name], signature, stream)
        for known in stream:
            yield {name: known[name] for name in self._outputs}


def _inputs_for(signature: Signature, known: Tensors) -> Tensors:
    return {spec.name: known[spec.name] for spec in signature.inputs}


def _with_outputs_of(graph: RunnableGraph, signature: Signature, stream: Iterable[Tensors]) -> Iterator[Tensors]:
    """Run `graph` on each dict of tensors in `stream`, and yield that dict with the graph's outputs added to it.

    `signature` is the graph's own, and says which of the tensors it reads.
    """
    waiting: deque[Tensors] = deque()

    def feeds() -> Iterator[Tensors]:
        for known in stream:
            waiting.append(known)
            yield _inputs_for(signature, known)

    for outputs in graph.map(feeds()):
        yield waiting.popleft() | outputs


# Makes each flow from a manifest, and refuses one whose graphs it cannot run.
FLOWS: dict[str, Callable[[Manifest], Flow]] = {IN_ORDER: InOrder}


def flow_of(manifest: Manifest) -> Flow:
    """Make and return the flow that runs the manifest's graphs together. Raise InputError if its name is unknown."""
    if manifest.flow not in FLOWS:
        raise InputError(
            f"This model's graphs run together as '{manifest.flow}', and this ovdeploy knows only "
            f"{', '.join(FLOWS)}. Upgrade ovdeploy to run it."
        )
    return FLOWS[manifest.flow](manifest)
