"""What tasks share that score the classes at each position of a sequence."""

from __future__ import annotations

from collections.abc import Sequence

from ovdeploy.signature import TensorSpec
from ovdeploy.tasks.abilities import ChoosesAmongScores
from ovdeploy.tasks.base import Task


class SequenceLabelling(Task, ChoosesAmongScores):
    """The base of the tasks whose first output is [batch, positions, classes]."""

    decodes_first_output = True

    @classmethod
    def accepts(cls, outputs: Sequence[TensorSpec]) -> bool:
        return outputs[0].dtype.startswith("float") and len(outputs[0].shape) == 3 and outputs[0].shape[2] is not None

    @property
    def class_count(self) -> int | None:
        return self.outputs[0].shape[2]

    @property
    def answer_outputs(self) -> list[str]:
        return [self.outputs[0].name]

    def competing_outputs(self) -> list[str]:
        return self.answer_outputs
