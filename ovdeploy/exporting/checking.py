"""Compares an exported model's outputs with its original's.

An export that is wrong only at extreme input sizes or values is accepted, with limits that refuse such inputs.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from ovdeploy import journal
from ovdeploy.errors import IntegerRangeError, gist
from ovdeploy.evaluation.parity import TOLERANCES, compare_outputs, failed
from ovdeploy.exporting.cases import Cases
from ovdeploy.exporting.probing import Run
from ovdeploy.exporting.reference import Case, Extreme
from ovdeploy.parity import OutputParity, Parity
from ovdeploy.signature import Limit, Signature, Tensors

_MOST_HALVINGS = 8


class IntegerRangeFailure(OutputParity):
    """The failed comparison of an output that could not be computed, because an integer grew too large for OpenVINO."""


def check(run: Run, cases: Sequence[Case], tolerance: float) -> Parity:
    """Run a model on each case, and return how closely its outputs match the expected ones."""
    return Parity.of([_compare(run, case, tolerance) for case in cases])


def check_within_limits(run: Run, signature: Signature, cases: Cases, tolerance: float) -> tuple[Parity, Signature]:
    """Run an exported model on the cases. Return how closely it matches the expected outputs, and its signature.

    A mismatch on an ordinary case fails the comparison. A mismatch on a case that is marked as extreme does not: the
    returned signature gets a limit instead, which refuses inputs of that size or value.
    """
    results: list[list[OutputParity]] = []
    for group in (cases.usual, cases.further):
        results += _compare_all(run, [case for case in group if not case.extreme], tolerance, len(results))
        if results and not Parity.of(results).passed:
            return Parity.of(results), signature
    sides: dict[object, list[tuple[Extreme, Case]]] = defaultdict(list)
    for case in cases:
        extreme = case.extreme
        if extreme:
            is_below_usual = extreme.value < extreme.usual
            sides[extreme.inputs, extreme.axis, is_below_usual].append((extreme, case))
    limits = [*signature.limits, *cases.unchecked]
    for side in sides.values():
        passed = [side[0][0].usual]
        for extreme, case in sorted(side, key=lambda pair: abs(pair[0].value - pair[0].usual)):
            result = _compare(run, case, tolerance)
            if not Parity.of([result]).passed:
                # Several cases may share a value.
                good = next(value for value in reversed(passed) if value != extreme.value)
                limits += _limits(extreme, _last_good(run, extreme, good, tolerance))
                break
            passed.append(extreme.value)
            results.append(result)
    return Parity.of(results), dataclasses.replace(signature, limits=_tightest(limits))


def warn_of_limits(saved: Signature, planned: Signature) -> None:
    """Warn the user of each limit on the inputs that the `saved` export has, and the `planned` one did not."""
    for limit in saved.limits:
        if limit not in planned.limits:
            journal.warn(f"In this export {limit}: {limit.reason}. Predictor refuses other inputs.")


def _tightest(limits: Sequence[Limit]) -> tuple[Limit, ...]:
    loosest_first = sorted(limits, key=lambda limit: (limit.least or 0) - (limit.most or 0))
    tightest = {}
    for limit in loosest_first:
        kind = (limit.input, limit.axis, limit.least is None, limit.most is None, limit.step)
        tightest[kind] = limit
    return tuple(tightest.values())


def _last_good(run: Run, extreme: Extreme, good: int, tolerance: float) -> int:
    """Return the size nearest to the failing `extreme.value` at which the export was seen to match the original.

    It bisects, for a few steps, between that value and `good`, a size that is known to pass.
    """
    bad = extreme.value
    for _ in range(_MOST_HALVINGS):
        if abs(good - bad) < 2 * extreme.step:
            break
        middle = good + (bad - good) // extreme.step // 2 * extreme.step
        case = extreme.remake(middle)
        if case and check(run, [case], tolerance).passed:
            good = middle
        else:
            bad = middle
    return good


def _limits(extreme: Extreme, good: int) -> list[Limit]:
    least, most = (good, None) if extreme.value < good else (None, good)
    reason = f"it differs from the original at {extreme.value:,}"
    return [Limit(name, extreme.axis, least, most, reason) for name in extreme.inputs]


def _compare_all(run: Run, cases: Sequence[Case], tolerance: float, passed: int) -> list[list[OutputParity]]:
    """Compare the model with the original on each case. `passed` is the number of cases that have passed before.

    On a few inputs, such as a row of equal values, the original itself may amplify its rounding without bound. If at
    least half of the cases pass as they are, the others may be off by as much as that rounding explains.
    """
    results = [_compare(run, case, tolerance) for case in cases]
    failures = [place for place, result in enumerate(results) if not Parity.of([result]).passed]
    if 2 * len(failures) <= passed + len(cases):
        for place in failures:
            results[place] = _compare(run, cases[place], tolerance, may_be_unstable=True)
    return results


def _compare(run: Run, case: Case, tolerance: float, *, may_be_unstable: bool = False) -> list[OutputParity]:
    try:
        outputs = run(case.inputs)
    # Each runtime has error types of its own.
    except Exception as error:
        failures = failed(case.expected, case.name, f"cannot be computed ({gist(error.__cause__ or error, 260)})")
        if isinstance(error, IntegerRangeError):
            return [IntegerRangeFailure(**dataclasses.asdict(failure)) for failure in failures]
        return failures
    results = compare_outputs(case.expected, outputs, case.name, tolerance)
    if case.noise and Parity.of([results]).worst.excess > 1 and all(result.problem is None for result in results):
        noise = case.noise(tolerance)
        if may_be_unstable and case.instability:
            noise = noise | {name: np.maximum(noise[name], error) for name, error in case.instability().items()}
        if case.scatter and tolerance == TOLERANCES["int8"]:
            noise = noise | _within_scatter(case.expected, outputs, case.scatter())
        return compare_outputs(case.expected, outputs, case.name, tolerance, noise)
    return results


def _within_scatter(expected: Tensors, outputs: Tensors, scatter: Mapping[str, float]) -> Tensors:
    """Return, by output name, the absolute errors of a quantized export that are small enough to forgive.

    `scatter` is each output's RMS change in the original model when its inputs move very slightly. An output is
    forgiven if its RMS error is at most twice that, and at most half its standard deviation. In a deep model, one value
    that rounds the other way tips many more, until single outputs are far apart.
    """
    errors = {}
    for (name, wanted), got in zip(expected.items(), outputs.values(), strict=True):
        if name in scatter and wanted.shape == got.shape:
            error = np.abs(wanted - got.astype(np.float64))
            if np.sqrt(np.mean(np.square(error))) <= min(2 * scatter[name], 0.5 * wanted.std()):
                errors[name] = error
    return errors
