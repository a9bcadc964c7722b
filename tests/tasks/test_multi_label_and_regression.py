import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics as reference
from torch import nn

import ovdeploy
import planted

RNG = np.random.default_rng(0)
SCORES = RNG.normal(size=(300, 4)).round(1).astype("f") + 0.05
TAGS = SCORES + RNG.normal(size=SCORES.shape) > 0.5
COLOURS = ["red", "green", "dark blue"]


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        (None, reference.f1_score(TAGS, SCORES > 0, average="macro")),
        ("mAP", reference.average_precision_score(TAGS, SCORES)),
    ],
)
@pytest.mark.parametrize("tail", [nn.Identity(), nn.Sigmoid()])
def test_multi_label_metrics_equal_scikit_learns_and_the_labels_tell_the_task(metric, expected, tail):
    bundle = planted.exported(nn.Sequential(planted.linear(np.eye(4)), tail), SCORES)
    result = ovdeploy.evaluate(bundle, {"x": SCORES, "y": TAGS}, metric=metric)
    assert (
        result.value == pytest.approx(expected)
        and "the task is 'multi-label', from the labels" in result.assumptions[0]
    )
    lists = [(row, np.flatnonzero(tags).tolist()) for row, tags in zip(SCORES, TAGS, strict=True)]
    assert ovdeploy.evaluate(bundle, lists, metric=metric, task="multi-label").value == pytest.approx(expected)


def test_balanced_accuracy_equals_scikit_learns():
    labels = np.where(RNG.random(300) < 0.7, 0, SCORES.argmax(1))
    result = ovdeploy.evaluate(
        planted.exported(planted.linear(np.eye(4)), SCORES), (SCORES, labels), metric="balanced_accuracy"
    )
    assert result.value == pytest.approx(reference.balanced_accuracy_score(labels, SCORES.argmax(1)))


@pytest.fixture
def colours():
    """Images in which each channel is on or off, and a model that gives the channels' means less a half."""
    on = RNG.random((120, 3)) < 0.5
    for number, row in enumerate(on):
        Image.fromarray((row * 150 + RNG.integers(0, 100, (8, 8, 3))).astype("u1")).save(f"{number}.png")
    return on, nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), planted.linear(8 * np.eye(3), -4.0))


def names(row):
    return [name for name, is_on in zip(COLOURS, row, strict=True) if is_on]


TABLES = {
    "one-hot.csv": ("filename, dark blue, red, green", lambda n, row: f"{n}.png, {row[2]:d}, {row[0]:d}, {row[1]:d}"),
    "booleans.csv": (
        "filename;red;green;dark blue;note",
        lambda n, row: ";".join([f"{n}.png", *(str(v).upper() for v in row), "x"]),
    ),
    "semicolons.csv": ("file,labels", lambda n, row: f"{n}.png,{'; '.join(names(row))}"),
    "pandas.csv": ("file,labels", lambda n, row: f'{n}.png,"{names(row)}"'),
    "indices.csv": ("file,labels", lambda n, row: f"{n}.png,{' '.join(map(str, np.flatnonzero(row)))}"),
    "lists.jsonl": (None, lambda n, row: json.dumps({"image": f"{n}.png", "labels": names(row)})),
    "vectors.jsonl": (None, lambda n, row: json.dumps({"image": f"{n}.png", "labels": [int(v) for v in row]})),
}


def test_every_form_of_table_gives_the_same_labels(colours):
    on, model = colours
    bundle = ovdeploy.export(model, input_shape="1,3,8,8", task="multi-label", labels=COLOURS)
    for name, (header, line) in TABLES.items():
        lines = [header, *(line(n, row) for n, row in enumerate(on.tolist()))]
        Path(name).write_text("\n".join(filter(None, lines)), encoding="utf-8")
        result = ovdeploy.evaluate(bundle, name)
        assert (name, result.metric, result.value, result.samples) == (name, "f1", 1, 120)
    result = ovdeploy.quantize(bundle, "pandas.csv", confidence=0.5)
    assert (result.met, result.achieved, result.bundle.manifest.task) == (True, 1, "multi-label")
    assert ovdeploy.report(result).exists()
    for number, row in enumerate(on[:8]):
        prediction = ovdeploy.Predictor(bundle).predict(f"{number}.png")
        assert sorted(prediction.labels) == sorted(names(row))
        assert prediction.scores == pytest.approx([0.9] * row.sum(), abs=0.05)
    Path("bad.csv").write_text("file,red,green,dark blue\n0.png,1,0,1\n1.png,1,,0", encoding="utf-8")
    with pytest.raises(ovdeploy.InputError, match=r"Line 3 of bad\.csv has nothing in 'green'"):
        ovdeploy.evaluate(bundle, "bad.csv")


