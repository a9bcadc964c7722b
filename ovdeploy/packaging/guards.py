"""Builds a Predictor's checks of its inputs into the graph, so that a package fails where its bundle would.

OpenVINO has no operator that asserts. So a broken rule asks a Broadcast for a shape that it cannot make, and that node
is named after the rule, which puts the rule in the error. A Reshape would not do: it lets a repeated input pass.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovdeploy.bundle.folder import Bundle
from ovdeploy.modalities.deep_images import most_above_white
from ovdeploy.modalities.image import MAX_PIXELS, ImagePreprocessing
from ovdeploy.modalities.image_graph import IMAGE, Axes
from ovdeploy.runtime.devices import BRIGHTEST, UNSATURATED, int8_layer
from ovdeploy.runtime.inputs import WIDE_INTEGERS, may_be_empty
from ovdeploy.runtime.range_checks import MeasuredRange, measure_ranges, wants_range_checks
from ovdeploy.signature import Limit, Signature
from ovdeploy.symbolic import Symbol, Symbols, symbol

_RANGE_RULES = {
    "index": "each index from {inputs} must lie within the table or axis that it picks from",
    "position": "the length of {inputs} must be within the model's table of positions",
    "float": "the integers that {operator} computes from {inputs} must be small enough for a float32 to hold",
    "overflow": "the integers that {operator} computes from {inputs} must fit in 32 bits",
}


@dataclass(frozen=True)
class Guard:
    """A rule for a package's inputs, with the nodes that test it.

    Attributes:
        rule: The rule in words, as an error shows it.
        broken: Booleans of any shape. The rule is broken if one of them is true.
    """

    rule: str
    broken: Symbol


def bundle_guards(bundle: Bundle, model: ov.Model) -> list[Guard]:
    """Return the checks that a Predictor makes of a bundle's inputs, each as a rule with graph nodes that test it.

    They cover batch sizes, empty inputs, the ranges of integers, the signature's limits, NaN, and the CPU's INT8
    support. `model` is the bundle's graph, whose inputs the nodes read.
    """
    signature = bundle.signature
    inputs = {spec.name: Symbol(port) for spec, port in zip(signature.inputs, model.inputs, strict=True)}
    guards = list(_same_batch(signature, inputs))
    for spec in signature.inputs:
        if None in spec.shape and not may_be_empty(spec):
            guards.append(_not_empty(inputs[spec.name]))
        if spec.dtype in WIDE_INTEGERS:
            guards += _in_32_bits(spec.name, inputs[spec.name])
    for limit in signature.limits:
        guards += _within_limit(limit, inputs[limit.input])
    if bundle.manifest.modality.refuses_non_finite:
        name = signature.inputs[0].name
        guards.append(_finite(name, inputs[name]))
    if wants_range_checks(bundle):
        guards += map(_within_range, measure_ranges(model, signature))
    if bundle.has_full_range_weights:
        guards.append(_no_saturation(inputs[signature.inputs[0].name]))
    return guards


def image_guards(image: Symbol, axes: Axes, spec: ImagePreprocessing) -> list[Guard]:
    """Return the checks of a standalone graph's raw `image` input: not empty, not too large, and within any pixel
    range.

    `axes` holds its height and width before and after resizing, and `spec` is its preprocessing.
    """
    rows, columns = axes
    guards = [_not_empty(image)]
    if isinstance(spec.resize, int):
        rule = f"'{IMAGE}' must have at most {MAX_PIXELS:,} pixels when resized"
        guards.append(Guard(rule, rows.resized * columns.resized > MAX_PIXELS))
    if spec.pixel_range:
        black, white = spec.pixel_range
        # Some CPUs find a NaN greater than any number.
        too_bright = ((image > white) & image.apply(ops.is_finite)).reshape(-1).count(0).astype(np.float32)
        allowed = most_above_white(black, white, rows.original * columns.original * spec.channels)
        guards.append(Guard(f"'{IMAGE}' must be on the scale from {black:g} to {white:g}", too_bright > allowed))
        guards.append(_finite(IMAGE, image))
    return guards


def guarded(output: Symbol, guards: Sequence[Guard]) -> Symbol:
    """Return a node with the values of `output`, whose computation fails if the inputs break the rule of any guard."""
    if not guards:
        return output
    counts: Symbols = {}
    for guard in guards:
        count = guard.broken.reshape(-1).count(0)
        counts[guard.rule] = counts[guard.rule] + count if guard.rule in counts else count
    zeros = [_zero_or_failure(rule, count) for rule, count in counts.items()]
    return output[None].take(sum(zeros[1:], zeros[0]))


def _zero_or_failure(rule: str, count: Symbol) -> Symbol:
    """Return a zero whose computation fails, in a node named after the rule, if `count` is above zero."""
    size = (count > 0).astype(np.int64) + 2
    two_zeros = ops.broadcast(np.zeros(2, np.int64), size[None].port)
    two_zeros.set_friendly_name(f"Broken rule: {rule}")
    return Symbol(two_zeros).sum(0)


def _same_batch(signature: Signature, inputs: Symbols) -> Iterator[Guard]:
    """Yield guards that all inputs have one batch size. OpenVINO would pair a batch of one with every row."""
    if not signature.batched or signature.fixed_batch:
        return
    first, *others = inputs.values()
    for other in others:
        yield Guard("all inputs must have the same batch size", other.size(0).differs(first.size(0)))


def _not_empty(tensor: Symbol) -> Guard:
    return Guard("no input may be empty", tensor.apply(ops.shape_of) < 1)


def _in_32_bits(name: str, values: Symbol) -> Iterator[Guard]:
    """Yield guards that an input's 64-bit integers fit in the 32 bits that OpenVINO computes with."""
    rule = f"the values of '{name}' must fit in 32 bits"
    # Only a conversion that directly follows an input sees all 64 bits. Other nodes get the lower 32.
    whole = values.astype(np.float32)
    yield Guard(rule, whole.apply(ops.absolute) > 2**31)
    # A float rounds the integers next to the limit. Those beyond it change their sign when they are cut.
    yield Guard(rule, (whole < 0).differs(values < 0))


