"""A task with a new type of label, from outside the package: its class, its reader, and their registrations."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import ovdeploy
from ovdeploy import tasks
from ovdeploy.data.file_datasets import file_dataset
from ovdeploy.data.formats.base import Evidence, Reader
from ovdeploy.data.formats.registry import READERS, register
from ovdeploy.tasks.base import TASKS
from ovdeploy.tasks.samples import Annotation

SIDE = 12
IMAGES = 120


@dataclass(frozen=True)
class Point(Annotation):
    """The new label: one pixel of an image."""

    row: int
    column: int


def point_in(outputs):
    return Point(*divmod(int(outputs["output"].argmax()), SIDE))


def is_hit(outputs, sample):
    return point_in(outputs) == sample.target


class Pointing(tasks.Task):
    """The output is a heat map, whose peak is the answer."""

    name = "pointing"
    label_type = Point
    metrics: ClassVar = {"hits": lambda _: tasks.Metric("hits", is_hit)}

    def decode(self, outputs, context, **options):
        point = point_in(outputs)
        return tasks.Prediction((f"row {point.row}, column {point.column}",), (1.0,), (0,))

    def default_metric(self, targets):
        return "hits"


class PointReader(Reader):
    """Reads a file with a line such as `7.png@3/5` for each image."""

    name = "points"
    evidence = Evidence.ANNOTATIONS
    label_types = (Point,)

    def detect(self, source):
        return next((file for file in source.files if file.suffix == ".points"), None)

    def read(self, found, source):
        entries = []
        for line in found.read_text(encoding="utf-8").splitlines():
            name, place = line.split("@")
            point = Point(*map(int, place.split("/")))
            entries.append((found.parent / name, point if source.labelled else None))
        return file_dataset(entries, source.encoder, source.options)


@pytest.fixture(autouse=True)
def _registered():
    tasks.register(Pointing)
    register(PointReader)
    yield
    del TASKS[Pointing.name]
    del READERS[PointReader.name]


@pytest.fixture
def finder():
    """Export a model whose heat map is the image's brightness."""
    model = nn.Conv2d(3, 1, 1, bias=False)
    nn.init.constant_(model.weight, 1 / 3)
    return ovdeploy.export(model, torch.rand(1, 3, SIDE, SIDE), task="pointing", mean=0, std=1, output="finder.ov")


@pytest.fixture
def points():
    """Write noisy images with one white pixel each. Every tenth label is wrong."""
    rng = np.random.default_rng(0)
    Path("stars").mkdir()
    points = [Point(*rng.integers(0, SIDE, 2).tolist()) for _ in range(IMAGES)]
    lines = []
    for number, point in enumerate(points):
        pixels = rng.integers(0, 150, (SIDE, SIDE, 3), np.uint8)
        pixels[point.row, point.column] = 255
        Image.fromarray(pixels).save(f"stars/{number}.png")
        row = point.row if number % 10 else (point.row + 1) % SIDE
        lines.append(f"{number}.png@{row}/{point.column}\n")
    Path("stars/all.points").write_text("".join(lines), encoding="utf-8")
    return points


def test_it_goes_through_export_quantize_evaluate_and_predict(finder, points):
    assert finder.manifest.task == "pointing"

    result = ovdeploy.quantize(finder, "stars", confidence=0.5)
    assert (result.met, result.metric) == (True, "hits")

    for data in ("stars", "stars/all.points"):
        score = ovdeploy.evaluate(result.bundle, data)
        assert (score.metric, score.samples) == ("hits", IMAGES)
        assert score.value == pytest.approx(0.9)

    (prediction,) = ovdeploy.predict(result.bundle, "stars/7.png").predictions
    assert prediction.label == f"row {points[7].row}, column {points[7].column}"
