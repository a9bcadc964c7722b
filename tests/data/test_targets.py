"""Targets that are pictures, masks or other arrays, and a binary classifier's single score."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import ovdeploy
import tiny

PIXELS, LABELS = tiny.pictures(6, seed=5)
TENSORS = tiny.tensors(PIXELS)


def test_pictures_are_scaled_as_their_inputs_are_in_every_form():
    upscaler = ovdeploy.export(nn.Upsample(scale_factor=2), input_shape=tiny.SHAPE, mean=0.5, std=0.25)
    larger = PIXELS.repeat(2, 1).repeat(2, 2)
    for number in range(6):
        Image.fromarray(PIXELS[number]).save(f"{number}.png")
        Image.fromarray(larger[number]).save(f"{number}x2.png")
    np.savez("pairs.npz", x=PIXELS, y=larger)
    Path("pairs.csv").write_text("image,wanted\n" + "".join(f"{n}.png,{n}x2.png\n" for n in range(6)))
    files = [(f"{n}.png", Path(f"{n}x2.png")) for n in range(6)]
    for data in ("pairs.csv", "pairs.npz", (PIXELS, larger), files):
        result = ovdeploy.evaluate(upscaler, data, metric="mse")
        assert (result.samples, result.value) == (6, pytest.approx(0, abs=1e-9))


def test_pictures_correct_the_guess_of_a_segmenter():
    mixer = nn.Conv2d(3, 3, 1)
    mixer.weight.data *= 100
    bundle = ovdeploy.export(mixer, input_shape=tiny.SHAPE)
    assert bundle.manifest.task == "segmentation"
    wanted = np.mean(np.square(tiny.run_torch(mixer, TENSORS) - TENSORS))
    assert ovdeploy.evaluate(bundle, (PIXELS, PIXELS), metric="mse").value == pytest.approx(wanted, rel=1e-4)


def test_an_array_with_the_inputs_shape_is_the_target_of_a_model_that_gives_that_shape(bundle):
    same = ovdeploy.export(tiny.colour_segmenter(), input_shape=tiny.SHAPE)
    result = ovdeploy.evaluate(same, (torch.tensor(TENSORS), torch.tensor(TENSORS) + 0.5), metric="mse")
    assert (result.samples, result.value) == (6, pytest.approx(0.25))
    same = ovdeploy.export(tiny.colour_segmenter(), input_shape=tiny.SHAPE, task="other")
    with pytest.raises(ovdeploy.InputError, match=r"has shape \[16, 16, 3\]\. Reshape"):
        ovdeploy.evaluate(same, (TENSORS, TENSORS.transpose(0, 2, 3, 1)))
    # A classifier's are two batches.
    with pytest.raises(ovdeploy.InputError, match="needs labels"):
        ovdeploy.evaluate(bundle, (TENSORS, TENSORS))


def test_masks_in_memory_are_cropped_with_their_images():
    segmenter = ovdeploy.export(tiny.colour_segmenter(), input_shape="1,3,12,12", resize=16, crop=12)
    result = ovdeploy.evaluate(segmenter, (PIXELS, PIXELS.argmax(3).astype(np.uint8)))
    assert (result.metric, result.value) == ("miou", 1)


class Redder(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.finish = finish

    def forward(self, x):
        return self.finish((x[:, :1] - x[:, 1:2]).mean((2, 3)) - 0.1)


@pytest.mark.parametrize("finish", [torch.squeeze, lambda score: score[:, 0].sigmoid()], ids=["scalar", "row"])
def test_a_squeezed_score_is_a_binary_classifiers(finish):
    bundle, is_red = ovdeploy.export(Redder(finish), input_shape=tiny.SHAPE), (LABELS == 2).astype(int)
    folder = tiny.write_folder(Path("data"), PIXELS, is_red, ("other", "red"))
    for data in (folder, (TENSORS, is_red[:, None].astype(np.float32)), (TENSORS, is_red.tolist())):
        result = ovdeploy.evaluate(bundle, data)
        assert (result.metric, result.value) == ("top1", 1)
    assert ovdeploy.Predictor(bundle).predict(PIXELS[2]).indices == (1, 0)
    assert ovdeploy.evaluate(bundle, (TENSORS, np.linspace(0, 3, 6))).metric == "r2"
