"""Finds out whether a text model's answers stay the same when a batch is padded. Not every model masks its padding."""

from __future__ import annotations

import dataclasses

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.errors import InputError
from ovdeploy.evaluation.parity import TOLERANCES, compare_outputs
from ovdeploy.exporting.probing import Run, attempt
from ovdeploy.modalities.abilities import Tokenizing
from ovdeploy.parity import Parity
from ovdeploy.runtime.sequences import padded, unpadded
from ovdeploy.signature import Signature

_TEXTS = ("Yes.", "The night train to the coast left nine minutes late, and so we missed the first ferry of the day.")


def with_padding(signature: Signature, run: Run, encoder: Encoder) -> Signature:
    """Return the signature with the value to pad each input with, if padding does not change a text model's outputs.

    To find out, the model is run on a short text alone, and again padded in a batch with a longer one. Otherwise the
    signature is returned unchanged, and only texts of one length will share a batch.
    """
    text = encoder.manifest.preprocessing
    if not isinstance(text, Tokenizing) or not signature.batched or signature.inputs[0].shape != (None, None):
        return signature
    trial = dataclasses.replace(signature, padding=tuple(text.fill_for(spec.name) for spec in signature.inputs))
    try:
        # A pair beside a single text, since a model such as BART needs as many separators in each row.
        short = (_TEXTS[0], _TEXTS[0]) if encoder.manifest.takes_pairs else _TEXTS[0]
        calls = [encoder(short).inputs, encoder(_TEXTS).inputs]
    except InputError:
        return signature
    with journal.quiet():
        alone = attempt(run, calls[0])
        together = attempt(run, padded(calls, trial))
    if alone is None or together is None or alone.keys() != {spec.name for spec in signature.outputs}:
        return signature
    difference = compare_outputs(alone, unpadded(together, calls, trial)[0], "", TOLERANCES["fp32"])
    return trial if Parity.of([difference]).passed else signature
