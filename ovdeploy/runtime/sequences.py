"""Runs texts and other items of uneven length in batches of similar ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from ovdeploy import journal
from ovdeploy.modalities.base import pad_and_stack
from ovdeploy.signature import Array, Signature, Tensors, TensorSpec

# A window of items is sorted as a whole. It ends at so many calls...
_WINDOW_CALLS = 2048
# ...or at so many elements of the first input.
_WINDOW_ELEMENTS = 1 << 20
# A stream's first answers should not wait for a whole window, so its windows start at this size and double.
_FIRST_WINDOW = 16
# An item that takes more calls than this gets a progress bar.
_LONG_ITEM_CALLS = 4
# With more rows than this a batch gains nothing.
_BATCH_ROWS = 64
# With more tokens than this it leaves the processor's cache.
_BATCH_TOKENS = 512
# The same for the numbers of a waveform, each of which costs far less than a token.
_BATCH_NUMBERS = 32768
# The share of a batch that may be padding.
_MOST_PADDING = 0.15


class Runner(Protocol):
    """Anything that runs a model on a stream of inputs, such as an Engine."""

    @property
    def signature(self) -> Signature: ...

    def map(self, stream: Iterable[Any]) -> Iterator[Tensors]: ...


class Item(Protocol):
    """An item's tensors: `inputs` for its first call, and `more` for further ones, such as a text's windows."""

    @property
    def inputs(self) -> Tensors: ...

    @property
    def more(self) -> tuple[Tensors, ...]: ...


Own = TypeVar("Own", bound=Item)
Made = TypeVar("Made")


def takes_sequences(signature: Signature) -> bool:
    """Return whether each input has only one long axis for a sample, as tokens, a waveform or a table's row have."""
    return all(set(spec.shape[1:-1]) <= {1} for spec in signature.inputs)


def run_by_length(model: Runner, items: Iterable[Own], *, is_live: bool = False) -> Iterator[tuple[int, Own, Tensors]]:
    """Run the model on the items in batches of similar length, and yield `(index, item, outputs)` for each item.

    The outputs have their padding removed. Items are read in chunks that are sorted by length, so they do not come back
    in their original order. Pass `is_live` for a slow source: the first chunks are then small, so that answers start
    early.
    """
    done = 0
    for window in _windows(items, _FIRST_WINDOW if is_live else _WINDOW_CALLS):
        calls = [(own, part, call) for own, item in enumerate(window) for part, call in enumerate(_calls(item))]
        batches = list(_batches([call for *_, call in calls], model.signature))
        feeds = (padded([calls[index][2] for index in batch], model.signature) for batch in batches)
        waiting: dict[int, dict[int, Tensors]] = {}
        results: Iterable[Tensors] = model.map(feeds)
        if any(len(item.more) >= _LONG_ITEM_CALLS for item in window):
            # A bar that counts items would stand still meanwhile.
            results = journal.track(results, "Running a long item", len(batches))
        for batch, outputs in zip(batches, results, strict=True):
            rows = unpadded(outputs, [calls[index][2] for index in batch], model.signature)
            for (own, part, _), row in zip((calls[index] for index in batch), rows, strict=True):
                waiting.setdefault(own, {})[part] = row
                if len(waiting[own]) > len(window[own].more):
                    yield done + own, window[own], joined([row for _, row in sorted(waiting.pop(own).items())])
        done += len(window)


def map_by_length(
    model: Runner, items: Iterable[Own], finish: Callable[[Own, Tensors], Made], *, is_live: bool = False
) -> Iterator[Made]:
    """Run the items in batches of similar length, and yield `finish(item, outputs)` for each in its original order."""
    ready: dict[int, Made] = {}
    due = 0
    for position, item, outputs in run_by_length(model, items, is_live=is_live):
        ready[position] = finish(item, outputs)
        while due in ready:
            yield ready.pop(due)
            due += 1


def padded(calls: Sequence[Tensors], signature: Signature) -> Tensors:
    """Stack several calls into one batch, filling up the shorter ones with the signature's padding."""
    if len(calls) == 1:
        return calls[0]
    lengths = [_length(call) for call in calls]
    if not signature.padding or min(lengths) == max(lengths):
        return {name: np.concatenate([call[name] for call in calls]) for name in calls[0]}
    batch = {}
    for spec, fill in zip(signature.inputs, signature.padding, strict=True):
        rows = batch[spec.name] = np.full((len(calls), max(lengths)), fill, spec.dtype)
        for row, call, length in zip(rows, calls, lengths, strict=True):
            row[:length] = call[spec.name]
    return batch


