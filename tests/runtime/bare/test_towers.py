"""A stored image and text model, in a runtime that may have neither torch nor transformers."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from graphs import FIXTURES
from ovdeploy import InputError, OvdeployError, Predictor

STORED = FIXTURES / "bundle-v3-towers.ov"
# A left half in red and a right half in blue.
PICTURE = np.repeat(np.uint8([[[190, 60, 60]] * 8 + [[60, 60, 190]] * 8]), 16, 0)
CANDIDATES = ["Green and pink.", "Red and blue.", "green"]


def test_the_stored_bundle_still_answers():
    prediction = Predictor(STORED).predict(PICTURE, candidates=CANDIDATES)
    assert (prediction.label, prediction.indices[0]) == ("Red and blue.", 1)
    # From transformers, on the weights that the bundle was exported from.
    assert prediction.score == pytest.approx(0.998326, abs=1e-4)


def test_the_vectors_of_both_towers_give_the_same_order():
    predictor = pickle.loads(pickle.dumps(Predictor(STORED)))
    texts = predictor.embed(CANDIDATES, modality="text")
    np.testing.assert_allclose(np.linalg.norm(texts, axis=1), 1, atol=1e-5)
    order = np.argsort(-texts @ predictor.embed([PICTURE], modality="image")[0])
    assert predictor.predict(PICTURE, candidates=CANDIDATES, top_k=2).indices == tuple(order[:2])


@pytest.mark.parametrize(("lost", "used", "item"), [("text.bin", "image", PICTURE), ("model.bin", "text", "red")])
def test_a_tower_is_read_only_when_it_is_used(lost, used, item):
    copy = Path(shutil.copytree(STORED, "copy.ov"))
    (copy / lost).write_bytes(b"damaged")
    predictor = Predictor(copy)
    assert len(predictor.embed([item], modality=used)) == 1
    with pytest.raises(InputError, match=f"{lost} is not the file"):
        predictor.predict(PICTURE, candidates=CANDIDATES)


@pytest.mark.parametrize("candidates", ["a cat", [], ["a cat", " "], [1, 2], 3])
def test_candidates_are_a_list_of_texts(candidates):
    with pytest.raises(InputError, match="list of texts"):
        Predictor(STORED).predict(PICTURE, candidates=candidates)


def test_only_such_a_model_takes_candidates_or_another_modality():
    with pytest.raises(InputError, match="image, text"):
        Predictor(STORED).embed([PICTURE], modality="audio")
    texts = Predictor(FIXTURES / "bundle-v2-embedding.ov")
    assert len(texts.embed(["a"], modality="text")) == 1
    with pytest.raises(InputError, match="modality"):
        texts.embed([PICTURE], modality="image")
    with pytest.raises(InputError, match="Only an image and text model"):
        texts.predict("a", candidates=CANDIDATES)


def test_closing_frees_both_towers():
    with Predictor(STORED) as predictor:
        predictor.predict(PICTURE, candidates=CANDIDATES)
    for modality, item in (("image", PICTURE), ("text", "red")):
        with pytest.raises(OvdeployError, match="closed"):
            predictor.embed([item], modality=modality)
