import dataclasses
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import ovdeploy
import tiny
from ovdeploy.compression.advice import explain_miss
from ovdeploy.evaluation.limits import Limit, StopReason


def test_plain_int8_is_judged_on_all_samples_outside_calibration(quantized, bundle):
    assert (quantized.met, quantized.metric, quantized.float_layers) == (True, "top1", ())
    assert (quantized.calibration_samples, quantized.samples) == (60, 180)
    assert quantized.drop == pytest.approx(quantized.baseline - quantized.achieved)
    assert quantized.drop_interval[0] < quantized.drop < quantized.drop_interval[1]
    assert quantized.speedup == pytest.approx(quantized.float_latency_ms / quantized.latency_ms)
    assert (quantized.bundle.path / "model.bin").stat().st_size < 0.4 * (bundle.path / "model.bin").stat().st_size


def test_every_layer_runs_in_int8_under_its_torch_name(quantized):
    names = ["stem", "blocks.0.conv1", "blocks.0.conv2", "blocks.1.conv1", "blocks.1.conv2", "head"]
    layers = ovdeploy.inspect(quantized.bundle).layers
    assert [(layer.name, layer.precision) for layer in layers] == [(name, "int8") for name in names]


def test_the_reported_figures_are_those_of_the_saved_file(bundle, images):
    calibration = tiny.pictures(30, seed=9)[0]
    pixels, labels = tiny.pictures(90, seed=3)
    # Wrong labels make the figures depend on which samples were scored.
    labels[:9] = (labels[:9] + 1) % 3
    result = ovdeploy.quantize(bundle, (pixels, labels), calibration_data=calibration, output="out.ov")
    predicted = ovdeploy.Predictor("out.ov")(tiny.tensors(pixels)).argmax(1)
    assert (result.samples, result.achieved) == (90, pytest.approx(np.mean(predicted == labels)))
    assert result.baseline == pytest.approx(0.9)


def test_samples_that_calibrated_never_judge(bundle):
    pixels, labels = tiny.pictures(60, seed=3)
    result = ovdeploy.quantize(bundle, (pixels, labels), calibration_data=pixels[:20], output="out.ov")
    assert result.samples == 40
    with pytest.raises(ovdeploy.InputError, match="0 sample"):
        ovdeploy.quantize(bundle, (pixels, labels), calibration_data=pixels, output="out.ov")


def test_an_outlier_channel_is_evened_out_at_once_so_no_sample_chose_the_result(outlier_bundle, images):
    result = ovdeploy.quantize(outlier_bundle, images, output="out.ov")
    assert [trial.title for trial in result.trials] == ["plain INT8"]
    assert (result.float_layers, result.samples) == ((), 180)
    assert ovdeploy.evaluate("out.ov", images).value >= 0.99


def test_the_verdict_on_what_a_search_chose_is_on_held_out_samples(stubborn_bundle, images):
    result = ovdeploy.quantize(stubborn_bundle, images, output="out.ov")
    assert result.trials[0].drop > 0.2
    assert set(result.float_layers) <= {"blocks.0.conv2", "blocks.1.conv2"}
    assert result.samples == 108
    assert ovdeploy.evaluate("out.ov", images).value >= 0.99


def test_a_miss_has_the_best_numbers_and_leaves_the_earlier_bundle_whole(stubborn_bundle, quantized, images):
    earlier = Path(shutil.copytree(quantized.bundle.path, "out.ov"), "manifest.json").read_bytes()
    with pytest.raises(ovdeploy.BudgetError, match=r"(?s)--max-trials 1 was reached.*Try a higher") as caught:
        ovdeploy.quantize(stubborn_bundle, images, max_trials=1, output="out.ov")
    result = pickle.loads(pickle.dumps(caught.value)).result
    assert (result.met, result.bundle, result.samples) == (False, None, 180)
    assert result.drop > 0.2
    assert Path("out.ov/manifest.json").read_bytes() == earlier
    assert [path.name for path in Path().iterdir()] == ["out.ov"]


def test_a_miss_that_may_be_chance_says_so_and_asks_for_data_before_more_trials(quantized):
    figures = {"met": False, "drop": 0.02, "drop_interval": (-0.03, 0.07), "samples_needed": 4500}
    unsure, sure = (
        explain_miss(
            dataclasses.replace(quantized, **figures, certain=certain), StopReason.reached(Limit.MAX_TRIALS, 1)
        )
        for certain in (False, True)
    )
    assert "On 180 samples the miss may be chance: the true drop may be as low as -3.00 points." in unsure
    assert "Try more --data (about 4,500 held-out samples would settle it); a higher --max-trials; a larger" in unsure
    assert "chance" not in sure and "more --data" not in sure and "--weights-only" in sure


