"""Makes more texts to fit to, with words from the whole vocabulary, so that pruning keeps more than the data's."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.folder import Bundle
from ovdeploy.modalities.abilities import Tokenizing
from ovdeploy.tasks.samples import Sample

_IDS = "input_ids"
# Each copy has between these shares of its tokens replaced.
_LEAST_REPLACED = 0.1
_MOST_REPLACED = 0.6


def has_texts(bundle: Bundle) -> bool:
    """Return whether a model takes tokens that `varied_texts` can replace."""
    names = [spec.name for spec in bundle.signature.inputs]
    return isinstance(bundle.manifest.modality, Tokenizing) and _IDS in names


def varied_texts(calls: Sequence[Sample], bundle: Bundle) -> Iterator[Sample]:
    """Yield copies of the calls without end, each with some tokens drawn anew. Separators and padding stay."""
    modality = bundle.manifest.modality
    assert isinstance(modality, Tokenizing)
    vocabulary = modality.some_pieces(sys.maxsize, Encoder.of(bundle))
    ordinary = np.flatnonzero([bool(piece) for piece in vocabulary])
    random = np.random.default_rng(0)
    for call in itertools.cycle(calls):
        ids = call.inputs[_IDS]
        is_drawn = random.random(ids.shape) < random.uniform(_LEAST_REPLACED, _MOST_REPLACED)
        others = random.choice(ordinary, ids.shape).astype(ids.dtype)
        yield Sample({**call.inputs, _IDS: np.where(is_drawn & np.isin(ids, ordinary), others, ids)})
