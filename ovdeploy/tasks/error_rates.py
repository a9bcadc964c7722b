"""Word and character error rates, for the tasks that write down a text."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ovdeploy.signature import Tensors
from ovdeploy.tasks.metrics import Check, Metric
from ovdeploy.tasks.samples import Sample, Transcript

# One sample's edit distance, and the length of its true text.
Edits = tuple[int, int]
# Gives one sample's true text and the model's, each spelled as they are to be compared.
Texts = Callable[[Tensors, Sample], tuple[str, str]]
# Splits a text into the words or characters that are counted: `str.split` or `list`.
Units = Callable[[str], Sequence[Hashable]]

_HOPELESS_CER = 0.75


def edit_distance(wanted: Sequence[Hashable], given: Sequence[Hashable]) -> int:
    """Return the fewest insertions, deletions and substitutions that turn one sequence into the other."""
    codes: dict[Hashable, int] = {}
    others = np.array([codes.setdefault(unit, len(codes)) for unit in given], np.int64)
    row = steps = np.arange(len(given) + 1)
    for unit in wanted:
        row = np.concatenate([row[:1] + 1, np.minimum(row[1:] + 1, row[:-1] + (others != codes.get(unit, -1)))])
        # Insertions, which each cost one more than the cell to their left.
        row = np.minimum.accumulate(row - steps) + steps
    return int(row[-1])


def count_edits(texts: Texts, units: Units, outputs: Tensors, sample: Sample) -> Edits:
    """Return the edit distance between a sample's true text and the model's, and the length of the true one."""
    wanted, given = (units(text) for text in texts(outputs, sample))
    return edit_distance(wanted, given), len(wanted)


def pooled_rate(records: Sequence[Edits]) -> float:
    """Return all samples' edits over the total length of their true texts, as jiwer has it."""
    return sum(edits for edits, _ in records) / max(sum(length for _, length in records), 1)


def error_rate(name: str, texts: Texts, units: Units) -> Metric:
    """Return the metric that is the word or the character error rate."""
    return Metric(
        name, lambda outputs, sample: count_edits(texts, units, outputs, sample), pooled_rate, higher_is_better=False
    )


def text_agreement(texts: Texts, written: Callable[[Tensors, Sample], str]) -> Metric:
    """Return the metric that is one less the character error rate against the float model's `written` text."""
    return Metric(
        "agreement",
        lambda outputs, sample: count_edits(texts, list, outputs, sample),
        lambda records: 1 - pooled_rate(records),
        imitate=lambda outputs, sample: Transcript(written(outputs, sample)),
    )


def guessing_check(texts: Texts, likely_causes: str) -> Check:
    """Return the check that fails if the float model gets so many characters wrong that the texts cannot be its own."""

    def problem(records: Sequence[Edits]) -> str | None:
        rate = pooled_rate(records)
        if rate < _HOPELESS_CER:
            return None
        return (
            f"The model gets {rate:.0%} of the characters wrong on {len(records):,} samples, as if it guessed. Likely "
            f"causes: {likely_causes}."
        )

    return Check.of_baseline(lambda outputs, sample, _: count_edits(texts, list, outputs, sample), problem)
