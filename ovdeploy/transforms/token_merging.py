"""The transform that merges a vision transformer's similar tokens. `merged_graph.py` builds the graph that does so."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import openvino as ov

from ovdeploy import journal
from ovdeploy.errors import InputError
from ovdeploy.graph.tokens import has_attention_blocks
from ovdeploy.settings.fields import setting
from ovdeploy.transforms.base import Context, Rewrite
from ovdeploy.transforms.merged_graph import MERGING, mergeable, with_merged_tokens
from ovdeploy.transforms.model import Model

# The levels, as the shares of the patches that all the blocks together merge.
_MERGED_SHARES = (0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1.0, 1.25)


@dataclass(frozen=True)
class TokenMerging(Rewrite):
    """Averages the most similar tokens after each block's attention, so that later blocks have fewer to work on."""

    name = "token-merging"
    plural = "merged tokens"
    # Rounding would change which tokens are merged.
    float_patterns = (f"{MERGING}/*",)

    merged_tokens: int = setting(0, "The number of tokens to merge in each block.", searchable=True)

    @classmethod
    def applies_to(cls, model: Model, context: Context) -> str | None:
        """Return None if the model is one graph with attention blocks, or else why tokens cannot be merged."""
        if len(model.graphs) > 1:
            return "it has several graphs"
        return None if has_attention_blocks(model.graph) else "it is not a vision transformer"

    @classmethod
    def levels(cls, model: Model, context: Context) -> Iterator[Self]:
        """Yield the transform with rising numbers of merged tokens per block.

        Yield nothing unless the model is a vision transformer with a fixed image size and no per-token outputs.
        """
        if model.manifest.modality.size is None:
            return
        try:
            transformer = mergeable(model.graph)
        except InputError as error:
            journal.note(f"Skipping token merging: {error}")
            return
        patches_per_block = (transformer.count - transformer.special) / len(transformer.blocks)
        for count in sorted({max(round(patches_per_block * share), 1) for share in _MERGED_SHARES}):
            yield cls(count)

    @property
    def title(self) -> str:
        """The count in words, such as "8 tokens merged per block"."""
        tokens = "1 token" if self.merged_tokens == 1 else f"{self.merged_tokens} tokens"
        return f"{tokens} merged per block"

    def rewrite(self, graph: ov.Model, model: Model, context: Context) -> ov.Model:
        """Return the graph with the nodes that merge tokens in each block."""
        return with_merged_tokens(graph, self.merged_tokens)
