import math

import numpy as np
import pytest
from scipy import stats

import ovdeploy
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.evaluation.budget import TEST_SHARES, Budget
from ovdeploy.evaluation.paired_scores import PairedScores
from ovdeploy.tasks.classification import Classification
from ovdeploy.tasks.metrics import Metric

HITS = Metric("top1", record=None)
ERROR = Metric("mse", record=None, higher_is_better=False, is_share=False)


def hits(both, lost, gained, neither):
    before = [True] * (both + lost) + [False] * (gained + neither)
    return PairedScores(HITS, before, [True] * both + [False] * lost + [True] * gained + [False] * neither)


def simulated(rng, count, drop, churn):
    return hits(*rng.multinomial(count, [0.8, churn + drop, churn, 0.2 - 2 * churn - drop]))


def test_a_drop_equal_to_the_budget_is_met_and_one_sample_more_is_not():
    assert Budget(0.01, confidence=0.5).judge(hits(600, 7, 0, 93)).met
    assert Budget(0.01, confidence=0.5).judge(hits(600, 8, 0, 92)).met is False


def test_a_relative_budget_is_a_share_of_the_baseline():
    scores = hits(492, 8, 0, 500)
    assert Budget(0.01, confidence=0.5).judge(scores).met
    verdict = Budget(0.01, relative=True).judge(scores)
    assert (verdict.met, verdict.allowed_drop) == (False, pytest.approx(0.005))


def test_without_a_change_the_interval_is_wilsons_bound_and_not_zero():
    low, high = hits(90, 0, 0, 10).interval(0.025)
    assert high == pytest.approx(stats.binomtest(0, 100).proportion_ci(method="wilson").high)
    assert low == pytest.approx(-high)


def test_the_interval_covers_the_true_drop_95_times_in_100():
    rng = np.random.default_rng(0)
    bounds = np.array([simulated(rng, 700, 0.01, 0.01).interval(0.025) for _ in range(1500)])
    assert 0.935 <= np.mean((bounds[:, 0] <= 0.01) & (bounds[:, 1] >= 0.01)) <= 0.97


def test_lower_is_better_makes_a_rise_the_drop_and_the_interval_holds_students():
    rng = np.random.default_rng(0)
    before = rng.random(40)
    after = before + rng.normal(0.1, 0.05, 40)
    verdict = Budget(0.05).judge(PairedScores(ERROR, before.tolist(), after.tolist()))
    assert not verdict.met
    student, (low, high) = stats.ttest_rel(after, before).confidence_interval(), verdict.drop_interval
    assert low < student.low < student.high < high < low + 2.5 * (student.high - student.low)


def test_a_pooled_metrics_interval_comes_close_to_the_exact_one():
    rng = np.random.default_rng(0)
    before, after = rng.random(400).tolist(), rng.random(400).tolist()
    pooled = Metric("pooled", None, value=lambda records: sum(records) / len(records), is_share=False)
    exact = PairedScores(ERROR, before, after).standard_error
    assert PairedScores(pooled, before, after).standard_error == pytest.approx(exact, rel=0.3)


def test_confidence_lets_the_upper_bound_decide():
    few, many = hits(90, 0, 0, 10), hits(9000, 20, 10, 970)
    assert Budget(0.01, confidence=0.5).judge(few).met
    assert Budget(0.01).judge(few).met is None
    assert Budget(0.01, confidence=0.95).judge(many).met


def test_the_samples_asked_for_are_about_enough():
    verdict = Budget(0.01).judge(hits(400, 6, 4, 90))
    factor = math.ceil(verdict.samples_needed / 500)
    assert not verdict.certain
    assert Budget(0.01).judge(hits(400 * factor, 6 * factor, 4 * factor, 90 * factor)).certain
    assert not Budget(0.01).judge(hits(*(count * (factor // 2) for count in (400, 6, 4, 90)))).certain


@pytest.mark.parametrize(("count", "churn"), [(500, 0.0), (500, 0.01), (3000, 0.01)])
def test_confidence_passes_at_most_5_percent_just_over_the_budget_with_every_look_taken(count, churn):
    rng, budget = np.random.default_rng(1), Budget(0.01, confidence=0.95)
    passes = [
        any(budget.judge(simulated(rng, count, 0.0101, churn), test).met for test in range(len(TEST_SHARES)))
        for _ in range(1000)
    ]
    assert np.mean(passes) <= 0.05


def test_a_search_aims_one_standard_error_inside_and_at_most_half():
    assert Budget(0.01).aim(hits(90, 1, 1, 8)) == pytest.approx(0.005)
    assert Budget(0.01).aim(hits(9000, 50, 50, 900)) == pytest.approx(0.009, abs=1e-5)


def test_nan_and_zero_get_a_clear_answer():
    assert not Budget(1).judge(PairedScores(ERROR, [1.0, 2.0], [1.0, math.nan])).met
    with pytest.raises(ovdeploy.InputError, match="metric is nan"):
        Budget().judge(PairedScores(ERROR, [1.0, math.nan], [1.0, 2.0]))
    with pytest.raises(ovdeploy.InputError, match="relative budget means nothing"):
        Budget(relative=True).judge(PairedScores(ERROR, [0.0, 0.0], [1.0, 2.0]))


@pytest.mark.parametrize("arguments", [{"drop": -0.01}, {"drop": math.nan}, {"drop": math.inf}, {"confidence": 95}])
def test_a_senseless_budget_is_refused(arguments):
    with pytest.raises(ovdeploy.InputError, match="it must be"):
        Budget(**arguments)


def test_confidence_holds_for_pooled_metrics_where_damage_is_rare():
    manifest = Manifest(None, task="classification", labels=("a", "b"))
    f1, own = (
        Classification.metrics["f1"](Classification(manifest)),
        Metric("own", None, lambda hits: sum(hits) / len(hits), is_share=False),
    )
    rng, budget, passes = np.random.default_rng(0), Budget(0.01, confidence=0.95), []
    for _ in range(150):
        truth = (rng.random(500) < 0.02).astype(int)
        # Missing 4.5% of the rare class costs 1.2 points of macro F1.
        predicted = truth * (rng.random(500) > 0.045)
        pairs = [list(zip(truth.tolist(), side.tolist(), strict=True)) for side in (truth, predicted)]
        hits = [1.0] * 150, (rng.random(150) > 0.011).tolist()
        passes.append([budget.judge(PairedScores(f1, *pairs)).met, budget.judge(PairedScores(own, *hits)).met])
    assert np.array(passes, bool).mean(0).max() <= 0.05
