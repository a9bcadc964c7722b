"""What the readers of data ask of a task. Each function has an answer for the tasks that lack the ability."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from ovdeploy.tasks.abilities import ConvertsLabels, ListsObjects, MayTakeMasks, PreparesTargets
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.choosing import Facts, with_task_of


def target_from(task: Task, label: Any, context: Any) -> Any:
    """Return one sample's label as the task's metrics take it. `context` says what the modality did to its input."""
    return task.target_from(label, context) if isinstance(task, PreparesTargets) else label


def label_reader(task: Task, targets: Iterable[Any]) -> Callable[[Any], Any] | None:
    """Return a function that brings each label to the task's form, if labels like these need one."""
    return task.label_reader(targets) if isinstance(task, ConvertsLabels) else None


def takes_masks(task: Task) -> bool:
    """Return whether the model can be scored on a mask for each image."""
    return isinstance(task, MayTakeMasks) and task.for_masks() is not None


def manifest_for_masks(manifest: Facts) -> Facts | None:
    """Return the manifest by which masks in the data are read, or None if the model cannot be scored on masks."""
    task = Task.of(manifest)
    segmenter = task.for_masks() if isinstance(task, MayTakeMasks) else None
    return None if segmenter is None else with_task_of(segmenter, manifest)


def has_instance_masks(task: Task) -> bool:
    """Return whether the model gives a mask with each object, so that the annotations' masks are worth reading."""
    return isinstance(task, ListsObjects) and task.has_instance_masks()
