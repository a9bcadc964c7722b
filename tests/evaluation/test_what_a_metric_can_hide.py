"""Rare classes, a user's own metric, and outputs beside the scored one."""

import numpy as np
import pytest

import ovdeploy
import planted
from ovdeploy.evaluation.budget import Budget
from ovdeploy.tasks.decoders import Decoder
from ovdeploy.tasks.samples import Objects
from scripted_models import compared


def unchanged_masks(with_second_class):
    masks = np.zeros((500, 4, 4), int)
    masks[:with_second_class, :2] = 1
    scores = np.moveaxis(np.eye(2)[masks], -1, 1)
    return compared("segmentation", scores, scores, masks)


def unchanged_boxes(with_second_class):
    classes = (np.arange(500) < with_second_class).astype(int)
    head = np.array([[[10, 10, 30, 30, 0.9, one]] for one in classes])
    targets = [Objects(row[:, :4], row[:, 5].astype(int)) for row in head]
    return compared("detection", head, head, targets, decoder=Decoder("end-to-end"), size=64)


@pytest.mark.parametrize("unchanged", [unchanged_masks, unchanged_boxes])
def test_ten_images_of_a_class_do_not_confirm_a_mean_over_classes(unchanged):
    # A model that loses the class in a tenth of its images drops 5 points, and keeps all ten a third of the time.
    rare = Budget().judge(unchanged(10))
    assert rare.is_unconfirmed and rare.drop_bound > 0.05
    assert Budget().judge(unchanged(250)).met


def error_rate(outputs, targets):
    return float(np.mean(outputs.argmax(1) != targets))


@pytest.mark.parametrize(("count", "met"), [(100, None), (600, True)])
def test_an_own_error_rate_needs_as_many_samples_as_an_accuracy(count, met):
    labels = np.arange(count) % 10
    scores = np.eye(10)[np.where(np.arange(count) % 50 == 0, 1, labels)]
    assert Budget().judge(compared("classification", scores, scores, labels, error_rate)).met is met


def test_a_detectors_keypoints_are_inside_the_budget_of_an_own_metric():
    def head(points):
        return np.tile(np.array([16, 16, 20, 20, 0.9, *points], float)[:, None], (30, 1, 2))

    def objects_found(predictions, targets):
        return sum(len(one["boxes"]) for one in predictions) / len(targets)

    targets = [Objects(np.array([[6.0, 6, 26, 26]]), np.zeros(1, int))] * 30
    decoder = Decoder("yolov8", 1, transposed=True)
    scores = compared("detection", head([10, 10]), head([20, 20]), targets, objects_found, decoder=decoder, size=64)
    assert "the keypoints" in Budget(confidence=0.5).judge(scores).faults[0]


@pytest.mark.parametrize(("name", "met"), [("text_embeds", False), ("age", False), ("pooler_output", True)])
def test_an_embedding_models_other_heads_are_inside_the_budget(name, met):
    vectors, other, ruined = np.random.default_rng(0).normal(size=(3, 100, 8))
    scores = compared("embedding", {"embedding": vectors, name: other}, {"embedding": vectors, name: ruined})
    assert Budget(confidence=0.5).judge(scores).met is met


INPUTS = np.random.default_rng(0).normal(size=(400, 3)).astype("f")


@pytest.mark.parametrize(("others", "told"), [(0, "All 300 labels are '0'"), (10, "guessing would score as much")])
def test_a_top1_that_a_constant_answer_keeps_gives_no_verdict(others, told):
    bundle = planted.exported(planted.linear(np.eye(3), [50.0, 0, 0]), INPUTS, task="classification")
    with pytest.raises(ovdeploy.InputError, match=told):
        ovdeploy.quantize(bundle, {"x": INPUTS, "y": (np.arange(400) < others).astype(int)})


def test_a_relative_budget_on_a_score_that_hardly_moves_gives_no_verdict():
    def score(outputs, targets):
        return 1000 - float(np.abs(outputs - targets).mean())

    bundle = planted.exported(planted.linear(np.eye(3)), INPUTS, task="regression")
    with pytest.raises(ovdeploy.InputError, match=r"only 1\.\d ahead of answers that ignore the inputs"):
        ovdeploy.quantize(bundle, {"x": INPUTS, "y": INPUTS}, metric=score, relative=True)
