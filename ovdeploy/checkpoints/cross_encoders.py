"""Follows the activation that sentence-transformers applies to a cross-encoder's logits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from ovdeploy.checkpoints.sentence_head import activation_named

# The argument under which a checkpoint keeps the activation's name.
ACTIVATION = "score_activation"
_OLDEST_KEY = "sbert_ce_default_activation_function"
_OLDER_KEY = "sentence_transformers"


def is_marked(config: Any) -> bool:
    """Return whether a transformers config has the mark that older releases left in a cross-encoder's."""
    return hasattr(config, _OLDEST_KEY) or hasattr(config, _OLDER_KEY)


def activation_of(config: Any, settings: Mapping[str, Any]) -> str | None:
    """Return the name of a cross-encoder's activation, or None if it gives its logits as they are.

    `config` is its transformers config, and `settings` is what its config_sentence_transformers.json holds.
    """
    named: str | None = (
        settings.get("activation_fn")
        or (getattr(config, _OLDER_KEY, None) or {}).get("activation_fn")
        or getattr(config, _OLDEST_KEY, None)
    )
    # The library saves a sigmoid for every model with one score. A reranker gives logits, and --softmax adds that.
    usual = (nn.Identity, nn.Sigmoid) if config.num_labels == 1 else (nn.Identity,)
    return None if named is None or isinstance(activation_named(named), usual) else named


def attach_activation(module: nn.Module, named: str) -> None:
    """Make the module apply an activation to its logits. It runs in a hook, so that the weights keep their names."""
    module.score_activation = activation_named(named)
    module.register_forward_hook(_activated)


def _activated(module: Any, _: tuple[Any, ...], result: Any) -> Any:
    result["logits"] = module.score_activation(result["logits"])
    return result
