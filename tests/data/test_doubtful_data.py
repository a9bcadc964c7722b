"""Data that could be read in more than one way is read rightly, or refused."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import lookup_models as made
import ovdeploy
import tiny
from box_listing import box_entries
from ovdeploy import InputError
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.file_names import refuse_file_name
from ovdeploy.data.formats.beir import read_beir
from ovdeploy.data.formats.entities import parse_conll
from ovdeploy.data.listed_files import locate_all
from ovdeploy.data.sources import open_data
from ovdeploy.data.split_names import FOR_EVALUATION
from ovdeploy.data.splits import open_splits
from ovdeploy.signature import Signature
from ovdeploy.tasks.decoders import Decoder

DETECTOR = Manifest(Signature((), ()), task="detection", decoder=Decoder("end-to-end"), labels=("cat",))


def put(name, content=""):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content, encoding="utf-8")
    else:
        Image.fromarray(np.uint8(content)).save(path)
    return path


def targets(data, bundle):
    return [sample.target for sample in open_data(data, Encoder.of(bundle), {})]


SENTENCES = st.lists(
    st.lists(st.tuples(st.sampled_from(["Ada", "7", "o"]), st.sampled_from(made.TAGS)), min_size=1), min_size=1
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(SENTENCES, st.sampled_from([str.lower, str.title, made.TAGS.index]), st.sampled_from(" \t"))
def test_numbered_and_lower_case_tags_are_the_models(sentences, spelled, between):
    def read(spell):
        text = "\n\n".join("\n".join(f"{word}{between}{spell(tag)}" for word, tag in rows) for rows in sentences)
        return parse_conll(text, made.TAGS, Path("t"))

    assert read(spelled) == read(str) is not None


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "Ada 1\nwent 9\n", "Line 2 .* from 0 to 4"),
        ("a.txt", "Ada 3 1\nwent 2 0\n\nZoe 3 1\n", "2 or 3.*--label-column"),
        ("a.txt", "Ada person\nwent none\n\n" * 9, "no column of the model's tags"),
        ("a.csv", "word,tag\nAda,B-PER\nwent,O\n", "tags in 'tag'|Which column"),
        ("a.csv", "text,marks\nAda went,B-PER O\n", "tags in 'marks'"),
        ("a.jsonl", '{"tokens": ["Ada"], "bio_labels": ["B-PER"]}', "bio_labels.*--label-column"),
        ("a.txt", "Ada B-PERSON\nParis B-LOC\n", "PERSON .* never has PER"),
    ],
)
def test_tags_are_never_passed_over(name, text, message):
    with pytest.raises(InputError, match=message):
        ovdeploy.evaluate(made.tagger(), put(name, text))


def test_lines_of_prose_that_end_in_numbers_have_no_tags():
    assert parse_conll("Ada lives at 1\nZoe lives at 2\n", made.TAGS, Path("t")) is None
    assert parse_conll("a good film\t1\na bad film\t0\n", made.TAGS, Path("t")) is None


@pytest.mark.parametrize(
    "name",
    ["revews.csv", "reviews.cvs", "my notes.txt", "texts/all", "./notes", "book.xlsx", "texts", Path("notes")],
)
def test_a_file_name_is_no_text(name):
    put("reviews.csv"), put("texts/book.xlsx")
    with pytest.raises(InputError, match=r"no file|not a file of texts"):
        refuse_file_name(name, is_alone=True)


@pytest.mark.parametrize(
    "text",
    ["and/or", "example.com", "https://a.org/b.csv", "please open report.csv", "3.5/5", "Good.", "/", "...", "a\0.b"],
)
def test_a_text_may_hold_dots_and_slashes(text):
    put("reviews.csv")
    assert refuse_file_name(text, is_alone=True) is None


def test_predict_suggests_the_file_and_takes_a_word_that_names_a_folder():
    put("reviews.txt", "ada\n"), put("sea/a.txt")
    model = made.embedder()
    with pytest.raises(InputError, match=r"Did you mean 'reviews\.txt'"):
        ovdeploy.predict(model, ["reviews.txt", "revews.txt"])
    assert list(ovdeploy.predict(model, ["reviews.txt", "sea"]).inputs) == ["ada", "sea"]


def test_passages_are_not_taken_for_queries():
    put("a.csv", "first,second,score\n" + "".join(f"ada went to paris and the sea {n},who {n},1\n" for n in range(3)))
    with pytest.raises(InputError, match="'first' has much longer texts"):
        ovdeploy.evaluate(made.reranker(), "a.csv")


def test_a_corpus_that_lacks_many_relevant_documents_is_refused():
    put("set/corpus.jsonl", '{"_id": "d0", "text": "a"}')
    put("set/queries.jsonl", '{"_id": "q", "text": "a"}')
    put("set/qrels/test.tsv", "".join(f"q\td{n}\t1\n" for n in range(3)))
    with pytest.raises(InputError, match="2 of the 3 relevant documents"):
        read_beir(Path("set"), Path("set"), FOR_EVALUATION)


def test_images_that_may_not_be_labelled_yet_are_not_scored_as_empty():
    for number in range(6):
        put(f"voc/{number}.png"), put(f"yolo/{number}.png")
    put("voc/1.xml", "<annotation/>"), put("yolo/1.txt", "0 .5 .5 1 1")
    for folder in ("voc", "yolo"):
        with pytest.raises(InputError, match=r"5 of the 6 images .* no label file"):
            box_entries(Path(folder), DETECTOR, FOR_EVALUATION)
    for number in range(2, 6):
        put(f"voc/{number}.xml")
    assert [len(objects.boxes) for _, objects in box_entries(Path("voc"), DETECTOR, FOR_EVALUATION)] == [0] * 6


@pytest.mark.parametrize("other", ["train/1.png", "masks/1.png"])
def test_a_file_of_another_split_or_a_mask_does_not_stand_in(other):
    put(other)
    assert locate_all(["val/1.png"], Path("a.csv")) == [Path("val/1.png")]


def test_an_object_without_an_outline_is_not_background(segmenter):
    put("a.png", np.zeros((32, 32, 3)))
    outlined = {"image_id": 1, "category_id": 1, "segmentation": [[0, 0, 8, 0, 8, 8, 0, 8]]}
    stored = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 1, "name": "green"}, {"id": 2, "name": "blue"}],
        "annotations": [outlined, {"image_id": 1, "category_id": 2, "bbox": [4, 4, 12, 12]}],
    }
    wanted = np.zeros((32, 32))
    wanted[4:16, 4:16], wanted[:8, :8] = -1, 1
    np.testing.assert_array_equal(targets(put("a.json", json.dumps(stored)), segmenter), [wanted])


def test_a_config_leads_to_the_masks_of_its_own_split(segmenter):
    for value, part in enumerate(("day1", "day2")):
        put(f"set/images/{part}/a.png", np.zeros((32, 32, 3)))
        put(f"set/masks/{part}/a.png", np.full((32, 32), value))
    put("set/data.yaml", "train: images/day1\nval: images/day2\nnames: [red, green, blue]")
    np.testing.assert_array_equal(targets("set/data.yaml", segmenter), np.ones((1, 32, 32)))


def test_a_list_of_classes_in_another_order_is_not_ignored(segmenter):
    put("set/images/a.png", np.zeros((32, 32, 3))), put("set/masks/a.png", np.ones((32, 32)))
    put("set/classes.txt", "blue\ngreen")
    with pytest.raises(InputError, match="lists blue, green in another order"):
        targets("set", segmenter)


def test_scored_tensors_are_checked_when_calibration_has_data_of_its_own(bundle, images):
    pixels, labels = tiny.pictures(20, seed=0)
    unscaled = pixels.transpose(0, 3, 1, 2).astype(np.float32)
    with contextlib.ExitStack() as scope, pytest.raises(InputError, match="their scale does not fit"):
        open_splits((unscaled, labels), images, Encoder.of(bundle), {}, scope, calibrates=True)


def test_annotations_in_utf_16_are_not_passed_over(bundle):
    put("set/a.png", np.zeros((16, 16, 3)))
    Path("set/annotations.xml").write_text('<annotations><image name="a.png"/></annotations>', "utf-16")
    with pytest.raises(InputError, match=r"annotations\.xml is not UTF-8"):
        targets("set", bundle)
