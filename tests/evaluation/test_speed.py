"""Choices by speed, on scripted timings."""

import itertools

import pytest

from ovdeploy.evaluation.speed import speedup_reaches
from ovdeploy.runtime.timing import Timing


def timing(*durations):
    return Timing(tuple(([duration] * 10, duration * 10) for duration in durations))


def scripted(*seconds):
    """Each call times the reference at 1 s, and the other at the next of `seconds`, round by round."""
    calls, script = [], itertools.cycle(seconds)

    def measure():
        calls.append(next(script))
        return [timing(*[1.0] * len(calls[-1])), timing(*calls[-1])]

    return measure, calls


@pytest.mark.parametrize(("wanted", "reaches"), [(1.0, True), (1.5, True), (2.5, False)])
def test_a_clear_difference_is_timed_once(wanted, reaches):
    measure, calls = scripted([0.5, 0.51, 0.49, 0.5, 0.5])
    assert speedup_reaches(measure, wanted) == (pytest.approx(2), reaches)
    assert len(calls) == 1


def test_a_close_call_is_timed_again_until_it_is_clear():
    measure, calls = scripted([0.93, 1.01, 0.95, 1.0, 0.96])
    assert speedup_reaches(measure, 1.0)[1] is True
    assert len(calls) == 2


def test_a_lead_within_the_noise_decides_nothing():
    measure, calls = scripted([0.95, 1.05, 0.99, 1.04, 0.96])
    speedup, reaches = speedup_reaches(measure, 1.0)
    assert (speedup > 1, reaches, len(calls)) == (True, None, 3)


def test_a_busy_machine_decides_nothing():
    assert speedup_reaches(scripted([0.2, 0.5, 0.2, 0.6, 0.3])[0], 1.0)[1] is None
