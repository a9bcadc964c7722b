"""Seeded properties: what is written is read back, and anything else is read or refused with an InputError."""

import contextlib
import dataclasses
import json
from pathlib import Path
from xml.sax.saxutils import quoteattr

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from matplotlib.path import Path as Outline
from pycocotools import mask as coco_masks

from ovdeploy import InputError
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.formats import cvat, label_studio, regions
from ovdeploy.data.formats.coco_masks import coco_regions
from ovdeploy.data.label_files import read_labels, read_mask_classes
from ovdeploy.data.table_labels import label_columns, read_targets
from ovdeploy.data.text_files import reading
from ovdeploy.signature import Signature, TensorSpec
from packed_masks import pack_brush, runs_of

SEEDED = settings(
    derandomize=True, max_examples=60, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
FILE = Path("a.csv")
MASKS = arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=40))
NAMES = st.lists(
    st.sampled_from(["cat", "sea lion", "lion", "café", "t-shirt", "no", "b52", "men's hat"]),
    min_size=3,
    max_size=3,
    unique=True,
)
TAGGER = Manifest(Signature((), (TensorSpec("y", (None, 3), "float32", 0),)), task="multi-label")
KEYS = [
    *("images", "annotations", "categories", "id", "image_id", "category_id", "segmentation", "counts", "size", "name"),
    *("file_name", "height", "width", "data", "image", "result", "value", "from_name", "choices", "points", "rle"),
]
JUNK = st.recursive(
    st.none() | st.integers(-2, 300) | st.floats() | st.sampled_from(["", "a.png", "1", '{"choices"']),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=6,
)


def places(value):
    keys = range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    return [place for key in keys for place in ((value, key), *places(value[key]))]


def damaged(stored, data):
    stored = json.loads(json.dumps(stored))
    options = places(stored)
    holder, key = options[data.draw(st.integers(0, len(options) - 1))]
    holder[key] = data.draw(JUNK)
    return stored


def draw_all(found, size):
    with reading(FILE, "a mask"):
        return [shape(size) for image in found.images for _, shape in image.regions]


def coco_file(outline):
    return {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 1, "name": "road"}],
        "annotations": [{"image_id": 1, "category_id": 1, "segmentation": outline}],
    }


@SEEDED
@given(MASKS)
def test_run_lengths_of_coco_and_cvat(inside):
    packed = coco_masks.encode(np.asfortranarray(inside, np.uint8))["counts"].decode()
    for counts in (packed, runs_of(inside.T)):
        found = coco_regions(coco_file({"size": inside.shape, "counts": counts}), FILE)
        np.testing.assert_array_equal(draw_all(found, inside.shape), [inside])
    box = f'left="2" top="1" width="{inside.shape[1]}" height="{inside.shape[0]}" rle="{str(runs_of(inside))[1:-1]}"'
    FILE.write_text(f'<annotations><image name="a"><mask label="a" {box}/></image></annotations>')
    wanted = np.pad(inside, ((1, 0), (2, 3)))
    np.testing.assert_array_equal(draw_all(cvat.read(FILE), wanted.shape), [wanted])


@SEEDED
@given(st.lists(st.tuples(st.integers(0, 255), st.sampled_from([1, 1, 2, 9, 300])), min_size=1), st.integers(2, 400))
def test_brush_strokes(runs, longest):
    values = [value for value, count in runs for _ in range(count)]
    packed = bytes(pack_brush(values, longest))
    assert label_studio.unpack_brush(packed, len(values)).tolist() == values
    with pytest.raises(ValueError, match="cut short"):
        label_studio.unpack_brush(packed[:-1], len(values))


@SEEDED
@given(st.integers(0, 2**32), st.integers(3, 9))
def test_a_polygon_covers_the_pixels_whose_centres_are_in_it(seed, count):
    points = np.random.default_rng(seed).uniform(-5, 25, (count, 2))
    centres = np.stack(np.meshgrid(np.arange(20), np.arange(14)), 2).reshape(-1, 2) + 0.5
    wanted = Outline(points).contains_points(centres).reshape(14, 20)
    np.testing.assert_array_equal(regions.polygon(points.ravel())((14, 20)), wanted)
    np.testing.assert_array_equal(regions.polygon(points / (20, 14) * 100, whole=100)((14, 20)), wanted)


@settings(SEEDED, max_examples=150)
@given(st.data())
def test_damaged_json_is_read_or_refused(data):
    values = [{"choices": ["a"]}, {"points": [[0, 0], [9, 9]], "labels": ["a"]}, {"rle": [0, 9], "labels": ["a"]}]
    result = [{"from_name": "a", "value": value} for value in values]
    task = damaged({"id": 1, "data": {"image": "a.png"}, "annotations": [{"result": result}]}, data)
    outline = data.draw(st.sampled_from([[[0, 0, 2, 0, 2, 2]], {"size": [2, 2], "counts": [1, 3]}]))
    for read in (
        lambda: draw_all(coco_regions(damaged(coco_file(outline), data), FILE), (2, 2)),
        lambda: draw_all(label_studio.regions([task], FILE), (2, 2)),
        lambda: label_studio.table([(1, task)], FILE).rows,
    ):
        with contextlib.suppress(InputError):
            assert isinstance(read(), list)


