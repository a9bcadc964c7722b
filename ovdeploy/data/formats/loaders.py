"""Reads datasets, loaders and iterables that are already in Python, without importing torch."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.dataset import Dataset, Indexed, Stream
from ovdeploy.data.formats.base import Evidence, Reader, Source
from ovdeploy.data.items import ID_NAMES, TARGET_NAMES, as_mapping, find_keys, make_sample, named_fields, sample_axis
from ovdeploy.data.labels import indices_by_name, match_classes
from ovdeploy.data.options import DataOptions
from ovdeploy.data.split_column import is_split_name, records_of_split
from ovdeploy.data.split_names import MissingSplitError, check_split
from ovdeploy.data.table_text import IN_PYTHON
from ovdeploy.errors import InputError
from ovdeploy.modalities.base import is_raw
from ovdeploy.signature import to_array
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.samples import ClassIndex, Label, Sample


class LoaderReader(Reader[bool]):
    """Reads any data in Python that is no table: a dataset, a loader, an iterable or arrays."""

    name = "a dataset or an iterable"
    evidence = Evidence.ITEMS
    label_types = (Label,)

    def detect(self, source: Source) -> bool | None:
        return None if source.is_on_disk or source.rows else True

    def read(self, found: bool, source: Source) -> Dataset:
        return _open_loader(source.loader, source.encoder, source.options, source.splits, labelled=source.labelled)


def _open_loader(
    source: Any, encoder: Encoder, options: DataOptions, splits: Sequence[str], *, labelled: bool
) -> Dataset:
    """Return a dataset of the samples in a Python dataset, loader, iterable or arrays. Batches are split into samples.

    The result can be indexed if `source` is a list or a map-style dataset of single samples, and is otherwise a stream.
    """
    source = _of_split(source, options, splits)
    own_classes = _class_indices(source, encoder.manifest) if labelled else None

    def sample_of(values: list[Any], target: Any, name: str, group: Any) -> Sample:
        return make_sample(values, own_classes[int(target)] if own_classes else target, encoder, name, group)

    def samples_of(item: Any, number: int) -> Iterator[Sample]:
        name = f"item {number} of the data"
        _refuse_other_splits(item, splits)
        item, group = _without_key(item, options.get("group_by"))
        values, target = _parts(item, encoder.manifest, name)
        target = target if labelled else None
        if not _is_batch(values[0], encoder.manifest):
            yield sample_of(values, target, name, group)
            return
        values = _by_sample(values, encoder.manifest)
        target = named_fields(target) or target
        sized = [*values, *(target.values() if isinstance(target, Mapping) else [target])]
        if len({_length(part) for part in sized if part is not None}) > 1:
            raise InputError(f"In {name}, the inputs and labels do not all have {len(values[0])} rows.")
        for row in range(len(values[0])):
            yield sample_of([value[row] for value in values], _row(target, row), name, _row(group, row))

    def stream(items: Iterable[Any]) -> Iterator[Sample]:
        empty = True
        for number, item in enumerate(items):
            for sample in samples_of(item, number):
                empty = False
                yield sample
        if empty:
            raise InputError("The data yields no samples. A generator can be read only once; make a new one.")

    if _is_whole_data(source, encoder.manifest):
        return Stream(stream([source]))
    by_index = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    if isinstance(source, list) or (by_index and not isinstance(source, Iterable)):
        count = len(source)
        first = _without_key(source[0], options.get("group_by"))[0] if count else None
        if count and not _is_batch(_parts(first, encoder.manifest, "item 0")[0][0], encoder.manifest):
            return Indexed(count, lambda index: next(samples_of(source[index], index)))
        return Stream(stream(source[index] for index in range(count)))
    if not isinstance(source, Iterable):
        raise InputError(f"The data must be a path, a dataset or an iterable, not {type(source).__name__}.")
    return Stream(stream(source))


def _of_split(source: Any, options: DataOptions, splits: Sequence[str]) -> Any:
    """If `source` is a list of dicts with a key that names their split, return those of the most preferred split.
    Return any other data as it is.
    """
    if not (isinstance(source, list) and source and isinstance(source[0], Mapping)):
        return source
    if not any(map(is_split_name, source[0])):
        return source
    return [source[place] for place in records_of_split(source, splits, options, IN_PYTHON)]


def _refuse_other_splits(item: Any, splits: Sequence[str]) -> None:
    """Refuse a loader's item whose 'split' is not the wanted one, since training samples must not be scored."""
    marked = (named_fields(item) or {}).get("split")
    for name in [marked] if isinstance(marked, str) else marked if isinstance(marked, list | tuple) else ():
        try:
            check_split(str(name), splits, IN_PYTHON)
        except MissingSplitError as error:
            raise InputError(
                f"The loader yields samples whose 'split' is {name}. Leave them out of it, or give a list of dicts or "
                "a table, from which the split is chosen."
            ) from error


def _class_indices(source: Any, manifest: Manifest) -> list[int] | None:
    """Return the model's class for each class number of a torchvision dataset, or None if the
    numbers need no mapping.
    """
    while not hasattr(source, "class_to_idx") and hasattr(source, "dataset"):
        source = source.dataset
    numbers = getattr(source, "class_to_idx", None)
    if not numbers or getattr(source, "target_transform", None) or Task.of(manifest).label_type is not ClassIndex:
        return None
    if sorted(numbers.values()) != list(range(len(numbers))):
        return None
    names = sorted(numbers, key=numbers.get)
    known = indices_by_name(names, manifest)
    is_in_order = all(numbers[name] == index for name, index in known.items())
    if len(names) == manifest.class_count and len(known) < len(names) and is_in_order:
        return None
    indices = match_classes(names, manifest, "The dataset").indices
    return [indices[name] for name in names]


