"""Texts are padded up to a few lengths, and keep their answers."""

import dataclasses
import pickle
import shutil

import numpy as np
import openvino as ov
import pytest
from openvino import opset13

import ovdeploy
from ovdeploy import InputError
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.compression.lengths import cheapest_lengths
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.infer_requests import InferRequest
from ovdeploy.runtime.lengths import FewLengths
from ovdeploy.signature import Limit, Signature

# Of 3, 9, 11 and 22 tokens.
TEXTS = ["good", "very " * 6 + "bad", "very " * 8 + "great", "very " * 19 + "dull"]


@pytest.fixture
def calls(monkeypatch):
    """For each call of a compiled model: its first input's shape, and whether it was compiled for just that."""
    seen = []

    def recording(method):
        def record(request, arrays=(), *rest):
            if len(arrays):
                port = request._request.get_compiled_model().input(0)
                seen.append((arrays[0].shape, port.partial_shape.is_static))
            return method(request, arrays, *rest)

        return record

    for name in ("run", "fill"):
        monkeypatch.setattr(InferRequest, name, recording(getattr(InferRequest, name)))
    return seen


def tagger(text_bundle, layers, *, max_length=64, limits=()):
    """A model with an output for each token, whose layers each have another width."""
    rng = np.random.default_rng(0)
    ids = opset13.parameter([-1, -1], np.int64, name="input_ids")
    values = opset13.gather(rng.random((9, 4), np.float32), ids, np.int64(0))
    for width in range(4, 4 + layers):
        values = opset13.tanh(opset13.matmul(values, rng.random((width, width + 1), np.float32) - 0.5, False, False))
    graph = ov.Model([values], [ids])
    signature = dataclasses.replace(Signature.of(graph), padding=(0,), limits=limits)
    text = dataclasses.replace(text_bundle.manifest.preprocessing, max_length=max_length)
    engine = Engine(graph, signature, Settings())
    return engine, FewLengths(
        engine, dataclasses.replace(text_bundle.manifest, signature=signature, preprocessing=text), {}
    )


@pytest.mark.parametrize(
    ("layers", "options", "expected"),
    [
        (12, {}, [4, 8, 40, 64]),
        (3, {}, [3, 8, 33, 58]),
        (12, {"max_length": 60}, [4, 8, 40, 58]),
        (12, {"limits": (Limit("input_ids", 1, None, 59, "it has so many positions"),)}, [4, 8, 40, 58]),
    ],
)
def test_only_a_model_of_many_widths_is_padded_and_never_past_its_limit(text_bundle, calls, layers, options, expected):
    engine, few = tagger(text_bundle, layers, **options)
    feeds = [{"input_ids": np.arange(length)[None] % 9} for length in (3, 8, 33, 58)]
    feeds.append({"input_ids": np.ones((2, 5), np.int64)})
    answers = [few(feed) for feed in feeds] + list(few.map(feeds))
    assert [shape for shape, _ in calls] == [*((1, length) for length in expected), (2, 8 if layers == 12 else 5)] * 2
    for feed, outputs in zip(feeds * 2, answers, strict=True):
        np.testing.assert_allclose(*outputs.values(), *engine(feed).values(), atol=1e-6, strict=True)


@pytest.mark.parametrize(("layers", "expected"), [(12, [8, 16, 16, 58]), (3, [3, 9, 16, 58])])
def test_a_pruned_cascade_pads_its_batches_too(text_bundle, calls, monkeypatch, layers, expected):
    engine, few = tagger(text_bundle, layers, max_length=60)
    monkeypatch.setattr(Manifest, "is_cascade", True)
    feeds = [{"input_ids": np.arange(3 * length).reshape(3, -1) % 9} for length in (3, 9, 16, 58)]
    answers = list(few.map(feeds))
    assert [shape for shape, _ in calls] == [(3, length) for length in expected]
    for feed, outputs in zip(feeds, answers, strict=True):
        np.testing.assert_allclose(*outputs.values(), *engine(feed).values(), atol=1e-6, strict=True)


def test_a_text_runs_at_the_first_of_the_lengths_that_holds_it(text_bundle, calls, tmp_path):
    expected = [ovdeploy.Predictor(text_bundle).predict(text) for text in TEXTS]
    predictor = ovdeploy.Predictor(text_bundle, lengths=[12, 8], cache=tmp_path)
    for own in (predictor, pickle.loads(pickle.dumps(predictor))):
        calls.clear()
        answers = [own.predict(text) for text in TEXTS]
        assert calls == [((1, 8), True), ((1, 12), True), ((1, 12), True), ((1, 22), False)]
        for got, wanted in zip([*answers, *own.predict_many(TEXTS)], expected * 2, strict=True):
            assert got.label == wanted.label and got.scores == pytest.approx(wanted.scores, abs=1e-5)


def test_lengths_that_cannot_be_used_are_refused(text_bundle, bundle):
    for model, lengths, reason in [
        (text_bundle, (16, 65), "cannot take a text of 65 tokens"),
        (text_bundle, 16, "must list whole numbers"),
        (text_bundle, (0,), "must list whole numbers"),
        (bundle, (16,), "is for a text model"),
    ]:
        with pytest.raises(InputError, match=reason):
            ovdeploy.Predictor(model, lengths=lengths)


def test_a_bundles_own_lengths_serve_single_texts_and_tensors_in_latency_mode(text_bundle, calls, tmp_path):
    shutil.copytree(text_bundle.path, tmp_path / "model.ov")
    manifest = text_bundle.with_lengths([12]).manifest
    (tmp_path / "model.ov" / "manifest.json").write_text(manifest.to_text(), encoding="utf-8")
    plain = ovdeploy.Predictor(text_bundle)
    feed = plain.encode(TEXTS[1])
    expected = plain(feed)

    for options, call in [
        ({}, ((1, 12), True)),
        ({"lengths": ()}, ((1, 9), False)),
        ({"mode": "throughput"}, ((1, 9), False)),
    ]:
        predictor = ovdeploy.Predictor(tmp_path / "model.ov", **options)
        calls.clear()
        predictor.predict(TEXTS[1])
        for logits in (predictor(feed), predictor(**feed)):
            np.testing.assert_allclose(logits, expected, atol=1e-5)
        assert calls == [call] * 3


def test_padding_hides_no_wrong_tensor(text_bundle):
    predictor = ovdeploy.Predictor(text_bundle, lengths=[12])
    feed = predictor.encode(TEXTS[1])
    for wrong in (feed["input_ids"] + 0.5, feed["input_ids"] + 10**6):
        with pytest.raises(InputError):
            predictor.run(feed | {"input_ids": wrong})


@pytest.mark.parametrize(
    ("tokens", "extra", "most", "expected"),
    [
        ([8, 8, 16, 16], 10, 6, [8, 16]),
        ([8, 8, 16, 16], 10, 1, [16]),
        # Padding the others to the one long text's length would cost more than a free length does.
        ([7, 8, 8, 8, 8, 40], 10, 1, [8]),
        ([8, 9, 10, 22, 23, 24, 40, 40], 10, 3, [12, 24, 40]),
        ([8, 8, 16, 16], 0.5, 6, []),
        ([8, 8, 16, 16], 10, 0, []),
    ],
)
def test_the_lengths_are_those_that_save_the_most(tokens, extra, most, expected):
    chosen = cheapest_lengths(
        np.array(tokens), offered=range(4, 44, 4), costs=np.arange(44.0), for_a_free_length=extra, most=most
    )
    assert chosen == expected
