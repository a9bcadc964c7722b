"""`--samples`: the same part of the data for every verb that takes it."""

from __future__ import annotations

import contextlib
import numbers

from ovdeploy.data.dataset import Dataset, Indexed
from ovdeploy.errors import InputError


def some_of(dataset: Dataset, samples: int | None, scope: contextlib.ExitStack) -> Indexed:
    """A fixed random choice, or the first of a loader; all of them for None."""
    if samples is not None and (not isinstance(samples, numbers.Integral) or samples < 1):
        raise InputError(f"--samples takes a count of 1 or more, such as 500; got {samples!r}.")
    return dataset.stored(scope, samples)
