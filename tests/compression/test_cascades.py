"""`optimize` adds exits to a model that has none, and keeps them from answering what they know nothing about."""

import dataclasses
import re
import shutil
from pathlib import Path

import numpy as np
import openvino as ov
import pytest
import torch
from numpy.testing import assert_allclose
from openvino import opset13

import ovdeploy
from ovdeploy import InputError, Predictor
from ovdeploy.evaluation import cost
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.tasks.outputs import softmax
from ovdeploy.transforms.cascading import shortcuts

WIDTH = 32
COLOURS = np.float32([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
# Only the cascade is of interest here.
ONLY_CASCADES = {"search": {"dropped_blocks": 0, "pruned_work": 0}, "confidence": 0.5, "drop": 0.03, "max_trials": 1}


@pytest.fixture(scope="module", autouse=True)
def _stages_are_free():
    """Going on to the next stage takes longer than the whole of a model as small as these."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shortcuts, "STAGE_COST", 0)
        patch.setattr(cost, "STAGE_COST", 0)
        yield


def pictures(count, seed, classes=4, grain=1.0):
    rng = np.random.default_rng(seed)
    colours = COLOURS[rng.integers(0, classes, count)] + rng.normal(0, 0.6, (count, 3))
    return (colours[:, :, None, None] + grain * rng.normal(size=(count, 3, 12, 12))).astype("f")


def save_model(path):
    """A deep network that tells the nearest colour, and whose blocks each change that a little."""
    rng = np.random.default_rng(1)

    def convolution(x, weights):
        return opset13.convolution(x, weights.astype("f"), [1, 1], [0, 0], [0, 0], [1, 1], auto_pad="same_upper")

    spread = np.linalg.qr(rng.normal(size=(WIDTH, 3)))[0]
    x = opset13.parameter([-1, 3, 12, 12], np.float32, name="x")
    hidden = convolution(x, spread[:, :, None, None])
    for _ in range(6):
        inner = opset13.relu(convolution(hidden, rng.normal(0, 0.2, (WIDTH, WIDTH, 3, 3))))
        hidden = opset13.add(hidden, convolution(inner, rng.normal(0, 0.003, (WIDTH, WIDTH, 3, 3))))
    logits = opset13.matmul(opset13.reduce_mean(hidden, [2, 3]), (2 * spread @ COLOURS.T).astype("f"), False, False)
    ov.save_model(ov.Model([opset13.softmax(logits, 1)], [x]), path, compress_to_fp16=False)
    return path


@pytest.fixture(scope="module")
def deep(store):
    return save_model(store / "deep.xml")


@pytest.fixture(scope="module")
def optimized(deep, store):
    np.save(store / "pictures.npy", pictures(500, 2))
    np.save(store / "more-pictures.npy", pictures(600, 3))
    data = {"data": store / "pictures.npy", "calibration_data": store / "more-pictures.npy"}
    return ovdeploy.optimize(deep, **data, output=store / "with-exits.ov", **ONLY_CASCADES)


def shares_that_leave(bundle, rows):
    predictor = Predictor(bundle)
    predictor(rows)
    return 1 - predictor.stage_counts["full"] / len(rows)


def test_the_winner_is_a_cascade_that_keeps_the_budget_on_new_data(optimized, deep):
    manifest = optimized.bundle.manifest
    assert optimized.met and manifest.is_cascade and "cascade at" in optimized.method
    assert [step["name"] for step in manifest.steps[-1]["transforms"]] == ["int8", "cascade"]
    rows = pictures(1000, 4)
    wanted, got = Predictor(deep)(rows), Predictor(optimized.bundle)(rows)
    assert np.mean(wanted.argmax(1) != got.argmax(1)) < 0.04
    assert shares_that_leave(optimized.bundle, rows) == pytest.approx(1 - manifest.share_of("full"), abs=0.06)
    assert optimized.cascade.shares["full"] < 0.3 and {layer.precision for layer in optimized.layers[:3]} == {"int8"}
    # The scores mean what the float model's do.
    assert got.max(1).mean() == pytest.approx(wanted.max(1).mean(), abs=0.01)
    assert np.abs(got - wanted).mean() < 0.03
    assert "if no input leaves early" in ovdeploy.report(optimized.bundle, output="page.html").read_text()


@pytest.mark.usefixtures("optimized")
def test_each_rejected_cascade_is_followed_by_a_more_cautious_one(deep, store, monkeypatch):
    def rejecting(evaluator, model, title, **options):
        verdict, scores = test(evaluator, model, title, **options)
        return dataclasses.replace(verdict, met=verdict.met and "cascade" not in title), scores

    test = Evaluator.test
    monkeypatch.setattr(Evaluator, "test", rejecting)
    data = {"data": store / "pictures.npy", "calibration_data": store / "more-pictures.npy"}
    result = ovdeploy.optimize(deep, **data, output="out.ov", **(ONLY_CASCADES | {"max_trials": None}))
    first, second, third = (one.parameters["exit_risk"] for one in result.candidates if "cascade" in one.title)
    assert first > second > third
    assert result.met and result.cascade is None
    # A user must not take one of them for a faster model within the budget.
    for one in result.candidates:
        if "cascade" in one.title:
            assert not one.accepted and "held-out" in one.error
    page = ovdeploy.report(result.bundle, output="page.html").read_text()
    assert re.findall(r'cascade at [^<]*</td>\s*<td class="word">([^<]*)', page) == ["ruled out"] * 3


def test_unfamiliar_inputs_go_through_the_whole_model(optimized):
    rows = pictures(300, 5)
    assert shares_that_leave(optimized.bundle, rows) > 0.7
    # An exit would be surer of the glaring ones than of any that it has seen.
    for unfamiliar in (3 * rows, 0.2 * rows, pictures(300, 5, grain=0)):
        assert shares_that_leave(optimized.bundle, unfamiliar) < 0.1


def test_the_recipe_makes_the_same_cascade_again(optimized, cli):
    cli("optimize", "--config", optimized.recipe_file, "-o", "again.ov")
    assert ovdeploy.Bundle("again.ov").fingerprint == optimized.bundle.fingerprint


def test_no_cascade_publishes_none_even_from_a_study_that_has_one(optimized, deep, store):
    shutil.copytree(optimized.study, "kept.study")
    data = {"data": store / "pictures.npy", "calibration_data": store / "more-pictures.npy"}
    options = {"study": "kept.study", "resume": True, "cascade": False}
    result = ovdeploy.optimize(deep, **data, output="plain.ov", **options, **ONLY_CASCADES)
    assert not result.bundle.manifest.graphs and result.cascade is None
    with pytest.raises(InputError, match="--no-cascade forbids"):
        ovdeploy.optimize(deep, **data, search={"exit_risk": 0.1}, cascade=False)


def pinned(model, data, risk, **options):
    search = {"exit_risk": risk}
    return ovdeploy.optimize(model, data, search=search, max_trials=1, drop=0.2, confidence=0.5, **options)


def stored_cascade(result):
    return result.study / "candidates" / str(result.candidates[-1].number) / "model.ov"


def test_data_that_lacks_a_class_gets_no_exits(deep):
    rows = pictures(200, 6, classes=3)
    np.save("three.npy", rows[Predictor(deep)(rows).argmax(1) != 3])
    result = pinned(deep, "three.npy", 0.1)
    assert not result.bundle.manifest.graphs and "examples of class 3" in result.candidates[-1].error


def test_a_cascade_keeps_a_rare_class_although_the_budget_would_allow_its_loss(deep):
    float_model = Predictor(deep)

    def with_few_of_the_last_class(count, seed):
        rows = pictures(count, seed)
        is_last = float_model(rows).argmax(1) == 3
        return rows[~is_last | (np.random.default_rng(seed).random(count) < 0.08)]

    options = ONLY_CASCADES | {"drop": 0.04}
    more = with_few_of_the_last_class(900, 8)
    result = ovdeploy.optimize(deep, with_few_of_the_last_class(1200, 7), calibration_data=more, **options)
    rows = pictures(1200, 9)
    rare = rows[float_model(rows).argmax(1) == 3]
    assert result.cascade and np.mean(Predictor(result.bundle)(rare).argmax(1) == 3) > 0.7


@pytest.fixture(scope="module")
def tagger(store):
    """A tagger's cascade, which was fitted to texts of small letters and capitals, and a few more such texts."""
    import transformers

    folder = store / "tagger"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"жabcdEFGH"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(folder)
    sizes = {"dim": 32, "n_layers": 4, "n_heads": 2, "hidden_dim": 256, "max_position_embeddings": 48}
    config = transformers.DistilBertConfig(vocab_size=len(tokens), id2label={0: "O", 1: "B-X"}, **sizes)
    torch.manual_seed(0)
    model = transformers.DistilBertForTokenClassification(config).eval()
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(tokens[6:], rng.integers(20, 30))) for _ in range(132)]
    with torch.no_grad():
        model.classifier.weight *= 200
        encoded = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
        logits = model(encoded["input_ids"], encoded["attention_mask"]).logits
        model.classifier.bias -= logits.flatten(0, -2).median(0).values
        # Nothing in the model's features shows that a text has the foreign letter.
        embeddings = model.distilbert.embeddings.word_embeddings.weight
        embeddings[[vocabulary["ж"], vocabulary["[UNK]"]]] = embeddings[vocabulary["a"]].clone()
    model.save_pretrained(folder)
    return stored_cascade(pinned(folder, texts[:120], 0.9, output=store / "tagger.ov")), texts[120:]


