"""A search predicts drops from output errors."""

import numpy as np
import pytest

from ovdeploy.search.study.forecast import Forecast, Observation


def test_a_strong_trial_tells_what_a_mild_one_s_few_labels_cannot():
    """The true drop is half of the error, and each trial's labels are off by a point."""
    random = np.random.default_rng(0)
    alone, together = [], []
    for _ in range(200):
        mild, strong = (Observation(error, error / 2 + random.normal(0, 0.01), 0.01, 0) for error in (0.02, 0.1))
        alone.append(mild.drop)
        together.append(Forecast([mild, strong], power=1).drop(0.02))
    assert np.mean(together) == pytest.approx(0.01, rel=0.15) and np.std(together) < np.std(alone) / 2


def test_a_precise_drop_is_kept_whatever_the_others_show():
    trials = [Observation(0.01, 0.009, 1e-5, 0), Observation(0.1, 0.02, 1e-5, 0)]
    assert [Forecast(trials, power=1).drop(error) for error in (0.01, 0.1)] == pytest.approx([0.009, 0.02], rel=0.01)


def test_a_gain_by_luck_does_not_make_every_error_free():
    assert Forecast([Observation(0.01, -0.005, 0.004, 0)], power=1).drop(0.1) > 0.01
