"""Any batch size on a model that takes only one."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import openvino as ov

from ovdeploy.signature import Array, Signature, Tensors


def split(arrays: Sequence[Array], size: int) -> Iterator[list[Array]]:
    """Parts of `size` rows; the last is filled with repeats."""
    total = len(arrays[0])
    for start in range(0, total, size):
        rows = np.arange(start, start + size).clip(max=total - 1)
        yield [array[rows] for array in arrays]


def groups(samples: Iterable[list[Array]], size: int) -> Iterator[list[list[Array]]]:
    """Runs of up to `size` samples of one shape. Those before a failure come before its error."""
    group: list[list[Array]] = []
    try:
        for sample in samples:
            if group and [array.shape for array in sample] != [array.shape for array in group[0]]:
                yield group
                group = []
            group.append(sample)
            if len(group) == size:
                yield group
                group = []
    except Exception:
        yield from filter(None, [group])
        raise
    yield from filter(None, [group])


def joined(
    parts: Iterable[Sequence[Array]], signature: Signature, total: int, squeezed: Collection[str] = ()
) -> Tensors:
    outputs = {}
    for spec, pieces in zip(signature.outputs, zip(*parts, strict=True), strict=True):
        if spec.name in squeezed:
            outputs[spec.name] = np.stack(pieces)
        else:
            outputs[spec.name] = np.concatenate(pieces, spec.batch_axis).take(np.arange(total), spec.batch_axis)
    return outputs


def may_be_squeezed(signature: Signature) -> bool:
    takes_one = all(spec.batch_axis == 0 and spec.shape[0] == 1 for spec in signature.inputs)
    return takes_one and not signature.batched


def squeezed_outputs(model: ov.Model, signature: Signature) -> frozenset[str]:
    """The outputs without a batch axis, if a squeeze() took it from each; at a larger batch torch would keep it."""
    lacking = {
        spec.name: port for spec, port in zip(signature.outputs, model.outputs, strict=True) if spec.batch_axis is None
    }
    explained = all(port.partial_shape.is_static and _follows_squeeze(port) for port in lacking.values())
    return frozenset(lacking if explained else ())


def _follows_squeeze(port: ov.Output) -> bool:
    """Whether, going back from `port`, the leading axis of one returns at a Squeeze."""
    waiting, seen = [port.get_node()], set()
    while waiting:
        node = waiting.pop()
        if node.get_name() in seen or node.get_type_name().startswith("Reduce"):
            continue
        seen.add(node.get_name())
        for source in node.input_values():
            shape = source.get_partial_shape()
            has_batch = shape.rank.is_static and len(shape) > 1 and shape[0] == 1
            if has_batch and node.get_type_name() == "Squeeze":
                return True
            if not has_batch:
                waiting.append(source.get_node())
    return False
