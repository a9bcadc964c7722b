"""Tells whether a float classifier's own score can be trusted, or shows guessing or labels in another order."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ovdeploy import journal
from ovdeploy.errors import InputError, first_few
from ovdeploy.signature import Array
from ovdeploy.tasks.baselines import LEAST_FOR_BASELINE, no_better_than_guessing
from ovdeploy.tasks.class_metrics import class_tallies
from ovdeploy.tasks.model_facts import ModelFacts, class_name

# The classes are far from balanced if the commonest has so many times the samples of the rarest.
_FAR_FROM_BALANCED = 10
# Another order of the classes is plainly right if it scores this much more.
_PLAIN_GAIN = 0.15


def baseline_problem(
    model: ModelFacts, metric_name: str, records: Sequence[tuple[int, int]], *, is_built_in: bool
) -> str | None:
    """Return a message if the float classifier is no better than guessing, or if all labels are one class; else None.

    Raise InputError if it would plainly score better with its classes in another order. For top1 and top5, also tell
    the user if the classes are far from balanced.

    Args:
        model: What is known of the classifier.
        metric_name: The metric that it is judged by.
        records: Each sample's true class and predicted class.
        is_built_in: False for the user's own metric, such as an AUC. Only the order of the classes is then checked.
    """
    truth, predicted = np.array(records).T
    samples = len(truth)
    count = max(model.class_count or 2, truth.max() + 1, predicted.max() + 1)
    hits, wanted, given = class_tallies(truth, predicted, count)
    accuracy = hits.sum() / samples
    if metric_name in ("top1", "top5"):
        _tell_of_imbalance(model, metric_name, wanted)
    if accuracy < 1 - _PLAIN_GAIN and (other := other_order(model, truth, predicted, count)):
        raise InputError(
            f"The model scores {accuracy:.1%} top1 on {samples:,} samples, where guessing would score "
            f"{1 / count:.1%}. {other}"
        )
    if not is_built_in:
        return None
    # A model that gives the commonest class to everything guesses too, if enough samples of the others show it.
    has_minority = samples - wanted.max() >= LEAST_FOR_BASELINE
    chance = float(wanted @ given) / samples**2 if has_minority else 1 / count
    luck = 2 * math.sqrt(chance * (1 - chance) / samples)
    margin = max(min(luck, 0.2 * (1 - chance)), min(chance, 0.03 * (1 - chance)), 1 / samples)
    if accuracy <= chance + margin and not _finds_its_classes(hits, wanted, given):
        return no_better_than_guessing(f"{accuracy:.1%} top1", samples, f"{chance:.1%}")
    if np.count_nonzero(wanted) == 1:
        return (
            f"All {samples:,} labels are {class_name(model, int(truth[0]))!r}, so a model that always answers "
            "that scores in full. Add samples of the other classes."
        )
    if np.count_nonzero(given) == 1 and metric_name != "top5":
        return no_better_than_guessing(f"{accuracy:.1%} top1", samples, "as much")
    return None


def _tell_of_imbalance(model: ModelFacts, metric_name: str, wanted: Array) -> None:
    """Print a note that suggests balanced-accuracy or f1, if one class has far fewer samples than another.

    `wanted` holds each class's number of samples.
    """
    samples = wanted.sum()
    rarest = int(np.where(wanted > 0, wanted, samples + 1).argmin())
    if wanted.max() >= max(_FAR_FROM_BALANCED * wanted[rarest], 50):
        journal.assume(
            f"{metric_name} is the metric wanted, although class {class_name(model, rarest)!r} is only "
            f"{wanted[rarest] / samples:.1%} of the samples (--metric balanced-accuracy or f1 weighs each "
            "class alike)"
        )


def other_order(model: ModelFacts, truth: Array, predicted: Array, count: int) -> str | None:
    """Return a message if renumbering the predicted classes would make the model far more accurate, and otherwise None.

    That shows that the data numbers its `count` classes in another order than the model. The message says how to fix
    it.
    """
    from scipy.optimize import linear_sum_assignment

    def is_plain(renamed: Array) -> bool:
        gain = np.mean(renamed == truth) - np.mean(predicted == truth)
        return bool(np.mean(renamed == truth) > 0.5 and gain >= max(_PLAIN_GAIN, 8 / len(truth)))

    def order_from(rows: Array) -> Array:
        classes, codes = np.unique([predicted[rows], truth[rows]], return_inverse=True)
        table = np.eye(len(classes)) / 2
        np.add.at(table, tuple(codes.reshape(2, -1)), 1)
        order = np.arange(count)
        order[classes] = classes[linear_sum_assignment(table, maximize=True)[1]]
        return order

    as_text = np.array(sorted(range(count), key=str))
    if is_plain(as_text[predicted]):
        return (
            f"It scores {np.mean(as_text[predicted] == truth):.1%} if its label order is the numbers sorted as "
            f"text ({first_few(as_text, 4)}), as torchvision's ImageFolder sorts its folders. Export it with "
            "--labels and a file that lists the numbers in that order, one on each line."
        )
    # Each half is renamed by the order that fits the other, since some order fits any samples a little.
    is_odd = np.arange(len(truth)) % 2 == 1
    renamed = np.where(is_odd, order_from(~is_odd)[predicted], order_from(is_odd)[predicted])
    if not is_plain(renamed):
        return None
    is_moved = renamed != predicted
    moved = Counter(zip(predicted[is_moved].tolist(), renamed[is_moved].tolist(), strict=True))
    pairs = (
        f"{class_name(model, said)!r} for {class_name(model, meant)!r}" for (said, meant), _ in moved.most_common()
    )
    return (
        f"It scores {np.mean(renamed == truth):.1%} under another label order: it answers {first_few(pairs, 3)}. "
        "Export it with --labels in the order that it was trained with, or renumber the data's labels."
    )


def _finds_its_classes(hits: Array, wanted: Array, given: Array) -> bool:
    """Return whether the model's mean recall over the classes is far above chance, even if its accuracy is not.

    The arrays count, for each class, the right answers, the true samples and the predictions.
    """
    hits, chance, wanted = (side[wanted > 0] for side in (hits, given / given.sum(), wanted))
    luck = 3 * math.sqrt((chance * (1 - chance) / wanted).sum())
    return bool((hits / wanted - chance).sum() > max(luck, _PLAIN_GAIN * len(wanted)))
