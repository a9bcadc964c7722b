"""Which classes a model takes for which."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.errors import InputError
from ovdeploy.signature import Tensors
from ovdeploy.tasks.abilities import CountsConfusion
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.samples import Sample

# Beyond this, the matrix has only the classes that occur: all of 21,000 would take gigabytes.
_ALL_CLASSES_UP_TO = 1000


@dataclass(frozen=True)
class Confusion:
    """A confusion matrix, which counts how often each class was taken for each other one.

    Attributes:
        labels: The names of the classes.
        counts: `counts[i][j]` is how many of class `labels[i]` were taken for `labels[j]`.
        unit: What is counted: samples or pixels.
    """

    labels: tuple[str, ...]
    counts: tuple[tuple[int, ...], ...] = field(repr=False)
    unit: str


class ConfusionCounter:
    def __init__(self, manifest: Manifest) -> None:
        task = Task.of(manifest)
        if not isinstance(task, CountsConfusion):
            outputs = ", ".join(map(str, manifest.signature.outputs))
            raise InputError(
                f"A confusion matrix is for classification or segmentation, and this model's outputs are {outputs}."
            )
        self._task: CountsConfusion = task
        self._manifest = manifest
        self._classes = 0
        self._unanswered = 0
        self._pairs: Counter[tuple[int, int]] = Counter()

    def add(self, outputs: Tensors, sample: Sample) -> None:
        if (found := self._task.class_pairs(outputs, sample)) is None:
            self._unanswered += 1
            return
        truth, predicted, self._classes = found
        codes, totals = np.unique(truth * self._classes + predicted, return_counts=True)
        self._pairs.update({divmod(int(c), self._classes): int(n) for c, n in zip(codes, totals, strict=True)})

    def matrix(self, class_names: tuple[str, ...] | None) -> Confusion:
        """Return the matrix so far. `class_names` are the data's, and name the classes of a model that has no names."""
        if self._unanswered:
            journal.warn(f"{self._unanswered} sample(s) have NaN scores, and are not in the confusion matrix.")
        occurring = sorted({index for pair in self._pairs for index in pair})
        shown = range(self._classes) if self._classes <= _ALL_CLASSES_UP_TO else occurring
        names = self._manifest.labels or class_names or ()
        return Confusion(
            labels=tuple(names[index] if index < len(names) else str(index) for index in shown),
            counts=tuple(tuple(self._pairs.get((truth, given), 0) for given in shown) for truth in shown),
            unit=self._task.confusion_unit,
        )
