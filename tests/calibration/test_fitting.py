"""Fitting quantizers to the statistics: smoothing, ranges, rounding, biases and dynamic activations."""

import dataclasses

import numpy as np
import openvino as ov
import pytest
import torch
from openvino import opset13
from torch import nn

import ovdeploy
import tiny_text
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.calibration import fitting
from ovdeploy.calibration.fitting import Calibration
from ovdeploy.calibration.plan import PrecisionPlan, Scheme
from ovdeploy.calibration.planning import initial_config, normalised
from ovdeploy.calibration.quantizer import QuantizationConfig
from ovdeploy.calibration.statistics import collect
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.sources import open_data
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.kernels import float_layer_names, layer_precisions
from ovdeploy.search.precision.ranking import Step, plan_of
from ovdeploy.search.precision.repairs import REPAIRS, Diagnosis
from ovdeploy.tasks.samples import Sample
from small_models import Model


class Fitted:
    """A model that is calibrated on the first half of its inputs, and measured on the second."""

    def __init__(self, module, inputs, shape=None, **settings):
        inputs = np.asarray(inputs, np.float32)
        self.bundle, half = ovdeploy.export(module.eval(), inputs[:1], input_shape=shape), len(inputs) // 2
        self.model, self.unseen = normalised(self.bundle.read_model()), inputs[half:]
        self.config = dataclasses.replace(initial_config(self.model, frozenset(), "CPU", None), **settings)
        data = open_data(list(inputs[:half]), Encoder.of(self.bundle), {})
        self.calibration = Calibration(self.model, self.bundle.signature, data, self.config)
        self.wanted = self.run(self.model)

    def run(self, model):
        return Engine(model, self.bundle.signature, Settings()).in_order(self.unseen)[0]

    def graph(self, **changes):
        return self.calibration.fitted(dataclasses.replace(self.config, **changes))

    def error(self, model):
        return np.square(self.run(model) - self.wanted).mean() / self.wanted.var()

    def in_float(self, model):
        return float_layer_names(layer_precisions(model, Engine(model, self.bundle.signature, Settings()).compiled, {}))

    def proposals(self, offset_share=0.0):
        diagnosis = Diagnosis(self.graph(), self.config, offset_share)
        return [repair.title for propose in REPAIRS if (repair := propose(diagnosis))]


def uneven(count, *shape, axis=1):
    """Channels whose sizes span three orders of magnitude, and weights that would weigh them alike."""
    sizes = torch.logspace(-1.5, 1.5, shape[axis - 1 if axis > 0 else axis])
    return (torch.randn(count, *shape).movedim(axis, -1) * sizes + sizes).movedim(-1, axis), sizes


def reading(sizes, kernel=None, **options):
    layer = nn.Linear(len(sizes), 8, **options) if kernel is None else nn.Conv2d(len(sizes), 8, kernel, **options)
    layer.weight.data /= sizes.view(-1, *[1] * (layer.weight.ndim - 2))
    return layer


def producing(sizes):
    layer = nn.Conv2d(8, len(sizes), 1)
    layer.weight.data *= sizes.view(-1, 1, 1, 1)
    layer.bias.data *= sizes
    return layer


SIZES = torch.logspace(-1, 1.5, 8)
WIRINGS = {
    "padded": lambda: nn.Sequential(producing(SIZES), nn.SiLU(), reading(SIZES, 3, padding=1)),
    "no bias": lambda: nn.Sequential(producing(SIZES), nn.SiLU(), reading(SIZES, 1, bias=False)),
    "concatenated": lambda: Model(
        lambda m, x: m.last(torch.cat([nn.functional.max_pool2d(m.a(x).relu(), 3, 1, 1), m.b(x).relu()], 1)),
        a=producing(SIZES),
        b=producing(SIZES.flip(0)),
        last=reading(torch.cat([SIZES, SIZES.flip(0)]), 1),
    ),
    "residual": lambda: Model(
        lambda m, x: m.last((y := m.a(x).relu()) + m.back(m.inner(y).relu())),
        a=producing(SIZES),
        inner=reading(SIZES, 1),
        back=producing(SIZES),
        last=reading(SIZES, 1),
    ),
}


