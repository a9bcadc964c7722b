"""An export with a free axis is right at every size, is limited to the sizes where it is, or is refused."""

import contextlib
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ovdeploy
from ovdeploy.training.sources import open_trainable
from small_models import Model, assert_agrees, exported

STEPS = torch.rand(1, 16, 4)


def pads_each_side_if_needed(model, x):
    if x.shape[2] % 8:
        x = F.pad(x, (0, 0, 0, -x.shape[2] % 8))
    if x.shape[3] % 8:
        x = F.pad(x, (0, -x.shape[3] % 8))
    return F.avg_pool2d(model.conv(x), 8)


def test_padding_that_the_example_did_not_need_is_exported_and_is_kept_by_training():
    model, example = Model(pads_each_side_if_needed, conv=nn.Conv2d(3, 2, 1)), torch.rand(1, 3, 16, 16)
    predictor = exported(model, example, input_shape="1,3,?,?")
    for size in ((16, 24), (37, 8), (5, 45)):
        assert_agrees(predictor, model, torch.rand(2, 3, *size))
    with contextlib.ExitStack() as scope:
        Path("again").mkdir()
        again = open_trainable(model, {"example": example, "input_shape": "1,3,?,?"}, scope).export(Path("again"))
    assert_agrees(ovdeploy.Predictor(again), model, torch.rand(1, 3, 37, 45))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda _, x: x * 2 if x.shape[1] % 53 == 7 else x, "branches on a size"),
        (lambda _, x: x * 2 if x.size(1) == 1 else x, "branches on a size"),
        (lambda _, x: x * 2 if x.numel() > 30_000 else x, "branches on a size"),
        (lambda _, x: x * 2 if x[:, ::2].shape[1:] == (50, 4) else x, "branches on a size"),
        (lambda _, x: x / math.ceil(x.shape[1] / 700), "plain number"),
        (lambda _, x: sum(x[:, at : at + 600].amax(1) for at in range(0, x.size(1), 600)), "loops over a size"),
    ],
)
def test_what_tracing_freezes_is_refused_by_its_line(function, cause):
    line = function.__code__.co_firstlineno
    with pytest.raises(ovdeploy.ParityError, match=rf"{cause} in .*test_sizes.py, line {line}\).*--input-shape"):
        ovdeploy.export(Model(function), STEPS, input_shape="1,?,4", route="legacy")
    assert not list(Path().iterdir())


