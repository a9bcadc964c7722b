"""What the runtime asks about a task's answers: whether they are vectors, relevance scores, pixels or exits."""

from __future__ import annotations

from dataclasses import dataclass

from ovdeploy.errors import InputError
from ovdeploy.signature import Array, Tensors, TensorSpec
from ovdeploy.tasks.abilities import Embeds, HasExits, ListsObjects, MakesImages, MakesMasks, Ranks
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.outputs import first_output


def embedder_of(task: Task) -> Embeds:
    """Return the task as one that embeds, or raise InputError if it gives no embeddings."""
    if not isinstance(task, Embeds):
        raise InputError(
            f"The model gives no embeddings: its task is '{task.name}'. If it is an encoder, export it with --task "
            "embedding."
        )
    return task


def ranker_of(task: Task) -> Ranks:
    """Return an object whose `relevance` method reads relevance scores from the model's outputs.

    That is the task itself if it ranks. Otherwise the first output is read as one score for each pair of texts.
    """
    return task if isinstance(task, Ranks) else _PlainScore(task.outputs[0])


def gives_pixels(task: Task) -> bool:
    """Return whether the task's answer is a mask or an image."""
    return isinstance(task, MakesMasks | MakesImages)


def answers_in_pixels(task: Task) -> bool:
    """Return whether the task's answers are boxes, masks or images, which can be drawn and take a while to decode."""
    return isinstance(task, ListsObjects) or gives_pixels(task)


def exit_outputs(task: Task) -> list[str]:
    """Return the names of the outputs that could each be the answer, as in an early-exit network. Most have none."""
    return task.exit_outputs() if isinstance(task, HasExits) else []


@dataclass(frozen=True)
class _PlainScore:
    """Reads a first output of one number for each pair of texts as its relevance."""

    output: TensorSpec

    def relevance(self, outputs: Tensors) -> Array:
        scores = first_output(outputs)
        if scores.shape[1:] not in ((), (1,)):
            raise InputError(
                f"rerank needs one score for each pair of texts, and the model gives {self.output}. If its two "
                "classes mean irrelevant and relevant, export it with --task reranking."
            )
        return scores.reshape(-1)
