"""Chooses a model's task: by its name, by the shapes of the outputs, or by the data's labels."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

from ovdeploy import journal
from ovdeploy.errors import InputError, choose
from ovdeploy.signature import Signature
from ovdeploy.tasks.abilities import InferredFromLabels, ListsObjects, RecognisesOutputs, ReviewsLabels
from ovdeploy.tasks.base import TASKS, Task
from ovdeploy.tasks.heads import NAME_A_DECODER, has_flat_list, has_list_in_parts, looks_like_a_head
from ovdeploy.tasks.model_facts import ModelFacts

Facts = TypeVar("Facts", bound=ModelFacts)


def task_named(name: str) -> type[Task]:
    """Return the task that a user names, or raise an InputError that lists the known ones."""
    return TASKS[choose("task", str(name).replace("_", "-"), TASKS)]


def guess_task(signature: Signature) -> str:
    """Return the name of the task that the shapes and names of the outputs suggest."""
    for task in reversed(TASKS.values()):
        if issubclass(task, RecognisesOutputs) and task.recognises(signature.outputs):
            # A detector's head can have the shape of a mask, and its list of objects that of class scores.
            is_list = has_flat_list(signature) or has_list_in_parts(signature)
            has_like_shape = len(signature.outputs[0].shape) > 2 or is_list
            may_be_mistaken = has_like_shape and not issubclass(task, ListsObjects)
            return Task.name if may_be_mistaken and looks_like_a_head(signature) else task.name
    return Task.name


def choose_task(signature: Signature, wanted: str | None, configured: str | None = None) -> str:
    """Return the task that the user wants, else that of the model's own config, else a guess, which is printed."""
    if wanted is not None:
        task = task_named(wanted)
        if not task.accepts(signature.outputs):
            outputs = ", ".join(map(str, signature.outputs))
            raise InputError(f"--task {task.name} needs {task.needs}, and this model's outputs are {outputs}.")
        return task.name
    if configured is not None:
        return configured
    guess = guess_task(signature)
    if guess == Task.name and looks_like_a_head(signature):
        journal.assume(
            f"the outputs are plain numbers, although they look like a detector's. For boxes, export with "
            f"{NAME_A_DECODER} (or set --task)"
        )
    else:
        journal.assume(f"the task is '{guess}', from the shapes of the outputs (override with --task)")
    return guess


def task_for_labels(manifest: ModelFacts, targets: Sequence[Any]) -> Task:
    """Return the model's task as the data's labels confirm or correct it.

    Outputs of one shape may be class scores, tags or values, and only the labels tell which.
    """
    task = Task.of(manifest)
    if not targets:
        return task
    if isinstance(task, ReviewsLabels):
        return task.for_labels(targets)
    if isinstance(task, InferredFromLabels):
        is_fitting = task.fits(targets)
    else:
        is_fitting = task.name != Task.name or manifest.task_known
    if is_fitting:
        return task
    return inferred_task(manifest, targets) or task


def inferred_task(manifest: ModelFacts, targets: Sequence[Any]) -> Task | None:
    """Return a task that fits both the outputs and these labels, and print that guess; or None if none fits."""
    for name, kind in reversed(TASKS.items()):
        task = kind(dataclasses.replace(manifest, task=name, task_known=False))
        if isinstance(task, InferredFromLabels) and task.accepts(task.outputs) and task.fits(targets):
            journal.assume(f"the task is '{name}', from the labels (override with --task)")
            return task.for_labels(targets) if isinstance(task, ReviewsLabels) else task
    return None


def with_task_of(task: Task, manifest: Facts) -> Facts:
    """Return a copy of `manifest` with the `task`, `task_known` and `output_range` of this task's manifest."""
    settled = task.manifest
    return dataclasses.replace(
        manifest, task=settled.task, task_known=settled.task_known, output_range=settled.output_range
    )
