"""Which classes a model takes for which."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.bundle.signature import Tensors
from ovdeploy.data.dataset import Sample
from ovdeploy.errors import InputError
from ovdeploy.evaluation.readings import labelled_pixels, true_class
from ovdeploy.runtime.predictions import class_scores

# Beyond this, the matrix has only the classes that occur: all of 21,000 would take gigabytes.
_ALL_CLASSES_UP_TO = 1000


@dataclass(frozen=True)
class Confusion:
    """`counts[i][j]` samples, or pixels, of class `labels[i]` were taken for `labels[j]`."""

    labels: tuple[str, ...]
    counts: tuple[tuple[int, ...], ...] = field(repr=False)
    unit: str


class ConfusionCounter:
    def __init__(self, manifest: Manifest) -> None:
        if manifest.task not in ("classification", "segmentation"):
            outputs = ", ".join(map(str, manifest.signature.outputs))
            raise InputError(
                f"A confusion matrix is for classification or segmentation, and this model's outputs are {outputs}."
            )
        self._manifest, self._classes, self._unanswered = manifest, 0, 0
        self._pairs: Counter[tuple[int, int]] = Counter()

    def add(self, outputs: Tensors, sample: Sample) -> None:
        if self._manifest.task == "segmentation":
            self._add_pixels(outputs, sample)
            return
        scores = class_scores(outputs, self._manifest)
        self._classes = len(scores)
        if np.isnan(scores).any():
            self._unanswered += 1
        else:
            self._pairs[true_class(sample, len(scores)), int(scores.argmax())] += 1

    def _add_pixels(self, outputs: Tensors, sample: Sample) -> None:
        truth, predicted, count = labelled_pixels(outputs, sample, self._manifest)
        self._classes = count
        totals = np.bincount(truth * count + predicted)
        self._pairs.update({divmod(int(code), count): int(totals[code]) for code in np.flatnonzero(totals)})

    def matrix(self, class_names: tuple[str, ...] | None) -> Confusion:
        """`class_names` are the data's, for a model that has none."""
        if self._unanswered:
            journal.warn(f"{self._unanswered} sample(s) have NaN scores, and are not in the confusion matrix.")
        occurring = sorted({index for pair in self._pairs for index in pair})
        shown = range(self._classes) if self._classes <= _ALL_CLASSES_UP_TO else occurring
        names = self._manifest.labels or class_names or ()
        return Confusion(
            labels=tuple(names[index] if index < len(names) else str(index) for index in shown),
            counts=tuple(tuple(self._pairs.get((truth, given), 0) for given in shown) for truth in shown),
            unit="pixels" if self._manifest.task == "segmentation" else "samples",
        )
