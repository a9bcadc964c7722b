"""The ways in which the graphs of one bundle run together. A manifest's `flow` names one of them.

A flow only passes tensors between graphs that it is handed. Compiling, caching, timing and calibrating know no flow.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from ovdeploy.bundle.manifest import CASCADE, IN_ORDER, LEAVES, TRANSCRIBING, Manifest
from ovdeploy.errors import InputError
from ovdeploy.runtime.steps import Steps
from ovdeploy.runtime.transcribing import Transcribing
from ovdeploy.signature import Array, Signature, Tensors


class RunnableGraph(Protocol):
    """The interface through which a flow runs one of a model's graphs, on one set of inputs or on a stream of them."""

    def __call__(self, inputs: Tensors) -> Tensors:
        """Return the graph's outputs for one set of inputs."""

    def map(self, stream: Iterable[Tensors]) -> Iterator[Tensors]:
        """Yield the graph's outputs for each set of inputs, in order. It may read ahead in `stream`."""

    def sequence(self, constant: Tensors) -> AbstractContextManager[Steps]:
        """Begin a sequence on a causal graph, and give what runs its steps."""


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
        _require_every_tensor(manifest)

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


class Cascade:
    """The flow that runs a model's graphs, its stages, in the manifest's order until each row has its answer.

    A stage gets its inputs by name, as under `InOrder`. Each but the last also gives `leaves`, which marks the rows
    that are done, and the next stage gets only the others. A row's outputs are the last that a stage gave for it.

    Args:
        manifest: The model's manifest.
        takes_shortcuts: If False, no row leaves early, so that every call is the worst case.
    """

    def __init__(self, manifest: Manifest, *, takes_shortcuts: bool = True) -> None:
        _require_every_tensor(manifest)
        self._signatures = manifest.signatures
        self._outputs = [spec.name for spec in manifest.signature.outputs]
        self._takes_shortcuts = takes_shortcuts
        self._answered = dict.fromkeys(self._signatures, 0)
        self._counting = threading.Lock()
        given = [{spec.name for spec in signature.outputs} for signature in self._signatures.values()]
        marks_rows = all(LEAVES in own for own in given[:-1]) and LEAVES not in given[-1]
        if not marks_rows or not given[0].issuperset(self._outputs):
            raise InputError(
                f"A cascade's first stage gives all of the model's outputs, and each stage but the last gives "
                f"'{LEAVES}'. This one does not; make it again."
            )

    @property
    def answered(self) -> dict[str, int]:
        """How many rows each stage has answered so far, by the stage's name."""
        return dict(self._answered)

    def run(self, graphs: Mapping[str, RunnableGraph], inputs: Tensors) -> Tensors:
        known = dict(inputs)
        answers = Tensors()
        # Where the rows that are left lie in the whole batch. It is None until a row has left.
        rows: Array | None = None
        for name, signature in self._signatures.items():
            outputs = graphs[name](_inputs_for(signature, known))
            leaves = outputs.pop(LEAVES, None)
            if leaves is None:
                leaves = np.ones(len(outputs[signature.outputs[0].name]), bool)
            elif not self._takes_shortcuts:
                leaves = np.zeros_like(leaves)
            for output in outputs.keys() & self._outputs:
                if rows is None:
                    answers[output] = outputs[output]
                else:
                    answers[output][rows] = outputs[output]
            leaving = int(np.count_nonzero(leaves))
            with self._counting:
                self._answered[name] += leaving
            if leaving == len(leaves):
                break
            known.update(outputs)
            if leaving:
                staying = np.flatnonzero(~leaves)
                rows = staying if rows is None else rows[staying]
                known = {key: array[staying] for key, array in known.items()}
        return {name: answers[name] for name in self._outputs}

    def map(self, graphs: Mapping[str, RunnableGraph], stream: Iterable[Tensors]) -> Iterator[Tensors]:
        # A later stage cannot read ahead, since easy calls would then wait for the next hard one.
        return (self.run(graphs, inputs) for inputs in stream)


def _require_every_tensor(manifest: Manifest) -> None:
    """Raise InputError if a graph reads a tensor that nothing before it gives, or if no graph gives an output."""
    known = {spec.name for spec in manifest.signature.inputs}
    for name, signature in manifest.signatures.items():
        missing = [spec.name for spec in signature.inputs if spec.name not in known]
        if missing:
            raise InputError(
                f"The graph '{name}' reads '{missing[0]}', which is neither an input of the model nor an output "
                "of an earlier graph. Export the model again."
            )
        known.update(spec.name for spec in signature.outputs)
    missing = [spec.name for spec in manifest.signature.outputs if spec.name not in known]
    if missing:
        raise InputError(f"No graph gives the model's output '{missing[0]}'. Export the model again.")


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
FLOWS: dict[str, Callable[[Manifest], Flow]] = {IN_ORDER: InOrder, CASCADE: Cascade, TRANSCRIBING: Transcribing}


def flow_of(manifest: Manifest) -> Flow:
    """Make and return the flow that runs the manifest's graphs together. Raise InputError if its name is unknown."""
    if manifest.flow not in FLOWS:
        raise InputError(
            f"This model's graphs run together as '{manifest.flow}', and this ovdeploy knows only "
            f"{', '.join(FLOWS)}. Upgrade ovdeploy to run it."
        )
    return FLOWS[manifest.flow](manifest)
