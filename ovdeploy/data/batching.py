"""Stacks samples into batches, and takes a batch's outputs apart again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ovdeploy.signature import Signature, Tensors
from ovdeploy.tasks.samples import Sample

# Batches save the per-call overhead of small models. Large inputs gain nothing, and run one by one.
_BATCH_ELEMENTS = 100_000
_MAX_BATCH = 32
_WAITING_ELEMENTS = 4_000_000


def batch_size(sample: Sample, signature: Signature) -> int:
    elements = sum(array.size for array in sample.inputs.values())
    roomy = min(max(_BATCH_ELEMENTS // max(elements, 1), 1), _MAX_BATCH)
    return (signature.fixed_batch or roomy) if signature.batched else 1


def batches(samples: Iterable[Sample], signature: Signature) -> Iterator[list[tuple[int, Sample]]]:
    """Groups of samples of one shape, each with its position in `samples`."""
    waiting: dict[object, list[tuple[int, Sample]]] = {}
    held = 0
    for position, sample in enumerate(samples):
        shapes = tuple(array.shape for array in sample.inputs.values())
        elements = sum(array.size for array in sample.inputs.values())
        group = waiting.setdefault(shapes, [])
        group.append((position, sample))
        held += elements
        if len(group) >= batch_size(sample, signature):
            held -= elements * len(group)
            yield waiting.pop(shapes)
        elif held > _WAITING_ELEMENTS and len(waiting) > 1:
            yield from waiting.values()
            waiting, held = {}, 0
    yield from waiting.values()


def stack(samples: Sequence[Sample], size: int | None = None) -> Tensors:
    """One batch of inputs, filled up to `size` with repeats."""
    rows = [samples[index % len(samples)].inputs for index in range(size or len(samples))]
    return rows[0] if len(rows) == 1 else {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def unstack(outputs: Tensors, signature: Signature, count: int) -> list[Tensors]:
    if count == 1:
        return [outputs]
    return [
        {spec.name: outputs[spec.name].take([row], spec.batch_axis) for spec in signature.outputs}
        for row in range(count)
    ]
