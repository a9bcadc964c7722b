import dataclasses
from fractions import Fraction

import numpy as np
import openvino as ov
import pytest
import torch
from PIL import Image
from torch import nn

import ovdeploy
from ovdeploy import InputError, Predictor
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.data.dataset import Indexed
from ovdeploy.graph.shapes import with_sample_shape
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.runtime.inputs import groups
from ovdeploy.tasks.samples import Sample
from ovdeploy.transforms.free_size import with_free_size
from ovdeploy.transforms.model import Model
from ovdeploy.transforms.resized_samples import fitted_feed, resized_samples, trimmed
from ovdeploy.transforms.trimmed_padding import best_ratios, with_trimmed_padding

SIDE = 64
STRIDES = (8, 16)
# Height and width, and a red box that fills whole cells at half the size, in the corner or at the centre.
PHOTOS = {(64, 128): (32, 16, 48, 32), (128, 64): (16, 96, 32, 112), (128, 128): (96, 96, 112, 112)}


class Pyramid(nn.Module):
    """A detector of red cells with a family's head. Its code takes any size, and its export holds one."""

    def __init__(self, family):
        super().__init__()
        self.family = family
        self.levels = nn.ModuleList(nn.Conv2d(3, 6, stride, stride) for stride in STRIDES)
        red, scale = (2, 255) if family == "yolox" else (0, 1)
        for level in self.levels:
            level.weight.data.zero_()
            level.weight.data[4:] = -20 / scale / level.stride[0] ** 2
            level.weight.data[4:, red] *= -1
            level.bias.data = torch.tensor([0.5, 0.5, 0, 0, -15, -15])

    def forward(self, x):
        fine, coarse = (level(x) for level in self.levels)
        fine = fine + 1e-4 * nn.functional.interpolate(coarse, size=[int(side) for side in fine.shape[2:]])
        tables, grids = [], []
        for level, stride in zip((fine, coarse), STRIDES, strict=True):
            rows, columns = (int(side) for side in level.shape[2:])
            grid = torch.tensor([[(x, y, stride) for x in range(columns)] for y in range(rows)]).float()
            if self.family == "yolov5":
                cells = level.repeat(1, 3, 1, 1).reshape(-1, 3, 6, rows, columns).permute(0, 1, 3, 4, 2)
                boxes = (cells[..., :2] + grid[..., :2]) * stride, cells[..., 2:4].exp() * grid[..., 2:]
                tables.append(torch.cat([*boxes, cells[..., 4:].sigmoid()], 4).reshape(-1, 3 * rows * columns, 6))
            else:
                tables.append(level.reshape(-1, 6, rows * columns).transpose(1, 2))
            grids.append(grid.reshape(-1, 3))
        table, grid = torch.cat(tables, 1), torch.cat(grids)
        if self.family == "yolov8":
            table, grid = table.transpose(1, 2), grid.T
            boxes = torch.cat([table[:, :2] + grid[:2], table[:, 2:4].exp()], 1) * grid[2:]
            return torch.cat([boxes, table[:, 5:].sigmoid()], 1)
        return table if self.family == "yolov5" else torch.cat([table[..., :4], table[..., 4:].sigmoid()], 2)


def photo(size, shift=0):
    left, top, right, bottom = PHOTOS[size]
    pixels = np.full((*size, 3), 20 + shift, np.uint8)
    pixels[top:bottom, left:right] = (255, 0, 0)
    return Image.fromarray(pixels)


@pytest.fixture(scope="module", params=["yolox", "yolov5", "yolov8"])
def bundles(request, tmp_path_factory):
    """A detector's bundle, and the same with shapes for wide and for tall photos."""
    folder = tmp_path_factory.mktemp(request.param)
    full = ovdeploy.export(
        Pyramid(request.param).eval(), input_shape=(1, 3, SIDE, SIDE), decoder=request.param, output=folder / "full.ov"
    )
    graph, manifest = with_trimmed_padding(full.read_model(), full.manifest, [Fraction(2), Fraction(1, 2)])
    (folder / "trimmed.ov").mkdir()
    model = dataclasses.replace(Model.of(full), graphs={"model": graph}, manifest=manifest)
    return full, model.save(folder / "trimmed.ov")


