"""A class or a column that is lost is a miss, however little the metric moves."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ovdeploy
import planted
from ovdeploy.evaluation.budget import Budget
from ovdeploy.signature import TensorSpec
from ovdeploy.tasks.output_error import OutputError
from ovdeploy.tasks.samples import Objects
from scripted_models import compared


def with_rare_class(rare, lost, count=5000):
    truth = np.r_[np.arange(count - rare) % 3, np.full(rare, 3)]
    answers = truth.copy()
    answers[count - lost :] = 0
    return np.eye(4)[truth], np.eye(4)[answers], truth


@pytest.mark.parametrize("metric", [None, "agreement", lambda scores, y: np.mean(scores.argmax(1) == y)])
def test_a_lost_rare_class_is_a_miss_under_any_metric(metric):
    verdict = Budget(0.01).judge(compared("classification", *with_rare_class(20, 20), metric=metric))
    assert verdict.drop == pytest.approx(0.004)
    assert (verdict.met, verdict.faults) == (False, ("the F1 of class '3' falls from 100% to 0%, on 20 samples",))


@pytest.mark.parametrize(
    ("rare", "lost", "met", "is_named"), [(20, 10, False, True), (3, 3, None, True), (20, 1, True, False)]
)
def test_weaker_evidence_is_named_and_chance_is_not(rare, lost, met, is_named):
    scores = compared("classification", *with_rare_class(rare, lost))
    assert (Budget().judge(scores).met, bool(Budget().harm_to_report(scores))) == (met, is_named)


def test_a_flood_of_false_alarms_harms_a_rare_class_too():
    before, after, truth = with_rare_class(20, 0)
    after[:45] = np.eye(4)[3]
    verdict = Budget().judge(compared("classification", before, after, truth))
    assert verdict.drop < 0.01 and "class '3' falls from 100% to 47%" in verdict.faults[0]


def test_a_wide_budget_or_none_lets_it_pass_and_names_it():
    scores = compared("classification", *with_rare_class(20, 20))
    for budget in (Budget(0.5), Budget(1)):
        assert budget.judge(scores).met is not False and "class '3'" in budget.harm_to_report(scores)[0]


@pytest.mark.parametrize("classes", [2, 10, 200])
def test_many_classes_bring_no_more_false_alarms(classes):
    alarms = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        truth = rng.integers(classes, size=800)
        before = 3 * np.eye(classes)[truth] + rng.normal(size=(800, classes))
        alarms += bool(
            Budget().harm_to_report(
                compared("classification", before, before + rng.normal(size=before.shape) * 0.1, truth)
            )
        )
    assert alarms <= 1


def test_a_lost_label_and_a_lost_small_object_are_misses():
    rng = np.random.default_rng(0)
    tags = rng.random((400, 150)) < 0.1
    logits, masks = np.where(tags, 4.0, -4.0), np.zeros((40, 16, 16), int)
    verdict = Budget().judge(compared("multi-label", logits, np.where(np.arange(150) == 7, -4, logits), tags))
    assert verdict.drop < 0.01 and "class '7' falls from 100% to 0%" in verdict.faults[0]

    masks[:, 8:], masks[:, 0, 0] = 1, 2
    planes = [np.eye(3)[side].transpose(0, 3, 1, 2) for side in (masks, masks % 2)]
    verdict = Budget().judge(compared("segmentation", *planes))
    assert verdict.drop < 0.01 and "class '2' falls from 100% to 0%" in verdict.faults[0]


def test_a_detector_that_stops_being_sure_of_a_class_is_a_miss():
    boxes = np.tile(np.array([[0.0, 0, 10, 10], [20, 20, 30, 30]]), (30, 1, 1))
    before = {"boxes": boxes, "scores": np.full((30, 2), 0.9), "labels": np.tile([0, 1], (30, 1))}
    after = before | {"scores": np.tile([0.9, 0.3], (30, 1))}
    verdict = Budget().judge(compared("detection", before, after, [Objects(boxes[0], np.array([0, 1]))] * 30))
    assert verdict.drop == 0 and "class '1' falls from 100% to 0%" in verdict.faults[0]


@pytest.mark.parametrize("metric", ["mse", "r2", "agreement"])
def test_a_small_target_is_judged_on_its_own_scale(metric):
    rng = np.random.default_rng(0)
    targets = rng.normal(size=(300, 200)) * np.r_[0.001, np.full(199, 50)]
    before = targets * (1 + 0.1 * rng.normal(size=targets.shape))
    verdict = Budget(0.01, relative=True).judge(
        compared("regression", before, before * (np.arange(200) > 0), targets, metric)
    )
    assert verdict.relative_drop < 0.01 and verdict.met is False
    assert ("column 0 of output" if metric == "agreement" else "target '0'") in verdict.faults[0]


@pytest.mark.parametrize("shape", [(5, 64), (64, 5), (320,)])
def test_pixel_coordinates_do_not_hide_scores_along_any_axis(shape):
    rng = np.random.default_rng(0)
    before = rng.random((50, 5, 64)) * np.array([640] * 4 + [1])[:, None]
    sides = [before, before * np.array([1] * 4 + [0])[:, None]]
    sides = [side.swapaxes(1, 2) if shape == (64, 5) else side.reshape(50, *shape) for side in sides]
    assert compared("other", *sides).drop > 0.2
    error = OutputError([TensorSpec("y", (None, *shape), "float64", 0)])
    assert error.between(*([{"y": row[None]} for row in side[:16]] for side in sides))["y"] > 0.2


def test_a_features_rare_activity_is_no_alarm():
    rng = np.random.default_rng(0)
    raw = rng.normal(size=(300, 256)) - np.linspace(0, 3.5, 256)
    sides = np.maximum(raw, 0), np.maximum(raw + 0.02 * rng.normal(size=raw.shape), 0)
    assert Budget(confidence=0.5).judge(compared("other", *sides)).met


def test_free_axes_and_masked_scores_are_measured():
    error, rng = OutputError([TensorSpec("y", (1, None, 2), "float64", 0)]), np.random.default_rng(0)
    wanted = [rng.normal(size=(1, length, 2)) * [1, 100] + 7 for length in (3, 9, 0, 5)]
    pooled = np.concatenate(wanted, 1)[0]
    shares = error.between([{"y": y} for y in wanted], [{"y": np.add(y, [0.5, 0])} for y in wanted])
    assert shares["y"] == pytest.approx(0.25 / pooled[:, 0].var() / 2)

    logits = np.where(np.arange(4) == 3, -np.inf, rng.normal(size=(40, 4)))
    assert Budget(confidence=0.5).judge(compared("other", logits, logits)).met


def test_the_label_free_metric_of_a_classifier_sees_its_other_outputs():
    rng = np.random.default_rng(0)
    before = {"classes": rng.normal(size=(100, 4)), "size": rng.normal(size=(100, 1))}
    assert compared("classification", before, before).drop == 0
    shrunk = before | {"size": before["size"] * 0.8}
    assert compared("classification", before, shrunk, metric="agreement").drop == pytest.approx(0.04, abs=0.003)
    for targets in (None, before["classes"].argmax(1)):
        verdict = Budget(0.01).judge(compared("classification", before, shrunk, targets))
        assert verdict.met is False and re.match(r"output 'size', .* lost [34]\.\d%", verdict.faults[0])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("task", ["classification", "regression", "multi-label"])
def test_one_number_that_is_not_finite_is_a_miss_with_its_cause(task, value):
    before, _, truth = with_rare_class(20, 0, count=400)
    after = before.copy()
    after[5, 1] = value
    for targets in (None, truth if task == "classification" else before):
        scores = compared(task, before, after, targets)
        for budget in (Budget(1), Budget(1, confidence=0.5)):
            verdict = budget.judge(scores)
            assert (verdict.met, verdict.faults) == (False, ("its outputs hold NaN or infinity on 1 of 400 samples",))


def test_an_infinite_metric_is_no_pass():
    before, after, truth = with_rare_class(20, 1, count=400)

    def odds(scores, y):
        return np.inf if (scores.argmax(1) != y).any() else 1.0

    assert Budget().judge(compared("classification", before, after, truth, odds)).faults == (
        "its odds is NaN or infinite",
    )


def test_the_search_widens_the_ranges_for_a_rare_class_and_says_which_metric_sees_it():
    model, inputs, labels = planted.rare_spikes()
    bundle = planted.exported(model, inputs, labels=["sound", "cracked"])
    result = ovdeploy.quantize(bundle, (inputs, labels), calibration_data=inputs[labels == 0][:99], output="q.ov")
    assert "class 'cracked' falls from 100% to 0%" in result.trials[0].faults[0]
    assert (result.method, result.float_layers) == ("INT8, ranges that cover the rare classes", ())
    assert ovdeploy.Predictor("q.ov")(inputs[labels == 1]).argmax(1).all()
    assert any("'cracked' is only 0.5%" in told and "balanced-accuracy" in told for told in result.assumptions)


def test_a_miss_names_the_class_in_the_error_the_json_and_the_report(cli):
    model, inputs, labels = planted.rare_spikes()
    np.savez("data.npz", x=inputs, y=labels)
    np.save("sound.npy", inputs[labels == 0][:99])
    arguments = (
        "quantize",
        "--calibration-data=sound.npy",
        planted.exported(model, inputs, labels=["sound", "<b>"]),
        "--data",
        "data.npz",
        "--max-trials",
        1,
    )
    outcome = cli(*arguments, "--json", "--report", "r.html")
    assert outcome.status == 3 and "rejected because the F1 of class '<b>' falls" in outcome.err
    assert "'<b>'" in outcome.json["faults"][0]
    assert "rejected because the F1 of class &#39;&lt;b&gt;&#39;" in Path("r.html").read_text("utf-8")


def test_outputs_of_unknown_meaning_are_not_judged_by_their_largest_column():
    inputs, model = planted.Rounded.inputs(), planted.Rounded()
    model.layer.bias.data[0] = 1e4
    with pytest.raises(ovdeploy.BudgetError, match="column 2 of output 'output'") as caught:
        ovdeploy.quantize(planted.exported(model, inputs), inputs, output="q.ov")
    assert any("own spread" in told and "--task" in told for told in caught.value.result.assumptions)


@pytest.mark.parametrize(
    ("tail", "options", "known"),
    [
        (nn.Identity(), {}, False),
        (nn.Softmax(1), {}, True),
        (nn.Identity(), {"labels": list("abc")}, False),
        (nn.Sigmoid(), {"labels": list("abc")}, False),
    ],
)
def test_what_counts_as_evidence_of_classes(tail, options, known):
    bundle = ovdeploy.export(nn.Sequential(nn.Linear(4, 3), tail), torch.rand(1, 4), **options)
    assert bundle.manifest.task_known == known


def test_a_regressor_with_named_targets_is_not_taken_for_a_classifier_in_silence():
    model, inputs = planted.Rounded(), planted.Rounded.inputs()
    with pytest.raises(ovdeploy.BudgetError, match="column 2"):
        ovdeploy.quantize(planted.exported(model, inputs, labels=list("abc")), inputs, drop=0.1, output="q.ov")
    model.layer.bias.data[0] = 1e4
    with pytest.raises(ovdeploy.InputError, match=r"the same answer on all .* --task"):
        ovdeploy.quantize(planted.exported(model, inputs, task="classification"), inputs, output="q.ov")


def test_a_score_that_is_nan_from_its_labels_is_refused():
    inputs = np.random.default_rng(0).normal(size=(50, 2)).astype("f")
    bundle, targets = planted.exported(planted.linear(np.eye(2)), inputs, task="regression"), inputs.copy()
    targets[3, 1] = np.nan
    with pytest.raises(ovdeploy.InputError, match="NaN in the labels"):
        ovdeploy.evaluate(bundle, (inputs, targets))


def test_a_default_budget_that_dwarfs_the_error_is_refused_and_the_change_is_shown(cli):
    inputs = planted.Rounded.inputs()
    np.savez("data.npz", x=inputs, y=0.05 * inputs[:, 0] + np.random.default_rng(0).normal(size=len(inputs)) * 1e-3)
    arguments = ("quantize", planted.exported(planted.linear(0.05 * np.eye(8)[:1]), inputs), "--data", "data.npz")
    assert cli(*arguments, "--json").json["metric"] == "r2"
    arguments += ("--metric", "mse")
    refused = cli(*arguments)
    assert refused.status == 2 and "in the units of mse" in refused.err and "--relative" in refused.err
    outcome = cli(*arguments, "--drop", "0.001")
    assert re.search(r"change +(\+[0-9.]+%|[0-9,]+ times the baseline)\n", outcome.out)
    shown = cli(*arguments, "--relative", "--drop", "5", "--json").json
    assert shown["relative_drop"] == pytest.approx(shown["achieved"] / shown["baseline"] - 1)
    assert not any("--relative" in warning for warning in shown["warnings"])


def test_the_interval_is_over_groups():
    before, after, truth = with_rare_class(0, 0, count=1200)
    alone, grouped = (
        compared("classification", before, after, truth, groups=g) for g in (None, np.arange(1200) // 150)
    )
    eight = dataclasses.replace(alone, before=alone.before[:8], after=alone.after[:8])
    assert grouped.interval(0.025) == pytest.approx(eight.interval(0.025))
    assert (Budget().judge(alone).certain, Budget().judge(grouped).certain) == (True, False)


@pytest.mark.parametrize("metric", ["top1", "f1", "mse"])
def test_the_interval_covers_the_true_drop_when_whole_groups_change(metric):
    covered = 0
    for seed in range(30):
        rng, groups = np.random.default_rng(seed), np.arange(300) // 10
        truth = np.arange(300) % 2
        answers = np.where((rng.random(30) < 0.1)[groups], 1 - truth, truth)
        targets = np.eye(2)[truth] if metric == "mse" else truth
        low, high = compared("classification", np.eye(2)[truth], np.eye(2)[answers], targets, metric, groups).interval(
            0.025
        )
        covered += low <= 0.1 <= high
    assert covered >= 28
