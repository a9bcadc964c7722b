"""What the protocols for embeddings share: prompts, cutting long texts, and vectors of length one."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.modalities.abilities import Tokenizing
from ovdeploy.modalities.base import Encoded
from ovdeploy.serving.body import Body
from ovdeploy.serving.cutting import Cutting
from ovdeploy.serving.models import ServedModel
from ovdeploy.serving.towers import tower_for
from ovdeploy.signature import Array, Tensors
from ovdeploy.tasks.abilities import Embeds
from ovdeploy.tasks.answers import embedder_of

_DOCUMENT = ("document", "passage", "corpus", "search_document")
_QUERY = ("query", "search_query")
# For each `input_type` of Cohere, Voyage and NVIDIA, what models call its prompt.
_PROMPT_NAMES = {
    **dict.fromkeys(("search_query", "query"), _QUERY),
    **dict.fromkeys(("search_document", "document", "passage"), _DOCUMENT),
    "classification": ("classification", "Classification"),
    "clustering": ("clustering", "Clustering"),
    "image": (),
}


@dataclass(frozen=True)
class Embedded:
    vector: Array
    tokens: int
    truncated: int

    def written_as(self, form: str | None) -> str | Array:
        """Return the vector as it stands in JSON: its bytes in base64 if `form` is "base64", or else its numbers."""
        return base64.b64encode(self.vector.tobytes()).decode() if form == "base64" else self.vector


def embeds(model: ServedModel) -> bool:
    return isinstance(model.task, Embeds)


def prompt_for(model: ServedModel, input_type: str | None) -> str | None:
    """Return the name of the model's prompt for a kind of input, or None if it treats that kind as any other."""
    if input_type is None:
        return None
    if input_type not in _PROMPT_NAMES:
        raise InputError(f"'input_type' is '{input_type}', and must be one of {', '.join(_PROMPT_NAMES)}.")
    prompts = getattr(model.encoder.modality, "prompts", None) or {}
    names = [name for name in _PROMPT_NAMES[input_type] if name in prompts]
    return max(names, key=lambda name: bool(prompts[name]), default=None)


async def embedded(
    model: ServedModel,
    body: Body,
    values: Sequence[Any],
    *,
    cutting: Cutting,
    prompt: str | None,
    dimensions: int | None,
    normalize: bool | None = None,
) -> list[Embedded]:
    """Return the vector of each text or image.

    By default it has length one, as the protocols promise, unless its length counts in the model's own similarity.
    """
    model = await tower_for(model, values)
    modality = model.encoder.modality
    embedder = embedder_of(model.task)
    size = embedder.embedding_size()
    if dimensions not in (None, size):
        raise InputError(f"'{model.name}' gives {size} dimensions, not {dimensions}. Do not ask for a number of them.")
    if prompt is not None:
        modality.prompt_named(prompt)
    if isinstance(modality, Tokenizing) and values and _is_token_ids(values[0]):
        raise InputError(
            "Token ids are refused, since they may come from another tokenizer. Send the texts: in LangChain, with "
            "OpenAIEmbeddings(check_embedding_ctx_length=False)."
        )
    is_scaled = embedder.compares_by_cosine if normalize is None else normalize

    def finish(encoded: Encoded, outputs: Tensors) -> Embedded:
        vector = embedder.embedding(outputs)
        if is_scaled:
            vector /= np.linalg.norm(vector) or 1
        return Embedded(vector, model.tokens_in(encoded), encoded.truncated)

    with model.admitted():
        items = await model.items_from(values, body.lane)
        return await model.each(items, finish, check=cutting.check, prompt=prompt, **cutting.options)


def _is_token_ids(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list) and value else value, int)
