"""The samples that changed most, for each kind of input. The second model of each pair has other weights."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from openvino import opset13 as ops
from PIL import Image

import lookup_models as made
import ovdeploy
import tiny
from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.publishing import save_ir, write_manifest_like
from ovdeploy.reports.samples import changed_samples


def with_weights(bundle, change):
    """A bundle whose largest float constant has been changed."""
    model = bundle.read_model()
    constants = [op for op in model.get_ops() if op.get_type_name() == "Constant" and op.get_element_type().is_real()]
    largest = max(constants, key=lambda constant: constant.data.size)
    largest.output(0).replace(ops.constant(change(largest.data.copy())).output(0))
    return saved_like(bundle, model)


def saved_like(bundle, model):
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


def test_a_detectors_boxes_are_drawn_for_the_image_that_lost_its_object(detector):
    Path("photos").mkdir()
    for name, box in (("full.png", (32, 24, 96, 56)), ("empty.png", (0, 0, 0, 0))):
        Image.fromarray(tiny.patches(box, 0)).save(Path("photos", name))
    model = detector.read_model()
    (image,) = model.get_parameters()
    readers = image.output(0).get_target_inputs()
    black = ops.multiply(image, ops.constant(np.zeros(1, np.float32)))
    for reader in readers:
        reader.replace_source_output(black.output(0))
    (shown,) = changed_samples(detector, saved_like(detector, model), "photos", {}).shown
    assert (shown.change.name, shown.change.before, shown.change.after) == ("full.png", "1 object(s)", "0 object(s)")
    assert list(shown.pictures) == ["float", "result"] and len(set(shown.pictures.values())) == 2


def test_a_bundle_with_a_smaller_input_is_compared_with_its_original_at_each_ones_size(checkpoint, bundle, images):
    options = {"arch": tiny.ARCH, "labels": tiny.CLASSES, "input_shape": (1, 3, 2, 2)}
    smaller = ovdeploy.export(checkpoint, output="small.ov", **options)
    before, after = (ovdeploy.predict(model, images).predictions for model in (bundle, smaller))
    changed = sum(old.label != new.label for old, new in zip(before, after, strict=True))
    assert changed_samples(bundle, smaller, images, {}).changed == changed > 0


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
    with pytest.raises(ovdeploy.InputError, match="other inputs or outputs"):
        ovdeploy.report("out/q.ov", data=images, original=made.pricer())
    assert "the 240 samples" in ovdeploy.report("out/q.ov", data=images, original="there/m.ov").read_text("utf-8")


def test_what_has_no_changed_samples_says_why(bundle, quantized, images):
    missed = dataclasses.replace(quantized, met=False, bundle=None)
    for source, message in ((bundle, "only been exported"), (missed, "wrote no bundle")):
        with pytest.raises(ovdeploy.InputError, match=message):
            ovdeploy.report(source, data=images, output="a.html")
    assert not Path("a.html").exists()
