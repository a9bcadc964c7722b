"""A guessed preprocessing is tested against the labels."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import ovdeploy
import tiny
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.data.sources import open_data
from ovdeploy.evaluation.preprocessing_check import require_right_preprocessing
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SHAPE = (1, 3, 8, 8)


class Expecting(nn.Module):
    """Gives `inner` RGB pixels from 0 to 1, if its own inputs are normalised in this way."""

    def __init__(self, inner, mean, std, *, bgr=False):
        super().__init__()
        self.inner, self.bgr = inner, bgr
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, x):
        pixels = x * self.std + self.mean
        return self.inner(pixels.flip(1) if self.bgr else pixels)


class RedLevel(nn.Module):
    """Four classes, by how bright the first channel is."""

    def forward(self, pixels):
        return -(pixels[:, 0].mean((1, 2))[:, None] - torch.tensor([0.2, 0.4, 0.6, 0.8])).abs()


def write_levels(count=80, channels=3, wrong_share=0.0, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 4
    pixels = rng.integers(0, 256, (count, 1, 1, channels)) + np.zeros((8, 8, 1), int)
    pixels[..., 0] = 51 * (labels[:, None, None] + 1) + rng.integers(-20, 21, (count, 8, 8))
    labels = np.where(rng.random(count) < wrong_share, rng.integers(0, 4, count), labels)
    return tiny.write_folder(Path(f"levels{seed}"), pixels.astype(np.uint8).squeeze(), labels, "abcd")


def advised_flags(message):
    return shlex.split(re.search(r"with: (--mean .*)", message)[1])


class Counting:
    def __init__(self, bundle):
        self.engine = Engine(bundle.read_model(), bundle.signature, Settings())
        self.signature, self.samples = bundle.signature, 0

    def map(self, stream):
        for feed in stream:
            self.samples += len(next(iter(feed.values())))
            yield self.engine(feed)


def check(bundle, data, model=None):
    require_right_preprocessing(bundle, open_data(data, Encoder.of(bundle), {}), model or Counting(bundle))


@pytest.mark.parametrize(
    ("mean", "std", "bgr", "options", "flags"),
    [
        (*IMAGENET, False, {}, "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225 --channel-order RGB"),
        (*IMAGENET, False, {"embed_preprocessing": True}, "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225"),
        ((0.5,), (0.5,), False, {}, "--mean 0.5 --std 0.5 --channel-order RGB"),
        ((0.0,), (1 / 255,), False, {}, "--mean 0 --std 0.0039215686 --channel-order RGB"),
        ((0.0,), (1.0,), True, {}, "--mean 0 --std 1 --channel-order BGR"),
        ((0.0,), (1 / 255,), True, {}, "--mean 0 --std 0.0039215686 --channel-order BGR"),
        ((0.5,), (0.5,), True, {"mean": 0.5, "std": 0.5}, "--mean 0.5 --std 0.5 --channel-order BGR"),
    ],
)
def test_a_wrong_guess_stops_the_export_and_names_the_right_flags(mean, std, bgr, options, flags):
    model = Expecting(RedLevel(), mean, std, bgr=bgr)
    with pytest.raises(ovdeploy.InputError, match=f"100.00% with: {flags}"):
        ovdeploy.export(model, input_shape=SHAPE, data=write_levels(), output="m.ov", **options)
    assert not Path("m.ov").exists()


def test_the_named_flags_mend_the_bundle_itself(cli):
    data = write_levels(channels=1)
    bundle = ovdeploy.export(Expecting(RedLevel(), (0.1307,), (0.3081,)), input_shape="1,1,8,8", output="m.ov")
    assert bundle.manifest.guessed == ("mean", "std", "channel_order")
    again = cli("export", "m.ov", "--data", data, "-o", "again.ov")
    assert again.status == 2
    with pytest.raises(ovdeploy.InputError, match=r"--mean 0\.1307 --std 0\.3081\n") as raised:
        check(bundle, data)
    assert cli("export", "m.ov", *advised_flags(str(raised.value)), "--data", data, "-o", "mended.ov").status == 0
    assert ovdeploy.evaluate("mended.ov", data).value == 1


def build():
    """A model that can be trained and pruned, and answers by the level of red after ImageNet's normalisation."""
    stem = nn.Conv2d(3, 3, 1, bias=False)
    stem.weight.data = torch.eye(3)[:, :, None, None]
    return nn.Sequential(stem, Expecting(RedLevel(), *IMAGENET))


