"""Makes more texts to fit to, so that pruning keeps words and lengths that the data lacks."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.folder import Bundle
from ovdeploy.modalities.abilities import Tokenizing
from ovdeploy.signature import Array, Tensors
from ovdeploy.tasks.samples import Sample

_IDS = "input_ids"
# Each copy has between these shares of its tokens replaced.
_LEAST_REPLACED = 0.1
_MOST_REPLACED = 0.6
# Half of the copies' tokens are in texts that were lengthened, to at most so many.
_LONGEST = 256


def has_texts(bundle: Bundle) -> bool:
    """Return whether a model takes tokens that `varied_texts` can replace."""
    names = [spec.name for spec in bundle.signature.inputs]
    return isinstance(bundle.manifest.modality, Tokenizing) and _IDS in names


def varied_texts(calls: Sequence[Sample], bundle: Bundle) -> Iterator[Sample]:
    """Yield copies of the calls without end, each with some tokens drawn anew. Separators and padding stay.

    Some are lengthened with the words of other calls, since short texts do not show which heads a long one needs.
    """
    modality = bundle.manifest.modality
    assert isinstance(modality, Tokenizing)
    vocabulary = modality.some_pieces(sys.maxsize, Encoder.of(bundle))
    ordinary = np.flatnonzero([bool(piece) for piece in vocabulary])
    words = np.concatenate([call.inputs[_IDS].ravel() for call in calls])
    words = words[np.isin(words, ordinary)]
    has_free_length = all(len(spec.shape) == 2 and spec.shape[1] is None for spec in bundle.signature.inputs)
    longest = min(modality.max_length, _LONGEST) if has_free_length else 0
    random = np.random.default_rng(0)
    tokens = 0
    in_long_texts = 0
    for call in itertools.cycle(calls):
        inputs = call.inputs
        places = np.flatnonzero(np.isin(inputs[_IDS], ordinary))
        room = longest - inputs[_IDS].size
        if room > 0 and len(places) and 2 * in_long_texts < tokens:
            more = words.take(random.integers(len(words)) + np.arange(random.integers(room) + 1), mode="wrap")
            inputs = _with_words_after(inputs, places[-1], more)
            in_long_texts += inputs[_IDS].size
        ids = inputs[_IDS]
        tokens += ids.size
        is_drawn = random.random(ids.shape) < random.uniform(_LEAST_REPLACED, _MOST_REPLACED)
        others = random.choice(ordinary, ids.shape).astype(ids.dtype)
        yield Sample({**inputs, _IDS: np.where(is_drawn & np.isin(ids, ordinary), others, ids)})


def _with_words_after(inputs: Tensors, place: int, words: Array) -> Tensors:
    """Return a text's tensors with more tokens after the one at `place`, whose mask and type they share."""
    return {
        name: np.insert(row, [place + 1] * len(words), words if name == _IDS else row[0, place], axis=1)
        for name, row in inputs.items()
    }