def test_a_branch_that_seldom_changes_the_outputs_is_caught():
    def last_bucket(model, ids):
        return model.table(ids[:, : min(ids.size(1), 54)] // 28)[:, -1]

    with pytest.raises(ovdeploy.ParityError, match="branches on a size"):
        exported(
            Model(last_bucket, table=nn.Embedding(9, 4)), torch.arange(22)[None], input_shape="1,?", route="legacy"
        )


def test_the_pieces_of_a_split_are_not_frozen():
    model = Model(lambda _, x: torch.cat([piece.flip(1) for piece in x.split(6000, dim=1)], 1))
    with pytest.raises(ovdeploy.ParityError, match=r"number of pieces in .*test_sizes.py"):
        ovdeploy.export(model, STEPS, input_shape="1,?,4", route="direct")


def test_a_branch_on_the_batch_size_fixes_the_batch():
    model = Model(lambda _, x: x + 1 if x.shape[0] <= 40 else x * 2)
    assert exported(model, STEPS, route="legacy").signature.fixed_batch == 1


def test_an_export_that_is_wrong_only_at_an_extreme_size_is_limited(cli):
    # The exporter writes this as two slices, which do not wrap around a shorter axis.
    model = Model(lambda _, x: x.roll(3, 1))
    predictor = exported(model, STEPS, input_shape="1,?,4")
    assert_agrees(predictor, model, torch.rand(1, 3, 4))
    with pytest.raises(ovdeploy.InputError, match=r"axis 1 of 'input_0' must be at least 3, not 2.*Pad or cut"):
        predictor(torch.rand(1, 2, 4))
    # An older runtime would not enforce the limit.
    assert json.loads(Path("m.ov/manifest.json").read_text(encoding="utf-8"))["format_version"] == 2
    assert "must be at least 3" in cli("inspect", "m.ov").out
    assert ovdeploy.export("m.ov", output="again.ov").signature.limits == predictor.signature.limits
    assert ovdeploy.compare(model, "m.ov").match


def test_a_branch_too_costly_to_check_limits_the_axis_of_the_pixels():
    model = Model(lambda _, x: x.mean((2, 3)) * (2 if x.shape[3] > 10_000_000 else 1))
    options = {"input_shape": "1,3,32,?", "resize": (32, 32), "embed_preprocessing": True}
    (limit,) = ovdeploy.export(model, torch.rand(1, 3, 32, 32), **options).signature.limits
    assert (limit.axis, limit.least) == (2, None)
    assert 9_000_000 < limit.most <= 10_000_000
    assert "test_sizes.py" in limit.reason


def test_a_program_keeps_the_sizes_it_was_saved_for():
    class Cut(nn.Module):
        def forward(self, x):
            return (x[:, :64] if x.shape[1] > 64 else x).sum(1)

    shapes = ({1: 4 * torch.export.Dim("quarters", max=16)},)
    torch.export.save(torch.export.export(Cut(), (STEPS,), dynamic_shapes=shapes), "cut.pt2")
    predictor = ovdeploy.Predictor(ovdeploy.export("cut.pt2"))
    assert_agrees(predictor, Cut(), torch.rand(1, 64, 4))
    for steps in (30, 68):
        with pytest.raises(ovdeploy.InputError, match=f"at most 64, in steps of 4, not {steps}"):
            predictor(torch.rand(1, steps, 4))


def test_positions_beyond_their_table_are_refused():
    model = Model(lambda m, x: x + m.positions(torch.arange(x.size(1))), positions=nn.Embedding(50, 4))
    predictor = exported(model, STEPS, input_shape="1,?,4")
    assert_agrees(predictor, model, torch.rand(1, 50, 4))
    with pytest.raises(ovdeploy.InputError, match="table has 50 positions"):
        predictor(np.zeros((1, 51, 4), np.float32))


def pyramid(levels, *, ceil):
    """Adds a map that was halved `levels` times to one that was halved once more, and gives a map for each pixel."""

    def function(model, x):
        x = model.conv(x)
        for _ in range(levels):
            x = F.max_pool2d(x, 3, 2, 1) if ceil else F.max_pool2d(x, 2)
        coarse = F.max_pool2d(x, 3, 2, 1) if ceil else F.max_pool2d(x, 2)
        return F.interpolate(x + F.interpolate(coarse, scale_factor=2.0), scale_factor=2.0**levels)

    return Model(function, conv=nn.Conv2d(3, 2, 3, padding=1))


@pytest.mark.parametrize(("levels", "ceil", "as_onnx"), [(4, True, True), (4, False, True), (5, True, False)])
def test_images_are_rounded_to_the_stride_of_a_free_size(levels, ceil, as_onnx):
    model, stride = pyramid(levels, ceil=ceil), 2 ** (levels + 1)
    source = model
    if as_onnx:
        source, free = "m.onnx", {"x": {2: "height", 3: "width"}}
        torch.onnx.export(model, torch.rand(1, 3, 64, 64), source, input_names=["x"], dynamic_axes=free, dynamo=False)
    predictor = ovdeploy.Predictor(ovdeploy.export(source, input_shape="1,3,?,?", task="segmentation", output="m.ov"))
    assert ovdeploy.Bundle("m.ov").manifest.preprocessing.stride == (stride, stride)
    assert predictor.predict(np.zeros((150, 9, 3), np.uint8)).mask.shape == (150, 9)
    assert_agrees(predictor, model, torch.rand(1, 3, stride, 3 * stride))
    with pytest.raises(ovdeploy.InputError, match=f"in steps of {stride}, not 112"):
        predictor(torch.rand(1, 3, 128, 112))
    if not as_onnx:
        assert ovdeploy.package("m.ov", output="packaged").parity.passed


def test_a_model_that_makes_images_is_padded_to_its_patches_and_not_blurred():
    model = Model(lambda _, x: F.pixel_shuffle(F.pixel_unshuffle(x, 14), 14))
    bundle = ovdeploy.export(model, input_shape="1,3,?,?", mean=0, std=1, output="m.ov")
    assert bundle.manifest.preprocessing.stride == (14, 14)
    photo = np.random.default_rng(0).integers(0, 256, (30, 45, 3), np.uint8)
    np.testing.assert_array_equal(ovdeploy.Predictor(bundle).predict(photo).values, photo)
    # The package is compared with the bundle on pictures of odd sizes.
    assert ovdeploy.package(bundle, output="packaged").parity.passed


def test_a_fixed_resize_off_the_stride_is_refused():
    with pytest.raises(ovdeploy.InputError, match=r"in steps of 8, .* gives 100\. Change --resize"):
        exported(pyramid(2, ceil=True), torch.rand(1, 3, 32, 32), input_shape="1,3,?,?", resize=(100, 96))


def test_a_largest_size_is_not_taken_for_a_stride():
    model = Model(lambda m, x: (x + m.table.weight[: x.shape[2]]).mean((2, 3)), table=nn.Embedding(60, 1))
    predictor = exported(model, torch.rand(1, 3, 28, 28), input_shape="1,3,?,?")
    assert ovdeploy.Bundle("m.ov").manifest.preprocessing.stride is None
    assert_agrees(predictor, model, torch.rand(1, 3, 31, 29))
