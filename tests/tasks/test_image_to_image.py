"""Models that give images or depths: telling them from segmenters, their pairs, their metrics and their files."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchmetrics.functional.image import peak_signal_noise_ratio, structural_similarity_index_measure

import ovdeploy
import tiny
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.checkpoints.metadata import ModelMetadata
from ovdeploy.data.dataset import Indexed
from ovdeploy.evaluation.budget import Budget
from ovdeploy.evaluation.metric_choice import resolve_metric
from ovdeploy.evaluation.scoring import PairedScorer
from ovdeploy.exporting.describing import draft_manifest
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.signature import Signature, TensorSpec
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.image_quality import psnr, ssim
from ovdeploy.tasks.samples import Sample
from tiny import photos, upscaler, write_pairs

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
MEAN, STD = (np.array(values, "f")[:, None, None] for values in IMAGENET.values())


def signature_of(output, channels=3, size=(32, 32)):
    shape = (1, channels, *size)
    return Signature((TensorSpec("x", shape, "float32", 0, shape),), (TensorSpec("y", output, "float32", 0),))


def drafted(function, channels=3, **options):
    shape = function(np.zeros((1, channels, 32, 32), "f")).shape
    return draft_manifest(signature_of(shape, channels), ModelMetadata(), options, lambda x: {"y": function(x["x"])})


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def slope(x):
    return 1 + np.arange(32, dtype="f")[:, None] + x[:, 0]


@pytest.fixture(scope="module")
def depth_model(store):
    """The redder, the nearer, as inverse depth and without a channel axis."""
    model = nn.Sequential(nn.Conv2d(3, 1, 1), nn.Flatten(1, 2))
    model[0].weight.data[:], model[0].bias.data[:] = torch.tensor([40.0, 0, 0])[:, None, None], 5
    return ovdeploy.export(model, input_shape="1,3,32,32", output=store / "depth.ov")


@pytest.mark.parametrize(
    ("function", "options", "found"),
    [
        (lambda x: x**0.5, {}, "input"),
        (lambda x: x / 2, {}, "input"),
        (lambda x: x, IMAGENET, "input"),
        (lambda x: x * STD + MEAN, IMAGENET, (0, 1)),
        (lambda x: x * 2 - 1, {}, (-1, 1)),
        (lambda x: x[:, ::-1] * 255, {}, (0, 255)),
        (lambda x: x.transpose(0, 2, 3, 1), {}, "input"),
        (lambda x: x * 0.9, {"channels": 1}, "input"),
        (lambda x: x[:, :1].repeat(2, 2).repeat(2, 3), {}, "input"),
        (slope, {}, "depth"),
        (lambda x: slope(x)[:, None, ::2, ::2], {}, "depth"),
        (lambda x: x * 100, {"output_range": "0,100"}, (0, 100)),
        # Segmenters: logits, a softmax, a sigmoid, a lower resolution, more classes, and class names.
        (lambda x: x * 12 - 6, {}, None),
        (lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True), {}, None),
        (lambda x: sigmoid(x * 60 - 30), {"channels": 1}, None),
        (lambda x: sigmoid(x[:, :1]), {}, None),
        (lambda x: x[:, :, ::4, ::4], {}, None),
        (lambda x: x[:, :2], {}, None),
        (lambda x: x, {"labels": ["road", "car", "sky"]}, None),
    ],
)
def test_a_test_picture_tells_images_from_class_scores(function, options, found):
    manifest = drafted(function, **options)
    assert (manifest.task, manifest.output_range) == ("image-to-image" if found else "segmentation", found)


def test_a_bad_range_is_refused():
    for options, message in (
        ({"output_range": "1,0"}, "black and white"),
        ({"output_range": "dept"}, "Did you mean 'depth'"),
        ({"output_range": "0,1", "task": "segmentation"}, "is for models that give images"),
    ):
        with pytest.raises(ovdeploy.InputError, match=message):
            drafted(lambda x: x, **options)


@pytest.mark.parametrize("shape", [(3, 40, 57), (3, 200, 200)])
def test_psnr_and_ssim_are_those_of_torchmetrics(shape):
    target = photos(1, shape[1:])[0].transpose(2, 0, 1).astype("f") / 255
    image = target * 0.9 + np.random.default_rng(0).normal(0, 0.05, shape).astype("f")
    pair = torch.tensor(image)[None], torch.tensor(target)[None]
    assert psnr(image, target) == pytest.approx(peak_signal_noise_ratio(*pair, data_range=1.0).item(), abs=1e-4)
    _, by_pixel = structural_similarity_index_measure(*pair, data_range=1.0, return_full_image=True)
    assert ssim(image, target) == pytest.approx(by_pixel[..., 5:-5, 5:-5].mean().item(), abs=1e-4)
    assert (ssim(target, target), psnr(target, target)) == (1, 100)


def test_the_command_writes_images_at_the_models_scale(cli, enlarger):
    assert json.loads((enlarger.path / "manifest.json").read_text())["format_version"] == 2
    (pixels,) = photos(1, (21, 30))
    Image.fromarray(pixels).save("a.png")
    values = ovdeploy.Predictor(enlarger).predict("a.png").values
    with torch.no_grad():
        wanted = upscaler()(torch.tensor(pixels).permute(2, 0, 1)[None] / 255)[0].permute(1, 2, 0).clamp(0, 1) * 255
    assert (values.dtype, values.shape) == (np.uint8, (42, 60, 3)) and np.abs(values - wanted.numpy()).max() < 0.51
    for flags, folder in (((), "predictions"), (("-o", "big"), "big"), (("--draw", "drawn"), "drawn")):
        (row,) = cli("predict", enlarger, "a.png", *flags, "--json").json["predictions"]
        assert (Path(row["image"]), row["label"], "values" in row) == (Path(folder, "a.png"), None, False)
        np.testing.assert_array_equal(Image.open(row["image"]), values)
    assert "is one of the inputs" in cli("predict", enlarger, "big/a.png", "-o", "big").err


def test_colours_come_back_from_any_preprocessing_and_targets_follow_the_crop():
    model, pixels = nn.Conv2d(3, 3, 1, bias=False), photos(4, (16, 32))
    model.weight.data[:] = torch.eye(3)[:, :, None, None]
    bundle = ovdeploy.export(model, crop=16, channel_order="BGR", embed_preprocessing=True, **IMAGENET)
    np.testing.assert_array_equal(ovdeploy.Predictor(bundle).predict(pixels[0]).values, pixels[0, :, 8:24])
    larger = [Image.fromarray(one).resize((70, 40)) for one in pixels]
    assert ovdeploy.Predictor(bundle).predict(larger[0]).values.shape == (40, 40, 3)
    assert ovdeploy.evaluate(bundle, list(zip(pixels, pixels, strict=True)), metric="psnr").value == 100
    assert ovdeploy.evaluate(bundle, list(zip(larger, larger, strict=True)), metric="psnr").value > 50


@pytest.mark.parametrize(
    "names",
    [
        ("lr/{}.png", "hr/{}.png"),
        ("val/input/{}.png", "val/GT/{}.bmp"),
        ("DIV2K_valid_LR_bicubic/X2/{}x2.png", "DIV2K_valid_HR/{}.png"),
        ("noisy_images/noisy_{}.png", "clean_images/{}_clean.png"),
    ],
)
def test_folders_of_pairs_score_as_arrays_do(enlarger, names):
    small, large = write_pairs(Path("set"), 12, names)
    result = ovdeploy.evaluate(enlarger, "set")
    assert (result.metric, result.samples, result.warnings) == ("ssim", 12, ()) and 0.8 < result.value < 1
    np.savez("pixels.npz", x=small, y=large)
    np.savez("tensors.npz", x=small.transpose(0, 3, 1, 2) / 255, y=large.transpose(0, 3, 1, 2) / 255)
    for arrays in ("pixels.npz", "tensors.npz"):
        assert ovdeploy.evaluate(enlarger, arrays).value == pytest.approx(result.value, abs=1e-5)


def test_pairs_that_do_not_fit_are_refused(enlarger):
    small, large = write_pairs(Path("set"), 28)
    Path("set/hr/3.png").unlink()
    write_pairs(Path("unnamed"), 2, ("a/{}.png", "b/{}.png"))
    write_pairs(Path("swapped"), 2, ("hr/{}.png", "lr/{}.png"))
    for data, message in (("set", "lr/3.png"), ("unnamed", "input and target"), ("swapped", "this model's scale")):
        with pytest.raises(ovdeploy.InputError, match=message):
            ovdeploy.evaluate(enlarger, data)
    with pytest.raises(ovdeploy.InputError, match=r"one flat colour.*--output-range"):
        ovdeploy.quantize(enlarger, list(zip(small, large[::-1], strict=True)), output="q.ov")
    with pytest.raises(ovdeploy.InputError, match="psnr needs targets"):
        ovdeploy.evaluate(enlarger, "set/lr", metric="psnr")


def test_labels_correct_the_guess_either_way():
    pixels, model = photos(4), nn.Conv2d(3, 3, 1, bias=False)
    model.weight.data[:] = torch.eye(3)[:, :, None, None]
    as_image = ovdeploy.export(model, input_shape="1,3,32,32", output="a.ov")
    for name, arrays in (("images", pixels), ("masks", pixels.argmax(-1).astype("u1"))):
        Path("set", name).mkdir(parents=True)
        for number, array in enumerate(arrays):
            Image.fromarray(array).save(f"set/{name}/{number}.png")
    result = ovdeploy.evaluate(as_image, "set")
    assert (as_image.manifest.task, result.metric, result.value) == ("image-to-image", "miou", 1)
    # A plain file has no preprocessing to make a test picture with.
    tensors = pixels.transpose(0, 3, 1, 2) / 255
    result = ovdeploy.evaluate(as_image.path / "model.xml", {"x": tensors, "y": tensors})
    assert (result.metric, result.value) == ("ssim", pytest.approx(1))


def test_without_targets_the_float_model_is_the_target(enlarger):
    result = ovdeploy.quantize(enlarger, photos(24), metric="psnr", drop=25, output="q.ov")
    assert (result.metric, result.baseline, result.met) == ("psnr", 60, True) and 35 < result.achieved < 60
    assert not [warning for warning in result.warnings if "budget" in warning]


class Scripted:
    def __init__(self, signature, function):
        self.signature, self._function = signature, function

    def map(self, feeds):
        return ({"y": self._function(feed["x"])} for feed in feeds)


def compared(before, after, *, labelled=True, output_range="input", size=(32, 32), count=24):
    """The scores of two functions of slightly dim images, whose targets are the images at full brightness."""
    targets = photos(count, size).transpose(0, 3, 1, 2).astype("f") / 255
    samples = [Sample({"x": y[None] * 0.94}, y if labelled else None) for y in targets]
    signature = signature_of(before(targets[:1]).shape, size=size)
    manifest = Manifest(
        signature, "image-to-image", preprocessing=ImagePreprocessing(), task_known=True, output_range=output_range
    )
    metric, task = resolve_metric(None, manifest, samples), Task.of(manifest)
    scorer = PairedScorer(Scripted(signature, before), Indexed(count, samples.__getitem__), metric, task)
    scores = scorer.compare(Scripted(signature, after), range(count), "")
    return Budget(confidence=0.5).judge(scores), [scores.hidden_change] if scores.hidden_change else []


@pytest.mark.parametrize("labelled", [True, False])
def test_a_colour_cast_is_a_miss_though_ssim_allows_it(labelled):
    def right(x):
        return x / 0.94

    verdict, _ = compared(right, lambda x: right(x) + np.array([0, 0.05, 0], "f")[:, None, None], labelled=labelled)
    assert verdict.drop < 0.01 and not verdict.met and "the green channel" in verdict.faults[0]
    verdict, warnings = compared(right, lambda x: right(x) + 0.001, labelled=labelled)
    assert (verdict.met, verdict.faults, warnings) == (True, (), [])


def test_losing_what_the_model_gains_over_its_input_is_a_miss():
    verdict, (warning,) = compared(lambda x: x * 1.012, lambda x: x * 1.002)
    assert verdict.drop < 0.01 and "loses most of what the model gains" in warning and warning in verdict.faults


def test_damage_shows_beyond_the_range_and_at_the_edge_of_a_large_image():
    assert compared(lambda x: x * 255 + 5, lambda x: x[..., ::-1] * 255 + 5, labelled=False)[0].drop > 0.5
    edge = np.arange(700) < 690
    verdict, _ = compared(lambda x: x, lambda x: x * edge, labelled=False, size=(40, 700), count=2)
    assert verdict.drop > 0.01


def test_depths_are_fitted_to_their_targets_and_keep_their_units(cli, depth_model):
    pixels = photos(4)
    for name in ("rgb", "depth"):
        Path("set", name).mkdir(parents=True)
    for number, image in enumerate(pixels):
        millimetres = (60_000 / (image[..., 0] / 255 * 40 + 9)).astype(np.uint16)
        millimetres[:8] = 0
        Image.fromarray(image).save(f"set/rgb/{number}.png")
        Image.fromarray(millimetres).save(f"set/depth/{number}.png")
    result = ovdeploy.evaluate(depth_model, "set")
    assert (result.metric, result.value) == ("delta1", 1)
    assert ovdeploy.evaluate(depth_model, "set", metric="psnr").value > 60
    result = ovdeploy.predict(depth_model, pixels[0], output="out")
    np.testing.assert_allclose(depths := result.predictions[0].values, pixels[0, ..., 0] / 255 * 40 + 5, atol=1e-4)
    with Image.open(result.images[0]) as file:
        low, high = float(file.info["low"]), float(file.info["high"])
        np.testing.assert_allclose(low + np.asarray(file) / 65535 * (high - low), depths, atol=1e-3)
    assert ovdeploy.Predictor(depth_model).predict(photos(1, (50, 70))[0]).values.shape == (50, 70)
    _, (warning,) = compared(slope, lambda x: slope(x) * 1.2, labelled=False, output_range="depth")
    assert "depths are +20%" in warning


def test_training_follows_targets_of_several_sizes_and_its_checkpoint_keeps_the_range():
    model = upscaler()
    model[0].bias.data += 0.05
    small, large = write_pairs(Path("set"), 40)
    train = [(x[: 16 - n % 3], y[: 32 - n % 3 * 2]) for n, (x, y) in enumerate(zip(small, large, strict=True))]
    result = ovdeploy.finetune(
        *(model, list(zip(small[:16], large[:16], strict=True))),
        train_data=train[16:],
        metric="psnr",
        precision="fp32",
        distill=False,
        lr=3e-3,
        epochs=4,
        min_epochs=4,
        batch_size=4,
        input_shape="1,3,?,?",
        output_range=(0, 1),
    )
    assert result.achieved > result.baseline + 1 and result.history[1].loss < 0.1
    again = ovdeploy.export(result.checkpoint, arch=f"{tiny.__file__}:upscaler", output="again.ov").manifest
    assert (again.task, again.output_range) == ("image-to-image", (0, 1))


def test_the_depth_loss_ignores_units_and_holes():
    from ovdeploy.training.losses import _built_in

    depths = torch.rand(2, 1, 8, 8) + 1
    targets = depths * 1000
    targets[..., :2] = torch.nan
    for given in (depths[:, 0], 3 / depths + 2):
        assert _built_in("fitted-l1", False, given, targets) < 1e-4
    assert _built_in("fitted-l1", False, depths.flip(2), targets) > 0.3
