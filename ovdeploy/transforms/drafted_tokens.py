"""The transform that spares Whisper most of the work of its output layer, and changes none of its tokens."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovdeploy.bundle.manifest import GraphSpec
from ovdeploy.errors import InputError
from ovdeploy.graph.names import renumber_new_nodes
from ovdeploy.graph.nodes import constant_values
from ovdeploy.runtime.token_decoders import HIDDEN, LOGITS
from ovdeploy.runtime.transcribing import DECODER, DRAFT, OUTPUT
from ovdeploy.settings.checks import at_least
from ovdeploy.settings.fields import setting
from ovdeploy.signature import Array, Signature
from ovdeploy.transforms.base import Context
from ovdeploy.transforms.model import Model
from ovdeploy.transforms.self_checking import SelfChecking

# A byte-pair vocabulary lists its tokens from common to rare, and this share of it writes nearly all of English.
_COMMON_SHARE = 0.25


@dataclass(frozen=True)
class DraftedTokens(SelfChecking):
    """Guesses tokens with an output layer of the common ones, and lets the whole layer check several guesses at once.

    The whole layer has the last word on every token, so rare words and other languages cost time, and no accuracy.
    """

    name = "drafted-tokens"
    plural = "drafted tokens"

    draft_tokens: int = setting(
        0, "The number of common tokens from which Whisper guesses the next.", check=at_least(0), searchable=True
    )

    @classmethod
    def applies_to(cls, model: Model, context: Context) -> str | None:
        """Return None for a Whisper model whose decoder ends in its output layer, or else why not."""
        rules = model.manifest.transcription
        if rules is None:
            return "it is no Whisper model"
        return "its tokens are drafted already" if rules.draft_tokens else None

    @classmethod
    def levels(cls, model: Model, context: Context) -> Iterator[Self]:
        """Yield the transform for the commonest quarter of the vocabulary."""
        assert model.manifest.transcription is not None
        yield cls(round(_COMMON_SHARE * model.manifest.transcription.end))

    @property
    def title(self) -> str:
        """The words "drafted tokens"."""
        return self.plural

    def apply(self, model: Model, context: Context) -> Model:
        """Return the model with its output layer and the draft's as two more graphs."""
        manifest = model.manifest
        rules = manifest.transcription
        assert rules is not None
        if self.draft_tokens >= rules.end:
            raise InputError(f"its vocabulary has only {rules.end:,} tokens")
        whole = model.graphs[DECODER].clone()
        layer = whole.get_results()[0].input_value(0).get_node()
        name = layer.get_friendly_name()
        weights = constant_values(layer.input_value(1).get_node())
        layer.input_value(0).set_names({HIDDEN})
        graphs = {
            DECODER: ov.Model([layer.input_value(0)], whole.get_parameters(), "model").clone(),
            OUTPUT: _output_layer(weights, name, length=-1),
            DRAFT: _output_layer(np.concatenate([weights[: self.draft_tokens], weights[rules.end :]]), name, length=1),
        }
        signatures = manifest.signatures | {own: Signature.of(graph).unbatched() for own, graph in graphs.items()}
        signatures[DECODER] = dataclasses.replace(signatures[DECODER], stepped=manifest.signatures[DECODER].stepped)
        module = manifest.modules.get(manifest.node_prefix(DECODER) + name, name)
        manifest = dataclasses.replace(
            manifest,
            graphs=tuple(GraphSpec(own, signature) for own, signature in signatures.items()),
            modules={**manifest.modules, **{manifest.node_prefix(own) + name: module for own in (OUTPUT, DRAFT)}},
            transcription=dataclasses.replace(rules, draft_tokens=self.draft_tokens),
        )
        return dataclasses.replace(model, manifest=manifest, graphs={**model.graphs, **graphs})


def _output_layer(weights: Array, name: str, length: int) -> ov.Model:
    """Return a graph of one linear layer, which scores `length` tokens at once, or any number for -1."""
    hidden = ops.parameter([1, length, weights.shape[1]], np.float32, name=HIDDEN)
    hidden.output(0).set_names({HIDDEN})
    logits = ops.matmul(hidden, weights, False, True, name=name)
    logits.output(0).set_names({LOGITS})
    graph = ov.Model([logits], [hidden], "model")
    renumber_new_nodes(graph)
    return graph
