"""Each metric against an independent implementation."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torchmetrics
from PIL import Image
from sklearn import metrics as reference

import ovdeploy
import tiny
from ovdeploy.data.dataset import shuffled
from ovdeploy.signature import TensorSpec
from ovdeploy.tasks.output_error import OutputError

RNG = np.random.default_rng(0)
SCORES = RNG.standard_normal((60, 8), np.float32)
LABELS = np.where(RNG.random(60) < 0.6, SCORES.argmax(1), RNG.integers(0, 8, 60))
VALUES = SCORES + RNG.standard_normal((60, 8), np.float32)


@pytest.fixture(scope="module")
def identity(store):
    layer = torch.nn.Linear(8, 8, bias=False)
    layer.weight.data = torch.eye(8)
    return ovdeploy.export(layer, input_shape="1,8", output=store / "identity.ov")


@pytest.mark.parametrize(
    ("metric", "targets", "expected"),
    [
        (None, LABELS, reference.accuracy_score(LABELS, SCORES.argmax(1))),
        ("Top-5", LABELS, reference.top_k_accuracy_score(LABELS, SCORES, k=5)),
        ("f1", LABELS, reference.f1_score(LABELS, SCORES.argmax(1), average="macro")),
        (None, VALUES, reference.r2_score(VALUES, SCORES)),
        ("mse", VALUES, reference.mean_squared_error(VALUES, SCORES)),
        ("mae", VALUES, reference.mean_absolute_error(VALUES, SCORES)),
        (reference.r2_score, VALUES, reference.r2_score(VALUES, SCORES)),
        (lambda scores, labels: scores[np.arange(60), labels].mean(), LABELS, SCORES[np.arange(60), LABELS].mean()),
        (
            torchmetrics.classification.MulticlassCohenKappa(8),
            LABELS,
            reference.cohen_kappa_score(LABELS, SCORES.argmax(1)),
        ),
    ],
)
def test_values(identity, metric, targets, expected):
    assert ovdeploy.evaluate(identity, {"x": SCORES, "y": targets}, metric=metric).value == pytest.approx(
        expected, 1e-5
    )


def test_a_constant_output_does_not_score_on_ties(identity):
    assert ovdeploy.evaluate(identity, (np.zeros_like(SCORES), LABELS)).value == np.mean(LABELS == 0)


def test_a_torchmetrics_object_tells_its_direction_and_is_left_unchanged(identity):
    metric = torchmetrics.MeanSquaredError()
    result = ovdeploy.quantize(identity, {"x": SCORES, "y": SCORES}, metric=metric, drop=1, output="out.ov")
    assert result.drop == pytest.approx(result.achieved - result.baseline)
    assert result.drop > 0
    assert not metric.update_called


def test_a_function_in_a_file_with_lower_is_better(cli, identity):
    np.savez("data.npz", x=SCORES, y=SCORES)
    Path("mine.py").write_text("def worst(outputs, targets): return abs(outputs - targets).max()\ndef broken(a): pass")
    arguments = ("quantize", identity, "--data", "data.npz", "-o", "out.ov", "--drop", "0", "--metric")
    assert "pass --lower-is-better" in cli(*arguments, "mine.py:worst").err
    assert cli(*arguments, "mine.py:worst", "--lower-is-better").status == 3
    assert "The metric broken failed with TypeError" in cli(*arguments, "mine.py:broken").err


def test_a_zero_or_nan_baseline_gets_a_clear_answer(identity):
    with pytest.raises(ovdeploy.InputError, match="relative budget means nothing"):
        ovdeploy.quantize(identity, {"x": SCORES, "y": SCORES}, metric="mse", relative=True, output="out.ov")
    with pytest.raises(ovdeploy.InputError, match="metric is nan"):
        ovdeploy.quantize(identity, (SCORES, LABELS), metric=lambda *_: np.nan, output="out.ov")


def test_miou_pools_pixels_and_skips_unlabelled_ones(segmenter):
    predicted, truth = RNG.integers(0, 3, (2, 4, 32, 32))
    truth[:, :5] = 255
    for folder, pictures in (("images", np.eye(3, dtype=np.uint8)[predicted] * 255), ("masks", truth.astype(np.uint8))):
        Path("data", folder).mkdir(parents=True)
        for number, picture in enumerate(pictures):
            Image.fromarray(picture).save(f"data/{folder}/{number}.png")
    result = ovdeploy.evaluate(segmenter, "data")
    expected = reference.jaccard_score(truth[truth < 255], predicted[truth < 255], average="macro")
    assert (result.metric, result.value) == ("miou", pytest.approx(expected))
    unlabelled = ovdeploy.quantize(segmenter, np.eye(3, dtype=np.uint8)[predicted] * 255, output="o.ov")
    assert (unlabelled.metric, unlabelled.achieved) == ("agreement", 1)


def test_a_detector_is_scored_and_predicts_in_the_original_images_pixels(detector):
    box = (8, 4, 40, 32)
    image, target = Image.fromarray(tiny.patches(box, 1)), {"boxes": np.array([box]), "labels": np.array([2])}
    prediction = ovdeploy.Predictor(detector).predict(image)
    assert (prediction.labels, prediction.boxes) == (("green",), (box,))
    result = ovdeploy.evaluate(detector, [(image, target)])
    assert (result.metric, result.value) == ("map", pytest.approx(1))


def test_a_mask_comes_back_at_the_original_size(segmenter):
    pixels = tiny.patches((64, 16, 128, 48), 2)
    prediction = ovdeploy.Predictor(segmenter).predict(pixels)
    np.testing.assert_array_equal(prediction.mask, pixels.argmax(2))
    assert (prediction.labels, prediction.scores) == (("red", "blue"), (0.75, 0.25))


@pytest.fixture(scope="module")
def first_column(store):
    layer = torch.nn.Linear(8, 1, bias=False)
    layer.weight.data = torch.eye(8)[:1]
    return ovdeploy.export(layer, input_shape="1,8", output=store / "column.ov")


@pytest.mark.parametrize(
    ("targets", "metric"),
    [
        ((SCORES[:, 0] > 0).astype(np.float32), "top1"),
        (SCORES[:, :1] > 0, "top1"),
        (np.rint(SCORES[:, 0]).astype(int), "r2"),
        (SCORES[:, 0], "r2"),
    ],
)
def test_one_output_is_a_classifier_only_if_the_labels_are_0_or_1(first_column, targets, metric):
    result = ovdeploy.evaluate(first_column, {"x": SCORES, "y": targets})
    assert result.metric == metric
    assert result.value == (
        1 if metric == "top1" else pytest.approx(reference.r2_score(targets, SCORES[:, 0]), abs=1e-6)
    )


def test_zeros_and_ones_that_do_not_fit_the_outputs_ask_for_a_metric(identity):
    with pytest.raises(ovdeploy.InputError, match="several zeros and ones"):
        ovdeploy.evaluate(identity, {"x": SCORES, "y": (SCORES[:, 1:] > 0).astype(np.float32)})


def test_a_function_called_error_is_taken_as_lower_is_better(identity):
    with pytest.raises(ovdeploy.BudgetError) as caught:
        ovdeploy.quantize(identity, {"x": SCORES, "y": SCORES}, metric=reference.mean_squared_error, drop=0, output="o")
    assert "lower is better for mean_squared_error, by its name" in caught.value.result.assumptions


def test_agreement_is_not_flattered_by_an_offset():
    wanted, got = 20 + SCORES[:, :1], 20 + VALUES[:, :1]
    shares = OutputError([TensorSpec("y", (1,), "float32")]).between(
        *([{"y": a} for a in side] for side in (wanted, got))
    )
    assert 1 - shares["y"] == pytest.approx(reference.r2_score(wanted, got), abs=1e-4)


def test_a_class_too_rare_for_the_first_samples_does_not_stop_the_search(first_column):
    inputs, labels = RNG.standard_normal((1200, 8), np.float32), np.zeros(1200, int)
    labels[shuffled(1200)[400::40]] = 1
    inputs[:, 0] += 8 * labels
    result = ovdeploy.quantize(first_column, (inputs, labels), metric=reference.roc_auc_score, drop=0.05, output="o")
    assert (result.baseline, len(result.trials)) == (1, 1)
