import csv
import json
import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import graphs
import lookup_models
import ovdeploy
import tiny
from fake_devices import FakeCore
from ovdeploy.tasks.pictures import colour_of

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
    assert (outcome.status, "is one of the inputs" in outcome.err) == (2, True)
    assert (photos / "a" / "x.png").read_bytes() == before
    cli("predict", detector, photos, "-o", "out.csv")
    earlier = Path("out.csv").read_text()
    shutil.copy("out.csv", photos / "broken.jpg")
    assert "broken.jpg" in cli("predict", detector, photos, "-o", "out.csv").err
    assert Path("out.csv").read_text() == earlier


def test_fallback_says_where_it_ran(cli, photos, monkeypatch):
    FakeCore(monkeypatch, {})
    assert cli("predict", graphs.COLOURS, photos, "--device", "igpu").status == 2
    outcome = cli("predict", graphs.COLOURS, photos, "--device", "igpu", "--fallback", "--json")
    assert (outcome.json["device"], "Running on CPU" in outcome.err) == ("CPU", True)


def test_a_bad_image_stops_before_any_drawing_is_published_unless_it_is_skipped(cli, detector, photos):
    (photos / "b" / "cut.png").write_bytes((photos / "a" / "x.png").read_bytes()[:60])
    (photos / "b" / "phone.HEIC").touch()
    outcome = cli("predict", detector, photos, "--draw", "drawn")
    assert (outcome.status, "pass --skip-bad" in outcome.err, list(Path().rglob("drawn/**/*.png"))) == (2, True, [])
    outcome = cli("predict", detector, photos, "--draw", "drawn", "--skip-bad", "--json")
    assert [(Path(row["input"]).parent.name, row["label"]) for row in outcome.json["predictions"]] == [
        ("a", "red"),
        ("b", None),
    ]
    assert "image(s): b/cut.png" in outcome.err
    assert any("b/cut.png" in warning for warning in ovdeploy.predict(detector, photos, skip_bad=True).warnings)
    assert "extension: b/phone.HEIC" in outcome.err


def test_a_pattern_is_matched_where_no_shell_did(detector, photos):
    folder = photos.rename("set [1]")
    found = ovdeploy.predict(detector, f"{folder}/*/?.png").inputs
    assert list(map(Path, found)) == [folder / part / "x.png" for part in "ab"]
    with pytest.raises(ovdeploy.InputError, match=r"\*\.jpg"):
        ovdeploy.predict(detector, "*.jpg")


def test_the_command_holds_no_masks_and_the_function_gives_them(cli, segmenter):
    Image.fromarray(tiny.patches((0, 0, 64, 128), 1, (256, 256))).save("a.png")
    assert ovdeploy.predict(segmenter, "a.png").predictions[0].mask.shape == (256, 256)
    tracemalloc.start()
    assert cli("predict", segmenter, *["a.png"] * 60, "--json").status == 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 256 * 256 * 4


def test_drawing_does_not_list_its_folder_for_each_image(monkeypatch):
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(str(path)) or scandir(path))
    Path("drawn").mkdir()
    assert len(ovdeploy.predict(graphs.COLOURS, [graphs.plain_colour(0)] * 8, draw="drawn").drawings) == 8
    assert sum(path.endswith("drawn") for path in listed) <= 2
    assert len(list(Path("drawn").iterdir())) == 8


def test_a_table_that_begins_with_its_target_is_not_read_one_column_off():
    rows = np.random.default_rng(0).integers(1, 90, (40, 3))
    lines = [f"{100 * rooms + 10 * area + age},{rooms},{area},{age}" for rooms, area, age in rows]
    Path("houses.csv").write_text("\n".join(["worth,rooms,area,age", *lines]))
    with pytest.raises(ovdeploy.InputError, match="column"):
        ovdeploy.predict(lookup_models.pricer(names=None), "houses.csv")


def test_half_a_character_is_bad_input(text_bundle):
    with pytest.raises(ovdeploy.InputError, match=r"good \\ud83d.* not valid Unicode"):
        ovdeploy.predict(text_bundle, "good \ud83d")


def test_the_function_gives_every_mask_of_a_large_folder_without_holding_them(segmenter, monkeypatch):
    monkeypatch.setattr("ovdeploy.reports.pixel_store.MEMORY_BYTES", 1 << 19)
    images = [tiny.patches((0, 0, 255, 255), number % 3, (255, 255)) for number in range(60)]
    tracemalloc.start()
    predictions = ovdeploy.predict(segmenter, images).predictions
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 256 * 256 * 4
    assert [np.unique(one.mask).tolist() for one in predictions] == [[0], [1], [2]] * 20


def test_masks_are_written_as_evaluate_reads_them(cli, segmenter, detector):
    Path("set/images").mkdir(parents=True)
    Image.fromarray(tiny.photos(1, (32, 32))[0]).save("set/images/a.png")
    assert "Wrote 1 image(s)" in cli("predict", segmenter, "set/images", "-o", "set/masks", "--draw", "drawn").out
    assert ovdeploy.evaluate(segmenter, "set").value == 1
    assert "A folder is for" in cli("predict", detector, "set/images", "-o", "boxes").err
    assert "a folder of its own" in cli("predict", segmenter, "set/images", "-o", "drawn", "--draw", "drawn").err
