"""Detects checkpoints that NNCF compressed, and either restores their quantizers or takes their float weights."""

from __future__ import annotations

import enum
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ovdeploy import journal
from ovdeploy.checkpoints.nncf_internals import HOOKS, make_picklable
from ovdeploy.checkpoints.reading import Checkpoint, StateDict, Weights
from ovdeploy.checkpoints.unpickling import StandIn
from ovdeploy.errors import InputError, gist

_HOOKS = f"{HOOKS}."
_NNCF_2_STATE = re.compile(r"(^|\.)((pre|post)_ops\.\d+\.op|external_quantizers|activation_quantizers|_nncf)\.")
_SHOWN_CHARACTERS = 1500


@dataclass(frozen=True)
class NncfState:
    """How NNCF compressed a checkpoint: the version of its API, and the config that places the quantizers."""

    # 3 for what NNCF restores today, and 2 for its removed create_compressed_model.
    api: int
    config: Any = field(repr=False)

    @property
    def text(self) -> str | None:
        if self.config is None or isinstance(self.config, str):
            return self.config
        return json.dumps(self.config, default=str)


def find_compression(checkpoint: Checkpoint, weights: Weights) -> NncfState | None:
    """Return how NNCF compressed the checkpoint, or None if it did not."""
    meta = checkpoint.extras.get("meta")
    meta = meta if isinstance(meta, Mapping) else {}
    if meta.get("nncf_enable_compression") or any(map(_NNCF_2_STATE.search, weights)):
        return NncfState(2, _plain(meta.get("nncf_config", meta.get("config"))))
    places = [checkpoint.extras, *checkpoint.extras.values()]
    config = next((p for p in places if isinstance(p, Mapping) and isinstance(p.get("compression_state"), list)), None)
    if config is None:
        return NncfState(3, None) if any(_HOOKS in name for name in weights) else None
    return NncfState(3, {"compression_state": _plain(config["compression_state"])})


def _plain(value: Any) -> Any:
    if isinstance(value, StandIn) and len(value.arguments) == 1 and not value:
        # An enum: NNCF takes its value as well.
        return value.arguments[0]
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    return type(value)(map(_plain, value)) if isinstance(value, list | tuple) else value


def float_weights(weights: Weights) -> Weights:
    """Return the weights without the tensors of NNCF's quantizers and masks, under the plain model's names."""

    def rename(name: str) -> str | None:
        if _HOOKS in name or _NNCF_2_STATE.search(name):
            return None
        return re.sub(r"(?<![^.])nncf_module\.", "", name)

    return StateDict.of(weights).renamed(rename)


def require_restorable(compression: NncfState, checkpoint: Checkpoint) -> None:
    """Raise InputError if the checkpoint's quantizers cannot be restored.

    They cannot if NNCF 2 made them, or if the config that says where they go was not saved.
    """
    way_out = "Pass --float-weights to export its float weights, then quantize those with 'ovdeploy quantize'."
    if compression.api == 2:
        text = compression.text
        shown = f"\nIts config, as text:\n{text[:_SHOWN_CHARACTERS]}" if text else ""
        raise InputError(
            f"{checkpoint.path} was compressed with NNCF 2's create_compressed_model, which NNCF 3 removed, so "
            f"its quantizers cannot be restored. {way_out}{shown}"
        )
    if compression.config is None:
        trust = " If you trust the file, --trust-pickle loads the module in it." if checkpoint.pickled_classes else ""
        raise InputError(
            f"{checkpoint.path} holds NNCF's quantizers or masks, but not the config that places them. Save "
            "it with ovdeploy.training.save_checkpoint, or save nncf.torch.get_config(model) beside the state dict."
            f"{trust} {way_out}"
        )


def restore(module: torch.nn.Module, compression: NncfState) -> None:
    """Add a checkpoint's NNCF quantizers and masks to `module`. Their values are loaded later, with the weights."""
    with journal.quiet():
        import nncf.torch

        try:
            nncf.torch.load_from_config(module, compression.config)
        except Exception as error:
            raise InputError(f"NNCF cannot restore the checkpoint's config: {gist(error)}.") from error
    make_picklable(module)
