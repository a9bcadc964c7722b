"""What the search reads off the graph and the data, its verdicts, and the other precisions."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ovdeploy
import tiny
import tiny_text
from ovdeploy.calibration import planning, quantizer
from ovdeploy.evaluation.budget import Budget
from ovdeploy.runtime import loading
from ovdeploy.runtime.devices import saturates
from ovdeploy.runtime.kernels import layer_precisions

PIXELS, LABELS = tiny.pictures(80, seed=6)
TENSORS = tiny.tensors(PIXELS)
SENTENCES = list(zip(tiny_text.TEXTS, tiny_text.LABELS, strict=True))


def config_for(bundle, target=None):
    return planning.initial_config(bundle.read_model(), frozenset(), "CPU", target)


def test_the_graph_decides_transformer_mode_and_the_preset(bundle, text_bundle):
    swish = ovdeploy.export(nn.Sequential(nn.Conv2d(3, 4, 1), nn.SiLU(), nn.Conv2d(4, 2, 1)), TENSORS[:1], softmax=True)
    configs = [config_for(each) for each in (bundle, swish, text_bundle)]
    assert [(r.transformer, r.asymmetric) for r in configs] == [(False, False), (False, True), (True, True)]


@pytest.mark.parametrize("here", [True, False])
@pytest.mark.parametrize(("target", "protected"), [(None, True), ("AVX2", True), ("vnni", False), ("gpu", False)])
def test_overflow_protection_follows_the_target_and_not_this_cpu(bundle, monkeypatch, here, target, protected):
    monkeypatch.setattr(planning, "saturates", lambda _: here)
    assert config_for(bundle, target).half_range == protected


def test_the_saturation_probe_agrees_with_the_cpus_flags():
    flags = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    if "avx2" not in flags:
        pytest.skip("needs Linux on x86")
    assert saturates("CPU") == ("vnni" not in flags)


def test_a_text_model_is_quantized_with_no_flag(text_bundle):
    result = ovdeploy.quantize(text_bundle, SENTENCES, output="out.ov")
    assert (result.achieved, result.float_layers) == (1, ())
    assert ovdeploy.Predictor("out.ov").predict("a very dull film").label == "negative"


def test_when_the_held_out_samples_reject_a_pick_the_search_goes_on_and_the_interval_widens(
    stubborn_bundle, images, monkeypatch
):
    judge, seen = Budget.judge, []

    def unlucky_at_first(self, scores, test=0):
        seen.append(judge(self, scores, test))
        return dataclasses.replace(seen[-1], met=seen[-1].met and test > 0)

    monkeypatch.setattr(Budget, "judge", unlucky_at_first)
    result = ovdeploy.quantize(stubborn_bundle, images, confidence=0.5, output="out.ov")
    assert (result.met, result.looks) == (True, 2)
    assert len(result.float_layers) > 2 or "activation" in result.method
    assert seen[1].drop_interval[1] > seen[0].drop_interval[1]


def test_too_few_samples_leave_the_budget_unconfirmed_and_say_how_many_would_do(cli, bundle, images):
    done = cli("quantize", bundle.path, "--data", images, "--confidence", "0.95", "-o", "out.ov", "--json")
    assert (done.status, done.json["met"], len(done.json["trials"])) == (4, None, 1)
    assert done.json["drop"] <= 0.01 < done.json["drop_bound"]
    assert done.json["samples_needed"] > done.json["samples"]
    assert ovdeploy.Bundle("out.ov").manifest.precision == "int8"


def test_the_output_ends_with_what_optimize_would_try_and_leaves_out_unscored_trials(cli, stubborn_bundle, images):
    arguments = ("--data", images, "--confidence", 0.5, "-o", "out.ov")
    done = cli("quantize", stubborn_bundle, *arguments)
    (hint,) = (" ".join(part.split()) for part in done.out.split("would also try:")[1:])
    assert hint.startswith("smaller inputs (with --allow-resize)")
    assert "tokens" not in hint and "heads" not in hint
    trials = ovdeploy.Bundle("out.ov").manifest.steps[-1]["trials"]
    scored = [trial for trial in trials if trial["samples"]]
    assert done.err.count("Trial ") == len(scored)
    assert "not scored" not in done.err + Path("out.html").read_text(encoding="utf-8")
    assert len(scored) < len(trials)


def spoiled(row, value):
    tensors = TENSORS.copy()
    tensors[row, 0, 0, 0] = value
    return tensors


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (spoiled(5, np.nan), "NaN or infinity"),
        (np.zeros_like(TENSORS), "constant"),
        (TENSORS[[0] * 20] + 1, "constant"),
        (TENSORS * 255, "scale does not fit"),
        (TENSORS / 255, "scale does not fit"),
    ],
)
def test_calibration_data_that_would_ruin_the_model_is_refused(bundle, images, tensors, message):
    with pytest.raises(ovdeploy.InputError, match=message):
        ovdeploy.quantize(bundle, images, calibration_data=tensors, output="out.ov")


def test_one_wild_pixel_is_left_out_of_calibration(bundle, images):
    result = ovdeploy.quantize(bundle, images, calibration_data=spoiled(5, 1e6), output="out.ov")
    assert (result.method, result.calibration_samples, result.achieved) == ("plain INT8", 79, 1)
    assert "extreme outliers" in result.warnings[0]


class Decoding(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 5, 1)

    def forward(self, x):
        raw = self.head(self.body(x).relu()).flatten(2)
        return torch.cat(
            [(raw[:, :2].sigmoid() + raw[:, 2:4].exp()) * raw[:, 4:].sigmoid() * 640, raw[:, 4:].sigmoid()], 1
        )


def test_box_decoding_stays_in_float_unless_asked(bundle):
    source = ovdeploy.export(Decoding(), TENSORS[:1])

    def quantizers(**options):
        result = ovdeploy.quantize(source, TENSORS, drop=0.5, **options)
        assert result.float_layers == ()
        return sum(node.get_type_name() == "FakeQuantize" for node in result.bundle.read_model().get_ops())

    assert quantizers() == 2
    assert quantizers(quantize_postprocessing=True) > 2
    assert planning.postprocessing_nodes(bundle.read_model(), bundle.manifest) == set()


def test_weights_only_needs_no_data_and_says_that_nothing_was_judged(cli, bundle_copy):
    outcome = cli("quantize", bundle_copy, "--weights-only", "--json")
    assert (outcome.status, outcome.json["met"], outcome.json["drop"]) == (0, None, None)
    assert "accuracy is not measured" in outcome.err
    assert {layer.weights for layer in ovdeploy.inspect("copy.int8-weights.ov").layers} == {"int8"}
    assert "accuracy not measured" in cli("inspect", "copy.int8-weights.ov").out
    assert "quantized already" in cli("quantize", "copy.int8-weights.ov", "--weights-only").err


def test_int4_weights_are_smaller_and_held_to_the_budget(cli, bundle):
    source = ovdeploy.export(nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 8)), input_shape="1,128")
    np.save("x.npy", np.random.default_rng(0).standard_normal((30, 128), np.float32))
    arguments = ("quantize", source, "--data", "x.npy", "--metric", "agreement", "--json", "--weights-only")
    results = [cli(*arguments, kind, "--drop", "0.5").json for kind in ("int8", "int4")]
    assert [(r["met"], r["samples"], r["precision"]) for r in results] == [
        (True, 30, f"int{n}-weights") for n in (8, 4)
    ]
    assert results[1]["size_bytes"] < 0.8 * results[0]["size_bytes"]
    assert "can take INT4" in cli("quantize", bundle, "--weights-only", "int4", "-o", "out.ov").err


def test_weights_only_can_miss(bundle, model):
    with pytest.raises(ovdeploy.BudgetError):
        data = (TENSORS, tiny.run_torch(model, TENSORS))
        ovdeploy.quantize(bundle, data, weights_only=True, metric="mae", drop=1e-6, output="out.ov")


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_is_refused_where_the_cpu_lacks_it(bundle, images, precision):
    if precision.upper() in quantizer.capabilities("CPU"):
        pytest.skip(f"needs a CPU without {precision}")
    with pytest.raises(ovdeploy.InputError, match=f"has no {precision.upper()} arithmetic"):
        ovdeploy.quantize(bundle, images, precision=precision, output="out.ov")


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_is_judged_and_kept_where_the_device_has_it(bundle, images, monkeypatch, precision):
    def as_on_that_device(*arguments):
        return [dataclasses.replace(layer, precision=precision) for layer in layer_precisions(*arguments)]

    monkeypatch.setattr(loading, "layer_precisions", as_on_that_device)
    monkeypatch.setattr(quantizer, "capabilities", lambda _: ["FP16", "BF16"])
    result = ovdeploy.quantize(bundle, images, precision=precision, output="out.ov")
    assert (result.samples, result.bundle.manifest.inference_precision) == (240, precision.replace("fp", "f"))


def test_narrow_weights_are_not_mistaken_for_narrow_arithmetic(model):
    half = ovdeploy.export(model, input_shape=tiny.SHAPE, weights_dtype="fp16")
    compressed = ovdeploy.quantize(half, weights_only=True).bundle
    for source, weights in ((half, "fp16"), (compressed, "int8")):
        assert {(layer.precision, layer.weights) for layer in ovdeploy.inspect(source).layers} == {("fp32", weights)}


class TwoHeads(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.faint = model, nn.Conv2d(3, 1, 1)

    def forward(self, x):
        return {"classes": self.model(x), "value": self.faint(x * 0.001 + x.flip(1) * 0 + 50).mean((1, 2, 3))}


def test_damage_to_an_output_that_the_labels_do_not_score_counts_against_the_budget(model, images):
    result = ovdeploy.quantize(TwoHeads(model), images, input_shape=tiny.SHAPE)
    assert any("first output, 'classes'" in guess for guess in result.assumptions)
    assert "output 'value'" in result.trials[0].faults[0] and result.method != "plain INT8"


def test_copies_of_calibration_samples_do_not_judge(bundle):
    with pytest.raises(ovdeploy.InputError, match="same as calibration samples"):
        ovdeploy.quantize(bundle, (PIXELS[np.arange(400) % 6], LABELS[np.arange(400) % 6]), output="out.ov")
