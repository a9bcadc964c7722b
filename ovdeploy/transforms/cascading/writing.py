"""The nodes that tell a text which is written unlike the fitting data: in another script, or in another case.

An exit's own features do not show that. To the first blocks of a tagger, names in lower case look like the most
ordinary of words.
"""

from __future__ import annotations

import itertools
import sys
from collections import Counter
from collections.abc import Iterable

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.folder import Bundle
from ovdeploy.modalities.abilities import Tokenizing
from ovdeploy.signature import Array
from ovdeploy.symbolic import Symbol, symbol
from ovdeploy.tasks.samples import Sample
from ovdeploy.transforms.coverage import script_of

_IDS = "input_ids"
_TEXTS = 2000
# A way of writing is usual if this share of the fitting texts have it.
_USUAL_SHARE = 0.02
# What a token reads as if it has only some of a letter's bytes. It counts as a script, and so does the unknown token.
_UNREADABLE = "\N{REPLACEMENT CHARACTER}"
# No vocabulary has a token for it, so it shows which is the unknown one.
_RARE_LETTER = "\N{OLD PERMIC LETTER AN}"

# A script, and whether its letters are capitals.
_Kind = tuple[str, bool]


def is_written_otherwise(graph: ov.Model, bundle: Bundle, usual: Iterable[Sample]) -> Symbol:
    """Return 1 for each text whose mix of kinds of letters is rare among the `usual` calls, and 0 for the others.

    `graph` is a form of the model in `bundle`, which takes texts.
    """
    kinds_of_token = _kinds_of_tokens(bundle)
    texts = (call.inputs[_IDS].ravel() for call in itertools.islice(usual, _TEXTS))
    counts = Counter(frozenset().union(*(kinds_of_token[token] for token in text)) for text in texts)
    common = [mix for mix, count in counts.items() if count >= _USUAL_SHARE * counts.total()]
    mixes = common or [counts.most_common(1)[0][0]]
    known = frozenset().union(*mixes)

    def marks(mix: frozenset[_Kind]) -> Array:
        """Return a 1 for each known kind of letter in the mix, and a last one if it has any other."""
        return np.array([*(kind in mix for kind in sorted(known)), not mix <= known], np.float32)

    # Tokens share a few rows of marks, so that the table of the whole vocabulary has one number for each.
    rows = {mix: number for number, mix in enumerate(dict.fromkeys(kinds_of_token))}
    names = [spec.name for spec in bundle.signature.inputs]
    row_of_token = symbol([rows[mix] for mix in kinds_of_token], np.int32).take(Symbol(graph.input(names.index(_IDS))))
    own = symbol(np.stack([marks(mix) for mix in rows])).take(row_of_token).max(1, keepdims=True)
    differences = (own - np.stack([marks(mix) for mix in mixes])).apply(ops.absolute).max(2)
    return differences.apply(ops.reduce_min, np.array([1]), False)


def _kinds_of_tokens(bundle: Bundle) -> list[frozenset[_Kind]]:
    """Return the kinds of letters in each token that the model takes. Markers and padding have none."""
    modality = bundle.manifest.modality
    assert isinstance(modality, Tokenizing)
    encoder = Encoder.of(bundle)
    pieces = modality.some_pieces(sys.maxsize, encoder)
    for unknown in encoder.resources.encode(_RARE_LETTER, add_special_tokens=False).ids[-1:]:
        pieces[unknown] = _UNREADABLE
    pieces += [""] * (max(bundle.signature.embedding_rows, default=0) - len(pieces))
    letters = ([one for one in piece if one.isalpha() or one == _UNREADABLE] for piece in pieces)
    return [frozenset((script_of(one), one.isupper()) for one in own) for own in letters]
