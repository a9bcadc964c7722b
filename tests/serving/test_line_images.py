"""A text recogniser behind the service."""

import io

import pytest

import graphs
import line_readers as made
import served_models as models
from ovdeploy import Predictor


def png(text):
    made.line(text).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_lines_of_several_widths_in_one_request_get_their_own_answers():
    reader, texts = graphs.FIXTURES / "bundle-v2-lines.ov", made.texts(12)
    with models.running({"reader": reader}) as server:
        answer = server.http.post("/predict", files=[("file", ("line.png", png(text))) for text in texts])
    rows, alone = answer.json()["predictions"], Predictor(reader)
    assert [row["text"] for row in rows] == texts
    assert [row["score"] for row in rows] == pytest.approx([alone.predict(png(text)).score for text in texts], abs=1e-6)