def unpadded(outputs: Tensors, calls: Sequence[Tensors], signature: Signature) -> list[Tensors]:
    """Return each call's own part of a batch's outputs, without the padding, as views."""
    if len(calls) == 1:
        return [outputs]
    lengths = [_length(call) for call in calls]
    rows = [Tensors() for _ in calls]
    for spec in signature.outputs:
        array = outputs[spec.name]
        before = (slice(None),) * (spec.batch_axis or 0)
        by_token = is_by_token(spec, array, max(lengths))
        for number, (row, length) in enumerate(zip(rows, lengths, strict=True)):
            own = array[(*before, slice(number, number + 1))]
            row[spec.name] = own[:, :length] if by_token else own
    return rows


def is_by_token(spec: TensorSpec, array: Array, length: int) -> bool:
    """Return whether an output has a value for each token of a batch of this length, along its second axis."""
    return not spec.batch_axis and spec.shape[1:2] == (None,) and array.shape[1] == length


def _calls(item: Item) -> tuple[Tensors, ...]:
    return item.inputs, *item.more


def _length(call: Tensors) -> int:
    return int(next(iter(call.values())).size)


def _separators(call: Tensors, signature: Signature) -> int:
    """Return how often the last token of a call's `input_ids` (the end-of-text token) occurs in them.

    BART needs that count to be the same in all rows of a batch. It is 0 without `input_ids`, or if the model allows
    padding.
    """
    ids = call.get("input_ids")
    return 0 if ids is None or signature.padding or not ids.size else int(np.count_nonzero(ids == ids.flat[-1]))


def joined(rows: Sequence[Tensors]) -> Tensors:
    """Stack the outputs of several calls for one item, such as a long text's windows, padding them to one length."""
    if len(rows) == 1:
        return rows[0]
    return {name: pad_and_stack([np.atleast_1d(row[name]) for row in rows]) for name in rows[0]}


def _windows(items: Iterable[Own], most: int) -> Iterator[list[Own]]:
    """Yield the items as consecutive lists, each of which the caller will sort by length and batch.

    The first list ends once its items need `most` calls of the model, and that number doubles for each next list, up to
    a cap. If reading `items` raises, the unfinished list is yielded before the error.
    """
    window: list[Own] = []
    calls = 0
    elements = 0
    try:
        for item in items:
            window.append(item)
            calls = calls + 1 + len(item.more)
            elements = elements + sum(map(_length, _calls(item)))
            if calls >= most or elements >= _WINDOW_ELEMENTS:
                yield window
                window = []
                calls = 0
                elements = 0
                most = min(2 * most, _WINDOW_CALLS)
    except Exception:
        if window:
            yield window
        raise
    if window:
        yield window


def _batches(calls: Sequence[Tensors], signature: Signature) -> Iterator[list[int]]:
    """Group the calls into batches of similar length, and yield each batch as a list of indices into `calls`.

    The longest calls come first, so that buffers are allocated only once.
    """
    budget = _BATCH_NUMBERS if signature.inputs[0].dtype.startswith("float") else _BATCH_TOKENS
    shapes = [(_length(call), [array.shape for array in call.values()], _separators(call, signature)) for call in calls]
    batch: list[int] = []
    filled = 0
    for index in sorted(range(len(calls)), key=shapes.__getitem__, reverse=True):
        if batch:
            width = shapes[batch[0]][0]
            rows_that_fit = min(budget // max(width, 1), _BATCH_ROWS) if signature.batched else 1
            rows = signature.fixed_batch or rows_that_fit
            is_tight = filled + shapes[index][0] >= (1 - _MOST_PADDING) * width * (len(batch) + 1)
            if len(batch) >= rows or not (is_tight if signature.padding else shapes[index] == shapes[batch[0]]):
                yield batch
                batch = []
                filled = 0
        batch.append(index)
        filled += shapes[index][0]
    if batch:
        yield batch