def test_a_timeout_stops_the_search(stubborn_bundle, images):
    with pytest.raises(ovdeploy.BudgetError, match=r"--timeout 0\.001 was reached") as caught:
        ovdeploy.quantize(stubborn_bundle, images, timeout=0.001, output="out.ov")
    assert len(caught.value.result.trials) == 1


def test_an_impossible_budget_is_a_miss_and_not_a_float_model(bundle, model):
    inputs = tiny.tensors(tiny.pictures(40, seed=2)[0])
    with pytest.raises(ovdeploy.BudgetError) as caught:
        ovdeploy.quantize(bundle, (inputs, tiny.run_torch(model, inputs)), drop=0, metric="mse", output="out.ov")
    assert caught.value.result.drop > 0
    assert any(layer.precision == "int8" for layer in caught.value.result.layers)


def test_nothing_in_int8_is_no_success(bundle, images):
    with pytest.raises(ovdeploy.BudgetError, match="No layer of the model runs in INT8"):
        ovdeploy.quantize(bundle, images, ignore="*", output="out.ov")


@pytest.mark.parametrize(
    ("pattern", "in_float"),
    [
        ("blocks.0", ("blocks.0.conv1", "blocks.0.conv2")),
        ("*.conv2", ("blocks.0.conv2", "blocks.1.conv2")),
        ("MatMul", ("head",)),
    ],
)
def test_ignored_layers_stay_in_float(bundle, images, pattern, in_float):
    assert ovdeploy.quantize(bundle, images, ignore=[pattern], output="out.ov").float_layers == in_float


def test_without_labels_the_metric_is_weighted_agreement(bundle, images):
    result = ovdeploy.quantize(bundle, sorted(images.glob("*/*.png")), output="out.ov")
    assert (result.metric, result.baseline) == ("weighted-agreement", 1.0)
    with pytest.raises(ovdeploy.InputError, match="the same answer on all"):
        ovdeploy.quantize(bundle, images / "red", output="out.ov")


def test_a_module_is_exported_first_and_nothing_is_printed(model, capfd):
    pixels, labels = tiny.pictures(48, seed=2)
    loader = torch.utils.data.DataLoader(list(zip(tiny.tensors(pixels), labels, strict=True)), batch_size=7)
    result = ovdeploy.quantize(model, loader, example=torch.rand(2, *tiny.SHAPE[1:]))
    assert [path.name for path in Path().iterdir()] == ["model.int8.ov"]
    assert result.achieved == 1
    assert capfd.readouterr() == ("", "")


def test_a_fixed_batch_model_is_quantized(model, images):
    fixed = ovdeploy.export(model, input_shape=(7, *tiny.SHAPE[1:]), fixed_batch=True, weights_dtype="fp16")
    result = ovdeploy.quantize(fixed, images)
    assert (result.achieved, result.float_layers) == (1, ())
    assert result.bundle.manifest.labels == tiny.CLASSES


def test_refusals(bundle, quantized, images):
    pixels, labels = tiny.pictures(60, seed=2)
    refusals = {
        "never calibrates on noise": lambda: ovdeploy.quantize(bundle, output="out.ov"),
        "quantized already": lambda: ovdeploy.quantize(quantized.bundle, images, output="out.ov"),
        "would replace the float model": lambda: ovdeploy.quantize(bundle, images, output=bundle),
        "matches no module.*Did you mean 'stem'": lambda: ovdeploy.quantize(bundle, images, ignore="stme", output="o"),
        "guessing would score.*label order": lambda: ovdeploy.quantize(bundle, (pixels, (labels + 1) % 3), output="o"),
        "--mean is an option of export": lambda: ovdeploy.quantize(bundle, images, mean=0.5, output="out.ov"),
    }
    for message, call in refusals.items():
        with pytest.raises(ovdeploy.InputError, match=message):
            call()
    with pytest.raises(TypeError, match="max_drop"):
        ovdeploy.quantize(bundle, images, max_drop=0.01, output="out.ov")
    assert not list(Path().iterdir())


@pytest.mark.parametrize("rate", [90, 200])
def test_a_result_that_is_no_faster_says_so_first_and_what_would_help(cli, bundle, images, scripted_speeds, rate):
    scripted_speeds(lambda timed: [100 if timed.manifest.precision == "fp32" else rate] * 3)
    shown = cli("quantize", bundle, "--data", images, "--ignore", "stem", "-o", "out.ov")
    told, page = ovdeploy.Bundle("out.ov").manifest.steps[-1]["not_faster"], Path("out.html").read_text("utf-8")
    assert shown.out.startswith("No faster than the float model in FP32 (0.90×)" if rate < 100 else "Quantized")
    assert ("<h1>No faster than the float model" in page) == (rate < 100)
    assert "keep more layers in INT8" in told and told[1:] in " ".join(shown.err.split()) if rate < 100 else not told
