"""Reads the scores of classes, labels and pairs of texts. `predict` and a package's graph both run this code."""

from __future__ import annotations

from ovdeploy.tasks.array_ops import ArrayOps, Operand


def class_scores(xp: ArrayOps, scores: Operand, *, are_probabilities: bool) -> Operand:
    """Return a score for each class along the last axis. A single score is that of class 1 against class 0."""
    if xp.fixed_size(scores, -1) != 1:
        return scores
    # Unlike a product with zero, a clip also makes zero of an infinite logit.
    of_class_zero = 1 - scores if are_probabilities else scores.clip(0, 0)
    return xp.concatenate([of_class_zero, scores], -1)


def class_probabilities(xp: ArrayOps, scores: Operand, *, are_probabilities: bool) -> Operand:
    """Return the probabilities of classes that exclude each other, from `class_scores`."""
    return scores if are_probabilities else xp.softmax(scores)


def label_probabilities(xp: ArrayOps, scores: Operand, *, are_probabilities: bool) -> Operand:
    """Return the probabilities of labels that each apply or not by themselves."""
    return xp.real(scores) if are_probabilities else xp.sigmoid(xp.real(scores))


def relevance_scores(xp: ArrayOps, rows: Operand, *, are_probabilities: bool) -> Operand:
    """Return a column with each pair's relevance, from one score or two classes: irrelevant and relevant."""
    if xp.fixed_size(rows, 1) != 2:
        return rows
    return rows[:, 1:] if are_probabilities else rows[:, 1:] - rows[:, :1]


def is_foreground(scores: Operand, *, are_probabilities: bool) -> Operand:
    """Return which pixels belong to class 1, for a segmentation model with a single score for each pixel."""
    return scores > (0.5 if are_probabilities else 0)
