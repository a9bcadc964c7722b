"""Puts a new bundle's guessed preprocessing to the test, where the data that came with the export has labels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.folder import Bundle
from ovdeploy.data.options import DataOptions
from ovdeploy.data.sources import open_data
from ovdeploy.errors import InputError, gist
from ovdeploy.evaluation.preprocessing_check import MOST_SAMPLES, WrongPreprocessing, require_right_preprocessing
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine


def check_against_labels(bundle: Bundle, data: Any, options: DataOptions) -> None:
    """Raise InputError if the data's labels clearly favour another preprocessing than the bundle's guess."""
    # A generator has given its samples to the export's own check.
    if isinstance(data, Iterator):
        return
    try:
        with contextlib.ExitStack() as scope:
            with journal.muted():
                samples = open_data(data, Encoder.of(bundle), options).stored(scope, MOST_SAMPLES)
            if samples[0].target is not None:
                engine = Engine(bundle.read_model(), bundle.signature, Settings("CPU", "throughput"))
                require_right_preprocessing(bundle, samples, engine)
    except WrongPreprocessing:
        raise
    # Labels that do not match are for the verbs that score to report; an export does not need them.
    except InputError as error:
        journal.note(f"The guessed preprocessing is not checked, since the data cannot be scored: {gist(error)}")
