"""`optimize` lets a reranker stop work on the passages that cannot reach the top, and holds it to its top ten."""

import json

import numpy as np
import openvino as ov
import pytest
import torch
from numpy.testing import assert_allclose
from openvino import opset13

import ovdeploy
from ovdeploy import Predictor
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.splits import split_data
from ovdeploy.evaluation import cost
from ovdeploy.evaluation.budget import Budget
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.tasks.outputs import first_output
from ovdeploy.tasks.ranking import top_order
from ovdeploy.tasks.samples import Judgements, Sample
from ovdeploy.transforms.cascading import shortcuts

WORDS = list("abcdefgh")


@pytest.fixture(autouse=True)
def _stages_are_free(monkeypatch):
    """Going on to the next stage takes longer than the whole of a model as small as this."""
    monkeypatch.setattr(shortcuts, "STAGE_COST", 0)
    monkeypatch.setattr(cost, "STAGE_COST", 0)


def queries(count, passages, seed):
    rng = np.random.default_rng(seed)

    def text(length):
        return " ".join(rng.choice(WORDS, length, p=rng.dirichlet(np.ones(len(WORDS)))))

    return [{"query": text(3), "passages": [text(rng.integers(44, 56)) for _ in range(passages)]} for _ in range(count)]


@pytest.fixture(scope="module")
def reranker(store):
    """A cross-encoder whose first block gathers the passage's words, and whose others change that only a little."""
    import transformers

    folder = store / "cross-encoder"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.BertTokenizer(vocab={token: n for n, token in enumerate(tokens)}).save_pretrained(folder)
    sizes = {"hidden_size": 32, "num_hidden_layers": 5, "num_attention_heads": 2, "intermediate_size": 512}
    config = transformers.BertConfig(vocab_size=len(tokens), num_labels=1, max_position_embeddings=64, **sizes)
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(config).eval()
    with torch.no_grad():
        attention = model.bert.encoder.layer[0].attention
        attention.self.value.weight *= 20
        attention.output.dense.weight *= 20
        model.classifier.weight *= 400
    model.save_pretrained(folder)
    for name, rows in (("lists", queries(12, 24, 1)), ("pairs", queries(150, 4, 2))):
        (store / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ovdeploy.export(folder, task="reranking", output=store / "cross-encoder.ov").path


def test_stopped_passages_rank_below_the_top_whatever_their_batch(reranker, store):
    data = {"data": store / "lists.jsonl", "calibration_data": store / "pairs.jsonl"}
    search = {"kept_tokens": "70@1", "exit_risk": 0.1}
    result = ovdeploy.optimize(reranker, **data, search=search, max_trials=1, drop=0.05, confidence=0.5)
    cascade = result.study / "candidates" / str(result.candidates[-1].number) / "model.ov"
    together, alone, original = Predictor(cascade), Predictor(cascade), Predictor(reranker)
    (new,) = queries(1, 60, 3)
    wanted = original.rerank(*new.values())
    scores = together.rerank(*new.values())
    is_stopped = []
    for passage, score in zip(new["passages"], scores, strict=True):
        finished = alone.stage_counts["full"]
        assert alone.predict((new["query"], passage)).score == pytest.approx(score, abs=0.05 * float(wanted.std()))
        is_stopped.append(alone.stage_counts["full"] == finished)
    is_stopped = np.array(is_stopped)
    assert alone.stage_counts == together.stage_counts and 0.2 < is_stopped.mean() < 0.7
    top = np.argsort(-wanted)[:10]
    assert not is_stopped[top].any()
    assert_allclose(scores[top], wanted[top], atol=0.3 * wanted.std())
    # They keep the model's scale, and their order still means something.
    assert wanted.min() - wanted.std() < scores[is_stopped].min() < scores[is_stopped].max() < np.quantile(wanted, 0.25)
    assert np.corrcoef(scores[is_stopped], wanted[is_stopped])[0, 1] > 0.7


def test_a_model_that_keeps_the_labelled_passage_first_and_loses_the_next_misses_the_budget():
    def scorer(name, weights):
        x = opset13.parameter([-1, 2], np.float32, name="x")
        score = opset13.matmul(x, np.float32(weights)[:, None], False, False)
        score.output(0).set_names({"score"})
        ov.save_model(ov.Model([score], [x]), name, compress_to_fp16=False)
        return ovdeploy.export(name, task="reranking")

    def query(index):
        rows = np.c_[np.eye(20)[0] * 9, np.random.default_rng(index).normal(size=20)].astype("f")
        return Sample({"x": rows[:1]}, Judgements({0: 1}), more=tuple({"x": row[None]} for row in rows[1:]))

    def verdict(bundle):
        evaluator = Evaluator(source, split_data(Indexed(30, query)), Budget(confidence=0.5), "CPU")
        return evaluator.test(Engine(bundle.read_model(), bundle.signature, Settings()), "it")[0]

    source = scorer("source.xml", [1, 1])
    missed = verdict(scorer("muddled.xml", [1, -1]))
    assert (missed.met, missed.drop) == (False, 0) and "the order of the top ten" in missed.faults[0]
    assert verdict(scorer("scaled.xml", [2, 1.5])).met


@pytest.mark.parametrize("are_probabilities", [False, True])
def test_the_order_of_the_top_ten_counts_by_the_float_models_lead(are_probabilities):
    metric = top_order(first_output, are_probabilities=are_probabilities)
    logits = np.array([4, 2, 1, *[0] * 8, *range(-9, 0)], float)

    def kept(changed):
        before, after = ({"": 1 / (1 + np.exp(-one)) if are_probabilities else one} for one in (logits, changed))
        return metric.record(after, Sample({}, metric.imitate(before, Sample({}))))

    assert kept(logits / 2 + 1) == kept(np.r_[logits[:11], logits[11:][::-1]]) == 1
    second_lost = (4 + 1 / np.log2(3)) / (4 + 2 / np.log2(3) + 1 / 2)
    assert kept(np.r_[4, -9, logits[2:]]) == pytest.approx(second_lost)
