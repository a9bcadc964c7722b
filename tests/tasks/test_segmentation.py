"""Masks at the original's size, volumes, and scores with the classes last."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import ovdeploy
import tiny
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.modalities.image import Geometry
from ovdeploy.signature import Signature, TensorSpec
from ovdeploy.tasks.base import Task


def task_for(scores):
    return Task.of(Manifest(Signature((), (TensorSpec("y", scores.shape, "float32", 0),)), "segmentation"))


def test_a_large_mask_is_that_of_the_interpolated_scores():
    scores = np.random.default_rng(0).normal(size=(1, 12, 6, 6)).astype("f") - np.arange(12, dtype="f")[:, None, None]
    mask = task_for(scores).decode({"y": scores}, Geometry((150, 230), (24, 24), 0, 0, (24, 24))).mask
    wanted = functional.interpolate(torch.tensor(scores), (150, 230), mode="bilinear")[0].argmax(0)
    assert np.mean(mask == wanted.numpy()) > 0.9999 and len(np.unique(mask)) > 2


def test_a_few_images_confirm_nothing_however_many_pixels_they_have(segmenter):
    result = ovdeploy.quantize(segmenter, tiny.photos(24), drop=0.05, output="q.ov")
    assert (result.metric, result.met) == ("agreement", None) and result.drop < 0.01


def test_padding_is_cut_off_and_what_a_crop_hid_is_marked():
    scores = np.eye(4, dtype="f")[None, :, :, None].repeat(4, 3)
    padded = task_for(scores).decode({"y": scores}, Geometry((20, 40), (2, 4), -1, 0, (4, 4)))
    assert padded.mask[:, 0].tolist() == [1] * 10 + [2] * 10
    cropped = task_for(scores).decode({"y": scores}, Geometry((12, 8), (6, 4), 1, 0, (4, 4)))
    assert cropped.mask[::2, 0].tolist() == [-1, 0, 1, 2, 3, -1]


@pytest.fixture(scope="module")
def scans():
    """Blobs of two brightnesses, and a model that finds them at half the resolution."""
    rng = np.random.default_rng(0)
    classes = rng.integers(0, 3, (28, 2, 3, 3)).repeat(4, 1).repeat(4, 2).repeat(4, 3)
    model = nn.Conv3d(1, 3, 2, stride=2)
    model.weight.data[:] = torch.tensor([0.0, 1, 2]).reshape(3, 1, 1, 1, 1) / 8
    model.bias.data[:] = torch.tensor([0, -0.5, -2])
    return model, (classes[:, None] + rng.normal(0, 0.1, (28, 1, 8, 12, 12))).astype("f"), classes


def test_volumes_are_scored_by_voxel_and_held_to_a_budget(scans):
    model, volumes, classes = scans
    bundle = ovdeploy.export(model, torch.tensor(volumes[:1]))
    with torch.no_grad():
        found = functional.interpolate(model(torch.tensor(volumes)), scale_factor=2, mode="trilinear").argmax(1).numpy()
    hits = np.array([np.sum((found == c) & (classes == c)) for c in range(3)])
    both = np.bincount(found.ravel()) + np.bincount(classes.ravel())
    for metric, wanted in ((None, hits / (both - hits)), ("dice", 2 * hits / both)):
        result = ovdeploy.evaluate(bundle, {"x": volumes, "y": classes[:, None]}, metric=metric, confusion=True)
        assert (result.metric, result.value) == (metric or "miou", pytest.approx(wanted.mean(), abs=1e-4))
    result = ovdeploy.quantize(bundle, (volumes, classes), drop=0.05, confidence=0.5)
    assert (result.metric, result.met, result.bundle.manifest.task_known) == ("miou", True, True)
    with pytest.raises(ovdeploy.InputError, match="guessing"):
        ovdeploy.quantize(bundle, (volumes, classes[::-1]))


def test_the_loss_of_a_volume_is_by_voxel(scans):
    from ovdeploy.training.losses import _built_in

    scores, classes = scans[0](torch.tensor(scans[1])), torch.tensor(scans[2])
    wanted = functional.cross_entropy(functional.interpolate(scores, scale_factor=2, mode="trilinear"), classes)
    assert _built_in("cross-entropy", False, scores, classes).item() == pytest.approx(wanted.item(), rel=1e-4)


def test_scores_with_the_classes_last_need_a_newer_runtime():
    model = nn.Linear(3, 2, bias=False)
    model.weight.data[:] = torch.eye(3)[:2] * 9
    bundle = ovdeploy.export(model, input_shape="1,16,24,3")
    pixels = tiny.patches((0, 0, 24, 32), 0, (32, 48)) + tiny.patches((24, 0, 48, 32), 1, (32, 48))
    np.testing.assert_array_equal(ovdeploy.Predictor(bundle).predict(pixels).mask, pixels.argmax(-1))
    assert json.loads((bundle.path / "manifest.json").read_text())["format_version"] == 2
