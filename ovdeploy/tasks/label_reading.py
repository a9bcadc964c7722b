"""Functions through which the readers of data use a task's optional abilities, with defaults for other tasks."""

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
    """Look at the data's labels, and return a function that converts one of them to the form that the task scores.

    For example, it may turn a list of tag names into zeros and ones. Return None if no conversion is needed.
    """
    return task.label_reader(targets) if isinstance(task, ConvertsLabels) else None


def takes_masks(task: Task) -> bool:
    """Return whether the model can be scored on a mask for each image."""
    return isinstance(task, MayTakeMasks) and task.for_masks() is not None


def manifest_for_masks(manifest: Facts) -> Facts | None:
    """Return a copy of the manifest with segmentation as its task, or None if masks cannot score this model."""
    task = Task.of(manifest)
    segmenter = task.for_masks() if isinstance(task, MayTakeMasks) else None
    return None if segmenter is None else with_task_of(segmenter, manifest)


def has_instance_masks(task: Task) -> bool:
    """Return whether the model gives a mask with each object, so that the annotations' masks are worth reading."""
    return isinstance(task, ListsObjects) and task.has_instance_masks()
