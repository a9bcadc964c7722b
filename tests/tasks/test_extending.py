"""A task and a modality from outside the package, each one class and one registration."""

import shutil
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch import nn

import ovdeploy
from ovdeploy import modalities, tasks
from ovdeploy.modalities.base import MODALITIES
from ovdeploy.tasks.abilities import ChoosesLoss
from ovdeploy.tasks.base import TASKS

BASES = "ACGT"
LENGTH = 16


@dataclass(frozen=True)
class Dna(modalities.Modality):
    length: int
    kind: str = "dna"

    columns = ("sequence",)

    @classmethod
    def for_inputs(cls, inputs):
        return cls(inputs[0].shape[2]) if inputs[0].name == "bases" else None

    def encode(self, item, encoder, **options):
        one_hot = np.eye(4, dtype=np.float32)[[BASES.index(base) for base in item[: self.length]]]
        return modalities.Encoded({"bases": one_hot.T[None]}, context=len(item))


class Counting(tasks.Task):
    """The one output is a count."""

    name = "counting"
    metrics: ClassVar = {
        "exact-count": lambda _: tasks.Metric("exact-count", lambda out, sample: bool(count_in(out) == sample.target))
    }

    def decode(self, outputs, context, **options):
        return tasks.Prediction((f"{count_in(outputs)} of {context}",), (1.0,), (count_in(outputs),))

    def default_metric(self, targets):
        return "exact-count"

    def agreement_metric(self):
        exact = self.metrics["exact-count"](self).record
        return tasks.Metric("agreement", exact, imitate=lambda outputs, _: count_in(outputs))

    def distance(self, reference, outputs):
        return 0.125 + float(np.mean([count_in(a) != count_in(b) for a, b in zip(reference, outputs, strict=True)]))


def count_in(outputs):
    # OpenVINO can leave garbage in all rows of a batch but the first, for which a verdict would reject the model.
    return round(np.nan_to_num(outputs["output"]).item())


class GcCounter(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 8, 1, bias=False)
        self.conv.weight.data[:] = torch.tensor([0.0, 1, 1, 0])[:, None]

    def forward(self, bases):
        return self.conv(bases).mean(1, keepdim=True).sum(2)


@pytest.fixture(autouse=True)
def _registered():
    modalities.register(Dna)
    tasks.register(Counting)
    yield
    MODALITIES.pop("dna", None), TASKS.pop("counting", None)


@pytest.fixture
def counter():
    return ovdeploy.export(GcCounter(), torch.rand(1, 4, LENGTH), task="counting", output="gc.ov")


@pytest.fixture
def sequences():
    return ["".join(row) for row in np.random.default_rng(0).choice(list(BASES), (120, LENGTH))]


def test_they_go_through_export_quantize_evaluate_and_predict(counter, sequences, tmp_path):
    assert (counter.manifest.task, counter.manifest.preprocessing) == ("counting", Dna(LENGTH))
    rows = "".join(f"{text},{text.count('G') + text.count('C')}\n" for text in sequences)
    (tmp_path / "genes.csv").write_text(f"sequence,label\n{rows}", encoding="utf-8")

    result = ovdeploy.quantize(counter, "genes.csv", confidence=0.5)
    assert (result.met, result.metric, result.achieved, result.float_layers) == (True, "exact-count", 1, ())
    assert result.trials[0].divergence == 0.125
    assert ovdeploy.report(result).exists()

    score = ovdeploy.evaluate(result.bundle, "genes.csv")
    assert (score.metric, score.value, score.samples) == ("exact-count", 1, 120)
    assert ovdeploy.predict(result.bundle, "GGCA" * 4).predictions[0].label == "12 of 16"
    assert [p.indices for p in ovdeploy.Predictor(result.bundle).predict_many(["A" * 16, "C" * 16])] == [(0,), (16,)]


def test_without_labels_the_tasks_own_agreement_judges(counter, sequences):
    result = ovdeploy.quantize(counter, sequences)
    assert (result.metric, result.achieved) == ("agreement", 1)


def test_a_task_names_a_training_loss_of_its_own(sequences, tmp_path):
    class TrainedCounting(Counting, ChoosesLoss):
        def loss(self, metric, targets):
            return "counting_loss.py:loss"

    tasks.register(TrainedCounting)
    (tmp_path / "counting_loss.py").write_text("def loss(outputs, labels):\n    raise ValueError('it was called')\n")
    for name, part in (("genes.csv", sequences[:80]), ("train.csv", sequences[80:])):
        rows = "".join(f"{text},{text.count('G') + text.count('C')}\n" for text in part)
        (tmp_path / name).write_text(f"sequence,label\n{rows}", encoding="utf-8")
    options = {"example": torch.rand(1, 4, LENGTH), "task": "counting", "epochs": 1}
    with pytest.raises(ovdeploy.InputError, match="The loss failed with ValueError: it was called"):
        ovdeploy.finetune(GcCounter(), "genes.csv", train_data="train.csv", **options)


def test_a_bundle_of_an_unregistered_task_or_modality_is_refused_by_name(counter):
    del TASKS["counting"]
    with pytest.raises(ovdeploy.InputError, match="task, 'counting', is unknown"):
        ovdeploy.Predictor(counter).predict("A" * LENGTH)
    del MODALITIES["dna"]
    with pytest.raises(ovdeploy.InputError, match="unknown kind, 'dna'"):
        ovdeploy.Predictor(shutil.copytree(counter.path, "copy.ov"))
