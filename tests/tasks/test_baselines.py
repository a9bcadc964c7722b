"""A float model that does no better than guessing is refused, with the likely cause."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import ovdeploy
import planted

RNG = np.random.default_rng(0)


def one_hot_model(classes, count=600, **options):
    labels = np.arange(count) % classes
    inputs = (5 * np.eye(classes)[labels] + RNG.normal(size=(count, classes))).astype("f")
    return planted.exported(planted.linear(np.eye(classes)), inputs, **options), inputs, labels


@pytest.mark.parametrize("metric", [None, "f1", "top5"])
def test_numbers_sorted_as_text_are_recognised_and_the_remedy_works(metric):
    bundle, inputs, indices = one_hot_model(12)
    names = sorted(map(str, range(12)))
    with pytest.raises(ovdeploy.InputError, match=r"sorted as text \(0, 1, 10, 11 and 8 more\).*ImageFolder.*--labels"):
        ovdeploy.quantize(bundle, (inputs, np.array(names, int)[indices]), metric=metric, output="q.ov")
    np.savez("data.npz", x=inputs, y=np.array(names)[indices])
    assert ovdeploy.evaluate(one_hot_model(12, labels=names)[0], "data.npz").value > 0.95


def test_two_swapped_classes_are_named():
    bundle, inputs, labels = one_hot_model(5, labels=list("abcde"))
    swapped = np.array([0, 3, 2, 1, 4])[labels]
    with pytest.raises(ovdeploy.InputError, match=r"under another label order: it answers '[bd]' for '[bd]'"):
        ovdeploy.quantize(bundle, (inputs, swapped), output="q.ov")
    with pytest.raises(ovdeploy.InputError, match="another label order"):
        ovdeploy.evaluate(bundle, (inputs, swapped))


def test_always_giving_the_commonest_class_is_guessing():
    inputs = RNG.normal(size=(800, 4)).astype("f")
    bundle = planted.exported(planted.linear(np.eye(4)[:2], [9.0, 0]), inputs)
    with pytest.raises(ovdeploy.InputError, match=r"scores 9\d\.\d% top1.*guessing would score 9.*channel order"):
        ovdeploy.quantize(bundle, (inputs, (np.arange(800) % 20 == 0).astype(int)), output="q.ov")


def test_a_weak_model_is_not_taken_for_a_guess():
    bundle, inputs, labels = one_hot_model(10)
    noisy = np.where(RNG.random(600) < 0.25, labels, RNG.integers(10, size=600))
    assert ovdeploy.evaluate(bundle, (inputs, noisy)).warnings == ()


@pytest.mark.parametrize(
    ("task", "told"), [("regression", "other units or another order"), ("multi-label", "mean AUC of 0.")]
)
def test_other_tasks_have_their_own_chance(task, told):
    inputs = RNG.normal(size=(400, 4)).astype("f")
    bundle = planted.exported(planted.linear(np.eye(4)), inputs, task=task)
    targets = inputs > 0 if task == "multi-label" else inputs
    assert ovdeploy.evaluate(bundle, {"x": inputs, "y": targets}).warnings == ()
    with pytest.raises(ovdeploy.InputError, match=told):
        ovdeploy.quantize(bundle, {"x": inputs, "y": np.roll(targets, 1, 0)}, output="q.ov")


def test_a_screening_model_with_many_false_alarms_is_no_guess():
    inputs, labels = np.random.default_rng(0).normal(size=(6000, 2)).astype("f"), (np.arange(6000) % 200 == 0) * 1
    inputs[:, 1] += 2.4 * labels
    bundle = planted.exported(planted.linear(np.diag([0, 1]), [1.2, 0]), inputs)
    result = ovdeploy.evaluate(bundle, (inputs, labels), metric="balanced-accuracy")
    assert result.value == pytest.approx(0.885, abs=0.08) and result.warnings == ()
    assert "guessing" in ovdeploy.evaluate(bundle, (inputs, np.roll(labels, 1))).warnings[0]


@pytest.mark.parametrize("task", ["regression", "multi-label"])
def test_two_swapped_columns_are_named_and_a_hard_one_is_not(task):
    inputs = np.random.default_rng(0).normal(size=(400, 6)).astype("f")
    bundle = planted.exported(planted.linear(np.eye(6)), inputs, task=task, labels=list("abcdef"))
    targets = inputs > 0 if task == "multi-label" else inputs.copy()
    with pytest.raises(ovdeploy.InputError, match=r"output 'b' fits the labels of 'd'.*'d' fits the labels of 'b'"):
        ovdeploy.quantize(bundle, {"x": inputs, "y": targets[:, [0, 3, 2, 1, 4, 5]]}, output="q.ov")
    targets[:, :2] = targets[::-1, :2]
    assert ovdeploy.evaluate(bundle, {"x": inputs, "y": targets}).warnings == ()


def test_plain_numbers_that_a_constant_would_match_as_well_get_a_warning():
    inputs = RNG.normal(size=(100, 4)).astype("f")
    bundle = planted.exported(planted.linear(np.eye(4)), inputs, task="other")
    assert ovdeploy.evaluate(bundle, {"x": inputs, "y": 1.5 * inputs}).warnings == ()
    (warning,) = ovdeploy.evaluate(bundle, {"x": inputs, "y": np.roll(inputs, 1, 1)}).warnings
    assert "guessing the targets' mean" in warning


def squares(save, count=24):
    """Bright squares on dark noise, and their masks as `save` writes them."""
    images, masks = RNG.integers(0, 90, (count, 16, 16, 3), "u1"), np.zeros((count, 16, 16), bool)
    for folder in ("images", "masks"):
        Path("data", folder).mkdir(parents=True)
    for number, (top, left) in enumerate(RNG.integers(0, 10, (count, 2))):
        # Most have no square at all, as in a set of defects.
        masks[number, top : top + 6, left : left + 6] = number % 3 == 0
        images[number, masks[number]] = 250
        Image.fromarray(images[number]).save(f"data/images/{number}.png")
        Image.fromarray(save(masks[number])).save(f"data/masks/{number}.png")
    return images, masks


def brightness(bias):
    layer = nn.Conv2d(3, 1, 1)
    layer.weight.data[:], layer.bias.data[:] = 1, bias
    return ovdeploy.export(layer, torch.rand(1, 3, 16, 16), mean=0, std=1, channel_order="RGB", output=f"{bias}.ov")


@pytest.mark.parametrize(
    "save",
    [
        lambda mask: mask.astype("u1") * 255,
        lambda mask: np.stack([mask.astype("u1") * 255] * 3, -1),
        lambda mask: np.where(mask, 255 - RNG.integers(0, 2, mask.shape) * 9, RNG.integers(0, 9, mask.shape)).astype(
            "u1"
        ),
        lambda mask: mask,
    ],
)
def test_black_and_white_masks_keep_their_foreground(save):
    images, masks = squares(save)
    for data in ("data", (images, masks.astype("u1") * 255)):
        assert ovdeploy.evaluate(brightness(-2), data).value == 1
    blind = ovdeploy.evaluate(brightness(-100), (images, masks.astype("u1")), task="segmentation")
    assert blind.value == pytest.approx((1 - masks.mean()) / 2) and "guessing" in blind.warnings[0]
    with pytest.raises(ovdeploy.InputError, match="guessing"):
        ovdeploy.quantize(brightness(-100), images_twice(images, masks), output="q.ov")


def images_twice(images, masks):
    return np.r_[images, images[:, ::-1]], np.r_[masks, masks[:, ::-1]].astype("u1")


def test_255_is_still_ignored_beside_class_indices():
    def with_void(mask):
        classes = mask.astype("u1")
        classes[0] = 255
        return classes

    squares(with_void)
    result = ovdeploy.evaluate(brightness(-2), "data")
    assert (result.value, [told for told in result.assumptions if "255" in told]) == (1, [])