@pytest.mark.parametrize("wiring", WIRINGS)
def test_uneven_channels_are_smoothed_in_int8_and_any_group_can_go_back(wiring):
    fitted = Fitted(WIRINGS[wiring](), torch.randn(48, 8, 6, 6))
    graph = fitted.graph()
    assert fitted.error(graph.build()) < 0.003 and not fitted.in_float(graph.build())
    assert all(fitted.error(graph.build(PrecisionPlan.with_float([group.name]))) < 0.003 for group in graph.groups)
    assert fitted.error(graph.build(PrecisionPlan.with_float(group.name for group in graph.groups))) < 1e-9


def test_each_layer_gets_its_own_strength_and_a_fixed_one_is_obeyed():
    inputs, sizes = uneven(64, 12, 16, axis=-1)
    fitted = Fitted(nn.Sequential(reading(sizes), nn.Tanh(), nn.Linear(8, 8)), inputs)
    graph = fitted.graph()
    first, second = (ranges.scales.max() / ranges.scales.min() for ranges in graph.ranges.values())
    assert first > 50 and second < 5
    assert fitted.error(graph.build()) < 0.002
    # SmoothQuant's scales are activations ** strength / weights ** (1 - strength), so their logarithm is linear in it.
    low, middle, high = (np.log(list(fitted.graph(smoothing=s).ranges.values())[1].scales) for s in (0.3, 0.6, 0.9))
    assert np.ptp(high - low) > 0.1 and np.ptp(low + high - 2 * middle) < 1e-6


@pytest.mark.parametrize("gain", [0, 1e-4])
def test_channels_that_hardly_vary_are_not_clipped(gain):
    steady = nn.Conv2d(8, 8, 1)
    steady.weight.data[:6] *= gain
    steady.bias.data[:6] = torch.rand(6) + 0.5
    module = Model(lambda m, x: m.last(m.a(x) + m.b(x).relu()), a=steady, b=nn.Conv2d(8, 8, 1), last=nn.Conv2d(8, 4, 1))
    fitted = Fitted(module, torch.randn(64, 8, 6, 6))
    assert fitted.error(fitted.graph().build()) < 0.003


@pytest.mark.parametrize("pool", [lambda y: y.mean(2), lambda y: y.amax(2), lambda y: y.mean(2).tanh()])
def test_a_pooled_sequence_keeps_its_values(pool):
    first = nn.Conv1d(8, 8, 1)
    first.weight.data *= torch.logspace(-0.5, 0.5, 8).view(-1, 1, 1)
    module = Model(lambda m, x: m.last(pool(m.first(x))), first=first, last=nn.Linear(8, 4))
    fitted = Fitted(module, torch.randn(96, 8, 6) + torch.randn(96, 8, 1))
    assert fitted.error(fitted.graph().build()) < 0.01


def test_an_activation_that_is_always_zero_gets_a_usable_range():
    dead = nn.Linear(8, 8)
    dead.bias.data.fill_(-100)
    module = Model(lambda m, x: m.last(m.a(x).relu()) + m.b(x), a=dead, b=nn.Linear(8, 4), last=nn.Linear(8, 4))
    fitted = Fitted(module, torch.randn(64, 6, 8))
    graph = fitted.graph()
    assert fitted.error(graph.build()) < 0.003 and min(one.steps.min() for one in graph.ranges.values()) > 1e-4


def test_a_layer_keeps_its_name_when_it_takes_in_a_batch_norm():
    rng, node = np.random.default_rng(0), (x := opset13.parameter([1, 8, 6, 6], np.float32, name="x"))
    for name in ("first", "second"):
        node = opset13.convolution(
            node, rng.normal(size=(8, 8, 1, 1)).astype("f"), [1, 1], [0, 0], [0, 0], [1, 1], name=name
        )
        node = opset13.relu(opset13.batch_norm_inference(node, *rng.uniform(0.5, 2, (4, 8)).astype("f"), 1e-5))
    ov.save_model(ov.Model([node], [x]), "unfused.xml")
    result = ovdeploy.quantize("unfused.xml", rng.normal(size=(24, 8, 6, 6)).astype("f"), drop=0.5, ignore="first")
    assert {layer.name: layer.precision for layer in result.layers} == {"first": "fp32", "second": "int8"}
    assert "ovdeploy layer" not in (result.bundle.path / "model.xml").read_text()


