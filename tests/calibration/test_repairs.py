"""The ways to calibrate that keep every layer in INT8, and the symptoms that call for them."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

import ovdeploy
import tiny
import tiny_text
from ovdeploy.bundle.graph import module_of
from ovdeploy.calibration import search
from ovdeploy.calibration.equalising import added_nodes, equalise, find_channel_outliers, noisy_groups
from ovdeploy.calibration.groups import CalibratedGraph
from ovdeploy.calibration.noise import measure_noise
from ovdeploy.calibration.quantizer import QuantizationConfig, calibrate
from ovdeploy.calibration.repairs import REPAIRS, Diagnosis
from ovdeploy.data.sources import open_data
from ovdeploy.modalities.base import Encoder
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.kernels import layer_precisions

PIXELS, LABELS = tiny.pictures(80, seed=6)
TENSORS = tiny.tensors(PIXELS)


def diagnosed(bundle, samples, config, offset_share=0.0):
    data, graph = open_data(list(samples), Encoder.of(bundle), {}), bundle.read_model()
    calibrated = CalibratedGraph(graph, calibrate(graph, bundle.signature, data, config))
    noise = measure_noise(calibrated, bundle.signature, [sample.inputs for sample in data][:16])
    return Diagnosis(calibrated, config, noise, offset_share)


def equalised(diagnosis, noise, kinds):
    return equalise(diagnosis.calibrated.source, noisy_groups(diagnosis.calibrated, noise), kinds)


def proposals(diagnosis):
    return [repair.title for propose in REPAIRS if (repair := propose(diagnosis))]


def test_linear_layers_as_convolutions_compute_the_same(text_bundle):
    diagnosis = diagnosed(
        text_bundle, tiny_text.TEXTS[:24], QuantizationConfig(transformer=True, asymmetric=True, half_range=True)
    )
    plain = diagnosis.calibrated
    graphs = [plain.build(), CalibratedGraph(plain.source, plain.quantized, pointwise=True).build()]
    assert [sum(n.get_type_name() == "Convolution" for n in graph.get_ops()) for graph in graphs] == [0, 6]
    engines = [Engine(graph, text_bundle.signature, Settings()) for graph in graphs]
    feed = {
        "input_ids": np.array([[2, 11, 6, 3], [2, 13, 3, 0]]),
        "attention_mask": np.array([[1, 1, 1, 1], [1, 1, 1, 0]]),
    }
    np.testing.assert_allclose(engines[1](feed)["logits"], engines[0](feed)["logits"], atol=0.05)
    layers = [
        layer_precisions(g, e.compiled, text_bundle.manifest.modules) for g, e in zip(graphs, engines, strict=True)
    ]
    assert set(layers[0]) == set(layers[1])
    assert "SmoothQuant at 0.5" in proposals(diagnosis)


def test_equalising_keeps_the_float_function_and_only_touches_the_uneven_site(outlier_bundle, bundle, model):
    diagnosis = diagnosed(outlier_bundle, TENSORS, QuantizationConfig())
    graph, added = equalised(diagnosis, diagnosis.noise, {"Convolution", "MatMul"})
    assert [module_of(name, outlier_bundle.manifest.modules) for name in added] == ["blocks.1.conv2"]
    answers = Engine(graph, bundle.signature, Settings())(TENSORS)["output"]
    np.testing.assert_allclose(answers, tiny.run_torch(model, TENSORS), atol=1e-3)


def test_a_gross_imbalance_is_equalised_even_where_the_activations_noise_is_low(outlier_bundle):
    diagnosis = diagnosed(outlier_bundle, TENSORS, QuantizationConfig())
    quiet = {name: dataclasses.replace(group, noise=group.signal * 0.001) for name, group in diagnosis.noise.items()}
    assert len(equalised(diagnosis, quiet, {"Convolution"})[1]) == 1


@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU])
@pytest.mark.parametrize("is_linear", [True, False])
def test_equalising_folds_into_the_layer_before_where_the_activation_allows(activation, is_linear):
    first, second = (nn.Linear(16, 16) if is_linear else nn.Conv1d(16, 16, 3) for _ in range(2))
    with torch.no_grad():
        first.weight[3] *= 500
        second.weight[:, 3] /= 500
    module, inputs = nn.Sequential(first, activation(), second), torch.randn(24, 16, 16).numpy()
    source = ovdeploy.export(module, inputs[:1])
    diagnosis = diagnosed(source, inputs, QuantizationConfig())
    graph, _ = equalised(diagnosis, diagnosis.noise, {"Convolution", "MatMul"})
    assert len(added_nodes(graph)) == (activation is nn.SiLU)
    answers = Engine(graph, source.signature, Settings())(inputs)["output"]
    np.testing.assert_allclose(answers, tiny.run_torch(module, inputs), atol=1e-4)


def test_each_symptom_brings_its_own_repair(bundle):
    healthy = diagnosed(bundle, TENSORS, QuantizationConfig())
    assert "equalised channels" not in proposals(healthy)
    assert "full bias correction" not in proposals(healthy)
    assert "full bias correction" in proposals(dataclasses.replace(healthy, offset_share=0.9))
    some_are_loud = TENSORS * np.where(np.arange(80) % 8 == 0, 10, 1).astype(np.float32)[:, None, None, None]
    assert "wider ranges" in proposals(diagnosed(bundle, some_are_loud, QuantizationConfig()))
    linear = ovdeploy.export(nn.Conv2d(3, 4, 1), input_shape="1,3,128,128")
    spiky = np.random.default_rng(0).random((8, 3, 128, 128), np.float32)
    spiky[:, :, 0, 0] = 300
    assert "tighter ranges" in proposals(diagnosed(linear, spiky, QuantizationConfig()))


@pytest.mark.parametrize("change", [{"ranges": "MINMAX"}, {"ranges": "MEAN_QUANTILE"}, {"full_bias_correction": True}])
def test_each_repair_gives_another_sound_model(bundle, change):
    answers = [
        Engine(diagnosed(bundle, TENSORS, config).calibrated.build(), bundle.signature, Settings())(TENSORS)["output"]
        for config in (QuantizationConfig(), QuantizationConfig(**change))
    ]
    assert not np.array_equal(*answers)
    np.testing.assert_array_equal(answers[1].argmax(1), LABELS)


def test_only_a_ruinous_imbalance_is_found_before_calibrating(bundle, outlier_bundle):
    def found(source, config):
        groups = find_channel_outliers(source.read_model(), source.signature, [{"x": TENSORS[:8]}], config)
        return [layer for group in groups for layer in group.layers]

    (planted,) = found(outlier_bundle, QuantizationConfig())
    assert module_of(planted, outlier_bundle.manifest.modules) == "blocks.1.conv2"
    assert (
        found(bundle, QuantizationConfig())
        == found(outlier_bundle, QuantizationConfig(ignored=frozenset([planted])))
        == []
    )


def test_features_on_very_different_scales_need_one_calibration():
    torch.manual_seed(0)
    scales, module = torch.tensor([1e4, *[1.0] * 15]), nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    module[0].weight.data /= scales
    inputs = (torch.randn(200, 16) * scales).numpy()
    result = ovdeploy.quantize(ovdeploy.export(module, inputs[:1]), inputs, metric="agreement", drop=0.1)
    assert ([trial.title for trial in result.trials], result.float_layers) == (["INT8, equalised channels"], ())


def test_an_imbalance_that_the_first_samples_hide_is_equalised_after_the_miss(outlier_bundle, images, monkeypatch):
    monkeypatch.setattr(search, "find_channel_outliers", lambda *_: [])
    result = ovdeploy.quantize(outlier_bundle, images, output="out.ov")
    assert [trial.title for trial in result.trials] == ["plain INT8", "INT8, equalised channels"]
    assert result.trials[0].drop > 0.2
    assert (result.float_layers, result.samples) == ((), 108)
