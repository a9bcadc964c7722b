import numpy as np
import pytest

from ovdeploy.evaluation.parity import compare_outputs
from ovdeploy.parity import Parity


def parity(expected, actual):
    return Parity.of([compare_outputs({"y": np.array(expected)}, {"y": np.array(actual)}, "a case", 1e-3)])


@pytest.mark.parametrize(
    ("expected", "actual", "passed"),
    [
        ([100.0, 90.0, 80.0, 70.0, 0.1], [100.0, 90.0, 80.0, 70.0, 0.15], True),
        ([2000.0, 1900.0, 0.5, 0.2], [2000.0, 1900.0, 0.7, 0.2], False),
        ([-1e9, 1.0, 2.0], [-1e9, 1.5, 2.0], False),
        ([100.0, 1.0], [100.0, 1.2], False),
        ([1e-4, 2e-4], [2e-4, 1e-4], False),
        ([1.0, 2.0], [2.0, 4.0], False),
        ([1.0, 2.0], [1.0, np.nan], False),
        ([1.0, -np.inf], [1.0, -np.inf], True),
        ([1.0, -np.inf], [1.0, 0.0], False),
        ([1.0, 1.0], [1.0], False),
        ([100000, 1], [100001, 1], False),
        ([3.0, 1e-4, 1e-4, 1e-4], [3.0, 1.08e-4, 1e-4, 1e-4], True),
        ([3.0, 1e-4, 1e-4, 1e-4], [3.0, 1.5e-4, 1e-4, 1e-4], False),
    ],
)
def test_what_counts_as_the_same(expected, actual, passed):
    assert parity(expected, actual).passed == passed


def test_the_largest_error_is_reported():
    assert parity([1.0, 2.0], [1.25, 2.5]).max_abs_error == 0.5