def _is_whole_data(source: Any, manifest: Manifest) -> bool:
    """Tell whether `source` is all the data as one batch: an array, `(inputs, labels)` or named arrays."""
    if named_fields(source) is not None or hasattr(source, "dtype"):
        return not dataclasses.is_dataclass(source) or not (isinstance(source, Iterable) or hasattr(source, "__len__"))
    count = len(manifest.signature.inputs)
    if isinstance(source, tuple) and count > 1 and len(source) - count in (0, 1) and hasattr(source[0], "shape"):
        # One array is no item of a model with several inputs.
        return True
    if not isinstance(source, tuple) or len(source) < 2 or not all(getattr(x, "shape", None) for x in source[:-1]):
        return False
    inputs = manifest.signature.inputs
    last = source[-1]
    if len({_length(part) for part in source}) > 1:
        return False
    if not hasattr(last, "shape") or len({len(part.shape) for part in source}) > 1 or len(source) == len(inputs):
        return True
    could_be_batch = manifest.modality.holds_items(last) or _fits(last.shape[1:], inputs[0].shape[1:])
    if not could_be_batch or len({str(part.dtype) for part in source}) > 1:
        return True
    # Otherwise they are several batches, unless the last has the size of the model's answers.
    output = manifest.signature.outputs[0].shape[1:]
    is_target = len(source) == len(inputs) + 1 and (
        _fits(last.shape[1:], output) or (manifest.modality.holds_items(last) and len(output) == 3)
    )
    if is_target:
        journal.assume("the tuple's last array holds the targets (pass a list if its arrays are all batches of inputs)")
    return is_target


def _fits(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    return len(shape) == len(wanted) and all(want in (None, size) for want, size in zip(wanted, shape, strict=True))


def _without_key(item: Any, key: str | None) -> tuple[Any, Any]:
    """Return the item without that key, and the key's value, which is None if the item lacks it."""
    if key is None or key not in (mapping := named_fields(item) or {}):
        return item, None
    return {name: value for name, value in mapping.items() if name != key}, mapping[key]


def _parts(item: Any, manifest: Manifest, name: str) -> tuple[list[Any], Any]:
    """Return an item's values for the model's inputs, in order, and its label."""
    if (mapping := as_mapping(item)) is not None:
        return _by_name(mapping, manifest, name)
    # A named tuple whose names say nothing is read by position.
    if (fields := named_fields(item)) and any(key.lower() in (*TARGET_NAMES, *ID_NAMES) for key in fields):
        with contextlib.suppress(InputError):
            return _by_name(fields, manifest, name)
    parts = list(item) if isinstance(item, tuple | list) else [item]
    count = len(manifest.signature.inputs)
    first = parts[0] if parts else None
    if named_fields(first) is not None:
        values = _parts(first, manifest, name)[0]
        rest = parts[1:]
    elif is_raw(first) or (isinstance(first, tuple | list) and first and is_raw(first[0])):
        values = [first]
        rest = parts[1:]
    elif count > 1 and isinstance(first, tuple | list) and len(first) == count and len(parts) <= 2:
        values = list(first)
        rest = parts[1:]
    elif len(parts) >= count:
        values = parts[:count]
        rest = parts[count:]
    else:
        raise InputError(f"{name.capitalize()} has {len(parts)} part(s), and the model takes {count} input(s).")
    return values, rest[0] if rest else None


def _by_name(fields: Mapping[str, Any], manifest: Manifest, name: str) -> tuple[list[Any], Any]:
    inputs, target = find_keys([key for key in fields if fields[key] is not None], manifest, name.capitalize())
    return [fields[key] for key in inputs], fields[target] if target else None


def _is_batch(value: Any, manifest: Manifest) -> bool:
    """Tell whether the value for the model's first input holds several samples."""
    if is_raw(value) or (isinstance(value, tuple) and manifest.modality.is_one_item(value)):
        return False
    if isinstance(value, tuple | list):
        return bool(value) and not isinstance(value[0], int | float)
    shape = tuple(getattr(value, "shape", ()))
    spec = manifest.signature.inputs[0]
    if manifest.modality.holds_items(value):
        return manifest.modality.is_batch(shape)
    if spec.batch_axis and len(shape) == len(spec.shape):
        # Where the batch is fixed, or is one row, the item is a call of the model as it stands.
        return shape[spec.batch_axis] > 1 and spec.shape[spec.batch_axis] in (None, 1)
    return len(shape) >= len(spec.shape) + (spec.batch_axis != 0)


def _by_sample(values: list[Any], manifest: Manifest) -> list[Any]:
    """Return a batch's value for each input with a row for each sample, also where its samples lie on another axis or
    share it.
    """
    specs = manifest.signature.inputs
    if manifest.signature.batched or len(values) != len(specs) or not hasattr(values[0], "shape"):
        return values
    first, *others = values
    if specs[0].batch_axis and len(first.shape) == len(specs[0].shape):
        first = np.moveaxis(to_array(first), specs[0].batch_axis, 0)
    rows = [first]
    for spec, value in zip(specs[1:], others, strict=True):
        axis = 0 if isinstance(value, list | tuple) else sample_axis(spec, np.shape(value), len(first))
        if axis is None:
            rows.append([value] * len(first))
        else:
            rows.append(np.moveaxis(to_array(value), axis, 0) if axis else value)
    return rows


def _length(value: Any) -> int | None:
    return len(value) if getattr(value, "shape", True) and hasattr(value, "__len__") else None


def _row(target: Any, row: int) -> Any:
    if isinstance(target, Mapping):
        return {key: value[row] for key, value in target.items()}
    return None if target is None else target[row]
