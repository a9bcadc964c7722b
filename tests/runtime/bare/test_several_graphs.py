"""Bundles of several graphs, where only the runtime is installed."""

import json
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import two_graphs
from graphs import FIXTURES
from ovdeploy import Bundle, InputError, Predictor
from ovdeploy.runtime import flows

ROWS = two_graphs.rows(7)
WANTED = two_graphs.logits(ROWS)


def edit_manifest(folder, change):
    stored = json.loads((folder / "manifest.json").read_text())
    change(stored)
    (folder / "manifest.json").write_text(json.dumps(stored))


def test_the_stored_int8_bundle_predicts():
    bundle = Bundle(FIXTURES / "bundle-v3.ov")
    assert list(bundle.read_graphs()) == ["encoder", "head"]
    assert bundle.manifest.precision == "int8"
    assert json.loads(bundle.manifest.to_text())["format_version"] == 3
    predictor = Predictor(bundle)
    assert_allclose(predictor(ROWS), WANTED, atol=0.05 * np.abs(WANTED).max())
    assert predictor.predict(ROWS[0]).label == two_graphs.LABELS[WANTED[0].argmax()]


@pytest.mark.parametrize("mode", ["latency", "throughput"])
@pytest.mark.parametrize(("fixed", "batch"), [(-1, 1), (-1, 3), (-1, None), (2, 1)])
def test_every_way_to_call_gives_the_models_answers(mode, fixed, batch):
    predictor = Predictor(two_graphs.save_bundle(batch=fixed), mode=mode, batch=batch)
    assert_allclose(predictor(ROWS), WANTED, atol=1e-3)
    assert list(predictor.run(x=ROWS[:1])) == ["logits"]
    assert_allclose(np.concatenate(list(predictor.map(row[None] for row in ROWS))), WANTED, atol=1e-3)
    labels = [two_graphs.LABELS[index] for index in WANTED.argmax(1)]
    assert [one.label for one in predictor.predict_many(ROWS)] == labels
    assert_allclose(pickle.loads(pickle.dumps(predictor))(ROWS), WANTED, atol=1e-3)


def test_a_stream_may_reuse_its_buffer_although_a_later_graph_reads_it():
    buffer = np.empty((1, 8), np.float32)

    def frames():
        for row in ROWS:
            buffer[...] = row
            yield buffer

    predictor = Predictor(two_graphs.save_bundle(), mode="throughput")
    assert_allclose(np.concatenate(list(predictor.map(frames()))), WANTED, atol=1e-3)


def test_the_answers_before_a_bad_input_are_delivered():
    answers = Predictor(two_graphs.save_bundle(), mode="throughput").map([ROWS[:1], ROWS[1:2], ROWS[:1, :5]])
    assert_allclose(np.concatenate([next(answers), next(answers)]), WANTED[:2], atol=1e-3)
    with pytest.raises(InputError, match="Input 'x' has shape"):
        next(answers)


def test_each_graph_is_cached_and_checked_by_itself(cache_folder):
    folder = two_graphs.save_bundle()
    assert [Predictor(folder).settings["cached"], Predictor(folder).settings["cached"]] == [False, True]
    assert len(list(cache_folder.glob("compiled/*"))) == 2
    weights = folder / "head.bin"
    weights.write_bytes(weights.read_bytes()[::-1])
    with pytest.raises(InputError, match=r"head\.bin is not the file"):
        Predictor(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored["graphs"].reverse(), "'head' reads 'features', which is neither"),
        (lambda stored: stored["graphs"].pop(), "No graph gives the model's output 'logits'"),
        (lambda stored: stored["graphs"][0].update(name="../encoder"), "cannot name a graph"),
        (lambda stored: stored["graphs"][0].update(name="head"), "the same name"),
        (lambda stored: stored.update(flow="loop"), "as 'loop'.*Upgrade ovdeploy"),
    ],
)
def test_a_manifest_whose_graphs_cannot_run_is_refused(change, message):
    folder = two_graphs.save_bundle()
    edit_manifest(folder, change)
    with pytest.raises(InputError, match=message):
        Predictor(folder)


def test_another_flow_needs_only_its_class_and_its_name(monkeypatch):
    class HeadAlone:
        def __init__(self, manifest):
            pass

        def run(self, graphs, inputs):
            return graphs["head"]({**inputs, "features": np.zeros((len(inputs["x"]), 16), np.float32)})

        def map(self, graphs, stream):
            return (self.run(graphs, inputs) for inputs in stream)

    monkeypatch.setitem(flows.FLOWS, "head-alone", HeadAlone)
    folder = two_graphs.save_bundle()
    edit_manifest(folder, lambda stored: stored.update(flow="head-alone"))
    assert_allclose(Predictor(folder)(ROWS), ROWS @ two_graphs.SKIP, atol=1e-4)