def test_linear_layers_that_read_one_tensor_share_a_quantizer(text_bundle):
    data, model = open_data(list(tiny_text.TEXTS[:8]), Encoder.of(text_bundle), {}), text_bundle.read_model()
    config = QuantizationConfig(transformer=True, asymmetric=True)
    groups = Calibration(model, text_bundle.signature, data, config).fitted(config).groups
    assert max(len(group.layers) for group in groups) == 3


def test_a_gate_after_an_int8_convolution_keeps_its_values_with_a_free_batch():
    squeeze = nn.Sequential(
        nn.AdaptiveAvgPool2d(1), producing(SIZES / 10), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.Hardsigmoid()
    )
    module = Model(lambda m, x: m.last(x * m.gate(x)), gate=squeeze, last=nn.Conv2d(8, 4, 1))
    fitted = Fitted(module, torch.randn(64, 8, 4, 4) + 3 * torch.randn(64, 8, 1, 1))
    graph = fitted.graph().build()
    assert fitted.error(graph) < 0.003 and not fitted.in_float(graph)


def test_a_mean_over_a_free_size_is_not_clipped_on_small_images():
    layers = nn.Conv2d(3, 8, 1, bias=False), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    images = torch.randn(32, 3, 16, 16)
    fitted = Fitted(nn.Sequential(*layers), images, "?,3,?,?")
    # One pixel's features are several times their mean over 256.
    fitted.unseen = np.float32(images[16:, :, :1, :1])
    fitted.wanted = fitted.run(fitted.model)
    assert fitted.error(fitted.graph().build()) < 0.01
    assert not Fitted(nn.Sequential(*layers), images).config.ignored


@pytest.mark.parametrize("kernel", [None, 3])
def test_gptq_rounding_cuts_the_error_where_inputs_go_together(kernel, monkeypatch):
    monkeypatch.setattr(fitting, "_NOTABLE_WEIGHT_NOISE", np.inf)
    shape = (40, 24) if kernel is None else (24, 6, 6)
    common = torch.linspace(-1, 1, 32).repeat(2).view(-1, *[1] * len(shape))
    layer = reading(torch.ones(24), kernel)
    layer.weight.data *= 0.1 + 3 * (torch.rand_like(layer.weight) < 0.05)
    fitted = Fitted(layer, common + 0.2 * torch.rand(64, *shape))
    assert "GPTQ rounding" in fitted.proposals()
    rounded = fitted.graph(gptq=True).build()
    assert fitted.error(rounded) < 0.6 * fitted.error(fitted.graph().build())
    integers = [n.data for n in rounded.get_ops() if n.get_type_name() == "Constant" and n.data.dtype == np.int8]
    assert max(np.abs(values).max() for values in integers) <= 64


def test_dynamic_activations_save_quiet_tokens_and_stay_in_int8():
    inputs = torch.randn(48, 10, 16) + 0.5
    inputs[:, 0] *= 300
    fitted = Fitted(nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)), inputs)
    graph = fitted.graph()
    name, norm = graph.dynamic_gains
    assert graph.dynamic_gains[name] > 0.2
    dynamic = graph.build(PrecisionPlan({name: Scheme.DYNAMIC_INT8, norm: Scheme.FLOAT}))
    assert fitted.error(dynamic) < 0.05 * fitted.error(graph.build(PrecisionPlan.with_float([norm])))
    assert not fitted.in_float(dynamic)
    assert fitted.error(graph.build(plan_of([Step(name), Step(name, Scheme.DYNAMIC_INT8), Step(norm)]))) < 1e-9


