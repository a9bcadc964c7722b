"""The samples that changed most, for each kind of input. The second model of each pair has other weights."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from openvino import opset13 as ops

import lookup_models as made
import ovdeploy
from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.publishing import save_ir, write_manifest_like
from ovdeploy.reports.samples import changed_samples


def with_weights(bundle, change):
    """A bundle whose largest float constant has been changed, and which records a step after its export."""
    model = bundle.read_model()
    constants = [op for op in model.get_ops() if op.get_type_name() == "Constant" and op.get_element_type().is_real()]
    largest = max(constants, key=lambda constant: constant.data.size)
    largest.output(0).replace(ops.constant(change(largest.data.copy())).output(0))
    Path("changed.ov").mkdir()
    save_ir(model, Path("changed.ov"))
    return write_manifest_like(Path("changed.ov"), bundle)


def mistaking(word, other):
    def change(table):
        table[made.VOCABULARY.index(word)] = table[made.VOCABULARY.index(other)]
        return table

    return change


TEXT_TASKS = {
    "embedder": (
        mistaking("cat", "dog"),
        [
            {"sentence1": "the sea", "sentence2": "a sun", "score": 1},
            {"sentence1": "a cat", "sentence2": "tea", "score": 2},
        ],
        ("[CLS] a cat [SEP]", "[CLS] tea [SEP]"),
    ),
    "reranker": (
        mistaking("ice", "cat"),
        [{"query": f"a {word}", "passages": ["ice ice", word], "labels": [0, 1]} for word in ("sea", "cat")],
        ("[CLS] a cat [SEP] ice ice [SEP]", "[CLS] a cat [SEP] cat [SEP]"),
    ),
    "tagger": (
        mistaking("zoe", "the"),
        [{"tokens": ["saw", name], "ner_tags": ["O", "B-PER"]} for name in ("ada", "zoe")],
        ("[CLS] saw zoe [SEP]",),
    ),
    "answerer": (
        mistaking("paris", "the"),
        [{"question": "where", "context": f"to {text}", "answers": {"text": [text]}} for text in ("ada love", "paris")],
        ("[CLS] where [SEP] to paris [SEP]",),
    ),
}


@pytest.mark.parametrize("kind", TEXT_TASKS)
def test_the_text_that_changed_is_shown_and_the_other_is_not(kind):
    change, rows, texts = TEXT_TASKS[kind]
    original = Bundle(getattr(made, kind)())
    Path("ward7").mkdir()
    Path("ward7/rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    found = changed_samples(original, with_weights(original, change), Path("ward7/rows.jsonl").resolve(), {})
    (shown,) = found.shown
    assert (found.compared, shown.texts) == (2, texts)
    assert "ward7" not in shown.change.name


def test_a_clip_is_shown_by_its_name_and_both_transcripts():
    original = Bundle(made.listener())
    Path("clips").mkdir()
    for name, text in (("1.wav", "AA"), ("2.wav", "AB")):
        Path("clips", name).write_bytes(made.sound_file(text))
    Path("clips/list.csv").write_text("path,text\n1.wav,AA\n2.wav,AB\n")
    swapped = with_weights(original, lambda levels: levels[..., [0, 1, 2, 4, 3]].copy())
    (shown,) = changed_samples(original, swapped, "clips", {}).shown
    assert (shown.change.name, shown.change.before, shown.change.after) == ("2.wav", "AB", "AC")


def test_rows_are_shown_with_their_columns_and_the_largest_change_first():
    original = Bundle(made.pricer())
    Path("houses.csv").write_text("rooms,area,age,price\n1,20,3,303\n2,30,0,500\n3,40,9,709\n")
    ageless = with_weights(original, lambda weights: np.where(weights == 1, 0, weights))
    shown = changed_samples(original, ageless, "houses.csv", {}).shown
    assert [(one.change.name, one.change.outcome, *one.texts) for one in shown] == [
        ("line 4 of houses.csv", "RMS change 9", "rooms = 3, area = 40, age = 9"),
        ("line 2 of houses.csv", "RMS change 3", "rooms = 1, area = 20, age = 3"),
    ]


def test_the_data_of_the_settings_file_puts_no_samples_on_the_page(cli, quantized, images):
    Path("ovdeploy.toml").write_text(f"data = {json.dumps(str(images))}")
    assert cli("report", quantized.bundle, "-o", "a.html").status == 0
    assert 'id="samples"' not in Path("a.html").read_text(encoding="utf-8")
    assert "holds samples" in cli("report", quantized.bundle, "-o", "a.html", "--data", images).out
    assert 'id="samples"' in Path("a.html").read_text(encoding="utf-8")


def test_an_original_that_has_moved_is_asked_for(bundle, images, monkeypatch):
    shutil.copytree(bundle.path, "here/m.ov")
    ovdeploy.quantize("here/m.ov", images, drop=1, output="out/q.ov")
    shutil.move("here", "there")
    monkeypatch.setenv("OVDEPLOY_CACHE_DIR", "another machine")
    with pytest.raises(ovdeploy.InputError, match="--original"):
        ovdeploy.report("out/q.ov", data=images)
    with pytest.raises(ovdeploy.InputError, match="is quantized"):
        ovdeploy.report("out/q.ov", data=images, original="out/q.ov")
    with pytest.raises(ovdeploy.InputError, match="other outputs"):
        ovdeploy.report("out/q.ov", data=images, original=made.pricer())
    assert "the 240 samples" in ovdeploy.report("out/q.ov", data=images, original="there/m.ov").read_text("utf-8")


def test_what_has_no_changed_samples_says_why(bundle, quantized, images):
    missed = dataclasses.replace(quantized, met=False, bundle=None)
    for source, message in ((bundle, "only been exported"), (missed, "wrote no bundle")):
        with pytest.raises(ovdeploy.InputError, match=message):
            ovdeploy.report(source, data=images, output="a.html")
    assert not Path("a.html").exists()
