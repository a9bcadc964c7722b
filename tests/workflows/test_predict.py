import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import graphs
import ovdeploy
import tiny
from fake_devices import FakeCore
from ovdeploy.workflows.drawing import colour_of

BOX = (32, 24, 96, 56)


def read_csv(name):
    with Path(name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def photos():
    for name, pixels in (("a/x.png", tiny.patches(BOX, 0)), ("b/x.png", tiny.patches((0, 0, 0, 0), 0))):
        Path("photos", name).parent.mkdir(parents=True)
        Image.fromarray(pixels).save(Path("photos", name))
    return Path("photos")


def test_a_detectors_csv_has_a_row_for_each_box_and_for_each_empty_image(cli, detector, photos):
    assert "2 input(s) to out.csv" in cli("predict", detector, photos, "-o", "out.csv").out
    found, empty = read_csv("out.csv")
    assert (found["label"], [float(found[edge]) for edge in ("left", "top", "right", "bottom")]) == ("red", [*BOX])
    assert (empty["input"], empty["label"], empty["left"]) == (str(photos / "b" / "x.png"), "", "")


def test_texts_stay_text_in_a_csv_and_whole_in_json(text_bundle):
    texts = ["=1+1", '@good, "film"\nindeed', "-dull", "très good"]
    result = ovdeploy.predict(text_bundle, texts, top_k=1, output="out.csv")
    assert [row["input"] for row in read_csv("out.csv")] == [*(f"'{text}" for text in texts[:3]), texts[3]]
    ovdeploy.predict(text_bundle, texts, top_k=1, output="out.json")
    assert json.loads(Path("out.json").read_text()) == {"schema_version": 1, **result.to_dict()}
    with pytest.raises(ovdeploy.InputError, match="--draw is for images"):
        ovdeploy.predict(text_bundle, texts, draw="drawn")


def test_boxes_are_drawn_where_they_are_and_drawings_are_not_taken_for_inputs(cli, detector, photos):
    for _ in range(2):
        rows = cli("predict", detector, photos, "--draw", photos / "drawn", "--json").json["predictions"]
        assert [Path(row["drawing"]) for row in rows] == [photos / "drawn" / part / "x.png" for part in "ab"]
    with Image.open(rows[0]["drawing"]) as drawing:
        assert [drawing.getpixel((x, 40)) for x in (30, 32, 60)] == [(0, 0, 0), colour_of(1), (255, 0, 0)]


def test_a_mask_tints_each_class_in_its_own_colour(segmenter):
    pixels = tiny.patches((0, 0, 64, 128), 1, (128, 128)) + tiny.patches((64, 0, 128, 128), 2, (128, 128))
    (path,) = ovdeploy.predict(segmenter, pixels, draw="drawn").drawings
    with Image.open(path) as drawing:
        for x, index in ((10, 1), (120, 2)):
            np.testing.assert_allclose(
                drawing.getpixel((x, 120)), (pixels[120, x] / 2 + np.divide(colour_of(index), 2)), atol=1
            )


def test_images_that_differ_only_in_suffix_get_a_drawing_each():
    for name in ("x.png", "x.bmp"):
        Image.fromarray(graphs.plain_colour(0)).save(name)
    drawings = ovdeploy.predict(graphs.COLOURS, ["x.png", "x.bmp"], draw="drawn").drawings
    assert [path.name for path in drawings if path.exists()] == ["x.png.png", "x.bmp.png"]


def test_a_failure_replaces_no_image_and_no_earlier_result(cli, detector, photos):
    before = (photos / "a" / "x.png").read_bytes()
    outcome = cli("predict", detector, photos, "--draw", photos)
    assert (outcome.status, "was not drawn by ovdeploy" in outcome.err) == (2, True)
    assert (photos / "a" / "x.png").read_bytes() == before
    Path("out.csv").write_text("earlier")
    shutil.copy("out.csv", photos / "broken.jpg")
    assert cli("predict", detector, photos, "-o", "out.csv").status == 2
    assert Path("out.csv").read_text() == "earlier"


def test_fallback_says_where_it_ran(cli, photos, monkeypatch):
    FakeCore(monkeypatch, {})
    assert cli("predict", graphs.COLOURS, photos, "--device", "igpu").status == 2
    outcome = cli("predict", graphs.COLOURS, photos, "--device", "igpu", "--fallback", "--json")
    assert (outcome.json["device"], "Running on CPU" in outcome.err) == ("CPU", True)