def test_full_bias_correction_removes_an_offset_that_comes_from_earlier_layers():
    inputs = torch.rand(96, 4, 8, 8) * 0.3
    inputs[:, :, 0, 0] = 300
    layers = nn.Conv2d(4, 8, 1), nn.Tanh(), nn.Conv2d(8, 8, 1), nn.AdaptiveAvgPool2d(1)
    fitted = Fitted(nn.Sequential(*layers), inputs)
    assert "full bias correction" in fitted.proposals(0.9) and "full bias correction" not in fitted.proposals()
    plain, corrected = (
        np.abs((fitted.run(fitted.graph(full_bias_correction=full).build()) - fitted.wanted).mean(0)).max()
        for full in (False, True)
    )
    assert corrected < 0.2 * plain


def test_spikes_call_for_tighter_ranges_and_minmax_clips_nothing():
    inputs = torch.rand(16, 3, 64, 64)
    inputs[:, :, 0, 0] = 500
    fitted = Fitted(nn.Conv2d(3, 4, 1), inputs)
    assert "tighter ranges" in fitted.proposals()
    tight, wide = (next(iter(fitted.graph(ranges=kind).ranges.values())) for kind in ("MEAN_QUANTILE", "MINMAX"))
    assert tight.steps.max() * 255 < 2 and wide.steps.min() * 255 >= 499


@pytest.mark.parametrize("operator", ["Swish", "Gelu", "MVN"])
def test_a_spelled_out_operator_gets_the_quantizers_of_the_fused_one(operator):
    def spelled(x):
        if operator == "Swish":
            return x * x.sigmoid()
        if operator == "Gelu":
            return x * 0.5 * (1 + torch.erf(x / 2**0.5))
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()

    module, inputs = (
        Model(lambda m, x: m.b(spelled(m.a(x))), a=nn.Linear(8, 8), b=nn.Linear(8, 8)),
        torch.randn(24, 5, 8),
    )
    torch.onnx.export(module, (inputs[:1],), "m.onnx", dynamo=False)
    ov.save_model(ov.Core().read_model("m.onnx"), "m.xml", compress_to_fp16=False)
    assert operator not in [node.get_type_name() for node in ov.Core().read_model("m.xml").get_ops()]
    result = ovdeploy.quantize("m.xml", inputs.numpy(), drop=0.1)
    kinds = [node.get_type_name() for node in result.bundle.read_model().get_ops()]
    assert (kinds.count(operator), kinds.count("FakeQuantize")) == (1, 3 if operator == "MVN" else 2)


@pytest.mark.parametrize("kind", ["table", "squeezed"])
def test_a_lone_linear_layer_runs_in_int8(kind):
    if kind == "table":
        module, inputs = nn.Sequential(nn.Embedding(20, 8), nn.Flatten(), nn.Linear(32, 4)), torch.randint(20, (40, 4))
    else:
        module, inputs = Model(lambda m, x: m.layer(x).squeeze(), layer=nn.Linear(8, 1)), torch.randn(40, 8)
    result = ovdeploy.quantize(ovdeploy.export(module, inputs[:2]), inputs.numpy(), drop=0.02)
    assert [layer.precision for layer in result.layers] == ["int8"]


