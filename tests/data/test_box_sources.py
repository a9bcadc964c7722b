"""The same photos and boxes, in the layouts that datasets and labelling tools have."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ovdeploy
import tiny_heads
from box_listing import box_entries
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.formats.voc import parse_voc
from ovdeploy.data.formats.yolo import parse_rows
from ovdeploy.data.split_names import FOR_EVALUATION
from ovdeploy.modalities.image import Geometry
from ovdeploy.signature import Signature
from ovdeploy.tasks.decoders import Decoder

SCENES = [[], *tiny_heads.scenes(5)]
# The data has its classes in another order than the model.
NAMES = ["green", "blue", "red"]
MANIFEST = Manifest(Signature((), ()), "detection", labels=tuple(tiny_heads.LABELS), decoder=Decoder("yolov8", 3))
WHOLE = Geometry((256, 192), (256, 192), 0, 0, (256, 192))
YAML = f"nc: 3\nnames: {NAMES}\n"


def put(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def images(folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, objects in enumerate(SCENES):
        tiny_heads.photo(objects).save(f"{folder}/a.{number}.png")


def yolo(folder, *, polygons=False):
    for number, objects in enumerate(SCENES):
        lines = []
        for colour, box in objects:
            left, top, right, bottom = np.divide(box, [192, 256] * 2)
            centred = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
            lines.append(
                " ".join(
                    map(str, [(colour - 1) % 3, *([left, top, right, top, left, bottom] if polygons else centred)])
                )
            )
        if lines:
            put(f"{folder}/a.{number}.txt", "\r\n".join(lines))


def voc_text(objects, database="Unknown", shifts=(0, 0, 0, 0)):
    def element(colour, box):
        edges = "".join(
            f"<{e}>{v + s}</{e}>" for e, v, s in zip(("xmin", "ymin", "xmax", "ymax"), box, shifts, strict=True)
        )
        part = "<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part>"
        return f"<object>{part}<name>{tiny_heads.LABELS[colour]}</name><bndbox>{edges}</bndbox></object>"

    body = "".join(element(*one) for one in objects)
    return (
        f"<annotation><filename>old.jpg</filename><source><database>{database}</database></source>{body}</annotation>"
    )


def voc(folder, *more):
    for number, objects in enumerate(SCENES):
        put(f"{folder}/a.{number}.xml", voc_text(objects, *more))


def ultralytics():
    images("set/images/val"), yolo("set/labels/val"), images("set/images/train")
    names = "".join(f"  {n}: {name}\n" for n, name in enumerate(NAMES))
    put(
        "set/data.yaml",
        f"path: /content/datasets/set\ntrain: images/train\nval: images/val\ntest: # optional\nnames:\n{names}",
    )
    return "set", "set/data.yaml", "set/images/val"


def roboflow_yolo():
    images("set/valid/images"), yolo("set/valid/labels", polygons=True), images("set/train/images")
    put(
        "set/data.yaml",
        f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\n{YAML}roboflow:\n  version: 1\n",
    )
    put("set/README.roboflow.txt", "A description.")
    return "set", "set/data.yaml", "set/valid", "set/valid/images"


def listed():
    images("set/images/val2017"), yolo("set/labels/val2017")
    put("set/val2017.txt", "".join(f"./images/val2017/a.{n}.png\n" for n in range(6)))
    put("coco.yaml", f"path: ../datasets/set\nval: [val2017.txt]\n{YAML}")
    return ("coco.yaml",)


def cvat_yolo():
    images("set/obj_train_data"), yolo("set/obj_train_data"), put("set/obj.names", "\n".join(NAMES))
    put("set/train.txt", "".join(f"data/obj_train_data/a.{n}.png\n" for n in range(6)))
    return "set", "set/train.txt"


def label_studio():
    images("set/images"), yolo("set/labels"), put("set/classes.txt", "\n".join(NAMES))
    put("set/notes.json", json.dumps({"categories": [{"id": n, "name": name} for n, name in enumerate(NAMES)]}))
    return ("set",)


def labelimg_yolo():
    images("set"), yolo("set"), put("set/classes.txt", "\n".join(NAMES))
    return ("set",)


def roboflow_darknet():
    images("set/valid"), yolo("set/valid"), put("set/valid/_darknet.labels", "\n".join(NAMES))
    return ("set",)


def labelimg_voc():
    images("set"), voc("set"), Path("set/a.0.xml").unlink()
    return ("set",)


def roboflow_voc():
    images("set/valid"), voc("set/valid", "roboflow.com", (1, 1, 1, 1)), images("set/train")
    return ("set",)


def voc_devkit():
    root = "VOCdevkit/VOC2007"
    images(f"{root}/JPEGImages"), voc(f"{root}/Annotations", "The VOC2007 Database", (1, 1, 0, 0))
    tiny_heads.photo([]).save(f"{root}/JPEGImages/other.png")
    put(f"{root}/ImageSets/Main/val.txt", "".join(f"a.{n}\n" for n in range(6)))
    put(f"{root}/ImageSets/Main/train.txt", "other\n"), put(f"{root}/ImageSets/Main/red_val.txt", "a.0 -1\n")
    return "VOCdevkit", root, f"{root}/ImageSets/Main/val.txt"


def kaggle_voc():
    images("set/images"), voc("set/annotations")
    return "set", "set/images"


def roboflow_coco():
    images("set/valid"), images("set/train")
    rows = [(n, c, box) for n, objects in enumerate(SCENES) for c, box in objects]
    stored = {
        "categories": [{"id": n, "name": name} for n, name in enumerate(["patches", *NAMES])],
        "images": [{"id": n, "file_name": f"a.{n}.png"} for n in range(6)],
        "annotations": [
            {"image_id": n, "category_id": (c - 1) % 3 + 1, "bbox": [*b[:2], b[2] - b[0], b[3] - b[1]]}
            for n, c, b in rows
        ],
    }
    put("set/valid/_annotations.coco.json", json.dumps(stored))
    return "set", "set/valid/_annotations.coco.json"


@pytest.mark.parametrize(
    "layout",
    [
        ultralytics,
        roboflow_yolo,
        listed,
        cvat_yolo,
        label_studio,
        labelimg_yolo,
        roboflow_darknet,
        labelimg_voc,
        roboflow_voc,
        voc_devkit,
        kaggle_voc,
        roboflow_coco,
    ],
)
def test_every_layout_gives_the_same_objects(layout):
    for path in layout():
        entries = box_entries(Path(path), MANIFEST, FOR_EVALUATION)
        assert [image.name for image, _ in entries] == [f"a.{n}.png" for n in range(6)], path
        for (_, target), objects in zip(entries, SCENES, strict=True):
            found = target(WHOLE) if callable(target) else target
            assert found.classes.tolist() == [colour for colour, _ in objects]
            np.testing.assert_allclose(found.boxes, np.reshape([box for _, box in objects], (-1, 4)), atol=1e-6)


@pytest.mark.parametrize("layout", [ultralytics, labelimg_voc, roboflow_coco])
def test_other_class_names_are_refused(layout):
    other = Manifest(Signature((), ()), "detection", labels=("cat", "dog", "bird"), decoder=Decoder("yolov8", 3))
    with pytest.raises(ovdeploy.InputError, match=r"match no label of the model \(cat, dog, bird\)"):
        box_entries(Path(layout()[0]), other, FOR_EVALUATION)
    # Calibration reads no labels, so another data set's images will do.
    entries = box_entries(Path("set"), other, FOR_EVALUATION, labelled=False)
    assert [(image.name, target) for image, target in entries] == [(f"a.{n}.png", None) for n in range(6)]


def test_images_that_were_resized_after_labelling_are_refused():
    labelimg_voc()
    put("set/a.0.xml", "<annotation><size><width>384</width><height>512</height></size></annotation>")
    _, target = box_entries(Path("set"), MANIFEST, FOR_EVALUATION)[0]
    with pytest.raises(ovdeploy.InputError, match="png was labelled at 384×512 pixels, and upright it is 192×256"):
        target(WHOLE)


def test_a_split_that_is_not_there_is_named():
    put("data.yaml", f"val: images/val\n{YAML}")
    with pytest.raises(ovdeploy.InputError, match="its 'val' is images/val, which is not there"):
        box_entries(Path("data.yaml"), MANIFEST, FOR_EVALUATION)


def test_a_box_in_an_image_without_objects_lowers_the_map():
    options = {"input_shape": (1, 3, *tiny_heads.SIZE), "labels": tiny_heads.LABELS}
    bundle, path = ovdeploy.export(tiny_heads.Head("yolov8"), decoder="yolov8", **options), ultralytics()[1]
    assert ovdeploy.evaluate(bundle, path).value == 1
    tiny_heads.photo([(0, (8, 8, 80, 80))]).save("set/images/val/a.0.png")
    result = ovdeploy.evaluate(bundle, path)
    assert result.samples == 6 and result.value < 0.95


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.tuples(*[st.floats(0, 1)] * 4)), unique=True), st.data())
def test_the_parsers_read_what_was_written_and_name_the_file_otherwise(objects, data):
    yolo_text = "\n\n".join("\t".join(map(repr, [colour, *box])) + " " for colour, box in objects)
    assert [row.tolist() for row in parse_rows(yolo_text, Path("a"))] == [[colour, *box] for colour, box in objects]
    boxes = [(min(b[::2]), min(b[1::2]), max(b[::2]), max(b[1::2])) for _, b in objects]
    assert [one.box for one in parse_voc(voc_text(objects), Path("a"))[0]] == boxes
    for parse, text in ((parse_rows, yolo_text), (parse_voc, voc_text(objects))):
        cut = data.draw(st.integers(0, len(text)))
        try:
            parse(text[:cut] + data.draw(st.text(max_size=4)) + text[cut + 1 :], Path("broken"))
        except ovdeploy.InputError as error:
            assert "broken" in str(error)
