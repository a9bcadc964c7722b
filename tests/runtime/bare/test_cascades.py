"""Cascades, where only the runtime is installed."""

import json
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cascades
from graphs import FIXTURES
from ovdeploy import Bundle, InputError, Predictor
from ovdeploy.runtime import flows
from ovdeploy.runtime.engine import Engine

ROWS = cascades.rows(24)
WANTED = cascades.answers(ROWS)
LABELS = [cascades.LABELS[index] for index in WANTED.argmax(1)]
COUNTS = cascades.counts(ROWS)


def test_the_stored_cascade_predicts():
    bundle = Bundle(FIXTURES / "bundle-v3-cascade.ov")
    assert bundle.manifest.is_cascade
    assert (
        1 == bundle.manifest.share_of("exit_1") > bundle.manifest.share_of("exit_2") > bundle.manifest.share_of("full")
    )
    predictor = Predictor(bundle)
    assert_allclose(predictor(ROWS), WANTED, atol=1e-4)
    assert predictor.stage_counts == COUNTS and min(COUNTS.values()) > 1


def test_a_runtime_from_before_cascades_refuses_one(monkeypatch):
    assert json.loads((FIXTURES / "bundle-v3-cascade.ov/manifest.json").read_text())["format_version"] == 3
    monkeypatch.delitem(flows.FLOWS, "cascade")
    with pytest.raises(InputError, match="Upgrade ovdeploy"):
        Predictor(FIXTURES / "bundle-v3-cascade.ov")


@pytest.mark.parametrize(
    ("fixed", "batch", "mode"), [(-1, 1, "latency"), (-1, 5, "throughput"), (-1, None, "throughput"), (4, 1, "latency")]
)
def test_every_way_to_call_gives_each_row_its_own_answer(fixed, batch, mode):
    predictor = Predictor(cascades.save_cascade(batch=fixed), mode=mode, batch=batch)
    assert_allclose(predictor(ROWS), WANTED, atol=1e-4)
    assert_allclose(predictor(ROWS[::-1]), WANTED[::-1], atol=1e-4)
    assert_allclose(np.concatenate(list(predictor.map(row[None] for row in ROWS))), WANTED, atol=1e-4)
    assert list(predictor.run(predictor.encode(ROWS[0]))) == ["logits"]
    assert [one.label for one in predictor.predict_many(ROWS)] == LABELS
    assert pickle.loads(pickle.dumps(predictor)).predict(ROWS[3]).label == LABELS[3]


@pytest.mark.parametrize("save", [cascades.save_cascade, cascades.save_with_own_exits])
def test_a_later_stage_runs_only_the_rows_that_are_left(save, monkeypatch):
    predictor = Predictor(save(), batch=None)
    rows_run = []
    run = Engine.__call__
    monkeypatch.setattr(Engine, "__call__", lambda self, x: rows_run.append(len(*x.values())) or run(self, x))
    predictor.run(ROWS)
    assert rows_run == [24, 24 - COUNTS["exit_1"], COUNTS["full"]]
    predictor.run(ROWS[cascades.stages_taken(ROWS) == 0])
    assert rows_run[3:] == [COUNTS["exit_1"]]


def test_an_easy_frame_does_not_wait_for_a_hard_one():
    read = []

    def frames():
        while True:
            read.append(None)
            yield ROWS[cascades.stages_taken(ROWS) == 0][:1]

    next(Predictor(cascades.save_cascade()).map(frames()))
    assert len(read) == 1


def test_the_exits_that_a_row_skips_repeat_its_answer():
    folder = cascades.save_with_own_exits()
    reached = np.minimum(np.arange(3)[:, None], cascades.stages_taken(ROWS))
    for _ in ("compiled", "from the cache"):
        predictor = Predictor(folder)
        outputs = np.stack(list(predictor.run(ROWS).values()))
        assert_allclose(outputs, cascades.every_exit(ROWS)[reached, np.arange(24)], atol=1e-4)
        assert [one.label for one in predictor.predict_many(ROWS)] == LABELS
    at_once = Predictor(Bundle(folder).with_exits(0))
    assert_allclose(at_once.run(ROWS[:1])["logits2"], cascades.every_exit(ROWS)[0, :1], atol=1e-4)
    assert at_once.stage_counts == {"exit_1": 1, "exit_2": 0, "exit_3": 0}


def test_a_stage_that_marks_no_rows_is_refused():
    manifest = cascades.save_cascade() / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"leaves"', '"other"', 1))
    with pytest.raises(InputError, match="each stage but the last gives 'leaves'"):
        Predictor(manifest.parent)
