"""Turns the values of one item of an array file or a loader into a sample."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.labels import indices_by_name
from ovdeploy.errors import InputError, first_few
from ovdeploy.modalities.base import Encoded
from ovdeploy.modalities.image import Geometry
from ovdeploy.runtime.inputs import checked
from ovdeploy.signature import Array, TensorSpec, to_array
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.label_reading import target_from
from ovdeploy.tasks.samples import Annotation, InstanceMask, Objects, Sample, Transcript

INPUT_NAMES = ("x", "image", "images", "img", "input", "inputs", "pixel_values", "data", "features", "text")
TRANSCRIPT_NAMES = ("text", "transcript", "transcription", "sentence", "normalizedtext")
TARGET_NAMES: tuple[str, ...] = ("y", "label", "labels", "target", "targets", "class", "classes", "mask", "masks")
# What a sample carries that is neither.
ID_NAMES = ("id", "ids", "idx", "index", "name", "path", "filename", "meta", "metadata")


def as_mapping(item: Any) -> Mapping[str, Any] | None:
    """Return the fields of a dict, a dataclass or a namespace, or None for any other item."""
    if dataclasses.is_dataclass(item):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return vars(item) if isinstance(item, types.SimpleNamespace) else item if isinstance(item, Mapping) else None


def named_fields(item: Any) -> Mapping[str, Any] | None:
    """Return the fields of a dict, a dataclass, a namespace or a named tuple, or None for any other item."""
    return item._asdict() if isinstance(item, tuple) and hasattr(item, "_asdict") else as_mapping(item)


def find_keys(keys: Sequence[str], manifest: Manifest, where: str) -> tuple[list[str], str | None]:
    """Return which of an item's keys hold the model's inputs, in the model's order, and the key of the label or None.
    Raise InputError if the keys do not show which are the inputs.
    """
    wanted = [spec.name for spec in manifest.signature.inputs]
    lowered = {str(key).lower(): key for key in keys}
    inputs = [name for name in wanted if name in keys]
    target_names = TARGET_NAMES
    if not inputs and manifest.modality.suffixes and manifest.modality.kind in lowered:
        inputs = [lowered[manifest.modality.kind]]
        wanted = wanted[:1]
    if Task.of(manifest).label_type is Transcript:
        target_names = (*TRANSCRIPT_NAMES, *TARGET_NAMES)
    if len(inputs) < len(wanted):
        usual = [lowered[name] for name in INPUT_NAMES if name in lowered]
        others = [key for key in keys if str(key).lower() not in TARGET_NAMES]
        others = [key for key in others if str(key).lower() not in ID_NAMES] or others
        inputs = usual if len(usual) == 1 else others
        if len(inputs) != 1 or (len(wanted) > 1 and str(inputs[0]).lower() != "text"):
            raise InputError(
                f"{where} has the keys {first_few(keys, 8)}, and the model's inputs are {', '.join(wanted)}. "
                "Use those names for the inputs, and 'labels' for the labels."
            )
    targets = [lowered[name] for name in target_names if name in lowered and lowered[name] not in inputs]
    return inputs, targets[0] if targets else None


def make_sample(values: Sequence[Any], target: Any, encoder: Encoder, name: str, group: Any = None) -> Sample:
    """Return a sample made of `values`, one for each of the model's inputs and without a batch axis, and the label
    `target`.

    A raw item, such as an image or a text, is preprocessed. Tensors are only checked against the model's inputs.
    """
    manifest = encoder.manifest
    try:
        if len(values) == 1 and (item := manifest.modality.item_in(values[0])) is not None:
            encoded = encoder(item)
        else:
            specs = manifest.signature.inputs
            inputs = {
                spec.name: _tensor(spec, value, is_batched=manifest.signature.batched)
                for spec, value in zip(specs, values, strict=True)
            }
            has_boxes = Task.of(manifest).label_type is Objects
            encoded = Encoded(inputs, _unchanged_geometry(inputs[specs[0].name]) if has_boxes else None)
        target = None if target is None else target_from(Task.of(manifest), target, encoded.context)
        return Sample.of(
            encoded, _target(target, manifest), name, None if group is None else str(to_array(group).tolist())
        )
    except InputError as error:
        raise InputError(f"In {name}: {error}") from error


def sample_axis(spec: TensorSpec, shape: Sequence[int], count: int) -> int | None:
    """Return the axis along which an array of this shape has the values of an input for `count` samples.

    That is the first, unless the array is a batch as the model takes it, whose samples lie along a later one. It is
    None for a value that all samples share, such as a sampling rate.
    """
    if len(shape) != len(spec.shape):
        return 0
    own = spec.batch_axis
    if own is None:
        # Nothing has shown a batch, so it is a free axis that had one row in the example, and now has `count`.
        sizes = zip(spec.shape, spec.example_shape or [1] * len(shape), shape, strict=True)
        own = next((axis for axis, size in enumerate(sizes) if size == (None, 1, count)), None)
    if own is None:
        return None if spec.fits(shape) else 0
    return own if shape[own] == count and _freed(spec, own).fits(shape) else 0


def _freed(spec: TensorSpec, axis: int) -> TensorSpec:
    return dataclasses.replace(spec, shape=(*spec.shape[:axis], None, *spec.shape[axis + 1 :]))


def _with_axis_of_one(spec: TensorSpec, array: Array) -> Array:
    """Return a sample that lacks one of the input's axes with that axis added, where the model shows which it is."""
    if spec.batch_axis is not None:
        return np.expand_dims(array, spec.batch_axis)
    exported = spec.example_shape or [size or 1 for size in spec.shape]
    options = (np.expand_dims(array, axis) for axis, size in enumerate(exported) if size == 1)
    fitting = {option.shape: option for option in options if spec.fits(option.shape)}
    return fitting.popitem()[1] if len(fitting) == 1 else array


