"""Says how a model's scores become its answers, which is what an early exit has to get right."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ovdeploy.signature import Array
from ovdeploy.tasks.model_facts import ModelFacts, class_title


@dataclass(frozen=True)
class Decisions:
    """How the scores along the last axis of a model's first output decide its answers.

    Attributes:
        names: The answer that each score stands for. Several may stand for one, as the tags of one type of entity do.
        is_yes_or_no: Whether each score is a decision of its own. Otherwise the highest one is the answer.
        is_for_each_token: Whether each token has scores, and not each item.
        reads_token: Says from a token's text in the vocabulary whether its scores are read.
    """

    names: tuple[str, ...]
    is_yes_or_no: bool = False
    is_for_each_token: bool = False
    reads_token: Callable[[str], bool] = lambda _: True

    @classmethod
    def of_classes(cls, manifest: ModelFacts, count: int, *, is_yes_or_no: bool) -> Decisions:
        """Return the decisions of a model that scores each item for `count` classes."""
        return cls(tuple(class_title(manifest, index) for index in range(count)), is_yes_or_no)

    def count_answers(self, logits: Array) -> dict[str, int]:
        """Return how often each answer is given, by rows of logits. A lone yes or no has two answers."""
        if self.is_yes_or_no:
            counts = np.count_nonzero(logits > 0, axis=0).tolist()
            if len(self.names) > len(counts):
                counts = [len(logits) - counts[0], counts[0]]
        else:
            counts = np.bincount(logits.argmax(1), minlength=len(self.names)).tolist()
        totals = Counter[str]()
        for name, count in zip(self.names, counts, strict=True):
            totals[name] += count
        return dict(totals)
