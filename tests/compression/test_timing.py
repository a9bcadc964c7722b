"""Which samples the verbs with a budget time their models on."""

import numpy as np
import pytest

from ovdeploy.compression.timing import spread_over_sizes
from ovdeploy.runtime.timing import Timing, item_by_item


def test_a_few_timed_samples_have_the_mean_length_of_all_in_no_sorted_order():
    lengths = np.random.default_rng(0).lognormal(3, 0.8, 128).astype(int) + 1
    feeds = [{"ids": np.zeros((1, length))} for length in lengths]
    chosen = [feed["ids"].size for feed in spread_over_sizes(feeds, 8)]
    assert np.mean(chosen) == pytest.approx(lengths.mean(), rel=0.03)
    assert len(chosen) == 8 and chosen != sorted(chosen)
    assert len(spread_over_sizes(feeds[:3], 8)) == 3


def test_every_round_runs_each_sample_equally_often():
    seen = []
    durations, _ = item_by_item(seen.append, ["short", "middling", "long"])(0)
    assert seen[1:] == ["short", "middling", "long"] and len(durations) == 3


def test_samples_that_differ_count_by_their_mean_and_are_not_taken_for_noise():
    calls = [0.001, 0.004, 0.010]
    timing = Timing(((calls, sum(calls)),) * 4, items=3)
    assert timing.mean_ms == pytest.approx(5)
    assert not timing.is_noisy(calls_are_alike=True)
    stalled = [0.002, 0.008, 0.020] * 3 + calls
    assert Timing(((stalled, sum(stalled)),) * 4, items=3).is_noisy(calls_are_alike=True)
