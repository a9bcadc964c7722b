"""An image and text model answers as a Predictor does, and its text tower is loaded only for texts."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

import served_models as models
from graphs import COLOURS, FIXTURES
from ovdeploy import Predictor

STORED = FIXTURES / "bundle-v3-towers.ov"
TEXTS = ["green and pink", "red, and red", "blue"]


@pytest.fixture(scope="module")
def picture():
    Image.new("RGB", (20, 30), (190, 60, 60)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def http():
    with models.running({"towers": STORED, "colours": COLOURS}) as running:
        yield running.http


def test_predict_takes_candidates(http, picture):
    wanted = Predictor(STORED).predict(picture, candidates=TEXTS)
    for _ in range(2):
        answer = http.post("/v2/models/towers/predict", params={"candidates": TEXTS}, content=picture)
        (row,) = answer.json()["predictions"]
        assert row["labels"] == list(wanted.labels)
        assert row["label"] == "red, and red"
        np.testing.assert_allclose(row["scores"], wanted.scores, rtol=1e-3)
    assert len(http.post("/v2/models/towers/predict", content=picture).json()["predictions"][0]["values"]) == 32


@pytest.mark.parametrize(("name", "candidates"), [("towers", ["red", " "]), ("colours", TEXTS)])
def test_bad_candidates_are_refused(http, picture, name, candidates):
    answer = http.post(f"/v2/models/{name}/predict", params={"candidates": candidates}, content=picture)
    assert answer.status_code == 400
    assert "candidate" in answer.text


def test_embeddings_come_from_the_tower_for_their_kind(http, picture):
    def embed(values):
        return http.post("/v1/embeddings", json={"input": values})

    predictor = Predictor(STORED)
    bare = base64.b64encode(picture).decode()
    images = [row["embedding"] for row in embed([bare, f"data:image/png;base64,{bare}"]).json()["data"]]
    np.testing.assert_allclose(images, predictor.embed([picture, picture]), atol=1e-5)
    texts = [row["embedding"] for row in embed(TEXTS).json()["data"]]
    np.testing.assert_allclose(texts, predictor.embed(TEXTS, modality="text"), atol=1e-5)
    assert "both texts and images" in embed([bare, "red"]).text