def test_linear_layers_as_convolutions_compute_the_same(text_bundle):
    config, model = QuantizationConfig(transformer=True, asymmetric=True, half_range=True), text_bundle.read_model()
    data = open_data(list(tiny_text.TEXTS[:24]), Encoder.of(text_bundle), {})
    calibration = Calibration(model, text_bundle.signature, data, config)
    graphs = [calibration.fitted(dataclasses.replace(config, pointwise=wanted)).build() for wanted in (False, True)]
    assert [sum(n.get_type_name() == "Convolution" for n in graph.get_ops()) for graph in graphs] == [0, 6]
    engines = [Engine(graph, text_bundle.signature, Settings()) for graph in graphs]
    feed = {
        "input_ids": np.array([[2, 11, 6, 3], [2, 13, 3, 0]]),
        "attention_mask": np.array([[1, 1, 1, 1], [1, 1, 1, 0]]),
    }
    np.testing.assert_allclose(engines[1](feed)["logits"], engines[0](feed)["logits"], atol=0.05)
    # A map of one pixel takes other kernels.
    one_token = {name: array[:1, 1:2] for name, array in feed.items()}
    np.testing.assert_allclose(engines[1](one_token)["logits"], engines[0](one_token)["logits"], atol=0.05)
    # The MLP's activation runs inside its first convolution.
    activations = [node for node in graphs[1].get_ops() if node.get_type_name() == "Gelu"]
    assert [len(node.get_output_partial_shape(0)) for node in activations] == [4]
    layers = [
        layer_precisions(g, e.compiled, text_bundle.manifest.modules) for g, e in zip(graphs, engines, strict=True)
    ]
    assert set(layers[0]) == set(layers[1])


def test_padding_stays_out_of_the_statistics(text_bundle):
    model, texts = text_bundle.read_model(), ["dull", "a very dull film", "a film"]
    samples = list(open_data(texts, Encoder.of(text_bundle), {}))
    layer = next(node for node in model.get_ordered_ops() if node.get_type_name() == "MatMul")
    key = (layer.input_value(0).get_node().get_friendly_name(), 0, 2)

    def statistics(some):
        return collect(model, text_bundle.signature, Indexed(len(some), some.__getitem__), [key])[key]

    own = statistics(samples)
    assert own.counts.tolist() == [sample.inputs["input_ids"].size for sample in samples] == [3, 6, 4]
    padded = statistics(
        [
            dataclasses.replace(s, inputs={k: np.pad(v, [(0, 0), (0, 9 - v.size)]) for k, v in s.inputs.items()})
            for s in samples
        ]
    )
    for field in ("counts", "lows", "highs", "means"):
        np.testing.assert_allclose(getattr(padded, field), getattr(own, field), atol=1e-4)


def test_clips_of_different_lengths_are_calibrated_at_their_own():
    waveform = opset13.parameter([-1, -1], np.float32, name="x")
    shifted = opset13.add(waveform, np.float32(1), name="shifted")
    ov.save_model(ov.Model([shifted], [waveform]), "m.xml", compress_to_fp16=False)
    bundle, clips = ovdeploy.Bundle("m.xml"), [Sample({"x": np.ones((1, n), np.float32)}) for n in (5, 80, 5)]
    (found,) = collect(
        bundle.read_model(), bundle.signature, Indexed(3, clips.__getitem__), [("shifted", 0, None)]
    ).values()
    assert (found.counts.tolist(), found.lows.min()) == ([5, 80, 5], 2)


def test_features_on_very_different_scales_need_one_calibration():
    scales, module = torch.tensor([1e4, *[1.0] * 15]), nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    module[0].weight.data /= scales
    inputs = (torch.randn(200, 16) * scales).numpy()
    result = ovdeploy.quantize(ovdeploy.export(module, inputs[:1]), inputs, metric="agreement", drop=0.01)
    assert ([trial.title for trial in result.trials], result.float_layers) == (["plain INT8"], ())


def test_a_channel_that_marks_a_class_which_calibration_never_saw_is_not_clipped():
    rng, classes = np.random.default_rng(0), 256

    def features(wanted):
        return (rng.uniform(0, 0.3, (len(wanted), classes)) + 8 * np.eye(classes)[wanted]).astype(np.float32)

    model = torch.nn.Linear(classes, classes, bias=False)
    model.weight.data = torch.eye(classes) + 0.05 * torch.randn(classes, classes)
    bundle = ovdeploy.export(model, torch.rand(1, classes), task="classification", output="m.ov")
    seen = rng.integers(0, 4, 300)
    result = ovdeploy.quantize(bundle, (features(seen), seen), calibration_data=features(np.arange(60)), drop=0.5)
    unseen = np.arange(100, classes)
    assert (ovdeploy.Predictor(result.bundle)(features(unseen)).argmax(1) == unseen).all()
