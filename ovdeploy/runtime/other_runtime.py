"""Gives a runtime other than OpenVINO the calls of an Engine, so that the same code times and scores it."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ovdeploy.runtime.inputs import InputChecker, joined, split
from ovdeploy.signature import Array, Signature, Tensors


class OtherRuntime(abc.ABC):
    def __init__(self, signature: Signature) -> None:
        self.signature, self._batch = signature, signature.fixed_batch
        self._check = InputChecker(signature, any_batch=self._batch is not None, narrow_integers=False)

    @abc.abstractmethod
    def run(self, arrays: Sequence[Array]) -> Sequence[Array]:
        """Checked inputs in, outputs out, both in the signature's order."""

    def __call__(self, inputs: Any) -> Tensors:
        arrays = self._check(inputs)
        if self._batch is not None and len(arrays[0]) != self._batch:
            return joined(map(self.run, split(arrays, self._batch)), self.signature, len(arrays[0]))
        return {spec.name: output for spec, output in zip(self.signature.outputs, self.run(arrays), strict=True)}

    def map(self, stream: Iterable[Any]) -> Iterator[Tensors]:
        return map(self, stream)