@pytest.mark.parametrize(
    "command",
    [
        ["evaluate"],
        ["quantize"],
        ["quantize", "--metric", "agreement"],
        ["finetune", "--train-data", "levels1"],
        ["prune", "--train-data", "levels1"],
        ["optimize"],
    ],
    ids=" ".join,
)
def test_every_verb_that_meets_labels_stops(cli, command):
    torch.save(build().state_dict(), "net.pth")
    write_levels(seed=1)
    model = "net.pth", "--arch", f"{__file__}:build", "--input-shape", "1,3,8,8"
    outcome = cli(command[0], *model, "--data", write_levels(), *command[1:])
    assert outcome.status == 2 and "--mean 0.485,0.456,0.406" in " ".join(outcome.err.split())


def test_what_the_user_states_is_not_tested():
    stated = {"mean": 0, "std": 1, "channel_order": "RGB"}
    bundle = ovdeploy.export(Expecting(RedLevel(), *IMAGENET), input_shape=SHAPE, data=write_levels(), **stated)
    assert bundle.manifest.guessed == ()


def test_a_bundle_that_does_not_say_what_was_guessed_is_tested():
    ovdeploy.export(Expecting(RedLevel(), *IMAGENET), input_shape=SHAPE, output="m.ov")
    stored = json.loads(Path("m.ov/manifest.json").read_text())
    del stored["guessed"]
    Path("m.ov/manifest.json").write_text(json.dumps(stored))
    with pytest.raises(ovdeploy.InputError, match=r"--mean 0\.485"):
        check(ovdeploy.Bundle("m.ov"), write_levels())


def test_a_right_guess_costs_few_runs(bundle, images):
    model = Counting(bundle)
    check(bundle, images, model)
    assert 0 < model.samples <= 9 * 32


def test_labels_that_are_mostly_noise_raise_no_alarm():
    bundle = ovdeploy.export(RedLevel(), input_shape=SHAPE)
    model = Counting(bundle)
    for seed in range(12):
        check(bundle, write_levels(48, wrong_share=0.9, seed=seed), model)
    assert model.samples > 12 * 48


def test_one_constant_answer_does_not_win_on_skewed_labels():
    # On the scale of 0 to 255 every image is of the brightest class, as nine in ten of these labels are.
    pixels = np.random.default_rng(0).integers(0, 256, (100, 1, 1, 3)) + np.zeros((8, 8, 1), int)
    data = tiny.write_folder(Path("skewed"), pixels.astype(np.uint8), np.minimum(np.arange(100) // 3, 3), "abcd")
    bundle = ovdeploy.export(RedLevel(), input_shape=SHAPE, data=data)
    assert "std" in bundle.manifest.guessed


class Brighter(nn.Module):
    def forward(self, pixels):
        level = pixels[:, :1] - 0.6
        return torch.cat([-level, level], 1)


def test_masks_tell_a_segmenters_normalisation():
    rng = np.random.default_rng(0)
    for folder in ("images", "masks"):
        Path("data", folder).mkdir(parents=True)
    for number in range(40):
        pixels = rng.integers(0, 256, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).save(f"data/images/{number}.png")
        Image.fromarray((pixels[..., 0] > 153).astype(np.uint8)).save(f"data/masks/{number}.png")
    with pytest.raises(ovdeploy.InputError, match=r"miou is .* with: --mean 0\.5 --std 0\.5"):
        ovdeploy.export(Expecting(Brighter(), (0.5,), (0.5,)), input_shape=SHAPE, data="data", task="segmentation")


class Gamma(nn.Module):
    """Squares the brightness, and answers on the scale of its input, from -1 to 1."""

    def forward(self, x):
        return ((x + 1) / 2).square() * 2 - 1


def test_target_images_tell_the_normalisation_of_input_and_output():
    rng = np.random.default_rng(0)
    for folder in ("input", "target"):
        Path("data", folder).mkdir(parents=True)
    for number in range(24):
        pixels = rng.integers(0, 256, (16, 16, 3), np.uint8)
        Image.fromarray(pixels).save(f"data/input/{number}.png")
        Image.fromarray(np.rint((pixels / 255) ** 2 * 255).astype(np.uint8)).save(f"data/target/{number}.png")
    with pytest.raises(ovdeploy.InputError, match=r"ssim is .* with: --mean 0\.5 --std 0\.5"):
        ovdeploy.export(Gamma(), input_shape="1,3,16,16", data="data", output_range="input")
