"""Finds the answers that changed between two models: the default for plain numbers, and the steps that tasks share."""

from __future__ import annotations

import textwrap
from collections import Counter

import numpy as np

from ovdeploy.signature import Tensors
from ovdeploy.tasks.abilities import ReportsChanges, SeesHiddenChanges
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import Answer, AnswerPairs, Changes, ClassChange, SampleChange
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.model_facts import ModelFacts, class_title
from ovdeploy.tasks.outputs import first_output
from ovdeploy.tasks.samples import Sample

# How many of a plain output's numbers are kept for each sample.
_POINTS = 256
_CLASSES_SHOWN = 10
_SAMPLES_SHOWN = 12
_CHARACTERS_SHOWN = 200


class _PlainNumbers:
    """Reports the changes of a first output that is only numbers, by their root mean square."""

    def answer(self, outputs: Tensors, sample: Sample, metric: Metric) -> Answer:
        values = first_output(outputs).ravel()
        places = np.linspace(0, values.size - 1, min(values.size, _POINTS)).astype(int)
        return Answer(sample.name, values[places].astype(np.float32))

    def changes(self, pairs: AnswerPairs) -> Changes:
        pairs = comparable(pairs)
        moved = []
        for old, new in pairs:
            error = float(np.sqrt(np.mean(np.square(old.values.astype(np.float64) - new.values))))
            if error > 0:
                moved.append((error, SampleChange(old.sample, outcome=f"RMS change {error:.3g}")))
        return Changes(compared=len(pairs), changed=None, counted=None, classes=(), samples=largest_changes(moved))


PLAIN_NUMBERS: ReportsChanges = _PlainNumbers()


def reporter_of(task: Task) -> ReportsChanges:
    """Return what summarises and compares the task's answers: the task itself, or else the one for plain numbers."""
    return task if isinstance(task, ReportsChanges) else PLAIN_NUMBERS


def hidden_change(task: Task, pairs: AnswerPairs) -> str | None:
    """Describe a harmful change in the answers that the task's metrics hardly show, if there is one."""
    return task.hidden_change(pairs) if isinstance(task, SeesHiddenChanges) else None


def comparable(pairs: AnswerPairs) -> AnswerPairs:
    """Return the pairs whose two answers have the same shape and are not empty."""
    return [(old, new) for old, new in pairs if old.values.shape == new.values.shape and old.values.size]


def largest_changes(moved: list[tuple[float, SampleChange]]) -> tuple[SampleChange, ...]:
    """Return the few samples that changed most, from pairs of a change's size and its description."""
    largest_first = sorted(moved, key=lambda pair: -pair[0])
    return tuple(sample for _, sample in largest_first[:_SAMPLES_SHOWN])


def class_changes(
    model: ModelFacts, before: Counter[int], after: Counter[int], total: Counter[int]
) -> tuple[ClassChange, ...]:
    """Return the ten classes, at most, whose counts differ most between the float model and the candidate.

    `before` and `after` are the two models' counts by class index, and `total` is what each count is out of.
    """
    moved = [index for index in sorted({*before, *after}) if before[index] != after[index]]
    moved.sort(key=lambda index: (-abs(after[index] - before[index]), after[index] - before[index]))
    return tuple(
        ClassChange(class_title(model, index), before[index], after[index], total[index] or None)
        for index in moved[:_CLASSES_SHOWN]
    )


def changes_in_words(pairs: AnswerPairs) -> Changes:
    """Compare two models' answers that are texts, and return how many differ, with the samples that changed most.

    An answer's `values` hold the model's text and then any right one. Its `confidence` is how well it scored, which
    decides whether a change is reported as gained or lost.
    """
    moved = []
    for old, new in pairs:
        before, *truths = old.values.tolist()
        after = new.values.tolist()[0]
        if before == after:
            continue
        gain = new.confidence - old.confidence
        if not truths or gain == 0:
            outcome = "changed"
        elif gain > 0:
            outcome = "gained"
        else:
            outcome = "lost"
        truth = _shortened(truths[0]) if truths else None
        change = SampleChange(
            old.sample, before=_shortened(before), after=_shortened(after), truth=truth, outcome=outcome
        )
        moved.append((abs(gain), change))
    return Changes(compared=len(pairs), changed=len(moved), counted=None, classes=(), samples=largest_changes(moved))


def _shortened(text: str) -> str:
    return textwrap.shorten(text, _CHARACTERS_SHOWN) or "nothing"
