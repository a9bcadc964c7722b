"""One small data set, in each form that Roboflow, CVAT and Label Studio export it."""

import csv
import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks

import ovdeploy
import tiny
from ovdeploy import InputError, journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.data.sources import open_data
from ovdeploy.data.split_names import FOR_TRAINING
from packed_masks import brush_stroke, runs_of

NAMES = ("background", "road", "sea lion")
COLOURS = np.array([(0, 0, 0), (250, 50, 83), (51, 221, 255)], np.uint8)
# Each image has one rectangle of each class: left, top, right, bottom.
BOXES = [{1: (n, 2, n + 6, 8), 2: (10, 9, 16, 12 + n)} for n in range(3)]
MASKS = np.zeros((3, 16, 20), np.uint8)
for mask, boxes in zip(MASKS, BOXES, strict=True):
    for index, (left, top, right, bottom) in boxes.items():
        mask[top:bottom, left:right] = index
IMAGES = np.eye(3, dtype=np.uint8)[MASKS] * 200


@pytest.fixture(scope="module")
def segmenter(store):
    return ovdeploy.export(tiny.colour_segmenter(), input_shape="1,3,16,20", output=store / "unnamed segmenter.ov")


def read(source, bundle, labels=None, task=None, **how):
    manifest = dataclasses.replace(bundle.manifest, labels=labels, task=task or bundle.manifest.task)
    return open_data(source, Encoder(manifest), {}, **how)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray | Image.Image):
        (Image.fromarray(content) if isinstance(content, np.ndarray) else content).save(name)
    else:
        Path(name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")


def write_all(pattern, contents):
    for number, content in enumerate(contents):
        write(pattern.format(number), content)


def corners(box, scale=(1, 1)):
    left, top, right, bottom = box
    return (np.array([[left, top], [right, top], [right, bottom], [left, bottom]]) * scale).tolist()


def roboflow_masks():
    for split, masks in (("train", MASKS * 0), ("valid", MASKS)):
        write_all(f"data/{split}/mask_{{}}_jpg.rf.0a1b.jpg", IMAGES)
        write_all(f"data/{split}/mask_{{}}_jpg.rf.0a1b_mask.png", masks)
        write(f"data/{split}/_classes.csv", "Pixel Value, Class\n0, background\n1, road\n2, sea lion")
    write("data/README.roboflow.txt", "Exported")


def coco(file, image_names, ids, outline, parent=()):
    annotations = [
        {"image_id": number, "category_id": ids[index - 1], "segmentation": outline(number, index)}
        for number in range(3)
        for index in (1, 2)
    ]
    images = [{"id": n, "file_name": image_names.format(n), "height": 16, "width": 20} for n in range(3)]
    categories = [{"id": n, "name": name, "supercategory": "scenes"} for n, name in zip(ids, NAMES[1:], strict=True)]
    write(file, {"info": {}, "categories": [*parent, *categories], "images": images, "annotations": annotations})


def coco_polygon(number, index):
    return [np.ravel(corners(BOXES[number][index])).tolist()]


def roboflow_coco():
    write_all("data/valid/{}.jpg", IMAGES)
    parent = {"id": 0, "name": "scenes", "supercategory": "none"}
    coco("data/valid/_annotations.coco.json", "{}.jpg", (1, 2), coco_polygon, [parent])


def roboflow_yolo():
    write_all("data/valid/images/{}.jpg", IMAGES)
    lines = [[[c - 1, *np.ravel(corners(box, (1 / 20, 1 / 16)))] for c, box in boxes.items()] for boxes in BOXES]
    write_all("data/valid/labels/{}.txt", ("\n".join(" ".join(map(str, line)) for line in own) for own in lines))
    write("data/data.yaml", "val: ../valid/images\nnc: 2\nnames: ['road', 'sea lion']")


def cvat_masks(paint=lambda mask: COLOURS[mask]):
    write_all("data/JPEGImages/{}.jpg", [*IMAGES, IMAGES[0]])
    write_all("data/SegmentationClass/{}.png", map(paint, MASKS))
    write_all("data/SegmentationObject/{}.png", MASKS * 0)
    write("data/ImageSets/Segmentation/default.txt", "0\n1\n2\n")
    lines = (f"{name}:{r},{g},{b}::\n" for name, (r, g, b) in zip(NAMES, COLOURS, strict=True))
    write("data/labelmap.txt", "# label:color_rgb:parts:actions\n" + "".join(lines))


def cvat_indices():
    cvat_masks(lambda mask: mask)
    write("data/labelmap.txt", "# label:color_rgb:parts:actions\n" + "".join(f"{name}:::\n" for name in NAMES))


def with_reversed_palette(mask):
    image = Image.fromarray(2 - mask)
    image.putpalette(COLOURS[::-1].tobytes())
    return image


def cvat_camvid():
    write_all("data/default/{}.jpg", IMAGES)
    write_all("data/defaultannot/{}.png", COLOURS[MASKS])
    write("data/default.txt", "/default/0.jpg defaultannot/0.png")
    write("data/label_colors.txt", "".join(f"{r} {g} {b} {n}\n" for n, (r, g, b) in zip(NAMES, COLOURS, strict=True)))


def cvat_coco():
    def runs(number, index):
        if index == 1:
            return {"size": [16, 20], "counts": runs_of((MASKS[number] == 1).T)}
        packed = coco_masks.encode(np.asfortranarray(MASKS[number] == 2, np.uint8))
        return {"size": [16, 20], "counts": packed["counts"].decode()}

    write_all("data/images/default/{}.jpg", IMAGES)
    coco("data/annotations/instances_default.json", "{}.jpg", (1, 2), runs)


def cvat_xml(parts, labels):
    images = (f'<image id="{n}" name="{n}.png" width="20" height="16">{own}</image>' for n, own in enumerate(parts))
    names = "".join(f"<label><name>{name}</name><type>any</type></label>" for name in labels)
    meta = f"<version>1.1</version><meta><job><labels>{names}</labels></job></meta>"
    write(
        "data/annotations.xml",
        f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>{meta}{"".join(images)}</annotations>',
    )


def cvat_shapes():
    write_all("data/images/{}.png", IMAGES)
    points = ";".join(f"{x:.2f},{y:.2f}" for x, y in corners(BOXES[0][1]))
    roads = [
        f'<polygon label="road" points="{points}" z_order="0"/>',
        '<box label="road" xtl="1" ytl="2" xbr="7" ybr="8" rotation="90"/>',
        # The lion that is listed next lies under this.
        '<box label="road" xtl="2" ytl="2" xbr="8" ybr="8" z_order="1"/>'
        '<ellipse label="sea lion" cx="5" cy="5" rx="2" ry="3"/>',
    ]
    runs = [", ".join(map(str, runs_of(mask[8:, 9:] == 2))) for mask in MASKS]
    lions = [f'<mask label="sea lion" rle="{own}" left="9" top="8" width="11" height="8"/>' for own in runs]
    cvat_xml(map(str.__add__, roads, lions), NAMES[1:])


def studio_values(number):
    size = {"original_width": 20, "original_height": 16}
    return [
        {"points": corners(BOXES[number][1], (100 / 20, 100 / 16)), "polygonlabels": ["road"]} | size,
        {"format": "rle", "rle": brush_stroke(MASKS[number] == 2), "brushlabels": ["sea lion"]} | size,
    ]


def studio_task(number, values, image="/data/upload/3/0a1b2c3d-{}.png", key="image"):
    result = [{"from_name": "label", "to_name": key, "value": value} for value in values]
    annotations = [{"id": number, "result": result}, {"id": 9, "result": [], "was_cancelled": True}]
    return {"id": number + 1, "annotations": annotations if values else [], "data": {key: image.format(number)}}


def studio_json():
    write_all("data/pictures/{}.png", IMAGES)
    write("data/project-3.json", [*(studio_task(n, studio_values(n)) for n in range(3)), studio_task(3, [])])


def studio_json_min():
    write_all("data/my set/{}.png", IMAGES)
    image = "/data/local-files/?d=home/my%20set/{}.png"
    write("data/min.json", [{"image": image.format(n), "tag": studio_values(n), "annotation_id": n} for n in range(3)])


def studio_coco():
    write_all("data/images/0a1b2c3d-{}.png", IMAGES)
    coco("data/result.json", "images\\3\\0a1b2c3d-{}.png", (0, 1), coco_polygon)


def studio_yolo():
    roboflow_yolo()
    Path("data/data.yaml").unlink()
    write("data/valid/classes.txt", "road\nsea lion\n")
    write("data/valid/notes.json", {"categories": [{"id": 0, "name": "road"}, {"id": 1, "name": "sea lion"}]})


def values_with_gaps():
    write_all("data/val_images/img_{}.png", IMAGES)
    write_all("data/val_masks/mask_{}.png", np.array([0, 128, 255], np.uint8)[MASKS])
    write_all("data/train_images/img_{}.png", IMAGES)
    write_all("data/train_masks/mask_{}.png", MASKS * 0)
    write("data/classes.csv", "name;value\nbackground;0\nsea lion;255\nroad;128")


TOOLS = [
    *(roboflow_masks, roboflow_coco, roboflow_yolo, cvat_masks, lambda: cvat_masks(with_reversed_palette)),
    cvat_indices,
    *(cvat_camvid, cvat_coco, cvat_shapes, studio_json, studio_json_min, studio_coco, studio_yolo, values_with_gaps),
]


@pytest.mark.parametrize("export", TOOLS)
def test_masks_are_matched_by_order_or_by_name(segmenter, export):
    export()
    in_order = read("data", segmenter)
    np.testing.assert_array_equal([sample.target for sample in in_order], MASKS)
    assert in_order.class_names == NAMES
    by_name = read("data", segmenter, ("Sea_Lion", "__background__", "Road"))
    np.testing.assert_array_equal([sample.target for sample in by_name], np.array([1, 2, 0])[MASKS])
    assert [sample.target for sample in read("data", segmenter, labelled=False)] == [None] * 3
    with pytest.raises(InputError, match=r"sea lion match none of its labels.*--labels"):
        read("data", segmenter, ("road", "background", "sky"))


@pytest.mark.parametrize(
    ("images", "masks", "named"),
    [
        ("data/{}.jpg", "data/{}.png", "data"),
        ("data/{}.png", "data/{}-GT.png", "data"),
        ("data/{}_image.png", "data/{}_label.tif", "data"),
        ("data/{}.png", "data/masks/{}.png", "data"),
        ("data/images/{}.png", "data/labels/{}_L.png", "data"),
        ("data/images/val/{}.png", "data/annotations/val/{}.png", "data/images/val"),
        ("data/img_dir/val/{}.png", "data/ann_dir/val/{}.png", "data"),
        ("data/val/{}.png", "data/valannot/{}.png", "data/val"),
        ("data/a/{}.png", "data/b/{}.png", "data/pairs.csv"),
    ],
)
def test_masks_are_found_where_people_keep_them(segmenter, images, masks, named):
    write_all(images, IMAGES)
    write_all(masks, MASKS)
    write("data/classes.txt", "road\nsea lion")
    if named.endswith(".csv"):
        write(named, "image,mask\n" + "".join(f"a/{n}.png,b/{n}.png\n" for n in range(3)))
    np.testing.assert_array_equal([sample.target for sample in read(named, segmenter, NAMES)], MASKS)


def test_the_lists_of_pascal_voc_choose_the_split(segmenter):
    cvat_masks()
    for name, text in {"train": "0\n1", "val": "2", "trainval": "0\n1\n2"}.items():
        write(f"data/ImageSets/Segmentation/{name}.txt", text)
    assert (len(read("data", segmenter)), len(read("data", segmenter, splits=FOR_TRAINING))) == (1, 2)


@pytest.mark.parametrize("named", ["settings", "settings/roads.yaml"])
def test_a_yolo_config_leads_to_the_polygons_of_its_split(segmenter, named):
    roboflow_yolo()
    write("data/train.txt", "valid/images/0.jpg\nvalid/images/1.jpg")
    write("data/val.txt", "valid/images/2.jpg")
    write("settings/roads.yaml", "path: ../data\ntrain: train.txt\nval: val.txt\nnames: {0: road, 1: sea lion}")
    np.testing.assert_array_equal([sample.target for sample in read(named, segmenter)], MASKS[2:])
    np.testing.assert_array_equal([one.target for one in read(named, segmenter, splits=FOR_TRAINING)], MASKS[:2])


@pytest.mark.parametrize(
    "text", ["a: [", "\0\0", "names: !!python/tuple [a]", "names: [a]\nval: ImageSets/Segmentation/default.txt"]
)
def test_another_yaml_beside_masks_does_no_harm(segmenter, text):
    cvat_masks()
    write("data/hparams.yaml", text)
    np.testing.assert_array_equal([sample.target for sample in read("data", segmenter)], MASKS)


def test_masks_come_before_the_label_files_of_a_yolo_config(segmenter):
    write_all("data/images/val/{}.png", IMAGES)
    write_all("data/labels/val/{}.txt", ["0 .5 .5 .1 .1"] * 3)
    write("data/data.yaml", "val: images/val\nnames: [background, road, sea lion]")
    assert len(read("data", segmenter, labelled=False)) == 3
    write_all("data/masks/val/{}.png", MASKS)
    np.testing.assert_array_equal([sample.target for sample in read("data", segmenter)], MASKS)


def test_pixels_in_no_region_are_ignored_by_a_model_without_a_background(segmenter):
    studio_json()
    with journal.recording() as remarks:
        targets = [sample.target for sample in read("data", segmenter, ("road", "sky", "sea lion"))]
    np.testing.assert_array_equal(targets, np.array([-1, 0, 2])[MASKS])
    assert "ignored" in remarks.assumptions[-1] and "1 task(s)" in remarks.warnings[0]


def test_export_takes_the_names_and_evaluate_scores(cli):
    cvat_shapes()
    bundle = ovdeploy.export(tiny.colour_segmenter(), input_shape="1,3,16,20", data="data")
    assert bundle.manifest.labels == NAMES
    assert "100.00%" in cli("evaluate").out


@pytest.mark.parametrize(
    ("export", "name", "content", "message"),
    [
        (roboflow_masks, "data/valid/7.jpg", IMAGES[0], r"7\.jpg has no mask beside it.*Add the mask"),
        (roboflow_masks, "data/valid/mask_0_jpg.rf.0a1b_mask.png", MASKS[0] + 3, r"pixels of 3, 4, 5.*does not list"),
        (roboflow_masks, "data/valid/mask_0_jpg.rf.0a1b_mask.png", MASKS[0, :9], "20×9, and its image is 20×16"),
        (roboflow_yolo, "data/valid/labels/0.txt", "0 .5 .5 .1 .1", r"Line 1 of .*0\.txt.*polygons, not boxes"),
        (cvat_masks, "data/labelmap.txt", "a:0,0,0::\nb:0,0,0::", "to both 'a' and 'b'"),
        (cvat_masks, "data/labelmap.txt", "road\nsea lion", r"not colours.*labelmap\.txt"),
        (cvat_shapes, "data/images/1.png", IMAGES[0, :9], "at 20×16, and the image is 20×9"),
        (cvat_shapes, "data/annotations.xml", "<annotations><track/></annotations>", "'CVAT for images'"),
        (cvat_shapes, "data/annotations.xml", "<annotations><image", r"CVAT's XML: .*line 1.*Export it again"),
        (studio_json, "data/project-3.json", [studio_task(0, [])], r"No task.*Submit"),
        (studio_json, "data/project-3.json", [studio_task(0, [{"choices": ["a"]}])], "no polygons or masks"),
        (studio_json, "data/project-3.json", [studio_task(7, studio_values(0))], r"on a server.*Copy them into data"),
        (list, "data/task-1-annotation-1-by-1-tag-road-0.png", MASKS[0], r"brush masks.*as JSON"),
    ],
)
def test_what_cannot_be_read_is_named(segmenter, export, name, content, message):
    export()
    write(name, content)
    with pytest.raises(InputError, match=message):
        list(read("data", segmenter))


TAGS = [["red"], ["blue"], ["green"], []]


def roboflow_table(tags):
    write_all("data/valid/{}.png", [*IMAGES, IMAGES[0]])
    columns = ("Unlabeled", *tiny.CLASSES)
    rows = (
        f"{n}.png, " + ", ".join(str(int(c in (own or columns[:1]))) for c in columns) for n, own in enumerate(tags)
    )
    write("data/valid/_classes.csv", "\n".join(["filename, " + ", ".join(columns), *rows]))


def cvat_folders(tags):
    for number, own in enumerate(tags):
        write(f"data/{own[0] if own else 'no_label'}/{number}.png", IMAGES[0])


def cvat_tags(tags):
    write_all("data/images/default/{}.png", [*IMAGES, IMAGES[0]])
    cvat_xml(("".join(f'<tag label="{name}" source="manual"/>' for name in own) for own in tags), tiny.CLASSES)


def studio_choices(tags):
    write_all("data/0a1b2c3d-{}.png", [*IMAGES, IMAGES[0]])
    write("data/export.json", [studio_task(n, [{"choices": own}] * bool(own)) for n, own in enumerate(tags)])


def studio_rows(tags, form):
    write_all("data/images/{}.png", [*IMAGES, IMAGES[0]])
    for number, own in enumerate(tags):
        row = {"id": number + 1, "image": f"s3://bucket/photos/{number}.png", "annotator": 1, "lead_time": 2.5}
        yield row | ({"annotation_id": 5, "colour": form({"choices": own}) if own[1:] else own[0]} if own else {})


def studio_min_choices(tags):
    write("data/export.json", list(studio_rows(tags, dict)))


def studio_csv(tags):
    rows = list(studio_rows(tags, json.dumps))
    with Path("data/export.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, sorted(rows[0]), quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        # The first task was annotated twice.
        writer.writerows([rows[0] | {"colour": "blue"}, *rows])


CLASSIFIED = [roboflow_table, cvat_tags, studio_choices, studio_min_choices, studio_csv]


@pytest.mark.parametrize("export", [*CLASSIFIED, cvat_folders])
@pytest.mark.parametrize("labels", [None, ("red", "blue", "green")])
def test_classes(bundle, export, labels):
    export(TAGS)
    with journal.recording() as remarks:
        found = {Path(sample.name).stem[-1]: np.asarray(sample.target) for sample in read("data", bundle, labels)}
    indices = {name: int(target.argmax() if target.ndim else target) for name, target in found.items()}
    assert indices == {str(n): (labels or tiny.CLASSES).index(own[0]) for n, own in enumerate(TAGS[:3])}
    assert [warning[:11] for warning in remarks.warnings] == ["Left out 1 "]


@pytest.mark.parametrize("export", CLASSIFIED)
def test_several_labels(bundle, export):
    export([["red"], ["red", "blue"], ["green"]])
    targets = [sample.target.tolist() for sample in read("data", bundle, tiny.CLASSES, "multi-label")]
    assert targets == [[0, 0, 1], [1, 0, 1], [0, 1, 0]]


def test_a_split_may_lack_the_column_of_a_class(bundle):
    write_all("data/{}.png", IMAGES)
    write("data/_classes.csv", "filename, red, blue\n0.png, 1, 0\n1.png, 0, 1")
    assert [sample.target.tolist() for sample in read("data", bundle, tiny.CLASSES)] == [[0, 0, 1], [1, 0, 0]]


def test_a_cvat_project_is_read_by_subset(bundle):
    images = ""
    for subset, label in (("Train", "red"), ("Validation", "green")):
        write(f"data/images/{subset}/0.png", IMAGES[0])
        images += f'<image name="0.png" subset="{subset}"><tag label="{label}"/></image>'
    write("data/annotations.xml", f"<annotations>{images}</annotations>")
    for splits, wanted in (((), ("Validation", 1)), (FOR_TRAINING, ("Train", 2))):
        (sample,) = read("data", bundle, tiny.CLASSES, splits=splits)
        assert (Path(sample.name).parent.name, sample.target) == wanted


def test_texts_from_label_studio(text_bundle):
    tasks = [studio_task(0, [{"choices": [name]}], f"a {name} film", "text") for name in ("Positive", "Negative")]
    write("export.json", [task | {"id": number + 1} for number, task in enumerate(tasks)])
    assert [sample.target for sample in open_data("export.json", Encoder.of(text_bundle), {})] == [1, 0]


def test_a_file_of_the_same_name_does_not_stand_in_for_another(bundle):
    write("data/train/0.png", IMAGES[0])
    write("data/val.csv", "image,label\n0.png,red")
    write("data/all.csv", "image,label\nred/0.png,red\nblue/0.png,blue")
    for table in ("data/val.csv", "data/all.csv"):
        with pytest.raises(InputError, match=r"0\.png does not exist"):
            list(read(table, bundle, tiny.CLASSES))
    write("export.zip", "PK")
    with pytest.raises(InputError, match="Unpack it"):
        read("export.zip", bundle)
