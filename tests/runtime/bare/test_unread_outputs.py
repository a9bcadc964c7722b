"""Answers cost no work for the outputs that they do not need, and `run` still gives every output."""

import gc
import pickle
import shutil
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose
from openvino import opset13

import graphs
from graphs import ROWS, answers
from ovdeploy import Bundle, Predictor
from ovdeploy.modalities.table import TablePreprocessing
from ovdeploy.runtime.infer_requests import own_output_count

RNG = np.random.default_rng(1)
WIDE = RNG.standard_normal((8, 2048), np.float32) / 8
SQUARE = RNG.standard_normal((2048, 256), np.float32) / 64


def named(**nodes):
    for name, node in nodes.items():
        node.output(0).set_names({name})
    return list(nodes.values())


def hidden(x):
    return opset13.matmul(opset13.relu(opset13.matmul(x, WIDE, False, False)), SQUARE, False, False)


def hidden_of(rows):
    return (rows @ WIDE).clip(0) @ SQUARE


def bundle(outputs, task, batch=-1):
    return graphs.save_bundle(graphs.graph(outputs, (batch, 8)), task=task, preprocessing=TablePreprocessing())


def compiled_outputs(predictor):
    return own_output_count(predictor._answering().compiled)


@pytest.mark.parametrize("batch", [-1, 4])
def test_a_costly_auxiliary_head_is_compiled_only_when_it_is_asked_for(batch):
    path = bundle(lambda x: named(y=graphs.product(x), aux=hidden(x)), "regression", batch)
    first = Predictor(path, cache="cache")
    predictor = pickle.loads(pickle.dumps(first))
    assert_allclose([one.values for one in predictor.predict_many(ROWS)], answers(ROWS), atol=1e-5)
    assert predictor.settings["cached"]
    assert compiled_outputs(first) == compiled_outputs(predictor) == 1
    assert [spec.name for spec in predictor.signature.outputs] == ["y", "aux"]

    without_head = weakref.ref(predictor._answering().compiled)
    shutil.rmtree(path)
    for own in (predictor, first):
        outputs = own.run(ROWS)
        assert_allclose(outputs["y"], answers(ROWS), atol=1e-5)
        assert_allclose(outputs["aux"], hidden_of(ROWS), atol=1e-5)
        assert_allclose(own.predict(ROWS[0]).values, answers(ROWS[0]), atol=1e-5)
    gc.collect()
    assert without_head() is None


def test_cheap_outputs_stay_in_the_graph_and_are_not_copied():
    def outputs(x):
        states = hidden(x)
        return named(last_hidden_state=opset13.unsqueeze(states, 1), embedding=states)

    predictor = Predictor(bundle(outputs, "embedding"), cache=False)
    assert_allclose(predictor.embed(ROWS), hidden_of(ROWS), atol=1e-5)
    assert compiled_outputs(predictor) == 2
    assert list(predictor._answering()(ROWS)) == ["embedding"]
    assert list(predictor.run(ROWS)) == ["last_hidden_state", "embedding"]
    assert predictor._open().compiled is predictor._answering().compiled


def test_every_exit_of_an_early_exit_classifier_is_kept():
    def outputs(x):
        late = opset13.matmul(hidden(x), SQUARE[:256, :3].copy(), False, False)
        return named(early=graphs.product(x), late=late)

    exits = Bundle(bundle(outputs, "classification")).with_exits(0.9)
    found = [one.indices[0] for one in Predictor(exits, cache=False).predict_many(ROWS)]
    early = np.exp(answers(ROWS))
    is_sure = early.max(1) / early.sum(1) >= 0.9
    assert is_sure.any() and not is_sure.all()
    assert found == np.where(is_sure, early.argmax(1), (hidden_of(ROWS) @ SQUARE[:256, :3]).argmax(1)).tolist()
