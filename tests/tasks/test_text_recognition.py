"""Text recognisers, from their ONNX files to a verdict, a report and a package."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import line_readers as made
import ovdeploy
from ovdeploy import InputError, Predictor
from ovdeploy.data.vocabularies import read_characters
from ovdeploy.evaluation import preprocessing_check

TASK = "text-recognition"
TEXT = "aa|B7 -中,"


def write_lines(texts, table="lines.csv"):
    Path("lines").mkdir(exist_ok=True)
    for number, text in enumerate(texts):
        made.line(text, seed=number).save(f"lines/{number}.png")
    with Path(table).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("path", "text"), *((f"lines/{n}.png", text) for n, text in enumerate(texts))])


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    return ovdeploy.export(made.write_onnx(folder / "rec.onnx", listed=made.CHARACTERS), output=folder / "rec.ov").path


@pytest.fixture(scope="module")
def misreader(reader):
    """It takes B for 7, and 7 for B."""
    classes = ("", "a", "7", "B", *made.CHARACTERS[3:], " ")
    model = made.write_onnx(reader.with_name("other.onnx"), classes, listed=made.CHARACTERS)
    return ovdeploy.export(model, output=reader.with_name("other.ov")).path


def test_the_command_of_the_manual(cli, misreader, monkeypatch):
    monkeypatch.setattr(preprocessing_check._Contest, "_may_win", lambda *_: pytest.fail("A perfect guess is kept."))
    made.write_onnx("rec.onnx")
    Path("characters.txt").write_text("\n".join(made.CHARACTERS), encoding="utf-8")
    write_lines(made.texts(60))
    arguments = f"rec.onnx --task {TASK} --labels characters.txt --data lines.csv --confidence 0.5 --json".split()
    result = json.loads(cli("quantize", *arguments).out)
    assert (result["metric"], result["baseline"], result["achieved"], result["met"]) == ("cer", 0, 0, True)
    assert ovdeploy.Bundle("rec.int8.ov").manifest.precision == "int8"
    made.line(TEXT).save("new.png")
    assert cli("predict", "rec.int8.ov", "new.png").out.strip() == f"new.png: {TEXT}"
    write_lines(["aaa", "B7B7"])
    assert cli("report", "rec.int8.ov", "--data", "lines.csv", "--original", misreader).status == 0
    page = Path("rec.int8.html").read_text(encoding="utf-8")
    assert "7B7B" in page and "data:image" in page


def test_a_file_that_lists_its_characters_needs_no_option(cli):
    made.line(TEXT).save("new.png")
    assert cli("predict", made.write_onnx("rec.onnx", listed=made.CHARACTERS), "new.png").out.strip().endswith(TEXT)
    assert "--labels" in cli("predict", made.write_onnx("bare.onnx"), "new.png", "--task", TASK).err


def test_without_texts_the_metric_is_agreement(reader, misreader):
    write_lines(["aaa", "B7B7", "a7"])
    # B7B7 to 7B7B takes two edits, and a7 to aB one.
    assert ovdeploy.compare(reader, misreader, data="lines").agreement == pytest.approx(1 - 3 / 9)


@pytest.mark.parametrize(
    ("metric", "name", "value"),
    [(None, "cer", 2 / 10), ("wer", "wer", 2 / 4), ("accuracy", "exact-match", 1 / 3)],
)
def test_the_metrics(reader, metric, name, value):
    write_lines(["aB 7", "77", "a|a"])
    Path("lines.csv").write_text("path,text\nlines/0.png,aB  7\nlines/1.png,777\nlines/2.png,A|a")
    result = ovdeploy.evaluate(reader, "lines.csv", metric=metric)
    assert (result.metric, result.value) == (name, pytest.approx(value))


def test_an_own_metric_gets_the_texts(reader):
    write_lines(["aB", "77"])

    def same_start(read, wanted):
        return np.mean([one[0] == other[0] == "a" for one, other in zip(read, wanted, strict=True)])

    assert ovdeploy.evaluate(reader, "lines.csv", metric=same_start).value == 0.5


@pytest.mark.parametrize(
    ("name", "content", "errors"),
    [
        ("rec_gt.txt", "0.png\t77\n1.png\t7\n2.png\t777", 0),
        ("labels.txt", "0.png 77\r\n1.png 7 7\r\n2.png 777\r\n", 2 / 8),
        ("gt.txt", '0.png, "77"\n1.png, "Image"\n2.png, "777"', 5 / 10),
        ("labels.csv", "filename,font,label\n0.png,Noto Sans,77\n1.png,Noto Sans,7\n2.png,Noto Sans,0777", 1 / 7),
        ("text_first.tsv", "77\t0.png\nLabel\t1.png\n777\t2.png", 5 / 10),
        ("meters.csv", "file,reading\n0.png,77\n1.png,7\n2.png,777", 0),
    ],
)
def test_tables_as_they_are_saved(reader, name, content, errors):
    write_lines(["77", "7", "777"])
    Path("lines", name).write_text(content, newline="")
    result = ovdeploy.evaluate(reader, "lines")
    assert (result.value, result.samples) == (pytest.approx(errors), 3)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({"classes": (*made.CHARACTERS, " ", "")}, {"labels": [*made.CHARACTERS, "<space>", "[blank]"]}),
        ({"classes": (" ", *made.CHARACTERS, ""), "time_major": True}, {"labels": [" ", *made.CHARACTERS]}),
        ({"size": ("height", "width")}, {"labels": ["_", *made.CHARACTERS, " "], "resize": made.HEIGHT}),
        ({"size": (made.HEIGHT, 160), "listed": made.CHARACTERS}, {"embed_preprocessing": True}),
        ({"stride": 32, "listed": made.CHARACTERS}, {"letterbox": False}),
    ],
    ids=["all listed", "blank last, time first", "free height", "fixed width", "stride"],
)
def test_other_layouts(model, options):
    bundle = ovdeploy.export(made.write_onnx("rec.onnx", **model), task=TASK, **options)
    lines = [made.line(TEXT), made.line("7", 32), made.line(TEXT[::-1], 48)]
    found = list(Predictor(bundle.path, batch=2).predict_many(lines))
    assert [one.text for one in found] == [TEXT, "7", TEXT[::-1]]
    assert all(0.9 < one.score < 1 for one in found)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({}, {}, "does not list its characters"),
        ({}, {"labels": made.CHARACTERS[1:]}, "There are 6 characters, and the model has 9 classes"),
        ({}, {"labels": made.CHARACTERS, "resize": 32}, "does not fit the model, whose lines are 16×"),
    ],
)
def test_what_cannot_be_told_is_refused(model, options, message):
    with pytest.raises(InputError, match=message):
        ovdeploy.export(made.write_onnx("rec.onnx", **model), task=TASK, **options)


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        ("0\r\n1\r\n\u3000\r\n \r\n|\r\n\r\n", "01\u3000 |"),
        ("\ufeff01 ab\n", "01 ab"),
        ("a\n\nb\n\nc\n\nd\n\ne\n", "abcde"),
        ("a\nb\n\nc\nd\n", None),
    ],
)
def test_files_of_characters(content, wanted):
    Path("characters.txt").write_text(content, encoding="utf-8", newline="")
    if wanted is None:
        with pytest.raises(InputError, match="empty line after 'b'"):
            read_characters(Path("characters.txt"), 6)
    else:
        assert read_characters(Path("characters.txt"), 6) == tuple(wanted)


def test_a_standalone_package_takes_a_line_of_any_size(reader):
    write_lines(made.texts(4))
    result = ovdeploy.package(reader, output="shipped", data="lines.csv", confidence=0.5)
    assert result.met and result.pixel_error < 0.5
    assert Path("shipped/labels.txt").read_text(encoding="utf-8").split("\n")[-3:] == ["中", " ", ""]
