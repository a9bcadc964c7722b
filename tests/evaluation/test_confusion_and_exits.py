import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import confusion_matrix
from torch import nn

import ovdeploy
import tiny
from ovdeploy.reports.tables import write_csv
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.samples import Sample


def test_the_confusion_matrix_as_json_csv_and_png_keeps_labels_as_text(model, cli):
    names = ["=1+1", r"$\bad{$", "[red]é"]
    bundle = ovdeploy.export(model, input_shape=tiny.SHAPE, labels=names)
    pixels, labels = tiny.pictures(60, seed=5)
    labels[:20] = 1
    np.savez("data.npz", inputs=tiny.tensors(pixels), labels=labels)
    wanted = confusion_matrix(labels, tiny.run_torch(model, tiny.tensors(pixels)).argmax(1)).tolist()
    shown = cli("evaluate", bundle, "--data", "data.npz", "--csv", "c.csv", "--plot", "c.png", "--json").json
    assert shown["confusion"] == {"labels": names, "counts": wanted, "unit": "samples"}
    assert shown["value"] == np.trace(wanted) / 60 < 1
    header, *rows = csv.reader(Path("c.csv").read_text("utf-8-sig").splitlines())
    assert header[1:] == [row[0] for row in rows] == ["'=1+1", *names[1:]]
    assert [list(map(int, row[1:])) for row in rows] == wanted
    with Image.open("c.png") as picture:
        assert picture.format == "PNG"
    assert "2 [red]é" in cli("evaluate", bundle, "--data", "data.npz", "--confusion").out


def test_a_segmenter_is_counted_by_pixel(segmenter):
    for folder in ("data/images", "data/masks"):
        Path(folder).mkdir(parents=True)
    mask = np.zeros((32, 32), np.uint8)
    mask[:8], mask[8:12] = 1, 255
    Image.fromarray(tiny.patches((0, 0, 32, 32), 1, (32, 32))).save("data/images/green.png")
    Image.fromarray(mask).save("data/masks/green.png")
    found = ovdeploy.evaluate(segmenter, "data", confusion=True).confusion
    assert (found.counts, found.unit) == (((0, 20 * 32, 0), (0, 8 * 32, 0), (0, 0, 0)), "pixels")
    for options in ({"confusion": True}, {}):
        with pytest.raises(ovdeploy.InputError, match="a class from 0 to 2 for each pixel, or 255; it has 7"):
            ovdeploy.evaluate(segmenter, (np.zeros((1, 3, 32, 32), np.float32), np.full((1, 32, 32), 7)), **options)


def test_a_report_never_replaces_the_data(bundle):
    Path("labels.csv").write_text("path,label\n")
    with pytest.raises(ovdeploy.InputError, match="part of the data"):
        ovdeploy.evaluate(bundle, "labels.csv", csv="./labels.csv")
    assert Path("labels.csv").read_text() == "path,label\n"


