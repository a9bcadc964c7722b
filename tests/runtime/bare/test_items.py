"""What counts as one image, and what as several."""

import io
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import graphs
from ovdeploy import InputError, Predictor

GREEN = np.asarray(graphs.plain_colour(1))


@pytest.fixture
def content():
    Image.fromarray(GREEN).save("green.png")
    return Path("green.png").read_bytes()


def test_open_files_are_read_whole_and_left_as_they_were(content):
    predictor, (reading, writing) = Predictor(graphs.COLOURS), os.pipe()
    os.write(writing, content)
    os.close(writing)
    with (
        Path("green.png").open("rb") as file,
        tempfile.SpooledTemporaryFile() as upload,
        os.fdopen(reading, "rb") as pipe,
    ):
        upload.write(content)
        streams = [file, io.BytesIO(content), upload]
        assert [predictor.predict(stream).label for stream in (*streams, pipe)] == ["green"] * 4
        assert [one.label for one in predictor.predict_many(streams)] == ["green"] * 3
        assert ([stream.tell() for stream in streams], pipe.closed) == ([0, 0, len(content)], False)
    with pytest.raises(InputError, match="closed file"):
        predictor.predict(file)
    with Path("green.png").open(encoding="utf-8") as text, pytest.raises(InputError, match="open it with 'rb'"):
        predictor.predict(text)


def test_one_image_is_not_many(content):
    predictor = Predictor(graphs.COLOURS)
    arrays = (GREEN, GREEN[..., 0], GREEN[..., :1], GREEN.transpose(2, 0, 1))
    for one in (*arrays, Image.fromarray(GREEN), "green.png", bytearray(content), io.BytesIO(content)):
        with pytest.raises(InputError, match=r"is one\. Use predict"):
            predictor.predict_many(one)
    for several in (np.stack([GREEN] * 5), np.stack([GREEN[..., 0]] * 5)):
        assert len(list(predictor.predict_many(several))) == 5
