from pathlib import Path

import pytest

import ovdeploy
from ovdeploy.data.label_files import read_labels


def read(name, text):
    Path(name).write_bytes(text.encode())
    return read_labels(Path(name))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufefflabel\r\n\r\ncafé, noir \r\n"),
        ("a.txt", "0: label\n1: café, noir"),
        ("a.csv", "0,label\n1,café, noir"),
        ("a.csv", '0;label\n1;"café, noir"'),
        ("a.CSV", 'index,name\n1,"café, noir"\n0,label\n'),
        ("a.csv", "Classes of 2024;;\r\nImages;Class Name;Label\r\n70;label;0.0\r\n9;café, noir;1.0\r\n;;\r\n"),
        ("a.tsv", "name\nlabel\ncafé, noir\n"),
        ("a.json", '["label", "café, noir"]'),
        ("a.json", '{"1": ["n2", "café, noir"], "0": ["n1", "label"]}'),
        ("a.json", '{"café, noir": 1, "label": 0}'),
        ("a.json", '{"café, noir": "1", "label": 0.0}'),
    ],
)
def test_every_form_gives_the_names_in_class_order(name, text):
    assert read(name, text) == ("label", "café, noir")


def test_numbers_may_be_names():
    assert read("a.json", '{"10": 1, "1": 0, "2": 2}') == ("1", "10", "2")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "\n", "no labels"),
        ("a.csv", "id,name\n", "no labels"),
        ("a.csv", "id,name\n1,cat\n2,dog", "from 0 to 1, and 0 has no name"),
        ("a.csv", "id,name\n0,cat\n1,", "line 3 has no name"),
        ("a.json", '{"0": "cat", "2": "dog"}', "1 has no name"),
        ("a.json", '{"labels": ["cat"]}', r"keys \(labels\)"),
        ("a.json", '[{"name": "cat"}]', "objects"),
        ("a.json", '"cat"', "a single value"),
    ],
)
def test_what_is_not_a_list_of_names_is_refused(name, text, message):
    with pytest.raises(ovdeploy.InputError, match=message):
        read(name, text)