def _tensor(spec: TensorSpec, value: Any, *, is_batched: bool) -> Array:
    """Return a copy of one sample's value as the model's input takes it, with a batch axis where that has one.

    Unless the whole model `is_batched`, a value with all of the input's axes is taken as it is.
    """
    array = to_array(value)
    # NumPy makes float64 unasked, so stored data is often that.
    if array.dtype.kind == "f" and spec.dtype.startswith("float"):
        array = array.astype(spec.dtype)
    if array.ndim == len(spec.shape) - 1:
        array = _with_axis_of_one(spec, array)
    elif spec.batch_axis == 0 and (is_batched or array.ndim != len(spec.shape)):
        lacks_channel = array.ndim == len(spec.shape) - 2 and spec.shape[1] == 1
        array = array[None, None] if lacks_channel else array[None]
    # A copy, because loaders may write the next batch into the same buffer.
    return checked(spec, array, any_batch=spec.batch_axis == 0).copy()


def _unchanged_geometry(image: Array) -> Geometry:
    size = (image.shape[-2], image.shape[-1])
    return Geometry(size, size, 0, 0, size)


def _target(target: Any, manifest: Manifest) -> Any:
    """Convert a label that was given in Python: boxes with labels to `Objects`, a class name to its index, another dict
    to a dict of arrays, and anything else to an array.
    """
    if target is None or isinstance(target, Annotation):
        return target
    fields = named_fields(target)
    # Another named tuple is a row of numbers.
    if fields is not None and (not isinstance(target, tuple) or "boxes" in fields):
        target = {key: value for key, value in fields.items() if value is not None}
        if not {"boxes", "labels"} <= target.keys():
            return {key: to_array(value).copy() for key, value in target.items()}
        crowd = to_array(target["iscrowd"]).copy() if "iscrowd" in target else None
        masks = list(map(InstanceMask.of, to_array(target["masks"]))) if "masks" in target else None
        return Objects(to_array(target["boxes"]).reshape(-1, 4).copy(), to_array(target["labels"]).copy(), crowd, masks)
    if isinstance(target, str):
        index = indices_by_name([target], manifest).get(target)
        if index is None:
            raise InputError(f"the label '{target}' is not one of the model's. Give class indices instead.")
        return index
    return np.array(to_array(target))
