"""Builds the modules that follow a sentence-transformers encoder: pooling, dense layers and normalising."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ovdeploy.errors import InputError
from ovdeploy.tasks.embedding import EMBEDDING

# In the order in which older configs join them, with the switch that such a config has for each.
POOLING_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# Each is plain data, so that a checkpoint can hold it: `type` is the name of the library's class.
Step = Mapping[str, Any]


class Pooling(nn.Module):
    """Pools the vectors of a text's tokens into one vector, in each of `modes`, and joins the results.

    The tokens of `prompts` are left out. Each is given as the ids that it begins with, and its number of tokens.
    """

    def __init__(self, modes: Sequence[str], prompts: Sequence[tuple[Sequence[int], int]] = ()) -> None:
        super().__init__()
        if unknown := [mode for mode in modes if mode not in POOLING_MODES]:
            raise InputError(f"The pooling mode '{unknown[0]}' is not known; these are: {', '.join(POOLING_MODES)}.")
        self.modes = modes
        self.prompts = prompts

    def forward(self, tokens: Tensor, mask: Tensor | None, ids: Tensor | None) -> Tensor:
        kept = torch.ones_like(tokens[..., 0]) if mask is None else mask.to(tokens.dtype)
        # Counted from the first real token, wherever the padding is.
        places = kept.cumsum(1) * kept
        prompts = self.prompts if ids is not None else ()
        for prompt, length in prompts:
            hits = sum(((places == place) & (ids == token)).to(kept.dtype) for place, token in enumerate(prompt, 1))
            begins = torch.as_tensor(hits).sum(1, keepdim=True) > len(prompt) - 0.5
            kept = kept.masked_fill(begins & (places < length + 0.5), 0)
        return torch.cat([self._pooled(mode, tokens, kept, places) for mode in self.modes], 1)

    @staticmethod
    def _pooled(mode: str, tokens: Tensor, kept: Tensor, places: Tensor) -> Tensor:
        if mode == "max":
            return tokens.masked_fill(kept[..., None] == 0, -1e9).amax(1)
        if mode in ("cls", "lasttoken"):
            end = 1 if mode == "cls" else kept.sum(1, keepdim=True)
            kept = kept * (kept.cumsum(1) == end)
        weights = kept * places if mode == "weightedmean" else kept
        total = weights.sum(1, keepdim=True).clamp(min=1e-9)
        return (tokens * weights[..., None]).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def activation_named(named: str) -> nn.Module:
    """Return the activation of torch.nn that a config names by its class. Raise InputError for any other."""
    kind = getattr(nn, named.rpartition(".")[2], None) if named.startswith("torch.nn.") else None
    if isinstance(kind, type) and issubclass(kind, nn.Module):
        # Some classes need arguments, which no config holds.
        with contextlib.suppress(TypeError):
            return kind()
    raise InputError(
        f"The model's activation {named} is not one of torch.nn's, so a bundle cannot follow it. For the raw outputs, "
        "pass --task other."
    )


class Dense(nn.Module):
    def __init__(self, step: Step) -> None:
        super().__init__()
        sizes = (step["in_features"], step["out_features"])
        self.linear = nn.Linear(*sizes, bias=step.get("bias", True))
        self.activation_function = activation_named(step.get("activation_function", "torch.nn.Tanh"))
        shortcut = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)
        self.residual = shortcut if step.get("use_residual") else None

    def forward(self, vectors: Tensor) -> Tensor:
        made: Tensor = self.activation_function(self.linear(vectors))
        return made if self.residual is None else made + self.residual(vectors)


class LayerNorm(nn.Module):
    def __init__(self, step: Step) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(step["dimension"])

    def forward(self, vectors: Tensor) -> Any:
        return self.norm(vectors)


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=1)


class Truncate(nn.Module):
    def __init__(self, step: Step) -> None:
        super().__init__()
        self.size = step["size"]

    def forward(self, vectors: Tensor) -> Tensor:
        return vectors[:, : self.size]


AFTER_POOLING = {
    "Dense": Dense,
    "LayerNorm": LayerNorm,
    "Normalize": lambda _: Normalize(),
    "Dropout": lambda _: nn.Identity(),
    "Truncate": Truncate,
}


def attach(encoder: nn.Module, steps: Sequence[Step]) -> nn.ModuleList:
    """Add pooling and the later `steps` to an encoder, so that it also outputs an embedding. Return the new modules.

    They run in a hook, so that the encoder's weights, modules and arguments keep their names.
    """
    pooling, *later = steps
    parts = [Pooling(pooling["modes"], pooling.get("prompts", ())), *(AFTER_POOLING[s["type"]](s) for s in later)]
    head = nn.ModuleList(parts)
    encoder.sentence_head = head
    encoder.register_forward_hook(_with_embedding, with_kwargs=True)
    return head


def _with_embedding(encoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> dict[str, Any]:
    given = dict(zip((encoder.main_input_name, "attention_mask"), args, strict=False)) | kwargs
    pooling, *later = encoder.sentence_head
    vectors = pooling(result["last_hidden_state"], given.get("attention_mask"), given.get("input_ids"))
    for step in later:
        vectors = step(vectors)
    return {**result, EMBEDDING: vectors}
