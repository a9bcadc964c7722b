"""Runs one sequence on a causal graph, a token at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ovdeploy.runtime.infer_requests import InferRequest
from ovdeploy.signature import Array, Signature, Tensors


class Steps(Protocol):
    """A sequence that is under way on a causal graph."""

    def __call__(self, inputs: Tensors) -> Tensors:
        """Run the next step on one token of each of the signature's `stepped` inputs, and return its outputs."""

    def take_back(self, count: int) -> None:
        """Make the graph forget its last `count` steps."""


class RequestSteps(Steps):
    """Runs a sequence on an infer request, which holds its state. The inputs are not checked.

    Args:
        request: An idle request of the compiled graph.
        signature: The graph's inputs and outputs.
        constant: What the graph's prelude gave, which is the same for all steps.
    """

    def __init__(self, request: InferRequest, signature: Signature, constant: Sequence[Array]) -> None:
        self._request = request
        self._stepped = signature.stepped
        self._outputs = [spec.name for spec in signature.outputs]
        # The request may read these where they are, so they must outlive it.
        self._constant = constant
        self._has_begun = False
        request.reset_state()

    def __call__(self, inputs: Tensors) -> Tensors:
        arrays = [inputs[name] for name in self._stepped]
        # The request keeps an input that it is not given again.
        outputs = self._request.run(arrays if self._has_begun else [*arrays, *self._constant])
        self._has_begun = True
        return dict(zip(self._outputs, outputs, strict=True))

    def take_back(self, count: int) -> None:
        self._request.shorten_state(count)


class RecordedSteps(Steps):
    """Passes steps on, and keeps their inputs."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._inputs: list[Tensors] = []

    def __call__(self, inputs: Tensors) -> Tensors:
        self._inputs.append(inputs)
        return self._steps(inputs)

    def take_back(self, count: int) -> None:
        del self._inputs[-count:]
        self._steps.take_back(count)

    def joined(self) -> Tensors:
        """Return the inputs of all the steps as those of one call."""
        return {name: np.concatenate([step[name] for step in self._inputs], 1) for name in self._inputs[0]}