def _within_limit(limit: Limit, tensor: Symbol) -> Iterator[Guard]:
    """Yield guards that an input's values, or the length of one of its axes, keep a limit of the signature."""
    rule = str(limit)
    numbers = tensor.astype(np.int64) if limit.axis is None else tensor.apply(ops.shape_of).take(limit.axis)
    if limit.least is not None:
        yield Guard(rule, numbers < limit.least)
        if limit.step > 1:
            yield Guard(rule, (numbers - limit.least).apply(ops.floor_mod, np.int64(limit.step)) > 0)
    if limit.most is not None:
        yield Guard(rule, numbers > limit.most)


def _finite(name: str, values: Symbol) -> Guard:
    return Guard(f"'{name}' must hold no NaN or infinity", ~values.apply(ops.is_finite))


def _within_range(measured: MeasuredRange) -> Guard:
    """Return the guard that integers which the graph computes from its inputs stay within their allowed range."""
    least, greatest, low, high = map(Symbol, (measured.least, measured.greatest, measured.low, measured.high))
    broken = (least < low) | (greatest > high)
    if measured.problem != "overflow":
        # Nothing is picked from an empty axis.
        broken &= low <= high
    inputs = " and ".join(map(repr, measured.inputs))
    return Guard(_RANGE_RULES[measured.problem].format(inputs=inputs, operator=measured.operator), broken)


def _no_saturation(any_input: Symbol) -> Guard:
    """Return a guard that fails on a CPU whose INT8 sums saturate, as on x86 without VNNI.

    It adds a small INT8 layer to the graph, and checks that layer's result. `any_input` is any input of the model, and
    only keeps the layer from being computed at compile time.
    """
    # It has to depend on an input, or it would be worked out in float while compiling.
    zero = (any_input.reshape(-1)[:1].astype(np.float32) > np.finfo(np.float32).max / 2).count(0)
    pixels = symbol(BRIGHTEST) + zero.astype(np.float32)
    sums = Symbol(int8_layer(pixels.port.get_node()))
    return Guard("the CPU must have VNNI, without which the INT8 sums saturate", sums < UNSATURATED)
