"""Finds the samples of rare classes, which a few samples that are drawn at random may lack."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ovdeploy.evaluation.scoring import Scores

# A class is rare if another has this many times its samples.
_RARE = 10


def of_rare_classes(indices: Sequence[int], baseline: Scores) -> list[int]:
    """Return those of `indices` whose samples are of rare classes: one of each class, then a second, and so on.

    `baseline` has the float model's scores on those samples, whose checks tell the classes.
    """
    found = list[tuple[int, int, int]]()
    for check, records in zip(baseline.metric.checks, baseline.of_checks(indices), strict=False):
        if check.is_of_classes:
            parts = check.parts(records)
            classes = parts.part[parts.numerator > 0]
            rows = parts.sample[parts.numerator > 0]
            counts = np.bincount(classes, minlength=1)
            for rare in np.flatnonzero((counts > 0) & (counts * _RARE <= counts.max())):
                found += [(turn, counts[rare], indices[row]) for turn, row in enumerate(rows[classes == rare])]
    return list(dict.fromkeys(index for _, _, index in sorted(found)))
