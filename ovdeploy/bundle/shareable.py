"""Cuts a manifest down to what a bundle may tell others: numbers, and only the texts that are listed here.

The rest could hold a sample, or a path or a name from the data or the machine. It is in `local_record.py`, or nowhere.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import openvino as ov

from ovdeploy.settings.catalog import keys_holding
from ovdeploy.settings.fields import Holds
from ovdeploy.signature import TensorSpec

if TYPE_CHECKING:
    from ovdeploy.bundle.manifest import Manifest

# Stands for a setting's value in a recipe.
NOT_STORED = "<not stored>"
# Messages can name files, columns and samples, so only their number is stored.
_COUNTS = {"assumptions": "assumption_count", "warnings": "warning_count"}

_SOURCE_FIELDS = ("architecture", "sha256", "files_sha256", "key", "arguments")
# The fields of a result that are paths, or that the graph tells anyway.
_LEFT_OUT = ("bundle", "layers", "checkpoint", "study", "recipe_file", "tuning", "destination")
# The places in a step, with all that is below them, whose texts are ovdeploy's own words or the model's names.
_TEXT_FIELDS = frozenset(
    {
        *(
            "name",
            "route",
            "metric",
            "evidence",
            "faults",
            "doubts",
            "precision",
            "float_precision",
            "inference_precisions",
            "method",
            "float_layers",
            "float_costs",
            "float_towers",
        ),
        *("device", "backend", "machine", "not_faster", "faster_unconfirmed", "left_alone", "mode", "objective"),
        *("parity.outputs.name", "parity.outputs.case", "trials.title", "trials.faults"),
        *("attempts.route", "attempts.stage", "attempts.operator", "attempts.module"),
        *("changes.counted", "changes.classes.label"),
        *("candidates.title", "candidates.kind", "candidates.state", "candidates.float_layers"),
    }
)
# Settings that name a part of the model, or one of a few choices.
_PLAIN_SETTINGS = keys_holding(Holds.PUBLIC)
# Settings that may also name the user's code or files. They are stored where they are only words and numbers.
_WORD_SETTINGS = keys_holding(Holds.CODE, Holds.WORDS)
_WORD = re.compile(r"(timm:|torchvision:)?[\w@-]*")
# The least and the greatest of fewer values give away much of the example, such as a user's id.
_MANY_VALUES = 16
IR_NAME = "model"
# The note in an IR that names the exact rewrites which it has had.
REWRITES_NOTE = "exact_rewrites"
# What OpenVINO, NNCF and ovdeploy note in an IR, and what OpenVINO's Model API reads there.
IR_NOTES = ("version", "Runtime_version", "OpenVINO Runtime", "runtime_options", "nncf", "model_info", REWRITES_NOTE)


def shareable(manifest: Manifest) -> Manifest:
    """Return a copy of the manifest that is safe to ship: without paths, messages or values from the data."""
    source = {name: value for name, value in manifest.source.items() if name in _SOURCE_FIELDS}
    signature = dataclasses.replace(manifest.signature, inputs=tuple(map(_with_rough_range, manifest.signature.inputs)))
    steps = tuple(map(shareable_step, manifest.steps))
    return dataclasses.replace(manifest, signature=signature, source=source, data=None, steps=steps)


def shareable_step(step: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a manifest's step, or of a result as plain data, that is safe to ship in a bundle.

    Numbers stay. Paths and samples are dropped, messages are only counted, and any text not known to be safe becomes
    None.
    """
    kept: dict[str, Any] = {}
    for name, value in step.items():
        if name in _COUNTS:
            kept[name] = []
            kept[_COUNTS[name]] = step.get(_COUNTS[name], len(value))
        elif name == "recipe":
            kept[name] = shareable_recipe(value)
        elif name == "changes" and value:
            kept[name] = _without_other_texts({**value, "samples": []}, name)
        elif name == "candidates":
            kept[name] = [_shareable_candidate(candidate) for candidate in value]
        elif name == "transforms":
            kept[name] = [_shareable_transform(transform) for transform in value]
        elif name not in _LEFT_OUT:
            kept[name] = _without_other_texts(value, name)
    return kept


def local_part(step: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of a step that stay on this machine only: its whole recipe, attempts and messages."""
    return {name: step[name] for name in ("recipe", "attempts", *_COUNTS) if name in step}


def shareable_recipe(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Return the recipe with NOT_STORED in the place of paths, column names and samples."""
    return {name: value if _is_shareable(name, value) else NOT_STORED for name, value in recipe.items()}


def strip_ir_metadata(model: ov.Model) -> None:
    """Remove the graph's name and its converter's notes, which can name files, folders and people."""
    model.set_friendly_name(IR_NAME)
    notes = model.get_rt_info()
    for name in [name for name in notes if name not in IR_NOTES]:
        del notes[name]


def _with_rough_range(spec: TensorSpec) -> TensorSpec:
    """Return an input's spec with both ends of its `value_range` rounded towards zero to powers of two.

    This is done only if the export example had under 16 values, where the exact range could reveal one, such as a
    user's id. Any other spec is returned unchanged.
    """
    if spec.value_range is None or math.prod(spec.example_shape or ()) >= _MANY_VALUES:
        return spec
    low, high = map(_power_of_two_within, spec.value_range)
    return dataclasses.replace(spec, value_range=(low, high))


def _power_of_two_within(value: int) -> int:
    """Round an integer towards zero to a power of two, so that an index stays valid and a length stays above zero."""
    size = 1 << (abs(value).bit_length() - 1) if value else 0
    return size if value > 0 else -size


def _shareable_candidate(candidate: Mapping[str, Any]) -> dict[str, Any]:
    parameters = {name: value for name, value in candidate.get("parameters", {}).items() if _is_words(value)}
    return {**_without_other_texts(candidate, "candidates"), "parameters": parameters}


def _shareable_transform(transform: Mapping[str, Any]) -> dict[str, Any]:
    """Return a transform's name and settings, with NOT_STORED for each setting that could be a path or other private
    text.

    Only settings made of numbers and single plain words keep their values.
    """
    settings = {name: value if _is_words(value) else NOT_STORED for name, value in transform["settings"].items()}
    return {"name": transform["name"], "settings": settings}


def _without_other_texts(value: Any, place: str) -> Any:
    """Return a copy of the JSON data `value` with each string replaced by None, except in fields known to be safe to
    share.

    `place` is the dotted path of `value` within a manifest's step, such as "parity.outputs". `_TEXT_FIELDS` lists the
    safe ones.
    """
    if place in _TEXT_FIELDS:
        return value
    if isinstance(value, Mapping):
        return {name: _without_other_texts(item, f"{place}.{name}") for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_other_texts(item, place) for item in value]
    return None if isinstance(value, str) else value


def _is_shareable(setting: str, value: Any) -> bool:
    if isinstance(value, int | float) or setting in _PLAIN_SETTINGS:
        return True
    return setting in _WORD_SETTINGS and _is_words(value)


def _is_words(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_words, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_words, value))
    return not isinstance(value, str) or bool(_WORD.fullmatch(value))