class ThreeExits(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
        self.head = nn.Linear(6, 4)

    def forward(self, x):
        scores = []
        for stage in self.stages:
            x = x + stage(x).tanh()
            scores.append(3 * self.head(x))
        return scores


@pytest.mark.parametrize("softmax", [False, True])
def test_all_exits_export_and_each_sample_leaves_at_the_first_that_is_sure(cli, softmax):
    model, inputs = ThreeExits().eval(), torch.randn(200, 6)
    logits = torch.stack(model(inputs)).detach()
    labels = logits[-1].argmax(1)
    np.savez("data.npz", inputs=inputs.numpy(), labels=labels.numpy())
    bundle = ovdeploy.export(model, inputs[:2], softmax=softmax)
    outputs = list(ovdeploy.Predictor(bundle).run(inputs.numpy()).values())
    np.testing.assert_allclose(outputs, [logits[0].softmax(1) if softmax else logits[0], *logits[1:]], atol=1e-4)

    sureness, hits = logits.softmax(2).amax(2).numpy(), (logits.argmax(2) == labels).numpy()
    taken = np.where(sureness[0] >= 0.8, 0, np.where(sureness[1] >= 0.65, 1, 2))
    flags = ("--data", "data.npz", "--exit-thresholds", "0.8,65%")
    shown = cli("evaluate", bundle, *flags, "--confusion", "--json").json
    assert len(shown["exits"]) == len(set(taken)) == 3
    for index, found in enumerate(shown["exits"]):
        wanted = (np.mean(taken == index), hits[index, taken == index].mean(), hits[index].mean())
        assert (found["share"], found["value"], found["value_on_all"]) == pytest.approx(wanted)
    assert shown["value"] == pytest.approx(hits[taken, np.arange(200)].mean())
    assert np.trace(shown["confusion"]["counts"]) / 200 == shown["value"]
    assert "output_2" in cli("evaluate", bundle, *flags).out

    all_at_once = ovdeploy.evaluate(bundle, "data.npz", exit_thresholds=0).exits
    assert [(score.samples, score.value is None) for score in all_at_once] == [(200, False), (0, True), (0, True)]
    assert "3 exits" in cli("evaluate", bundle, *flags[:3], "0.5,0.5,0.5").err
    assert "from 0 to 1" in cli("evaluate", bundle, *flags[:3], "90").err


def test_judging_only_the_earliest_exit_is_said_and_agreement_judges_them_all():
    model, inputs = ThreeExits().eval(), torch.randn(40, 6)
    bundle, logits = ovdeploy.export(model, inputs[:2]), torch.stack(model(inputs)).detach()
    data = (inputs.numpy(), logits[-1].argmax(1).numpy())
    result = ovdeploy.evaluate(bundle, data)
    assert result.value == np.mean(logits[0].argmax(1).numpy() == data[1]) < 1
    assert any("the first, 'output_0', is the answer" in told for told in result.assumptions)
    assert ovdeploy.evaluate(bundle, data, exit_thresholds=0.9).warnings == ()

    task = Task.of(bundle.with_task("classification").manifest)
    agreement, outputs = task.agreement_metric(), ovdeploy.Predictor(bundle).run(data[0][:1])
    sample = Sample({}, agreement.imitate(outputs, Sample({})))
    assert agreement.record(outputs, sample) is True
    for name, scores in outputs.items():
        assert agreement.record(outputs | {name: -scores}, sample) is False


def test_models_without_exits_or_classes_are_refused(bundle, detector, images):
    with pytest.raises(ovdeploy.InputError, match="class scores for each exit"):
        ovdeploy.evaluate(bundle, images, exit_thresholds=[0.9])
    with pytest.raises(ovdeploy.InputError, match="classification or segmentation"):
        ovdeploy.evaluate(detector, images, confusion=True)


def test_a_bundle_with_thresholds_answers_and_is_judged_at_the_exit_taken():
    model, inputs = ThreeExits().eval(), torch.randn(400, 6)
    logits = torch.stack(model(inputs)).detach()
    is_sure = (logits.softmax(2).amax(2) >= 0.8).numpy() | (np.arange(3) == 2)[:, None]
    answers = logits.argmax(2).numpy()[is_sure.argmax(0), np.arange(400)]
    bundle, data = ovdeploy.export(model, inputs[:2], exit_thresholds=0.8), (inputs.numpy(), answers)
    assert json.loads((bundle.path / "manifest.json").read_bytes())["format_version"] == 2
    task, predictor = Task.of(bundle.manifest), ovdeploy.Predictor(bundle)
    assert [task.decode(predictor.run(row[None]), None).indices[0] for row in data[0]] == answers.tolist()
    assert len(ovdeploy.evaluate(bundle, data).exits) == 3

    plain = ovdeploy.export(model, inputs[:2], output="plain.ov")
    result = ovdeploy.quantize(plain, data, exit_thresholds=0.8, drop=0.2)
    assert ovdeploy.evaluate(plain, data).value < result.baseline == 1
    assert result.bundle.manifest.exits == bundle.manifest.exits
    assert not any("output_" in warning for warning in result.warnings)


def test_a_label_that_is_a_signed_number_is_no_formula():
    write_csv("a.csv", [["-1", "+1.5", "-1+1"]])
    assert Path("a.csv").read_text().strip() == "-1,+1.5,'-1+1"
