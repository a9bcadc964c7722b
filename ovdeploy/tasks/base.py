"""What every task does, and the registry of tasks. What only some tasks can do is in `abilities`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from ovdeploy import journal
from ovdeploy.errors import InputError
from ovdeploy.signature import Tensors, TensorSpec
from ovdeploy.tasks.heads import NAME_A_DECODER, looks_like_a_head
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.model_facts import ModelFacts
from ovdeploy.tasks.output_error import OutputError, explained_variance
from ovdeploy.tasks.prediction import Prediction
from ovdeploy.tasks.samples import Label, Objects, Values, are_binary
from ovdeploy.tasks.value_metrics import mean_error, pooled_r2

TASKS: dict[str, type[Task]] = {}


class Task:
    """What a model's outputs mean. This is the base of every task, and itself the task "other": plain numbers.

    Attributes:
        name: What `--task` and a manifest call it.
        needs: The outputs that it can read, in words.
        label_type: The type of the labels that it takes, which selects the readers of its data.
        metrics: For each metric's name, the function that makes it from the task.
        reads_in_windows: Whether an item past the model's limit runs in overlapping windows, and is not cut.
        takes_pairs: Whether each item is two texts.
        decodes_first_output: Whether `decode` reads no output but the first.
        manifest: What is known of the model.
    """

    name: ClassVar[str] = "other"
    needs: ClassVar[str] = ""
    label_type: ClassVar[type[Label]] = Values
    metrics: ClassVar[Mapping[str, Callable[[Any], Metric]]] = {
        "r2": lambda _: pooled_r2(),
        "mse": lambda _: mean_error("mse", 2),
        "mae": lambda _: mean_error("mae", 1),
    }
    reads_in_windows: ClassVar[bool] = False
    takes_pairs: ClassVar[bool] = False
    decodes_first_output: ClassVar[bool] = False

    def __init__(self, manifest: ModelFacts) -> None:
        self.manifest = manifest

    @staticmethod
    def of(manifest: ModelFacts) -> Task:
        """Return the task that a manifest names, for that model."""
        if manifest.task not in TASKS:
            raise InputError(f"The bundle's task, '{manifest.task}', is unknown. Upgrade ovdeploy, or register it.")
        return TASKS[manifest.task](manifest)

    @classmethod
    def accepts(cls, outputs: Sequence[TensorSpec]) -> bool:
        """Return whether the task can read a model with these outputs, so that `--task` may name it."""
        return True

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The names, shapes and types of the model's outputs."""
        return self.manifest.signature.outputs

    @property
    def class_count(self) -> int | None:
        """The number of classes that the outputs' shapes show, if they show one."""
        return None

    @property
    def answer_outputs(self) -> list[str]:
        """The names of the outputs that hold answers, such as class scores. Others are compared as plain numbers."""
        return []

    @property
    def decoded_outputs(self) -> list[str]:
        """The names of the outputs that `decode` reads. A Predictor gives it no others."""
        return [spec.name for spec in (self.outputs[:1] if self.decodes_first_output else self.outputs)]

    def decode(self, outputs: Tensors, context: Any, **options: Any) -> Prediction:
        """Turn one sample's outputs into what `predict` gives.

        Args:
            outputs: The model's outputs, with a batch axis of one.
            context: What the modality kept of the item, such as where the input lies in the original image.
            options: Those of `predict`, such as `top_k` and `threshold`. A task ignores the ones it has no use for.
        """
        is_detector = looks_like_a_head(self.manifest.signature)
        remedy = f"Export a detector with {NAME_A_DECODER}" if is_detector else "Name the task with --task"
        raise InputError(
            f"The outputs ({', '.join(map(str, self.outputs))}) are not class scores, boxes or a mask, so there are "
            f"no labels to give. {remedy}, or call the Predictor itself for the tensors."
        )

    def default_metric(self, targets: Sequence[Any]) -> str:
        """Return the name of the metric for labels like these, for a user who names none."""
        if isinstance(targets[0], Objects):
            return "map"
        if are_binary(targets):
            raise InputError(
                "The labels are several zeros and ones for each sample, and do not fit the outputs as a multi-label "
                "model's would. Name a metric with --metric file.py:function, or use --metric agreement."
            )
        return "r2"

    def agreement_metric(self) -> Metric:
        """Return the metric that needs no labels: how well a model keeps the float model's answers."""
        if not self.manifest.task_known:
            journal.assume(
                "the outputs are plain numbers, so each output and each column is judged against its own spread "
                "(if they are class scores, say so with --task)"
            )
        return explained_variance(self.outputs)

    def distance(self, reference: Sequence[Tensors], outputs: Sequence[Tensors]) -> float:
        """Return how far outputs are from the float model's on the same samples; 0 is equal. It guides the search."""
        errors = OutputError(self.outputs, self.answer_outputs).between(reference, outputs)
        return float(np.mean(list(errors.values())))


def register(task: type[Task]) -> None:
    """Make a task known by its name. Where several recognise a model or its labels, the last one registered wins."""
    TASKS[task.name] = task
