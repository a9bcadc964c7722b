"""`optimize` ends no worse than a simpler command, also where INT8 misses, on a resume and from a recipe."""

import pytest

import ovdeploy
from fake_devices import Bf16Core
from ovdeploy.compression.select import EvaluatedModel
from ovdeploy.search.study import selection
from ovdeploy.search.study.loop import SearchLoop
from ovdeploy.search.study.standings import Standings
from ovdeploy.search.study.steering import Steering

SMALLER = {"allow_resize": True, "search": {"input_size": 12}, "max_trials": 1, "drop": 0.5, "confidence": 0.5}


@pytest.fixture(autouse=True)
def quick(scripted_speeds, monkeypatch):
    scripted_speeds(lambda _: (100, 100))
    monkeypatch.setattr(selection, "_tuned", lambda *_: None)


@pytest.fixture
def int8_misses_three_times(monkeypatch):
    def secure(loop):
        loop.runner.session.evaluator.resume(3)
        yield from ()
        return []

    monkeypatch.setattr(selection, "secure", secure)


def test_the_last_test_goes_to_bf16_which_wins_even_if_it_is_not_confirmed(
    bundle, images, monkeypatch, int8_misses_three_times, own_default
):
    Bf16Core(monkeypatch)
    # The stand-in's kernels are really FP32.
    monkeypatch.setattr(EvaluatedModel, "is_compressed", True)
    result = ovdeploy.optimize(bundle, images, max_trials=0, drop=0.005, confidence=0.999, output="out.ov")
    assert (result.method, result.met, result.looks) == ("BF16", None, 4)


def test_no_test_is_kept_where_no_fixed_candidate_could_use_it(bundle, images, monkeypatch, int8_misses_three_times):
    monkeypatch.setattr(SearchLoop, "_fixed_names", lambda _: [])
    result = ovdeploy.optimize(bundle, images, output="out.ov", **SMALLER)
    assert (result.input_size, result.looks) == ((12, 12), 4)


def test_a_resume_repairs_int8_where_the_time_had_run_out(stubborn_bundle, images):
    options = {"max_trials": 0, "confidence": 0.5, "output": "out.ov"}
    hurried = ovdeploy.optimize(stubborn_bundle, images, timeout=0.01, **options)
    assert [one.title for one in hurried.candidates] == ["FP32", "plain INT8"] and hurried.method == "FP32"
    assert ovdeploy.optimize(stubborn_bundle, images, resume=True, **options).method == "INT8, 2 layers in float"


def test_a_recipes_trial_is_tested_whatever_its_own_forecast(bundle, images, monkeypatch):
    monkeypatch.setattr(Steering, "excess", lambda *_: 1.0)
    assert ovdeploy.optimize(bundle, images, output="out.ov", **SMALLER).input_size == (12, 12)


def test_samples_that_ranked_a_model_are_not_in_its_verdict(bundle, images, monkeypatch, int8_misses_three_times):
    score = Standings.score
    monkeypatch.setattr(Standings, "score", lambda own, one: score(own, one) + (one.fixed_name == "INT8 weights"))
    result = ovdeploy.optimize(bundle, images, objective="accuracy", max_trials=0, confidence=0.5, output="out.ov")
    assert (result.method, result.samples) == ("INT8 weights", 108)
