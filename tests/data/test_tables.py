import contextlib
import csv
import dataclasses
import io
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

import ovdeploy
import tiny
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.data.sources import open_data
from ovdeploy.data.table_text import parse_delimited

ROWS = [("a good film", 1), ("bad , very bad", 0), ("the plot was great", 1)]
SEEDED = settings(
    derandomize=True, max_examples=200, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def read(name, content, bundle, **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(open_data(name, Encoder.of(bundle), options))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\na good film,1\n"bad , very bad",0\nthe plot was great,1'),
        ("a.tsv", "sentence\tlabel\na good film\t1\nbad , very bad\t0\nthe plot was great\t1\n"),
        (
            "a.csv",
            "\ufeffReviews, 2024;\r\n\r\nLABEL ; Text\r\n1,0;a good film\r\n;\r\n0;bad , very bad\r\n"
            "1;the plot was great\r\n",
        ),
        (
            "a.csv",
            "sep=|\nid|Review|Sentiment\n1|a good film|Positive\n2|bad , very bad|negative\n"
            "3|the plot was great|Positive",
        ),
        ("a.txt", "a good film\t1\nbad , very bad\t0\nthe plot was great\t1\n".encode("utf-8-sig")),
        ("a.csv", "Satz;Note\na good film;1\nbad , very bad;0\nthe plot was great;1"),
        ("a.jsonl", "\n\n".join(json.dumps({"text": text, "label": label, "idx": 4}) for text, label in ROWS)),
        ("a.json", "\n".join(json.dumps({"text": text, "label": label}) for text, label in ROWS)),
        ("a.json", json.dumps([{"text": text, "label": label} for text, label in ROWS], indent=1)),
    ],
)
def test_every_spelling_gives_the_same_samples(text_bundle, name, content):
    encoder = Encoder.of(text_bundle)
    got = [(sample.inputs["input_ids"].tolist(), sample.target) for sample in read(name, content, text_bundle)]
    assert got == [(encoder(text).inputs["input_ids"].tolist(), label) for text, label in ROWS]


def test_one_column_keeps_a_quoted_text_of_several_lines_whole():
    table = parse_delimited('text\n"good,\nvery good"\nbad\n', {"text"}, "a.csv")
    assert [cells for _, cells in table.rows] == [["text"], ["good,\nvery good"], ["bad"]]


def test_a_cell_may_hold_a_long_document():
    table = parse_delimited(f'text,label\n"{"a, " * 60_000}b",1\n', {"text"}, "a.csv")
    assert [len(cell) for cell in table.rows[1][1]] == [180_001, 1]


@pytest.mark.parametrize("options", [{}, {"label_column": "stars"}])
def test_a_table_for_calibration_needs_no_labels(text_bundle, options):
    Path("a.csv").write_text("text,source,year\na good film,web,2019\nthe plot was great,print,2020\n")
    samples = open_data("a.csv", Encoder.of(text_bundle), options, labelled=False)
    assert [sample.target for sample in samples] == [None, None]


def test_numbers_that_are_no_indices_may_be_the_classes_names(text_bundle):
    encoder = Encoder.of(text_bundle)
    encoder = Encoder(dataclasses.replace(encoder.manifest, labels=("1", "2")), encoder.files)
    Path("a.csv").write_text("text,label\na good film,2\nbad,1\n")
    assert [sample.target for sample in open_data("a.csv", encoder, {})] == [1, 0]


def test_a_folder_with_only_a_training_table_is_refused(text_bundle):
    Path("set").mkdir()
    Path("set/train.csv").write_text("text,label\na good film,1\nbad,0\n")
    with pytest.raises(ovdeploy.InputError, match="only a training split"):
        open_data("set", Encoder.of(text_bundle), {})


def test_stray_quotes_in_a_tsv_swallow_no_line():
    table = parse_delimited('text\tlabel\n"so good\t1\nbad"\t0\n', {"text"}, "a.tsv")
    assert [cells for _, cells in table.rows[1:]] == [['"so good', "1"], ['bad"', "0"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\ngood,1\nbad, dull,0\n", "Line 3 .* has 3 cells"),
        ("text,label\ngood,1\nbad,\n", "Line 3 .* no label"),
        ("text,label\ngood,1\nbad,0\ndull,0\nTotal,n/a\n", "Line 5 .* 'n/a'"),
        ('text,label\n"good,1\nbad,0\n', "broken quotation"),
        ("text,stars,mood\ngood,1,1\n", "stars, mood.*--label-column"),
        ("first,second,label\na film,the plot,1\n", "--input-column"),
        ("text,label\n", "no rows"),
        ("", "no rows"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_what_cannot_be_read_safely_is_named(text_bundle, content, message):
    with pytest.raises(ovdeploy.InputError, match=message):
        read("a.csv", content, text_bundle)


def test_flags_name_the_columns(text_bundle, cli):
    Path("a.csv").write_text("first,second,stars,mood\nbad film,good film,0,1\n")
    arguments = ("evaluate", text_bundle, "--data", "a.csv", "--input-column", "Second", "--json", "--label-column")
    assert [cli(*arguments, column).json["value"] for column in ("mood", "stars")] == [1, 0]
    assert "Did you mean 'mood'" in cli(*arguments, "mod").err


def test_a_table_of_paths_with_windows_separators_and_integer_labels(bundle):
    pixels, labels = tiny.pictures(12, seed=0)
    Path("set/my pictures").mkdir(parents=True)
    lines = ["File Name;Class"]
    for number in range(2, 12, 3):
        Image.fromarray(pixels[number]).save(f"set/my pictures/é{number}.png")
        lines.append(f"my pictures\\é{number}.png;{labels[number]}")
    Path("set/labels.csv").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    result = ovdeploy.evaluate(bundle, "set")
    assert (result.value, result.samples) == (1, 4)


CELLS = st.text('ab é,;"|\n', min_size=1, max_size=8).map(str.strip).filter(bool)


@SEEDED
@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6), st.sampled_from(",;\t"), st.sampled_from(["\n", "\r\n"])
)
def test_what_a_spreadsheet_writes_is_read_back(rows, delimiter, ending):
    written = io.StringIO()
    csv.writer(written, delimiter=delimiter, lineterminator=ending).writerows([("text", "label"), *rows])
    assert [tuple(cells) for _, cells in parse_delimited(written.getvalue(), {"text", "label"}, "a").rows[1:]] == rows


@SEEDED
@given(
    st.lists(st.sampled_from([*',;\t"\n\n 01{}:', "text", "label", "good film", "1e999"])),
    st.sampled_from(["csv", "jsonl"]),
)
def test_any_text_gives_samples_or_a_clear_error(text_bundle, pieces, suffix):
    with contextlib.suppress(ovdeploy.InputError):
        assert read(f"a.{suffix}", "".join(pieces), text_bundle)


def test_a_table_of_numbers_is_sent_to_npz(bundle):
    for model in (bundle, ovdeploy.Bundle(bundle.path / "model.xml")):
        with pytest.raises(ovdeploy.InputError, match=r"a\.csv.*numpy\.savez"):
            read("a.csv", "label,pixel0,pixel1\n1,0.5,-3\n", model)


def test_broken_json_is_named_by_its_line_in_the_file(text_bundle):
    with pytest.raises(ovdeploy.InputError, match=r"Line 2 of a.jsonl is not JSON: .* \(column 14\)"):
        read("a.jsonl", '{"text": "a"}\n{"text": "b" "label": 1}', text_bundle)
