"""Real searches whose fastest candidate is inside the budget, but not confirmed."""

import numpy as np
import pytest
import torch
from torch import nn

import ovdeploy
import planted
from ovdeploy.evaluation.budget import Verdict
from ovdeploy.search.study.records import StudyTrial


@pytest.fixture
def close_calls():
    """A model whose labels are its own answers, so that INT8 loses a point or two; its data; and that verdict."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 2))
    inputs = np.random.default_rng(0).normal(size=(4000, 256)).astype("f")
    model[-1].bias.data -= model(torch.tensor(inputs)).mean(0).detach()
    data = {"x": inputs, "y": model(torch.tensor(inputs)).argmax(1).numpy()}
    bundle = planted.exported(model, inputs, task="classification")
    return bundle, data, ovdeploy.quantize(bundle, data, drop=0.2, output="plain.ov")


def test_a_search_goes_on_to_a_confirmed_model_and_names_the_faster_one(close_calls):
    bundle, data, plain = close_calls
    result = ovdeploy.quantize(bundle, data, drop=plain.drop * 1.1, output="q.ov")
    assert (result.met, result.faster_unconfirmed) == (True, "plain INT8")
    assert result.float_layers and result.drop_bound <= result.allowed_drop


def test_a_borderline_trial_that_is_not_confirmed_is_no_miss(close_calls, monkeypatch):
    bundle, data, _ = close_calls
    monkeypatch.setattr(StudyTrial, "has_margin", lambda *_: False)
    few = {name: values[:100] for name, values in data.items()}
    result = ovdeploy.optimize(bundle, few, drop=0.05, max_trials=0, output="o.ov")
    assert result.is_unconfirmed and result.precision != "fp32"


def test_room_for_unseen_damage_is_not_taken_for_a_standard_error():
    verdict = Verdict(drop=0.008, drop_interval=(0.007, 0.03), allowed_drop=0.01, samples=1000)
    assert StudyTrial(0, "", "searched", "complete", drop=0.009, borderline=True).has_margin(verdict, 1000)


def test_a_budget_of_zero_does_not_ask_for_more_samples(cli):
    inputs = np.eye(3, dtype="f")[np.arange(90) % 3] + np.random.default_rng(0).uniform(0, 0.3, (90, 3)).astype("f")
    np.savez("data.npz", x=inputs, y=np.arange(90) % 3)
    planted.exported(planted.linear(np.eye(3)), inputs, task="classification")
    outcome = cli("quantize", "m.ov", "--data", "data.npz", "--drop", 0, "--no-report")
    assert outcome.status == 4 and "only a clear gain" in outcome.out
