"""Which samples a result answers differently from the float model."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path

from ovdeploy.bundle.folder import Manifest
from ovdeploy.compression.select import EvaluatedModel
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import Changes


def changes_of(model: EvaluatedModel, manifest: Manifest) -> Changes | None:
    """Return the changes that the verdict's own pass over the data saw. A bundle stores none of their samples."""
    if model.scores is None or not model.scores.answers:
        return None
    task, answers = Task.of(manifest), model.scores.answers
    if model.verdict.met is not False:
        task.check_changes(answers)
    changes = task.changes(answers)
    samples = tuple(dataclasses.replace(sample, name=_short_name(sample.name)) for sample in changes.samples)
    return dataclasses.replace(changes, samples=samples)


def _short_name(name: str) -> str:
    """Return a sample's name without its folders: /data/cat.png, or line 3 of /data/texts.csv."""
    place, of, file = name.partition(" of ")
    # Unlike Path.is_file, this takes a text that is too long for a file's name.
    if of and not os.path.isfile(name):  # noqa: PTH113
        return place + of + Path(file).name
    return Path(name).name
