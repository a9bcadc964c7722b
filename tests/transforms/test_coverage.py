"""Pruning needs data that shows what the model knows."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models

import ovdeploy
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.splits import Split, split_data
from ovdeploy.evaluation.budget import Budget
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.modalities.text import TextPreprocessing
from ovdeploy.tasks.samples import Sample
from ovdeploy.transforms import coverage


@pytest.mark.parametrize(("reachable", "is_enough"), [(1000, True), (300, False)])
def test_few_samples_of_many_classes_are_told_from_samples_of_few(reachable, is_enough):
    random = np.random.default_rng(0)
    draws = (np.bincount(random.integers(reachable, size=400), minlength=1000) for _ in range(50))
    assert np.mean([(coverage.classes_within_reach(counts) >= 950) == is_enough for counts in draws]) > 0.9


@pytest.mark.parametrize(("foreign", "in_data", "gap"), [(80, 100, True), (80, 180, False), (5, 100, False)])
def test_a_script_that_the_model_reads_and_the_data_lacks_is_named(monkeypatch, foreign, in_data, gap):
    words = [f"word{n}" for n in range(100)] + [f"слово{n}" for n in range(foreign)]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "word0"))
    monkeypatch.setattr(coverage.Encoder, "of", lambda _: SimpleNamespace(resources=tokenizer))
    samples = Indexed(
        20, lambda seed: Sample({"input_ids": np.random.default_rng(seed).integers(in_data, size=(1, 9))})
    )
    source = SimpleNamespace(manifest=SimpleNamespace(modality=TextPreprocessing(16), transcription=None))
    session = SimpleNamespace(source=source, evaluator=SimpleNamespace(scored_samples=samples, float_parts=list))
    found = coverage.gap_in_the_data(SimpleNamespace(session=session))
    assert found == ("the model reads several scripts, and the data has no Cyrillic" if gap else None)


def test_a_copy_of_a_held_out_sample_is_not_spare_even_where_groups_are_divided():
    # Samples 0 to 49 come again as 400 to 449, and all 500 fall into two groups.
    data = Indexed(500, lambda index: Sample({"x": np.full((1, 2), index % 400 if index < 450 else index)}))
    split = Split(data, data.subset([]), list(range(400)), list(range(400, 500)), groups=np.arange(500) % 2)
    assert len(split.spare) == 175 and min(split.spare) >= 50


@pytest.mark.parametrize(("classes", "gap"), [(2, "the data has no sample of class '2'"), (3, None)])
def test_a_missing_class_is_found_under_a_metric_that_tells_no_classes_apart(classes, gap):
    def error(outputs, targets):
        return np.abs(outputs - targets).mean()

    layer = torch.nn.Linear(3, 3, bias=False)
    layer.weight.data = torch.eye(3)
    source = ovdeploy.export(layer.eval(), input_shape=(1, 3), task="classification", output="model.ov")
    rows = (np.random.default_rng(0).random((120, 3)) + np.eye(3)[np.arange(120) % classes]).astype(np.float32)
    data = Indexed(120, lambda index: Sample({source.signature.inputs[0].name: rows[index][None]}, rows[index]))
    evaluator = Evaluator(source, split_data(data), Budget(), "CPU", error)
    assert coverage.gap_in_the_data(SimpleNamespace(session=SimpleNamespace(source=source, evaluator=evaluator))) == gap
