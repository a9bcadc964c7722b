"""What the protocols for reranking share: documents, best first, with scores from 0 to 1."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.modalities.abilities import Tokenizing
from ovdeploy.modalities.base import Encoded
from ovdeploy.serving.cutting import Cutting
from ovdeploy.serving.models import ServedModel
from ovdeploy.signature import Tensors
from ovdeploy.tasks.abilities import Ranks
from ovdeploy.tasks.array_ops import NUMPY
from ovdeploy.tasks.scores import label_probabilities


@dataclass(frozen=True)
class Ranked:
    index: int
    score: float
    tokens: int
    truncated: int


def ranks(model: ServedModel) -> bool:
    return isinstance(model.task, Ranks)


async def ranked(
    model: ServedModel, query: str, texts: Sequence[str], *, cutting: Cutting, raw_scores: bool
) -> list[Ranked]:
    """Return each text's score, best first. With `raw_scores` it is the model's own, and otherwise a probability."""
    if not isinstance(model.encoder.manifest.preprocessing, Tokenizing):
        raise InputError(f"'{model.name}' takes no text, so it cannot rerank.")
    # A search that found nothing has nothing to order.
    if not texts:
        return []

    def finish(encoded: Encoded, outputs: Tensors) -> tuple[float, int, int]:
        return float(model.ranker.relevance(outputs)[0]), model.tokens_in(encoded), encoded.truncated

    with model.admitted():
        pairs = await model.items_from([[query, text] for text in texts])
        found = await model.each(pairs, finish, check=cutting.check, **cutting.options)
    own = np.array([score for score, *_ in found])
    are_final = raw_scores or model.encoder.manifest.probabilities
    scores = label_probabilities(NUMPY, own, are_probabilities=are_final)
    # By the model's own scores, since large ones all become 1.
    order = np.argsort(-own, kind="stable").tolist()
    return [Ranked(index, float(scores[index]), *found[index][1:]) for index in order]
