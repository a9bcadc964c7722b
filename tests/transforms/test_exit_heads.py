"""The head of an exit, and the features that it reads."""

import numpy as np
import openvino as ov
import pytest
from numpy.testing import assert_allclose
from openvino import opset13
from scipy.special import expit, softmax

import tiny_transformers
from ovdeploy.signature import Signature
from ovdeploy.symbolic import Symbol
from ovdeploy.tasks.decisions import Decisions
from ovdeploy.transforms.cascading.heads import Head
from ovdeploy.transforms.cascading.places import find_places, padding_mask


def run(outputs, parameters, arrays):
    graph = ov.Model([one.port for one in outputs], parameters)
    return list(ov.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(arrays).values())


@pytest.mark.parametrize("is_yes_or_no", [False, True])
def test_a_head_knows_how_often_it_is_wrong_and_its_scores_mean_the_same(is_yes_or_no):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(6000, 40)).astype("f")
    # The later blocks add what the features do not show.
    logits = (features @ rng.normal(0, 0.8, (40, 6)) + rng.normal(0, 2, (6000, 6))).astype("f")
    head = Head.fit(features[:1000], logits[:1000], np.ones(1000, bool), is_yes_or_no=is_yes_or_no)
    x = opset13.parameter([-1, 40], np.float32)
    got, risk, _ = run(head.nodes(Symbol(x), "exit"), [x], features[1000:])

    wanted = logits[1000:]
    if is_yes_or_no:
        mistakes = np.count_nonzero((got > 0) != (wanted > 0), axis=1)
        own, theirs = expit(got)[got > 0], expit(wanted)[got > 0]
    else:
        mistakes = got.argmax(1) != wanted.argmax(1)
        own, theirs = (softmax(one, 1)[np.arange(5000), got.argmax(1)] for one in (got, wanted))
    for half in (risk < np.median(risk), risk >= np.median(risk)):
        assert risk[half].mean() == pytest.approx(mistakes[half].mean(), rel=0.15, abs=0.01)
    assert own.mean() == pytest.approx(theirs.mean(), abs=0.015)


def test_a_texts_features_ignore_its_padding():
    graph = tiny_transformers.graph_of("distilbert").clone()
    places = find_places(graph, has_positions_of_input=True)
    features = [place.for_each_item(padding_mask(graph, Signature.of(graph))) for place in places]
    padded = list(tiny_transformers.texts(2, 9).values())
    together = run(features, graph.get_parameters(), padded)
    alone = run(features, graph.get_parameters(), [array[:1, :7] for array in padded])
    assert len(places) == 4
    assert_allclose(np.stack(together)[:, :1], np.stack(alone), atol=1e-4)


def test_answers_are_counted_by_what_they_stand_for():
    logits = np.float32([[3, 0, 0], [0, 3, 0], [0, 0, 3]])
    assert Decisions(("O", "PER", "PER")).count_answers(logits) == {"O": 1, "PER": 2}
    assert Decisions(("no", "yes"), is_yes_or_no=True).count_answers(logits[:, :1]) == {"no": 2, "yes": 1}
    assert Decisions(("a", "b"), is_yes_or_no=True).count_answers(logits[:2, 1:]) == {"a": 1, "b": 0}
