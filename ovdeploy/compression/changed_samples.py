"""Which samples a result answers differently from the float model."""

from __future__ import annotations

import dataclasses

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.evaluation.paired_scores import PairedScores
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import Changes, short_name
from ovdeploy.tasks.reporting import reporter_of


def changes_of(scores: PairedScores | None, manifest: Manifest) -> Changes | None:
    """Return how a model's answers differed from the float model's in its held-out test, without running it again.

    The changed samples get short names. Return None if the test kept no answers.
    """
    if scores is None or not scores.answers:
        return None
    task = Task.of(manifest)
    answers = scores.answers
    changes = reporter_of(task).changes(answers)
    samples = tuple(dataclasses.replace(sample, name=short_name(sample.name)) for sample in changes.samples)
    return dataclasses.replace(changes, samples=samples)
