"""What the verbs make of a cascade, and of a network with exits of its own."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import openvino as ov
import pytest
from numpy.testing import assert_allclose

import cascades
import ovdeploy
from ovdeploy import Bundle, InputError
from ovdeploy.benchmarking.inputs import Inputs
from ovdeploy.data.dataset import Indexed
from ovdeploy.evaluation.cost import STAGE_COST, bundle_cost, graph_cost
from ovdeploy.runtime.startup import Startup, StartupJob
from ovdeploy.tasks.outputs import softmax
from ovdeploy.tasks.samples import Sample

ROWS = cascades.rows(48)
ANSWERS = cascades.answers(ROWS)
SHARES = {name: count / 48 for name, count in cascades.counts(ROWS).items()}


@pytest.fixture
def data():
    np.savez("data.npz", x=ROWS, y=ANSWERS.argmax(1))
    return "data.npz"


def test_evaluate_scores_the_whole_cascade_and_says_where_the_rows_left(cli, data):
    result = ovdeploy.evaluate(cascades.save_cascade(), data)
    assert (result.value, result.stages) == (1, SHARES)
    assert re.search(rf"exit_2 +{SHARES['exit_2']:.1%}", cli("evaluate", "cascade.ov", "--data", data).out)


def test_benchmark_times_real_samples_and_the_worst_case(cli, data, monkeypatch):
    monkeypatch.setattr(StartupJob, "in_new_process", lambda _: Startup())
    folder = cascades.save_cascade()
    with pytest.raises(InputError, match="Name real samples with --data"):
        ovdeploy.benchmark(folder)
    rows = ovdeploy.benchmark(folder, cascades.save_with_own_exits(), data=data, batch=[1, 4], seconds=0.02).results
    assert [list(row.cascade.shares.values()) for row in rows[-4:]] == [list(SHARES.values())] * 4
    shown = cli("benchmark", folder, "--data", data, "--seconds", "0.02", "--report", "speed.html")
    assert "worst case" in shown.out and f"exit_1 {SHARES['exit_1']:.0%}" in shown.out
    assert "if no input leaves early" in Path("speed.html").read_text()


def test_a_timed_batch_holds_different_samples():
    inputs = Inputs(Bundle(cascades.save_cascade()).signature, [Sample({"x": row[None]}) for row in ROWS], 1)
    feeds = dataclasses.replace(inputs, is_mixed=True).feeds(4)
    assert [len(np.unique(feed["x"], axis=0)) for feed in feeds] == [4] * 12


def test_the_timed_calls_come_from_all_over_a_querys_passages():
    calls = [{"x": row[None]} for row in ROWS[:40]]
    queries = Indexed(32, lambda _: Sample(calls[0], more=tuple(calls[1:])))
    feeds = Inputs.real(Bundle(cascades.save_cascade()), queries, None, is_mixed=True).feeds(1)
    _, counts = np.unique([feed["x"] for feed in feeds], axis=0, return_counts=True)
    assert len(feeds) == 128 and len(counts) > 30 and counts.max() < 12


def test_each_stage_costs_by_the_share_that_reaches_it():
    bundle = Bundle(cascades.save_cascade())
    feed = {"x": ROWS[cascades.stages_taken(ROWS) == 0][:1]}
    own = [graph_cost(graph, feed, "CPU").total for graph in bundle.read_graphs().values()]
    shares = [stage.share for stage in bundle.manifest.graphs]
    assert bundle_cost(bundle, feed, "CPU") == pytest.approx(np.dot(own, shares) + STAGE_COST * sum(shares[1:]))


@pytest.mark.parametrize(
    ("save", "batch"), [(cascades.save_cascade, -1), (cascades.save_cascade, 4), (cascades.save_with_own_exits, -1)]
)
def test_a_package_is_one_graph_that_skips_the_later_stages(save, batch, data):
    graph = ov.Core().read_model(ovdeploy.package(save(batch=batch), data=data).path / "model.xml")
    kinds = [node.get_type_name() for node in graph.get_ops()]
    assert (kinds.count("If"), kinds.count("MatMul")) == (1, 2)
    compiled = ov.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    easy = np.flatnonzero(cascades.stages_taken(ROWS) == 0)[:4]
    for rows in (easy, *np.split(np.arange(48), 12)):
        assert_allclose(compiled(ROWS[rows])["probabilities"], softmax(ANSWERS[rows]), atol=1e-4)
