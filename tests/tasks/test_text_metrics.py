"""The text and speech metrics against the libraries that people quote them from."""

import random

import jiwer
import numpy as np
import pytest
from scipy.stats import spearmanr
from seqeval.metrics.sequence_labeling import get_entities
from sklearn.metrics import ndcg_score

import lookup_models as made
from ovdeploy import Bundle
from ovdeploy.evaluation.metric_choice import resolve_metric
from ovdeploy.tasks import ranking
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.samples import Judgements, Sample, Similarity, Transcript
from ovdeploy.tasks.tags import chunks


def as_given(outputs, _):
    return outputs["scores"]


@pytest.mark.parametrize("marks", ["BI", "BIES"])
def test_any_sequence_of_tags_gives_seqevals_entities(marks):
    choices = random.Random(0)
    for _ in range(400):
        tags = choices.choices(["O", *(f"{m}-{kind}" for m in marks for kind in ("PER", "WORK-OF-ART"))], k=8)
        assert chunks(tags) == [(kind, first, last + 1) for kind, first, last in get_entities(tags)]


def test_bare_types_and_bilou_tags_are_entities_too():
    assert chunks(["PER", "PER", "LOC", "O", "U-ORG", "B-ORG", "L-ORG", "I-ORG"]) == [
        *(("PER", 0, 2), ("LOC", 2, 3), ("ORG", 4, 5), ("ORG", 5, 7), ("ORG", 7, 8))
    ]


def test_error_rates_are_jiwers():
    manifest, choices = Bundle(made.listener()).manifest, random.Random(0)
    wanted, said = (
        [" ".join(choices.choices(["A", "AB", "CAB", "BC"], k=choices.randint(least, 9))) for _ in range(60)]
        for least in (1, 0)
    )
    outputs = [{"logits": np.eye(5)[[0, *(made.LETTERS.index(c) for c in t.replace(" ", "|"))]][None]} for t in said]
    # As people write them, in a case and with marks that the model does not have.
    samples = [Sample({}, Transcript(f'"{text.capitalize().replace(" ", ", ")}."')) for text in wanted]
    for name, peer in (("wer", jiwer.wer), ("CER", jiwer.cer)):
        metric = resolve_metric(name, manifest, samples)
        assert metric.value(list(map(metric.record, outputs, samples))) == pytest.approx(peer(wanted, said))
        assert not metric.higher_is_better


def test_spearman_is_scipys_with_ties():
    given, wanted = np.random.default_rng(0).integers(0, 6, (2, 50))
    metric = ranking.spearman(as_given)
    records = [metric.record({"scores": [a]}, Sample({}, Similarity(b))) for a, b in zip(given, wanted, strict=True)]
    assert metric.value(records) == pytest.approx(spearmanr(given, wanted).statistic)


def test_the_measures_of_an_order():
    rng = np.random.default_rng(0)
    for count in (2, 9, 40):
        scores, grades = rng.random(count), rng.integers(0, 4, count) + np.eye(count)[0]
        found = ranking.ndcg(as_given).record({"scores": scores}, Sample({}, Judgements(dict(enumerate(grades)))))
        assert found == pytest.approx(ndcg_score([grades], [scores], k=10))
    outputs, sample = {"scores": -np.arange(30.0)}, Sample({}, Judgements({0: 0, 3: 1, 11: 2, -1: 1}))
    metrics = ranking.mrr(as_given), ranking.recall(as_given), ranking.recall(as_given, 100)
    assert [metric.record(outputs, sample) for metric in metrics] == pytest.approx([1 / 4, 1 / 3, 2 / 3])


def test_a_constant_score_does_not_win_by_the_order_of_the_data():
    sample = Sample({}, Judgements({0: 1}))
    assert ranking.mrr(as_given).record({"scores": np.zeros(10)}, sample) < 0.3


def agreement(bundle, before, after):
    metric = Task.of(Bundle(bundle).manifest).agreement_metric()
    samples = [Sample({}, metric.imitate(outputs, Sample({}))) for outputs in before]
    return metric.value(list(map(metric.record, after, samples)))


def test_neighbours_survive_rounding_and_not_damage():
    bundle, rng = made.embedder(), np.random.default_rng(0)
    vectors = rng.standard_normal((700, 12)) @ rng.standard_normal((12, 64))
    noise = rng.standard_normal(vectors.shape) * vectors.std()

    def kept(changed):
        return agreement(bundle, *([{"embedding": row[None]} for row in side] for side in (vectors, changed)))

    assert kept(vectors) == 1 and kept(vectors + 0.07 * noise) > 0.995 and kept(vectors + 0.5 * noise) < 0.95
    assert max(kept(noise), kept(np.ones_like(vectors)), kept(np.zeros_like(vectors))) < 0.05


@pytest.mark.parametrize("passages", [1, 8])
def test_agreement_in_order_ignores_scale_and_sees_a_changed_order(passages):
    bundle, (scores, noise) = made.reranker(), np.random.default_rng(0).standard_normal((2, 200, passages, 1))

    def kept(changed):
        return agreement(bundle, *([{"logits": rows} for rows in side] for side in (scores, changed)))

    assert kept(3 * scores + 1) == pytest.approx(1) and kept(scores + 0.05 * noise) > 0.995
    assert kept(scores + noise) < 0.9 and kept(-scores) == kept(0 * scores) == 0
