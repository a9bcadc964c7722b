"""Which samples a result answers differently from the float model."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

from ovdeploy.bundle.folder import Manifest, file_hash
from ovdeploy.compression.select import EvaluatedModel
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import Changes, SampleChange


def changes_of(
    model: EvaluatedModel, manifest: Manifest, relative: Callable[[str], str | None]
) -> tuple[Changes | None, list[int]]:
    """From the verdict's own pass over the data, with each changed sample's place in the data.

    Its paths are relative, as it is kept in the bundle.
    """
    if model.scores is None or not model.scores.answers:
        return None, []
    task, answers = Task.of(manifest), model.scores.answers
    if model.verdict.met is not False:
        task.check_changes(answers)
    # By number, since the samples of one batch share a name.
    changes = task.changes([(dataclasses.replace(old, sample=str(n)), new) for n, (old, new) in enumerate(answers)])
    rows = [int(sample.name) for sample in changes.samples]
    named = (dataclasses.replace(one, name=answers[int(one.name)][0].sample) for one in changes.samples)
    located = tuple(_located(sample, relative) for sample in named)
    return dataclasses.replace(changes, samples=located), [model.scores.indices[row] for row in rows]


def _located(sample: SampleChange, relative: Callable[[str], str | None]) -> SampleChange:
    path = Path(sample.name)
    if os.path.isfile(path):  # noqa: PTH113
        return dataclasses.replace(sample, name=path.name, path=relative(sample.name), sha256=file_hash(path))
    # Such as "line 3 of /data/texts.csv".
    place, of, file = sample.name.partition(" of ")
    return dataclasses.replace(sample, name=place + of + Path(file).name if of else path.name)
