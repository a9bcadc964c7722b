"""Pruning needs data that shows what the model knows."""

from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import Tokenizer, models

from ovdeploy.data.dataset import Indexed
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
    source = SimpleNamespace(manifest=SimpleNamespace(modality=TextPreprocessing(16)))
    session = SimpleNamespace(source=source, evaluator=SimpleNamespace(scored_samples=samples, float_parts=list))
    found = coverage.gap_in_the_data(SimpleNamespace(session=session))
    assert found == ("the model reads several scripts, and the data has no Cyrillic" if gap else None)