@SEEDED
@given(st.lists(st.lists(st.text("a <&\"',;é[", min_size=1), max_size=3, unique=True), min_size=1, max_size=3))
def test_any_tags_come_back_from_cvat(tags):
    images = ("<image name='a'>" + "".join(f"<tag label={quoteattr(t)}/>" for t in own) + "</image>" for own in tags)
    FILE.write_text(f"<annotations>{''.join(images)}</annotations>", encoding="utf-8")
    assert [json.loads(cells[1]) for _, cells in cvat.table(FILE, is_multi_label=True).rows[1:]] == tags


@SEEDED
@given(NAMES, st.lists(st.tuples(*[st.integers(0, 255)] * 3), min_size=3, max_size=3, unique=True), st.booleans())
def test_colours_come_back_from_each_form(names, colours, is_from_windows):
    forms = {
        "labelmap.txt": ("# label:color_rgb:parts:actions", "{}:{},{},{}::"),
        "label_colors.txt": ("", "{1} {2} {3}\t{0}"),
        "class_dict.csv": ("name,r,g,b", "{}, {}, {}, {}"),
    }
    for file, (header, line) in forms.items():
        lines = [header, *(line.format(name, *colour) for name, colour in zip(names, colours, strict=True))]
        Path(file).write_bytes(("\r\n" if is_from_windows else "\n").join(lines).encode("utf-8-sig"))
        assert read_mask_classes(Path(file)) == dict(zip(colours, names, strict=True))
        assert read_labels(Path(file)) == tuple(names)


@SEEDED
@given(st.lists(st.sampled_from([*',;: \n\n"#', "0", "255", "1e9", "road", "name", "r,g,b"])), st.booleans())
def test_any_classes_file_is_read_or_refused(parts, is_table):
    (file := FILE.with_suffix(".csv" if is_table else ".txt")).write_text("".join(parts))
    with contextlib.suppress(InputError):
        assert all(read_mask_classes(file).values())


def targets_of(cells, manifest):
    return read_targets(["label"], [(n, [cell]) for n, cell in enumerate(cells, 1)], [0], manifest, FILE)[0]


@SEEDED
@given(NAMES, arrays(bool, (4, 3)), st.sampled_from([", ".join, ";".join, " | ".join, str, json.dumps]))
def test_lists_of_labels_in_a_cell(names, wanted, join):
    manifest = dataclasses.replace(TAGGER, labels=tuple(names))
    cells = [join([name for name, applies in zip(names, row, strict=True) if applies]) for row in wanted]
    if any(cells):
        np.testing.assert_array_equal(targets_of(cells, manifest), wanted)


@SEEDED
@given(NAMES, arrays(float, (3, 3), elements=st.floats(-1e20, 1e20)), st.permutations(range(3)), st.sampled_from(".,"))
def test_columns_of_numbers_in_any_order(names, wanted, order, point):
    manifest = dataclasses.replace(TAGGER, task="regression", labels=tuple(f"the {name}" for name in names))
    header = ["path", *(manifest.labels[n].upper() for n in order)]
    rows = [(0, ["a.png", *(str(row[n]).replace(".", point) for n in order)]) for row in wanted]
    columns = label_columns(header, rows, [0], None, manifest, FILE)
    np.testing.assert_array_equal(read_targets(header, rows, columns, manifest, FILE)[0], wanted)


@settings(SEEDED, max_examples=200)
@given(
    st.lists(st.lists(st.sampled_from([*"[](),; '-.012e²", "999", "a", "true"]), max_size=6).map("".join), min_size=1),
    st.sampled_from(["classification", "multi-label", "regression"]),
    st.sampled_from([None, ("a", "e", "1")]),
)
def test_any_cells_give_finite_targets_or_are_refused(cells, task, labels):
    cells = [cell.strip() for cell in cells]
    with contextlib.suppress(InputError):
        targets = targets_of(cells, dataclasses.replace(TAGGER, task=task, labels=labels))
        assert len(targets) == len(cells)
        assert not any(cells) or np.isfinite(np.array(targets, float)).all()


@SEEDED
@given(st.lists(st.integers(-(10**9), 10**9), min_size=1), st.sampled_from([",.", ".,", "\xa0,", "'."]))
def test_marks_between_thousands_never_change_a_number(cents, marks):
    regressor = dataclasses.replace(TAGGER, task="regression", labels=("mass",))
    spelled = str.maketrans(",.", marks)
    assert targets_of([f"{n / 100:,.2f}".translate(spelled) for n in cents], regressor) == [n / 100 for n in cents]
    whole = [3, 12_000, *cents]
    with contextlib.suppress(InputError):
        assert targets_of([f"{n:,}".translate(spelled) for n in whole], regressor) == whole


def test_a_mark_that_may_part_thousands_is_refused():
    regressor = dataclasses.replace(TAGGER, task="regression", labels=("mass",))
    assert targets_of(["1,250", "0,5", "\u22122"], regressor) == [1.25, 0.5, -2]
    assert targets_of(["1.250", "3.000"], regressor) == [1.25, 3]
    for cells in (["3", "1,250"], ["3", "1.250"], ["0.5", "1,250"], ["0,5", "1.255"]):
        with pytest.raises(InputError, match=r"Line 2 .*thousands or decimals"):
            targets_of(cells, regressor)
