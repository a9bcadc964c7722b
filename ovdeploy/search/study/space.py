"""What a search varies: our ranges, and the user's own."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from ovdeploy.compression.reductions.reducer import REDUCTIONS
from ovdeploy.errors import InputError, choose
from ovdeploy.training.config import TrainingConfig

CALIBRATION = {
    "ranges": ("auto", "minmax", "quantile"),
    "activations": ("auto", "symmetric", "asymmetric"),
    "bias_correction": ("fast", "full"),
}
QUANTIZATIONS = ("calibrate", "train", "none")
_WHOLE = ("epochs", "epoch_size", "batch_size", "patience", "seed", "distill_start", *REDUCTIONS)
_REAL = ("macs", "smoothing", "lr", "temperature", "distill_weight", "label_weight")
_NAMED = ("quantization", *CALIBRATION, "optimizer", "scheduler", "augment", "batch_norm")
_NEEDS_NO_TRAINING = ("smoothing", *CALIBRATION, *REDUCTIONS)
_LR_SPAN = 3


@dataclass(frozen=True)
class Space:
    ranges: Mapping[str, BaseDistribution]
    fixed: Mapping[str, Any]
    # Where the search begins.
    start: Mapping[str, Any]

    @classmethod
    def of(cls, own: Mapping[str, Any], *, training: TrainingRanges | None) -> Space:
        """`own` has been through `checked`."""
        usual: dict[str, Any] = {name: list(choices) for name, choices in CALIBRATION.items()}
        start: dict[str, Any] = {name: choices[0] for name, choices in CALIBRATION.items()}
        # The full correction takes many times as long, so it is tried only on request.
        usual["bias_correction"] = "fast"
        if any(own.get(name) for name in REDUCTIONS):
            # A reduced model is calibrated as `quantize` would, unless the user says otherwise.
            usual, start = {}, {}
        if training:
            config, rate = training.config, training.rate
            usual |= {
                "macs": {"low": 0.0, "high": training.most_macs} if training.most_macs else 0.0,
                "quantization": list(QUANTIZATIONS),
                "lr": {"low": rate / _LR_SPAN, "high": rate * _LR_SPAN, "log": True},
                "temperature": {"low": 1.0, "high": 6.0},
                "label_weight": {"low": 0.0, "high": 1.0},
            }
            # A flag that was given is not searched.
            usual |= {name: getattr(config, name) for name in training.given if name in usual}
            start |= {"lr": rate, "temperature": config.temperature, "label_weight": config.label_weight}
        wanted = usual | dict(own)
        ranges = {name: _distribution(name, value) for name, value in wanted.items() if isinstance(value, list | dict)}
        fixed = {name: value for name, value in wanted.items() if name not in ranges}
        return cls(ranges, fixed, start)

    def within(self, guess: Mapping[str, Any]) -> dict[str, Any]:
        """The part of a guess that is searched, moved into its ranges."""
        kept = {}
        for name, value in (dict(self.start) | dict(guess)).items():
            allowed = self.ranges.get(name)
            if isinstance(allowed, FloatDistribution | IntDistribution):
                kept[name] = min(max(value, allowed.low), allowed.high)
            elif isinstance(allowed, CategoricalDistribution) and value in allowed.choices:
                kept[name] = value
        return kept


@dataclass(frozen=True)
class TrainingRanges:
    config: TrainingConfig
    # The options that the user set.
    given: Sequence[str]
    rate: float
    most_macs: float


def checked(search: Mapping[str, Any] | None, *, trains: bool, resizes: bool = False) -> dict[str, Any]:
    """Each entry is one value, a list of choices, or a table of low, high and log; or the same as typed."""
    own: dict[str, Any] = {}
    for key, given in (search or {}).items():
        name = choose("search parameter", str(key).replace("-", "_"), (*_REAL, *_WHOLE, *_NAMED))
        if not trains and name not in _NEEDS_NO_TRAINING:
            raise InputError(f"Searching '{key}' means training, so it needs --train-data.")
        if name == "input_size" and not resizes:
            raise InputError(f"Searching '{key}' changes the tensor that the model takes, so it needs --allow-resize.")
        value = _typed(given) if isinstance(given, str) else list(given) if isinstance(given, tuple) else given
        try:
            if isinstance(value, Mapping):
                own[name] = {**value, "low": _one(name, value["low"]), "high": _one(name, value["high"])}
            else:
                own[name] = [_one(name, item) for item in value] if isinstance(value, list) else _one(name, value)
            if isinstance(own[name], list | dict):
                _distribution(name, own[name])
        except InputError:
            raise
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(
                f"The search range of '{key}' is {given!r}. Write a value, choices such as 2,4, or a range such as "
                "1e-4..1e-2:log; in a settings file, a list or {low = 1, high = 4, log = true}."
            ) from error
    return own


def _typed(text: str) -> Any:
    if match := re.fullmatch(r"\s*(.+?)\s*\.\.\s*([^:]+?)\s*(:\s*log\s*)?", text):
        return {"low": match[1], "high": match[2], "log": bool(match[3])}
    return [part.strip() for part in text.split(",")] if "," in text else text.strip()


def _one(name: str, value: Any) -> Any:
    if name in CALIBRATION or name == "quantization":
        return choose(name.replace("_", " "), value, CALIBRATION.get(name, QUANTIZATIONS))
    if name in _NAMED:
        value = str(value)
    elif not math.isfinite(number := float(value)) or number < 0 or (name in _WHOLE and number % 1):
        raise ValueError(value)
    else:
        value = int(number) if name in _WHOLE else number
    if name in ("macs", "smoothing") and value >= 1:
        raise InputError(f"'{name}' is a share below 1; got {value}.")
    if name in TrainingConfig.__dataclass_fields__:
        TrainingConfig(**{name: value})
    return value


def _distribution(name: str, value: Any) -> BaseDistribution:
    if isinstance(value, list):
        return CategoricalDistribution(value)
    if name in _NAMED:
        raise ValueError(value)
    return (IntDistribution if name in _WHOLE else FloatDistribution)(**value)