def test_each_photo_runs_at_the_smallest_shape_that_holds_it_and_keeps_its_boxes(bundles):
    predictor = Predictor(bundles[1])
    for size, box in PHOTOS.items():
        assert next(iter(predictor.encode(photo(size)).values())).shape == (1, 3, size[0] // 2, size[1] // 2)
        np.testing.assert_allclose(predictor.predict(photo(size)).boxes, [box], atol=0.2)
    with pytest.raises(InputError, match=r"or \[.*3, 32, 64\]"):
        predictor.run(np.zeros((1, 3, 48, 64), np.float32))


def test_batches_of_mixed_shapes_come_back_in_order(bundles):
    sizes = [*PHOTOS, *PHOTOS, (128, 64)]
    answers = Predictor(bundles[1], batch=2).predict_many(map(photo, sizes))
    np.testing.assert_allclose([answer.boxes[0] for answer in answers], [PHOTOS[size] for size in sizes], atol=0.2)


def test_a_search_scores_and_times_the_tensors_that_predict_makes(bundles):
    full, smaller = (Encoder.of(bundle)(photo((64, 128))) for bundle in bundles)
    manifest = bundles[1].manifest
    (sample,) = trimmed(Indexed(1, lambda _: Sample(full.inputs, context=full.context)), manifest)
    assert sample.context == smaller.context
    np.testing.assert_equal(sample.inputs, smaller.inputs)
    np.testing.assert_equal(fitted_feed(full.inputs, manifest), smaller.inputs)


def test_photos_that_are_read_again_keep_their_padding_for_the_distances(bundles, tmp_path):
    photo((64, 128)).save(tmp_path / "wide.png")
    full = Encoder.of(bundles[0])(photo((64, 128)))
    samples = Indexed(1, lambda _: Sample(full.inputs, context=full.context))
    (again,) = resized_samples(samples, tmp_path, bundles[1].manifest, {})
    np.testing.assert_equal(again.inputs, full.inputs)


def test_a_trimmed_model_is_no_source_for_quantize(bundles):
    with pytest.raises(InputError, match="has its padding trimmed already"):
        ovdeploy.quantize(bundles[1], np.zeros((20, 3, SIDE, SIDE), np.float32))


def test_samples_wait_for_others_of_their_shape_but_not_for_ever():
    samples = [[np.zeros(length)] for length in (1, 2, 1, 3, 2, 2, 2, 2, 3)]
    assert [list(group) for group in groups(samples, 2, 3)] == [[0, 2], [1, 4], [5, 6], [3], [7], [8]]
    assert [list(group) for group in groups(samples[:6], 2)] == [[0], [1], [2], [3], [4, 5]]


def test_ratios_are_chosen_by_the_pixels_that_they_save():
    images = ImagePreprocessing((416, 416), letterbox="corner")
    photos = [(427, 640)] * 60 + [(640, 480)] * 30 + [(500, 500)] * 9 + [(550, 640)]
    assert best_ratios(photos, images, 32) == [Fraction(3, 2), Fraction(3, 4)]
    assert best_ratios([(500, 500), (490, 500)], images, 32) == []


def test_a_node_that_holds_the_size_in_another_way_is_named():
    pixels = ov.opset13.parameter([1, 3, 32, 32], np.float32)
    maps = ov.opset13.convolution(pixels, np.ones((2, 3, 8, 8), np.float32), [8, 8], [0, 0], [0, 0], [1, 1])
    rows = ov.opset13.reshape(maps, np.array([1, 2, 16]), False)
    flat = ov.opset13.matmul(rows, np.ones((16, 5), np.float32), False, False, name="dense")
    assert (
        with_sample_shape(with_free_size(ov.Model([rows], [pixels]), slice(2, 4)), (3, 16, 24)).output().shape[2] == 6
    )
    with pytest.raises(InputError, match="MatMul 'dense' holds for one image size"):
        with_free_size(ov.Model([flat], [pixels]), slice(2, 4))


@pytest.mark.parametrize("bundles", ["yolov8"], indirect=True)
def test_optimize_trims_the_padding_and_the_other_verbs_follow(bundles, tmp_path):
    (tmp_path / "photos").mkdir()
    for index in range(60):
        photo([(64, 128), (128, 64)][index % 2], index).save(tmp_path / "photos" / f"{index}.png")
    data = tmp_path / "photos"
    search = {"aspect_ratios": "2x1-1x2"}
    result = ovdeploy.optimize(bundles[0], data, drop=0.1, confidence=0.5, allow_resize=True, search=search)
    assert result.met
    assert result.bundle.signature.other_shapes == ((3, 32, 64), (3, 64, 32))
    for size, box in PHOTOS.items():
        np.testing.assert_allclose(Predictor(result.bundle).predict(photo(size)).boxes, [box], atol=1)
    packaged = ovdeploy.package(result.bundle, "ovms")
    assert packaged.met is None
    assert any("pads every image in full" in warning for warning in packaged.warnings)
    assert packaged.signature.other_shapes == ()
