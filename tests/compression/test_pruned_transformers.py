"""`optimize` removes a transformer's heads and neurons, from a graph alone and with no labels."""

import gc
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ovdeploy
from ovdeploy.data.related import fingerprint
from ovdeploy.evaluation import evaluator
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.graph.layers import weighted_layers
from ovdeploy.pruning import kept_survey
from ovdeploy.search.study.rewrite_planner import RewritePlanner
from ovdeploy.search.study.supervisor import TrialSupervisor
from ovdeploy.transforms import unit_pruner

SHAPE = (12, 16)


class Spare(nn.Module):
    """A transformer whose second block does next to nothing, as do three quarters of the first one's neurons."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(16, 64), nn.Linear(64, 3)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(64, 4, 512, 0, batch_first=True) for _ in range(2))
        first, second = self.blocks
        for weights in (first.linear2.weight[:, 128:], second.linear2.weight, second.self_attn.out_proj.weight):
            weights.data *= 1e-3
        self.head.weight.data *= 10

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(1))


def sequences(count, seed):
    random = np.random.default_rng(seed)
    return (random.normal(size=(count, *SHAPE)) + 2 * random.normal(size=(count, 1, 16))).astype(np.float32)


@pytest.fixture(scope="module")
def onnx_file(store):
    torch.manual_seed(0)
    bundle = ovdeploy.export(Spare().eval(), input_shape=(1, *SHAPE), output=store / "spare.ov")
    return next(bundle.path.glob("*.onnx"))


@pytest.fixture(autouse=True)
def _untuned(monkeypatch):
    monkeypatch.setattr("ovdeploy.search.study.selection._tuned", lambda *_: None)


def weights_in(bundle):
    return sum(np.prod(list(layer.get_input_shape(1))) for layer in weighted_layers(bundle.read_model()))


def test_an_onnx_file_loses_its_spare_units_and_its_recipe_repeats_that(cli, onnx_file):
    np.save("data.npy", sequences(500, seed=0))
    options = {"task": "classification", "drop": 0.02, "confidence": 0.5}
    result = ovdeploy.optimize(onnx_file, "data.npy", max_trials=2, output="out.ov", **options)
    assert result.met and "pruned" in result.method and result.precision == "int8"
    assert weights_in(result.bundle) < 0.4 * weights_in(ovdeploy.Bundle(onnx_file.parent))
    assert [one.title for one in result.candidates[:2]] == ["FP32", "plain INT8"]

    unseen = sequences(200, seed=1)
    classes = [ovdeploy.Predictor(path)(unseen).argmax(1) for path in (onnx_file.parent, "out.ov")]
    assert np.mean(classes[0] == classes[1]) > 0.93 and len(set(classes[0])) == 3

    assert cli("optimize", "--config", "out.toml", "-o", "again.ov").status == 0
    assert Path("again.ov/model.bin").read_bytes() == Path("out.ov/model.bin").read_bytes()


@pytest.mark.parametrize("extra", [0, 600], ids=["spare search samples", "calibration data with copies"])
def test_no_score_is_taken_on_a_sample_that_was_fitted_to(onnx_file, monkeypatch, extra):
    fitted, scored = set(), set()

    def fitting(*arguments):
        calls, sources = fitting_calls(*arguments)
        fitted.update(map(fingerprint, calls))
        assert sources == {"calibration_data" if extra else "data": len(calls)}
        return calls, sources

    def scoring(own, model, **options):
        scores = search_scores(own, model, **options)
        if fitted:
            scored.update(map(fingerprint, own.data.subset([*scores.indices, *own._split.held_out])))
        return scores

    fitting_calls, search_scores = unit_pruner.fitting_calls, Evaluator.search_scores
    monkeypatch.setattr(unit_pruner, "fitting_calls", fitting)
    monkeypatch.setattr(Evaluator, "search_scores", scoring)
    data = sequences(600, seed=0)
    more = np.concatenate([sequences(extra, seed=1), data[:200]]) if extra else None
    options = {"task": "classification", "drop": 0.5, "search": {"pruned_work": 0.3}, "max_trials": 1}
    ovdeploy.optimize(onnx_file, data, calibration_data=more, output="out.ov", **options)
    assert len(fitted) > max(extra - 1, 128) and len(scored) > 300 and fitted.isdisjoint(scored)


def test_distillation_follows_the_fit_where_the_user_asks_for_it(cli, onnx_file):
    np.save("data.npy", sequences(200, seed=0))
    search = ["--search", "pruned-work=0.3", "--search", "recovery-steps=3", "--max-trials", 1]
    outcome = cli(
        "optimize", onnx_file.parent, "--data", "data.npy", "--task", "classification", "--drop", 0.5, *search
    )
    assert "distilled for 3 steps" in outcome.err and "Distillation " in outcome.err


def test_the_outlook_names_twice_the_budget_and_the_speed_that_less_work_would_give(onnx_file, monkeypatch):
    def work_within(planner, allowed):
        asked.append(allowed)
        return min(trial.work for trial in planner._study.trials) / 2

    asked = []
    monkeypatch.setattr(RewritePlanner, "work_within", work_within)
    options = {"task": "classification", "drop": 0.02, "confidence": 0.5, "max_trials": 1, "cascade": False}
    result = ovdeploy.optimize(onnx_file, sequences(500, seed=0), output="out.ov", **options)
    assert asked == [0.04] and result.outlook.drop == 0.04
    assert result.outlook.speedup == pytest.approx(2 * result.speedup)


def test_a_later_run_reuses_the_survey_and_the_fit_and_gives_the_same_model(onnx_file, monkeypatch):
    def pruned(share, seed=0):
        options = {"task": "classification", "drop": 0.5, "search": {"pruned_work": share}, "max_trials": 1}
        result = ovdeploy.optimize(onnx_file.parent, sequences(100, seed), output="out.ov", **options)
        return result.candidates[-1].state == "complete" and Path("out.ov/model.bin").read_bytes()

    afresh = pruned(0.3)
    monkeypatch.setenv("OVDEPLOY_REUSE_GB", "1")
    milder = pruned(0.15)
    monkeypatch.setattr(kept_survey, "survey", None)
    assert pruned(0.3) == afresh != milder
    assert not pruned(0.3, seed=1)
    monkeypatch.setattr(kept_survey, "refit", None)
    assert pruned(0.15) == milder


def test_a_large_models_float_engine_is_freed_between_steps_and_the_result_stays(onnx_file, monkeypatch):
    def outcome():
        options = {"task": "classification", "drop": 0.2, "search": {"pruned_work": 0.3}, "max_trials": 1}
        result = ovdeploy.optimize(onnx_file.parent, sequences(200, seed=0), output="out.ov", **options)
        return result.method, result.drop, result.drop_interval, Path("out.ov/model.bin").read_bytes()

    def watched(*arguments):
        engine = float_engine(*arguments)
        engines.add(engine)
        return engine

    def calibrate(*arguments, **options):
        gc.collect()
        alive.append(len(engines))
        return usual_calibrate(*arguments, **options)

    usual = outcome()
    engines, alive = weakref.WeakSet(), []
    float_engine, usual_calibrate = evaluator._float_engine, TrialSupervisor.calibrate
    monkeypatch.setattr(evaluator, "LARGE_MODEL_BYTES", 0)
    monkeypatch.setattr(evaluator, "_float_engine", watched)
    monkeypatch.setattr(Evaluator, "rough_distance", lambda own, model: own.distance(model).divergence)
    monkeypatch.setattr(TrialSupervisor, "calibrate", calibrate)
    assert outcome() == usual and alive == [0]


def test_ignored_layers_keep_their_units(onnx_file):
    options = {"task": "classification", "drop": 0.5, "search": {"pruned_work": 0.15}, "max_trials": 1}
    source = onnx_file.parent
    result = ovdeploy.optimize(source, sequences(100, seed=0), ignore="blocks.1", output="out.ov", **options)
    trial = ovdeploy.Bundle(result.study / "candidates" / str(result.candidates[-1].number) / "model.ov")
    sizes = [np.prod(list(layer.get_input_shape(1))) for layer in weighted_layers(trial.read_model())]
    assert sizes.count(64 * 512) == 2


def test_a_class_that_the_data_lacks_stops_the_pruning_unless_the_user_allows_it(cli, onnx_file):
    data = sequences(500, seed=0)
    classes = ovdeploy.Predictor(onnx_file.parent)(data).argmax(1)
    np.save("narrow.npy", data[classes != 1])
    given = ["optimize", onnx_file, "--task", "classification", "--data", "narrow.npy", "--drop", 0.05]
    given += ["--confidence", 0.5, "--max-trials", 1, "--no-cascade", "-o", "out.ov"]
    careful = cli(*given)
    assert "the data has no sample of class" in " ".join(careful.err.split()) and "neurons pruned" not in careful.out
    assert "Skipping dropped blocks" in careful.err and "dropped" not in careful.out
    asked_for = cli(*given, "--search", "pruned-work=0.2", "--json").json
    assert any("neurons cost: the data has no sample of class" in told for told in asked_for["warnings"])
    shown = " ".join(cli(*given, "--specialize").out.split())
    assert "of 1,024 neurons" in shown and "inputs of --data" in shown
    assert "Its weights were fitted again to" in Path("out.html").read_text()


def test_a_fault_in_a_reduction_only_skips_it(onnx_file, monkeypatch):
    monkeypatch.setattr(kept_survey, "survey", lambda *_: {}["an unusual node"])
    options = {"task": "classification", "drop": 0.5, "confidence": 0.5, "max_trials": 1, "specialize": True}
    result = ovdeploy.optimize(onnx_file.parent, sequences(100, seed=0), cascade=False, output="out.ov", **options)
    assert result.met and "pruned" not in result.method
