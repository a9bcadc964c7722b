"""Error messages, shared by the tasks, for a float model that scores so badly that its data must be misread."""

from __future__ import annotations

import numpy as np

from ovdeploy.errors import InputError, first_few
from ovdeploy.signature import Array
from ovdeploy.tasks.model_facts import ModelFacts, class_name

# Fewer samples cannot tell a model from a guess.
LEAST_FOR_BASELINE = 20
_LIKELY_CAUSES = (
    "Likely causes: the label order differs from the model's (export with --labels), the preprocessing is not that "
    "of training (--mean, --std, --resize), or the channel order is wrong (--channel-order BGR)."
)


def no_better_than_guessing(score: str, count: int, guess: str) -> str:
    """Return the message for a model whose `score` on `count` samples is no better than the `guess`'s."""
    return f"The model scores {score} on {count:,} samples, and guessing would score {guess}. {_LIKELY_CAUSES}"


def refuse_swapped_columns(model: ModelFacts, columns: Array, fits: Array) -> None:
    """Raise InputError if an output fits another output's column of labels.

    `columns` are the outputs that miss their own labels, and `fits[i, j]` says whether the i-th fits those of the j-th.
    """
    pairs = [
        f"output {class_name(model, said)!r} fits the labels of {class_name(model, meant)!r}"
        for said, meant in columns[np.argwhere(fits)].tolist()
    ]
    if pairs:
        raise InputError(
            f"The labels are in another order than the model's outputs: {first_few(pairs, 3)}. Reorder the data's "
            "columns, or export the model with --labels in the order that it was trained with."
        )
