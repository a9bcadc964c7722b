"""A model of two graphs goes through quantize, and every other verb takes it or refuses it by name."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ovdeploy
import two_graphs
from ovdeploy import InputError
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.transforms.model import Model

LAYERS = ["encoder/fc", "head/fc", "head/skip"]


def save_data(path, x, **weights):
    np.savez(path, x=x, labels=two_graphs.logits(x, **weights).argmax(1))
    return path


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_graphs")
    source = two_graphs.save_bundle(folder / "two.ov")
    data = save_data(folder / "rows.npz", two_graphs.rows(1200))
    return source, data, ovdeploy.quantize(source, data=data, drop=0.05, output=folder / "int8.ov")


def test_both_graphs_run_in_int8_under_one_verdict(made):
    source, data, result = made
    assert result.met
    assert {layer.name: layer.precision for layer in result.layers} == dict.fromkeys(LAYERS, "int8")
    files = ["encoder.bin", "encoder.xml", "head.bin", "head.xml", "manifest.json"]
    assert sorted(file.name for file in result.bundle.path.iterdir()) == files
    assert ovdeploy.evaluate(source, data).value == 1
    assert 0.95 < ovdeploy.evaluate(result.bundle, data).value < 1
    rows = two_graphs.rows(20, seed=1)
    wanted = two_graphs.logits(rows)
    assert_allclose(ovdeploy.Predictor(result.bundle)(rows), wanted, atol=0.05 * np.abs(wanted).max())
    labels = [prediction.label for prediction in ovdeploy.predict(result.bundle, list(rows)).predictions]
    assert np.mean(np.array(labels) == np.array(two_graphs.LABELS)[wanted.argmax(1)]) >= 0.9


def test_the_second_graph_is_calibrated_on_the_first_ones_outputs(made):
    # The features are some fifty times as large as the inputs, so other ranges would clip them or round them away.
    head = made[2].bundle.part("head")
    rows = two_graphs.rows(50, seed=2)
    got = Engine(head.read_model(), head.signature, Settings())({"features": two_graphs.features(rows), "x": rows})
    wanted = two_graphs.logits(rows)
    assert 1e-3 < np.linalg.norm(got["logits"] - wanted) / np.linalg.norm(wanted) < 0.03


def test_the_search_leaves_the_harmful_layer_of_the_second_graph_in_float():
    # Each feature has a near twin, and the head reads their small difference, which rounding the features loses.
    rng = np.random.default_rng(1)
    half = two_graphs.FIRST[:, :8]
    first = np.concatenate([half, half + rng.standard_normal((8, 8), np.float32) / 20], 1)
    second = np.concatenate([two_graphs.SECOND[:8], -two_graphs.SECOND[:8]]) * 800
    source = two_graphs.save_bundle(first=first, second=second)
    data = save_data("rows.npz", two_graphs.rows(1200), first=first, second=second)
    result = ovdeploy.quantize(source, data=data, drop=0.05, output="out.ov")
    assert result.met
    assert not result.trials[0].accepted
    assert "head/fc" in result.float_layers
    assert "head/skip" not in result.float_layers


@pytest.mark.parametrize(
    ("pattern", "in_float"), [("encoder/*", ["encoder/fc"]), ("head/fc", ["head/fc"]), ("fc", LAYERS[:2])]
)
def test_ignore_names_a_graph_or_a_layer_in_one_or_in_any(made, pattern, in_float):
    result = ovdeploy.quantize(made[0], data=made[1], drop=0.05, ignore=pattern, output="out.ov")
    assert sorted(result.float_layers) == in_float


def test_a_model_with_a_fixed_batch_is_calibrated_too(made):
    result = ovdeploy.quantize(two_graphs.save_bundle(batch=2), data=made[1], drop=0.05, output="out.ov")
    assert (result.met, result.float_layers) == (True, ())


def test_weights_alone_are_compressed_in_each_graph(made):
    result = ovdeploy.quantize(made[0], data=made[1], drop=0.05, weights_only=True, ignore="skip", output="out.ov")
    stored = {layer.name: layer.weights for layer in result.layers}
    assert stored == {"encoder/fc": "int8", "head/fc": "int8", "head/skip": "fp32"}


def test_inspect_benchmark_and_report_cover_both_graphs(made):
    bundle = made[2].bundle
    assert sorted(layer.name for layer in ovdeploy.inspect(bundle).layers) == LAYERS
    (row,) = ovdeploy.benchmark(bundle, seconds=0.1, mode="latency", profile=True).results
    assert {module.module for module in row.profile} >= set(LAYERS)
    ovdeploy.report(bundle, output="report.html")
    assert "The budget is met" in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("what", "call"),
    [
        ("Training", lambda model, data: ovdeploy.optimize(model, data=data, train_data=data, output="out.ov")),
        ("--baseline", lambda model, data: ovdeploy.optimize(model, data, baseline="onnxruntime", output="out.ov")),
        ("Training", lambda model, data: ovdeploy.finetune(model, data=data, train_data=data, output="out.ov")),
        ("package", lambda model, data: ovdeploy.package(model, output="out")),
        ("compare", lambda model, data: ovdeploy.compare(model, model)),
        ("export", lambda model, data: ovdeploy.export(model, output="out.ov")),
        ("sensitivity", lambda model, data: ovdeploy.sensitivity(model, data=data)),
        ("inspect --data", lambda model, data: ovdeploy.inspect(model, data=data)),
        ("--tune", lambda model, data: ovdeploy.benchmark(model, tune=True)),
    ],
)
def test_what_needs_one_graph_says_so(made, what, call):
    with pytest.raises(InputError, match=rf"^{what} needs a model of one graph, and .* several \(encoder, head\)"):
        call(made[0], made[1])


def test_a_transform_that_asks_for_the_only_graph_is_not_given_the_first(made):
    model = Model.of(ovdeploy.Bundle(made[0]))
    with pytest.raises(InputError, match=r"several graphs \(encoder, head\)"):
        _ = model.graph
