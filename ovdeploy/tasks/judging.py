"""Functions through which evaluation and training use a task's optional abilities, with defaults for other tasks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ovdeploy.errors import first_few
from ovdeploy.signature import Array, Tensors, TensorSpec
from ovdeploy.tasks.abilities import (
    ChecksParts,
    ChoosesLabelFreeMetric,
    ChoosesLoss,
    FeedsOwnMetrics,
    FindsItsOutputs,
    MeasuresDisagreement,
    ScoresAgainstFloat,
)
from ovdeploy.tasks.answers import exit_outputs
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.metrics import Check, Metric
from ovdeploy.tasks.output_error import explained_variance, with_other_outputs
from ovdeploy.tasks.outputs import first_output
from ovdeploy.tasks.samples import Sample, are_binary
from ovdeploy.tasks.value_metrics import constant_guess_check


def checks_of(task: Task, metric: Metric, targets: Sequence[Any]) -> tuple[Check, ...]:
    """Return the checks to run beside `metric`, such as each class's F1. `targets` are some of the data's labels."""
    return task.checks(metric, targets) if isinstance(task, ChecksParts) else plain_checks(metric)


def plain_checks(metric: Metric) -> tuple[Check, ...]:
    """For R², MSE or MAE, return the check that the float model beats a constant guess. Other metrics get no checks."""
    return (constant_guess_check(),) if metric.name in Task.metrics else ()


def label_free_metric(task: Task) -> Metric:
    """Return the metric that a budget is on where the data has no labels and the user names no metric."""
    return task.label_free_metric() if isinstance(task, ChoosesLabelFreeMetric) else task.agreement_metric()


def without_labels(task: Task, metric: Metric) -> Metric | None:
    """Return a version of `metric` that scores against the float model's outputs, or None if the task has none."""
    return task.without_labels(metric) if isinstance(task, ScoresAgainstFloat) else None


def unscored_metric(task: Task, metric: Metric) -> Metric | None:
    """Return a label-free metric of the outputs that `metric` does not read, if there are any."""
    if isinstance(task, FindsItsOutputs):
        return task.unscored_metric(metric)
    if metric.imitate:
        return None
    scored = {task.outputs[0].name, *(one.output for one in task.manifest.exits)}
    return agreement_of(task, [spec for spec in task.outputs if spec.name not in scored])


def agreement_of(task: Task, outputs: Sequence[TensorSpec]) -> Metric | None:
    """Return a label-free metric of how closely these outputs match the float model's, or None for no outputs."""
    if not outputs:
        return None
    names = first_few((f"'{spec.name}'" for spec in outputs), 3)
    title = f"output {names}" if len(outputs) == 1 else f"outputs {names}"
    return explained_variance(outputs, title, exit_outputs(task))


def beside_other_outputs(task: Task, agreement: Metric) -> Metric:
    """Return the `agreement` metric, extended to any outputs that the task does not read as answers.

    Those are compared with the float model's as plain numbers, and the worse of the two scores counts.
    """
    return with_other_outputs(agreement, [spec for spec in task.outputs if spec.name not in task.answer_outputs])


def disagreement(task: Task, reference: Sequence[Tensors], outputs: Sequence[Tensors]) -> float:
    """Return how far a changed model's answers are from the float model's on the same samples; 0 is equal.

    Unlike `Task.distance`, it suits a model that computes something else, whose raw outputs may move without harm.
    """
    if isinstance(task, MeasuresDisagreement):
        return task.disagreement(reference, outputs)
    return task.distance(reference, outputs)


def own_metric_record(task: Task) -> Callable[[Tensors, Sample], tuple[Any, Any]]:
    """Return the function that gives one sample's prediction and target, as a user's own metric gets them."""
    if isinstance(task, FeedsOwnMetrics):
        return task.for_own_metric
    return functools.partial(outputs_and_target, task.outputs)


def outputs_and_target(specs: Sequence[TensorSpec], outputs: Tensors, sample: Sample) -> tuple[Any, Any]:
    """Return one sample's raw outputs without their batch axis, and its target. Several outputs come as a dict."""
    own = {}
    for spec in specs:
        output = outputs[spec.name]
        own[spec.name] = output if spec.batch_axis is None else output.take(0, spec.batch_axis)
    return first_output(own) if len(own) == 1 else own, sample.target


def loss_of(task: Task, metric: Metric, targets: Sequence[Array]) -> str:
    """Return the name of the task's training loss for this metric and labels like these."""
    return task.loss(metric, targets) if isinstance(task, ChoosesLoss) else plain_loss(targets)


def plain_loss(targets: Sequence[Array]) -> str:
    """Return "binary-cross-entropy" if each label is several zeros and ones, and otherwise "mse"."""
    are_label_sets = are_binary(targets) and all(target.size > 1 for target in targets)
    return "binary-cross-entropy" if are_label_sets else "mse"
