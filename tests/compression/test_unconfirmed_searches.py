"""What the passes that train, prune and search do after a verdict that is not confirmed."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

import ovdeploy
import tiny
from ovdeploy.evaluation.evaluator import Evaluator


@pytest.fixture
def verdicts(monkeypatch):
    """Takes each held-out test's `met` in turn. The models and their scores stay real."""

    def script(*outcomes):
        remaining, test = list(outcomes), Evaluator.test

        def scripted(evaluator, *arguments, **options):
            verdict, scores = test(evaluator, *arguments, **options)
            return dataclasses.replace(verdict, met=remaining.pop(0) if remaining else False), scores

        monkeypatch.setattr(Evaluator, "test", scripted)
        monkeypatch.setattr(Evaluator, "could_confirm", lambda evaluator: evaluator.tests_left > 0)

    return script


@pytest.mark.parametrize(
    "command",
    [["finetune", "--epochs", 1], ["prune", "--epochs", 1, "--macs", 0.1], ["optimize", "--max-trials", 0]],
    ids=lambda command: command[0],
)
def test_too_few_samples_give_a_bundle_after_one_test_and_exit_4(cli, bundle, train_images, command):
    few = tiny.write_folder(Path("few"), *tiny.pictures(45, seed=7))
    given = [bundle.path, "--arch", tiny.ARCH, "--data", few, "--train-data", train_images, "-o", "out.ov"]
    outcome = cli(command[0], *given, *command[1:], "--drop", 0.005, "--confidence", 0.999, "--json")
    assert (outcome.status, outcome.json["met"], outcome.json["looks"]) == (4, None, 1), outcome.err
    assert outcome.json["method"] != "FP32" and Path("out.ov/model.xml").exists()


def test_pruning_goes_back_a_step_for_a_confirmed_model(bundle, images, verdicts):
    verdicts(True, None, True)
    options = {"arch": tiny.ARCH, "drop": 1, "step": 0.3, "output": "out.ov"}
    smallest, safer = (ovdeploy.prune(bundle, images, **options) for _ in range(2))
    assert (safer.met, safer.looks) == (True, 2) and 0 < safer.macs_removed < smallest.macs_removed


def test_a_study_keeps_a_confirmed_model_over_a_faster_one_that_is_not(bundle, images, verdicts):
    verdicts(True, None)
    options = {"allow_resize": True, "search": {"input_size": 12}, "drop": 0.5, "max_trials": 1}
    result = ovdeploy.optimize(bundle, images, output="out.ov", **options)
    assert (result.met, result.method, result.input_size) == (True, "plain INT8", None)
    assert result.faster_unconfirmed.startswith("12-pixel input")


def test_an_earlier_epoch_that_is_published_comes_with_its_own_weights(
    bundle, images, train_images, verdicts, monkeypatch
):
    verdicts(None)
    # Before training, this model is the original itself, which needs no confirming.
    monkeypatch.setattr(Evaluator, "is_original", lambda *_: False)
    options = {"arch": tiny.ARCH, "precision": "fp32", "distill": False, "epochs": 2, "lr": 0.01, "drop": 1}
    result = ovdeploy.finetune(bundle, images, train_data=train_images, output="out.ov", **options)
    assert result.is_unconfirmed and "no epoch" in result.method and len(result.history) == 3
    saved, x = tiny.TinyNet().eval(), tiny.tensors(tiny.pictures(4, seed=6)[0])
    saved.load_state_dict(load_file("out.safetensors"), strict=False)
    np.testing.assert_allclose(ovdeploy.Predictor("out.ov")(x), tiny.run_torch(saved, x), atol=1e-4)