def test_a_regressor_is_scored_by_each_targets_r2_and_predicts_numbers(cli, colours):
    _, model = colours
    model.append(planted.linear(np.diag([1000, 1, 0.001])))
    bundle = ovdeploy.export(model, input_shape="1,3,8,8", task="regression", labels=COLOURS)
    values = np.stack([p.values for p in ovdeploy.Predictor(bundle).predict_many(f"{n}.png" for n in range(120))])
    targets = values * (1 + 0.3 * RNG.normal(size=values.shape))
    rows = (f"{n}.png,{blue},{red},{green},{n}" for n, (red, green, blue) in enumerate(targets))
    Path("t.csv").write_text("\n".join(["file,dark_blue,red,green,age", *rows]), encoding="utf-8")
    result = ovdeploy.evaluate(bundle, "t.csv")
    assert (result.metric, result.value) == ("r2", pytest.approx(reference.r2_score(targets, values)))
    assert ovdeploy.evaluate(bundle, "t.csv", label_column="red,green,dark_blue").value == result.value
    assert f"red = {values[0, 0]:.6g};" in cli("predict", bundle, "0.png").out
    assert cli("predict", bundle, "0.png", "--json").json["predictions"][0]["values"] == pytest.approx(values[0])


def test_labels_that_show_a_regressor_replace_a_guess_and_put_the_budget_on_r2():
    result = ovdeploy.quantize(
        planted.exported(planted.linear(np.eye(4)), SCORES), {"x": SCORES, "y": SCORES + 0.3}, output="q.ov"
    )
    assert (result.metric, result.bundle.manifest.task) == ("r2", "regression")
    assert ovdeploy.evaluate(result.bundle, {"x": SCORES, "y": SCORES + 0.3}).metric == "r2"


@pytest.mark.parametrize("task", ["multi-label", "regression"])
def test_they_train_with_their_own_loss(task):
    targets = SCORES > 0.5 if task == "multi-label" else SCORES - 0.5
    options = {"precision": "fp32", "distill": False, "lr": 0.03, "epochs": 3, "min_epochs": 3, "bf16": False}
    data = {"x": SCORES[:150], "y": targets[:150]}, {"x": SCORES[150:], "y": targets[150:]}
    result = ovdeploy.finetune(
        planted.linear(np.eye(4)), data[0], train_data=data[1], example=torch.rand(1, 4), task=task, **options
    )
    assert result.achieved > result.baseline + 0.05


def test_a_bundle_that_would_answer_by_another_task_than_was_judged_is_pointed_out():
    inputs = np.random.default_rng(0).normal(size=(300, 3)).astype("f")
    bundle, data = planted.exported(planted.linear(np.eye(3)), inputs, task="classification"), (inputs, inputs > 0)
    with pytest.raises(ovdeploy.InputError, match="--task multi-label"):
        ovdeploy.quantize(bundle, data, drop=0.1, output="q.ov")
    named = ovdeploy.quantize(bundle, data, drop=0.1, task="multi-label", output="q.ov")
    assert named.bundle.manifest.task == "multi-label" and not any("--task" in one for one in named.warnings)


def test_no_threshold_means_the_usual_one():
    bundle = planted.exported(planted.linear(np.eye(4)), SCORES, task="multi-label", input_column="a,b,c,d")
    assert ovdeploy.Predictor(bundle).predict(np.float32([1, -1, 2, -2]), threshold=None).indices == (2, 0)


def test_a_rows_keys_need_not_be_strings():
    bundle = planted.exported(planted.linear(np.eye(2)), SCORES[:, :2], task="regression", input_column="2019,2020")
    assert ovdeploy.Predictor(bundle).predict({2020: 5, 2019: 3}).values.tolist() == [3, 5]


def test_class_names_do_not_keep_the_labels_from_correcting_the_task():
    inputs = np.random.default_rng(0).normal(size=(300, 3)).astype("f")
    bundle = planted.exported(planted.linear(np.eye(3)), inputs, labels=list("abc"))
    result = ovdeploy.quantize(bundle, (inputs, inputs > 0), drop=0.1, output="q.ov")
    assert result.bundle.manifest.task == "multi-label"