def test_a_text_in_another_case_or_script_goes_through_the_whole_model(tagger):
    cascade, texts = tagger

    def count_leaving(texts):
        predictor = Predictor(cascade)
        list(predictor.predict_many(texts))
        return len(texts) - predictor.stage_counts["full"]

    assert count_leaving(texts) >= 6
    for old, new in (("EFGH", "abcd"), ("abcd", "EFGH"), ("a", "ж"), ("a", "ω")):
        changed = [text.translate(str.maketrans(old, new)) for text in texts if set(old) & set(text)]
        assert count_leaving(changed) == 0


def test_a_taggers_package_takes_the_same_exits(tagger):
    cascade, texts = tagger
    ovdeploy.package(cascade, output="package")
    (graph,) = Path("package").rglob("*.xml")
    packaged = ov.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    predictor = Predictor(cascade)
    for text in (*texts[:4], texts[0].translate(str.maketrans("EFGH", "abcd"))):
        call = predictor.encode(text)
        assert_allclose(softmax(packaged(call)[0]), softmax(predictor(call)), atol=0.02)
    assert 0 < predictor.stage_counts["full"] < 5


def test_a_taggers_answer_does_not_depend_on_its_batch_or_its_padding(tagger):
    cascade, texts = tagger
    alone, together = Predictor(cascade), Predictor(cascade)
    calls = [alone.encode(text) for text in texts]
    batch = {
        name: np.vstack([np.pad(one[name], ((0, 0), (0, 36 - one[name].size))) for one in calls]) for name in calls[0]
    }
    for call, got in zip(calls, together(batch), strict=True):
        wanted = alone(call)[0]
        assert_allclose(softmax(got[: len(wanted)]), softmax(wanted), atol=0.02)
    assert alone.stage_counts == together.stage_counts and alone.stage_counts["full"] < len(calls)
