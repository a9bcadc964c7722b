"""Copies, near-copies and named groups stay on one side of the split."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ovdeploy
import tiny
import tiny_text
from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.data.dataset import Indexed, shuffled
from ovdeploy.data.related import find_groups
from ovdeploy.data.sources import open_data
from ovdeploy.data.splits import split_data
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.modalities.text import TextPreprocessing
from ovdeploy.tasks.samples import Sample


def dataset(rows, targets=None):
    return Indexed(
        len(rows), lambda n: Sample({"x": rows[n][None]}, None if targets is None else targets[n], name=str(n))
    )


def count_groups(rows, modality=None):
    return len(np.unique(find_groups(dataset(rows), len(rows), modality)[0].groups))


def sides(split, key):
    parts = (split.calibration, split.data.subset(split.search), split.data.subset(split.held_out))
    return [{key(sample) for sample in part} for part in parts]


@pytest.mark.parametrize("width", [4, 16, 3000])
@pytest.mark.parametrize("noise", [0, 1e-3, 0.03])
def test_frames_of_a_scene_are_one_group_and_stay_together(width, noise):
    rng = np.random.default_rng(width)
    frames = np.repeat(rng.normal(size=(12, width)), 40, 0) + noise * rng.normal(size=(480, width))
    with journal.recording() as remarks:
        split = split_data(dataset(frames))
    scenes = sides(split, lambda sample: int(sample.name) // 40)
    assert sorted(scene for side in scenes for scene in side) == list(range(12)) and all(scenes)
    assert "near-copies of only 12 distinct ones" in remarks.warnings[0]


@pytest.mark.parametrize("width", [1, 2, 3, 16, 3000])
@pytest.mark.parametrize("count", [40, 1500])
def test_independent_samples_raise_no_alarm(width, count):
    rows = np.random.default_rng(0).normal(size=(count, width)) * np.r_[1000, np.ones(width - 1)] ** (width < 100)
    with journal.recording() as remarks:
        split = split_data(dataset(rows))
    assert remarks.warnings == []
    if width >= 16:
        assert split.groups is None and split.outside_calibration == shuffled(count)[min(count // 4, 128) :]


def test_calibration_does_not_take_every_large_group():
    rng = np.random.default_rng(0)
    videos, stills = np.repeat(rng.normal(size=(12, 16)), 100, 0), rng.normal(size=(60, 16))
    split = split_data(dataset(np.r_[videos, stills]))
    assert len(split.outside_calibration) > 600 and len(split.held_out) > 300


def test_dense_clusters_of_independent_samples_raise_no_alarm():
    rng = np.random.default_rng(0)
    rows = rng.normal(0, 0.55, (4000, 5)) + 3 * (rng.random((4000, 5)) < [0.4, 0.4, 0.3, 0, 0])
    rows[:20, 3] = 50
    with journal.recording() as remarks:
        split_data(dataset(rows))
    assert remarks.warnings == []


def test_a_shaking_camera_with_noise_still_shows_the_same_scenes():
    rng = np.random.default_rng(0)
    scenes = [
        np.asarray(Image.fromarray(rng.integers(0, 256, (8, 8, 3), "u1")).resize((232, 232), Image.Resampling.BICUBIC))
        for _ in range(9)
    ]
    frames = [
        (scene[top : top + 224, left : left + 224] + rng.normal(size=(224, 224, 3)) * 8).transpose(2, 0, 1)
        for scene in scenes
        for top, left in np.ndindex(3, 3)
    ]
    assert count_groups(frames, ImagePreprocessing()) == 9


def test_texts_that_differ_by_a_word_are_near_copies():
    rng = np.random.default_rng(0)
    texts = np.repeat(rng.integers(30000, size=(50, 40)), 4, 0)
    assert count_groups(rng.integers(30000, size=(200, 40)), TextPreprocessing(64)) == 200
    edited = np.flatnonzero(np.arange(200) % 4)
    texts[edited, rng.integers(40, size=150)] = rng.integers(30000, size=150)
    assert count_groups(texts, TextPreprocessing(64)) == 50


def test_too_few_groups_to_split_by_are_said_and_still_widen_the_interval():
    rng = np.random.default_rng(0)
    with journal.recording() as remarks:
        split = split_data(dataset(np.repeat(rng.normal(size=(3, 16)), 60, 0) + 1e-3 * rng.normal(size=(180, 16))))
    assert len(set(split.groups)) == 3 and len(split.outside_calibration) == 135
    assert "could not be kept on one side" in remarks.warnings[0]


def test_near_copies_of_separate_calibration_samples_are_not_evaluated():
    rows = np.random.default_rng(0).normal(size=(100, 16))
    assert sorted(split_data(dataset(rows), dataset(rows[:30] + 1e-4)).outside_calibration) == list(range(30, 100))


@pytest.fixture
def patients():
    pixels, labels = tiny.pictures(96, seed=3)
    rows = ["file,patient,label"]
    for number, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        path = Path("scans", tiny.CLASSES[label], f"p{number % 12}", f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
        rows.append(f"{path},p{number % 12},{tiny.CLASSES[label]}")
    Path("scans.csv").write_text("\n".join(rows), encoding="utf-8")
    np.savez("scans.npz", x=pixels, y=labels, patient=np.arange(96) % 12)
    return [
        {"image": image, "label": label, "patient": number % 12}
        for number, (image, label) in enumerate(zip(pixels, labels, strict=True))
    ]


@pytest.mark.parametrize(
    ("source", "name"), [("scans", "folder"), ("scans.csv", "Patient"), ("scans.npz", "patient"), (None, "patient")]
)
def test_users_name_their_own_groups(bundle, patients, source, name):
    split = split_data(open_data(source or patients, Encoder.of(bundle), {"group_by": name}))
    groups = sides(split, lambda sample: sample.group)
    assert sum(map(len, groups)) == len(set.union(*groups)) == 12


def test_the_verdict_counts_groups_and_an_unknown_name_is_refused(cli, bundle, patients):
    outcome = cli("quantize", bundle, "--data", "scans.csv", "--group-by", "patient", "-o", "q.ov")
    assert "on 72 held-out samples in 9 groups" in outcome.out and "near-copies" not in outcome.err
    assert "--group-by ward finds no groups" in cli("quantize", bundle, "--data", "scans.csv", "--group-by", "ward").err


def test_a_texts_group_comes_from_its_table(text_bundle):
    rows = (
        f'"{text}",{label},doc{n % 9}'
        for n, (text, label) in enumerate(zip(tiny_text.TEXTS, tiny_text.LABELS, strict=True))
    )
    Path("t.csv").write_text("\n".join(["text,verdict,document", *rows]), encoding="utf-8")
    assert open_data("t.csv", Encoder.of(text_bundle), {"group_by": "document"})[10].group == "doc1"


def test_training_leaves_out_the_groups_that_are_evaluated(checkpoint, patients):
    others = [row | {"image": row["image"][::-1].copy(), "patient": row["patient"] + 6} for row in patients]
    options = {"arch": tiny.ARCH, "input_shape": tiny.SHAPE, "group_by": "patient", "precision": "fp32", "drop": 1}
    result = ovdeploy.finetune(
        checkpoint,
        patients,
        train_data=others,
        calibration_data=tiny.pictures(16, seed=9)[0],
        epochs=1,
        min_epochs=1,
        **options,
    )
    assert any("48 training sample(s)" in warning for warning in result.warnings)


@pytest.mark.parametrize("task", ["segmentation", "image-to-image"])
def test_a_table_of_images_and_their_target_files_has_groups(task):
    model = ovdeploy.export(tiny.colour_segmenter(), input_shape=tiny.SHAPE, mean=0, std=1, task=task)
    for number, image in enumerate(tiny.pictures(4, seed=3)[0]):
        Image.fromarray(image).save(f"{number}.png")
        Image.fromarray(image.argmax(2).astype(np.uint8) if task == "segmentation" else image).save(f"to{number}.png")
    rows = (f"{number}.png,to{number}.png,p{number % 2}" for number in range(4))
    Path("t.csv").write_text("\n".join(["image,target,patient", *rows]), encoding="utf-8")
    samples = open_data("t.csv", Encoder.of(model), {"group_by": "patient"})
    assert [sample.group for sample in samples] == ["p0", "p1", "p0", "p1"]
