"""A stored text recogniser through the Predictor."""

import numpy as np
import pytest
from PIL import Image

import graphs
import line_readers as made
from ovdeploy import InputError, Predictor
from ovdeploy.modalities.line_image import opencv_bilinear
from ovdeploy.runtime.devices import Settings

READER = graphs.FIXTURES / "bundle-v2-lines.ov"


def test_the_stored_bundle_answers_as_it_did():
    predictor, image = Predictor(READER), made.line("aa|B7 -中,", 48)
    found = predictor.predict(image)
    assert found.text == found.label == "aa|B7 -中," and 0.9 < found.score < 1
    assert predictor.predict(np.asarray(image)[..., ::-1], bgr=True) == found
    assert predictor.predict(made.line("")).to_dict()["text"] == ""
    tensor = predictor.encode(image)["x"]
    assert tensor.shape == (1, 3, 16, 320) and tensor[..., 107].any() and not tensor[..., 108:].any()


@pytest.mark.parametrize("settings", [{"batch": 4}, {"batch": None, "mode": "throughput"}])
def test_each_line_of_a_batch_gets_the_answer_that_it_gets_alone(settings):
    texts = made.texts(30)
    lines = [made.line(text) for text in texts]
    assert len({line.width for line in lines if line.width > 320}) > 3
    alone = Predictor(READER)
    together = list(Predictor(READER, **settings).predict_many(lines))
    assert [one.text for one in together] == texts
    assert [one.score for one in together] == pytest.approx([alone.predict(line).score for line in lines], abs=1e-6)


def test_the_kernels_of_many_widths_are_kept(monkeypatch):
    seen, properties = [], Settings.properties
    monkeypatch.setattr(Settings, "properties", lambda self, device: seen.append(self) or properties(self, device))
    Predictor(READER, cache=False)
    assert seen[-1].lengths_recur


def test_an_endless_line_is_refused():
    with pytest.raises(InputError, match="over 200 times as wide"):
        Predictor(READER).predict(Image.new("RGB", (3000, 4)))


def test_resizing_gives_opencvs_pixels():
    pixels = (np.arange(45, dtype=np.uint8) * 83).reshape(5, 9)
    # From cv2.resize.
    assert opencv_bilinear(pixels, (2, 4)).tolist() == [[108, 223, 154, 84], [119, 170, 101, 72]]
    assert opencv_bilinear(pixels[:2, :2], (3, 5)).tolist() == [
        [0, 8, 41, 75, 83],
        [118, 113, 95, 77, 73],
        [235, 217, 148, 79, 62],
    ]
