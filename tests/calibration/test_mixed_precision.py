import contextlib

import numpy as np
import pytest
import torch
from torch import nn

import ovdeploy
import tiny
from ovdeploy.bundle.graph import module_of
from ovdeploy.calibration import mixed_precision
from ovdeploy.calibration.groups import CalibratedGraph, QuantizedGraph
from ovdeploy.calibration.mixed_precision import MixedPrecisionSearch
from ovdeploy.calibration.noise import group_scores, measure_noise
from ovdeploy.calibration.planning import QuantizationScope
from ovdeploy.calibration.quantizer import QuantizationConfig, calibrate
from ovdeploy.calibration.search import Search
from ovdeploy.data.sources import open_data
from ovdeploy.data.splits import split_data
from ovdeploy.evaluation.budget import Budget, Limits
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.modalities.base import Encoder
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.kernels import float_layer_names, layer_precisions


@pytest.fixture
def search(outlier_bundle, images):
    with contextlib.ExitStack() as scope:
        data = open_data(images, Encoder.of(outlier_bundle), {}).stored(scope)
        evaluator = Evaluator(outlier_bundle, split_data(data), Budget(0.01), "CPU")
        yield Search(evaluator, QuantizationScope(), Limits(), Settings())


@pytest.fixture
def calibrated(outlier_bundle, search):
    graph = outlier_bundle.read_model()
    return CalibratedGraph(
        graph, calibrate(graph, search.evaluator.signature, search.evaluator.calibration, QuantizationConfig())
    )


def modules(calibrated, bundle, group_name):
    group = next(group for group in calibrated.groups if group.name == group_name)
    return [module_of(layer, bundle.manifest.modules) for layer in group.layers]


def test_local_noise_and_output_damage_both_find_the_planted_layer(calibrated, search, outlier_bundle):
    noise = {
        name: n.score
        for name, n in measure_noise(calibrated, search.evaluator.signature, search.evaluator.feeds).items()
    }
    (worst,) = mixed_precision.noisiest(noise)
    assert modules(calibrated, outlier_bundle, worst) == ["blocks.1.conv2"]
    sensitivity = mixed_precision.measure_sensitivity(calibrated, calibrated.groups, dict.fromkeys(noise, 0.01), search)
    assert max(sensitivity, key=sensitivity.get) == worst


def test_weights_that_round_to_zero_stand_out_where_the_activations_show_nothing(stubborn_bundle, search):
    graph = stubborn_bundle.read_model()
    calibrated = CalibratedGraph(
        graph, calibrate(graph, search.evaluator.signature, search.evaluator.calibration, QuantizationConfig())
    )
    noise = measure_noise(calibrated, search.evaluator.signature, search.evaluator.feeds)
    scores = group_scores(calibrated, noise)
    harmed = [modules(calibrated, stubborn_bundle, name) for name in scores if scores[name] > 10 * noise[name].score]
    assert harmed == [["blocks.0.conv2"], ["blocks.1.conv2"]]
    assert sorted(scores.values())[-2] > 0.5


@pytest.mark.parametrize("kind", ["linear", "plain", "grouped"])
def test_a_weight_counts_by_the_energy_of_the_channel_that_it_reads(kind):
    layer = nn.Linear(4, 6) if kind == "linear" else nn.Conv2d(4, 6, 1, groups=1 + (kind == "grouped"))
    with torch.no_grad():
        layer.weight.fill_(0.001)[:, 0] = 1
    inputs = np.random.default_rng(0).random((16, 4) if kind == "linear" else (16, 4, 3, 3), np.float32)
    bundle = ovdeploy.export(layer, input_shape=(1, *inputs.shape[1:]), output="layer.ov")

    def score(samples):
        data, graph = open_data(list(samples), Encoder.of(bundle), {}), bundle.read_model()
        calibrated = CalibratedGraph(graph, calibrate(graph, bundle.signature, data, QuantizationConfig()))
        noise = measure_noise(calibrated, bundle.signature, [sample.inputs for sample in data])
        return max(group_scores(calibrated, noise).values())

    assert score(inputs) < 0.01
    inputs[:, ::2] = 0
    assert score(inputs) == pytest.approx(1, abs=0.01)


def test_reverting_every_site_gives_back_the_float_model(calibrated, search, model):
    batch = tiny.tensors(tiny.pictures(6, seed=4)[0])
    engine = search.compile(calibrated.build([group.name for group in calibrated.groups]))
    np.testing.assert_allclose(engine(batch)["output"], tiny.run_torch(model, batch), atol=1e-4)


@pytest.mark.parametrize("misled", [False, True])
def test_only_the_layer_that_is_needed_ends_in_float(calibrated, search, outlier_bundle, misled):
    noise = {
        name: n.score
        for name, n in measure_noise(calibrated, search.evaluator.signature, search.evaluator.feeds).items()
    }
    if misled:
        noise = dict.fromkeys(noise, 0.01) | {calibrated.groups[0].name: 0.9}
    pick = next(MixedPrecisionSearch(QuantizedGraph("plain", calibrated), noise, search).graphs())
    graph = pick.build()
    compiled = Engine(graph, search.evaluator.signature, Settings()).compiled
    assert float_layer_names(layer_precisions(graph, compiled, outlier_bundle.manifest.modules)) == ("blocks.1.conv2",)


def test_standouts_reach_down_to_the_last_gap():
    usual = {f"usual {number}": 0.002 for number in range(20)}
    assert mixed_precision.noisiest({"a": 0.33, "b": 0.09, "c": 0.016} | usual) == ["a", "b", "c"]
    assert mixed_precision.noisiest({"a": 0.008} | usual) == []


def test_of_two_equally_harmful_sites_the_cheaper_goes_first():
    assert mixed_precision.by_benefit({"a": 1.0, "b": 1.0, "c": 0.1}, {"a": 5.0, "b": 1.0, "c": 1.0}) == ["b", "a", "c"]


def test_the_three_parts_of_the_data_share_no_sample(search):
    data, split = search.evaluator.data, split_data(search.evaluator.data)
    parts = [list(split.calibration), data.subset(split.search), data.subset(split.held_out)]
    names = [sample.name for part in parts for sample in part]
    assert len(set(names)) == len(names) == 240
