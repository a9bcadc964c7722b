"""A verdict says "met" only where the samples show it."""

import numpy as np
import pytest
from scipy import stats

import ovdeploy
import planted
from ovdeploy.evaluation.budget import Budget
from ovdeploy.tasks.decoders import Decoder
from ovdeploy.tasks.samples import Objects
from scripted_models import compared
from verdict_cases import classified


def calibrated(count, noise, seed=0, classes=4):
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=count)
    logits = 2.5 * (rng.normal(size=(count, classes)) + 2.5 * np.eye(classes)[labels])
    return logits, logits + noise * rng.normal(size=logits.shape), labels


def test_margins_confirm_a_small_loss_that_the_labels_alone_cannot():
    scores, _ = classified(*calibrated(800, 0.3))
    verdict = Budget(0.01, confidence=0.95).judge(scores)
    assert scores.interval(0.025)[1] > 0.01
    assert (verdict.met, verdict.evidence) == (True, "margins")
    assert verdict.drop <= verdict.drop_bound == verdict.drop_interval[1] <= 0.01


@pytest.mark.parametrize("scale", [0.1, 10])
def test_the_bound_is_the_same_for_an_overconfident_or_an_underconfident_model(scale):
    before, after, labels = calibrated(1000, 0.3)
    bounds = [
        Budget(confidence=0.95).judge(classified(k * before, k * after, labels)[0]).drop_bound for k in (1, scale)
    ]
    assert bounds[1] == pytest.approx(bounds[0], rel=0.02)


def test_where_the_float_model_is_always_right_each_change_is_a_whole_loss():
    before, after, _ = calibrated(2000, 0.3)
    scores, drop = classified(before, after, before.argmax(1))
    exact = stats.binomtest(round(drop * 2000), 2000).proportion_ci().high
    assert scores.margins.interval(0.025)[1] == pytest.approx(exact, rel=0.1)


def test_a_bias_against_the_class_that_the_data_is_full_of_is_not_taken_for_close_calls():
    rng = np.random.default_rng(0)
    labels = (rng.random(3000) < 0.05).astype(int)
    before = 2 * (rng.normal(size=(3000, 2)) + 2 * np.eye(2)[labels])
    scores, drop = classified(before, before - [0.3, 0], labels)
    assert scores.estimate == pytest.approx(drop, rel=0.15)
    assert not Budget(drop * 1.05, confidence=0.95).judge(scores).met


def test_margins_are_not_trusted_where_the_labels_contradict_them():
    before, _, labels = calibrated(3000, 0)
    margins = np.diff(np.sort(before)[:, -2:])[:, 0]
    is_lost = (margins < 0.5) & (before.argmax(1) == labels)
    scores, _ = classified(before, before - 0.5 * is_lost[:, None] * np.eye(4)[labels], labels)
    assert scores.margins is None


@pytest.mark.parametrize("count", [50, 100, 250])
def test_few_samples_confirm_no_point_even_where_nothing_changed(count):
    before, _, labels = calibrated(count, 0)
    verdict = Budget(0.01, confidence=0.95).judge(classified(before, before, labels)[0])
    assert (verdict.met, verdict.drop, verdict.is_unconfirmed) == (None, 0, True)
    assert 350 <= verdict.samples_needed <= 400


def test_without_labels_a_close_call_costs_less_than_a_sure_answer():
    before, after, labels = calibrated(20000, 0.5)
    scores, drop = classified(before, after, labels, has_labels=False)
    assert scores.metric.name == "weighted-agreement"
    assert drop < scores.drop < 0.7 * np.mean(before.argmax(1) != after.argmax(1))
    timid, _ = classified(before / 50, after / 50, labels, has_labels=False)
    assert timid.drop == pytest.approx(scores.drop, rel=0.01)


def test_what_earlier_steps_lost_counts():
    scores, _ = classified(*calibrated(5000, 0.1))
    assert Budget(0.01, confidence=0.95).judge(scores).met
    assert Budget(0.01, confidence=0.95, spent=0.006, spent_bound=0.0099).judge(scores).met is None
    assert Budget(0.01, confidence=0.95, spent=0.02, spent_bound=0.03).judge(scores).met is False


@pytest.mark.parametrize("metric", ["r2", "agreement"])
def test_one_clipped_outlier_warns_of_larger_ones_that_even_noise_does_not(metric):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(800, 1))
    clipped = values.copy()
    clipped[0] -= 0.9
    noisy = values + 0.9 / np.sqrt(800) * rng.normal(size=values.shape)
    verdicts = [Budget().judge(compared("regression", values, side, values, metric)) for side in (clipped, noisy)]
    assert verdicts[0].drop == pytest.approx(verdicts[1].drop, rel=0.15)
    assert [verdict.met for verdict in verdicts] == [None, True]


INPUTS = np.random.default_rng(0).normal(size=(600, 4)).astype("f")


@pytest.mark.parametrize(
    ("metric", "told"),
    [
        (lambda outputs, targets: 0.0, "whatever the model answers"),
        (lambda outputs, targets: float(np.mean(targets)), "whatever the model answers"),
        (lambda outputs, targets: float(np.mean(outputs[:, 1] * targets[:, 0])), "shuffled among the samples"),
        (lambda outputs, targets: float(np.mean(outputs * targets)) / 1000, "in the units of"),
    ],
)
def test_a_metric_that_any_model_keeps_gives_no_verdict(metric, told):
    bundle = planted.exported(planted.linear(np.eye(4)), INPUTS, task="regression")
    with pytest.raises(ovdeploy.InputError, match=told):
        ovdeploy.quantize(bundle, {"x": INPUTS, "y": INPUTS}, metric=metric, output="q.ov")


def test_a_metric_that_reads_no_labels_is_allowed():
    bundle = planted.exported(planted.linear(np.eye(4)), INPUTS, task="regression")
    spread = ovdeploy.quantize(bundle, {"x": INPUTS, "y": INPUTS}, metric=lambda outputs, _: outputs.std(), drop=0.1)
    assert spread.met


def detections(extra_columns, planes=None):
    """Each image has two objects of the one class, as the columns of a YOLOv8 head."""
    boxes = np.array([[16, 16, 20, 20, 0.9], [44, 44, 24, 24, 0.8]])
    head = np.concatenate([np.tile(boxes, (len(extra_columns), 1, 1)), extra_columns], 2).swapaxes(1, 2)
    return {"head": head} | ({} if planes is None else {"planes": planes})


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("kind", ["masks", "keypoints"])
def test_a_detectors_masks_and_keypoints_are_inside_the_budget(kind, labelled):
    rng = np.random.default_rng(0)
    planes = rng.normal(size=(30, 4, 16, 16)) if kind == "masks" else None
    columns = rng.normal(size=(30, 2, 4)) * 3 if kind == "masks" else rng.uniform(0, [60, 60, 1] * 2, (30, 2, 6))
    targets = [Objects(np.array([[6.0, 6, 26, 26], [32, 32, 56, 56]]), np.zeros(2, int))] * 30

    def verdict(noise):
        changed = columns * (1 + noise * rng.normal(size=columns.shape))
        sides = detections(columns, planes), detections(changed, planes)
        decoder = Decoder("yolov8", 1, transposed=True)
        scores = compared("detection", *sides, targets if labelled else None, decoder=decoder, size=64)
        return Budget(0.01, confidence=0.5).judge(scores)

    assert verdict(0.001).met
    harmed = verdict(0.5)
    assert (harmed.met, harmed.drop) == (False, 0)
    assert harmed.faults[0].startswith(f"the {kind}, which the metric does not read")
