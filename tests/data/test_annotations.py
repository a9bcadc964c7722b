"""COCO and YOLO files as converters and people write them."""

import contextlib
import json
from pathlib import Path

import pytest
from PIL import Image

import ovdeploy
from box_listing import box_entries
from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.formats.coco import coco_entries
from ovdeploy.modalities.image import Geometry, load_image
from ovdeploy.signature import Signature
from ovdeploy.tasks.decoders import Decoder

MODEL = Manifest(Signature((), ()), task="detection", decoder=Decoder("end-to-end"), labels=("007", "yes", "no"))
BOX = {"image_id": 1, "category_id": 5, "bbox": [1, 2, 3, 4]}
IMAGE = {"id": 1, "file_name": "a.png"}


def coco(annotations, images=(IMAGE,)):
    stored = {"images": images, "annotations": annotations, "categories": [{"id": 5, "name": "no"}]}
    Path("a.json").write_text(json.dumps(stored), encoding="utf-8")
    return [objects for _, objects in coco_entries(Path("a.json"), MODEL)]


def yolo(files):
    for name, text in {"images/a.JPG": "", "labels/a.TXT": "0 .5 .5 1 1\n1 .5 .5 1 1", **files}.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")
    ((_, target),) = box_entries(Path(), MODEL, ["val"])
    return target(Geometry((8, 8), (8, 8), 0, 0, (8, 8))).classes.tolist()


def test_coco_numbers_may_be_text():
    (found,) = coco([{"image_id": "1", "category_id": "5", "bbox": ["1", "2", "3", "4"], "iscrowd": "0"}])
    assert (found.boxes.tolist(), found.classes.tolist(), found.crowd.tolist()) == ([[1, 2, 4, 6]], [2], [False])


def test_boxes_of_an_unlisted_image_are_reported():
    with journal.recording() as remarks:
        assert len(coco([BOX, BOX | {"image_id": 9}])[0].boxes) == 1
    assert remarks.warnings == ["Left out 1 annotation(s) of images that a.json does not list: 9."]


@pytest.mark.parametrize(
    ("annotation", "images", "message"),
    [
        ({"bbox": [1, None, 3, 4]}, [IMAGE], "bbox of image 1"),
        ({"bbox": [1, float("nan"), 3, 4]}, [IMAGE], "bbox of image 1"),
        ({"image_id": "a.png"}, [IMAGE], r"no annotation's image_id \(a.png\)"),
        ({}, [IMAGE, IMAGE | {"file_name": "b.png"}], "several images have the id 1"),
        ({}, [IMAGE | {"file_name": None}], "image 1 has no file name"),
        ({}, [], "no images"),
    ],
)
def test_coco_that_would_score_wrongly_is_refused(annotation, images, message):
    with pytest.raises(ovdeploy.InputError, match=message):
        coco([BOX | annotation], images)


@pytest.mark.parametrize(
    "files",
    [
        {"data.YAML": "names: [no, 007]"},
        {"._data.yaml": "\0", "args.yaml": "lr: 1", "data.yml": "names:\n  1: 007\n  0: no"},
        {"labels/Classes.TXT": "no\n007"},
        {"obj.names": "0 no\n1 007"},
    ],
)
def test_yolo_names_are_found_and_stay_text(files):
    assert yolo(files) == [2, 0]


@pytest.mark.parametrize(
    ("text", "message"), [("names: coco.names", "no list"), ("names:\n  0: no\n  0: yes", "'0' is set twice .*line 3")]
)
def test_yolo_names_that_are_not_a_list_are_refused(text, message):
    with pytest.raises(ovdeploy.InputError, match=message):
        yolo({"data.yaml": text})


@pytest.mark.parametrize(
    ("size", "orientation", "differs"),
    [((40, 20), 1, False), ((20, 10), 1, True), ((20, 40), 6, False), ((40, 20), 6, True)],
)
def test_images_of_another_size_than_cocos_are_refused(size, orientation, differs):
    exif = Image.Exif()
    exif[0x112] = orientation
    Path("data").mkdir()
    Image.new("RGB", size).save("data/a.jpg", exif=exif)
    image = {"id": 1, "file_name": "a.jpg", "width": 40, "height": 20}
    Path("labels.json").write_text(json.dumps({"images": [image], "annotations": [BOX | {"category_id": 0}]}))
    ((file, target),) = coco_entries(Path("labels.json"), MODEL)
    upright = load_image(file).size[::-1]
    with pytest.raises(ovdeploy.InputError, match="labelled at 40×20") if differs else contextlib.nullcontext():
        assert target(Geometry(upright, upright, 0, 0, upright)).boxes.tolist() == [[1, 2, 4, 6]]
