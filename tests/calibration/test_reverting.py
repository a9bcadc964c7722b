import contextlib

import numpy as np
import pytest
import torch
from torch import nn

import ovdeploy
import tiny
from ovdeploy.bundle.graph import module_of
from ovdeploy.calibration import ranking
from ovdeploy.calibration.noise import measure_noise
from ovdeploy.calibration.quantizer import Recipe, calibrate
from ovdeploy.calibration.reverting import Reverter
from ovdeploy.calibration.sites import Calibrated
from ovdeploy.calibration.trials import Candidate, Limits, Trials
from ovdeploy.calibration.weight_noise import site_scores
from ovdeploy.data.sources import open_data
from ovdeploy.data.splits import split_data
from ovdeploy.evaluation.budget import Budget
from ovdeploy.evaluation.choosing import resolve_metric
from ovdeploy.evaluation.referee import Referee
from ovdeploy.modalities.base import Encoder
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.kernels import float_layer_names, layer_precisions
from ovdeploy.runtime.settings import Settings


@pytest.fixture
def trials(outlier_bundle, images):
    with contextlib.ExitStack() as scope:
        data = open_data(images, Encoder.of(outlier_bundle), {}).stored(scope)
        engine = Engine(outlier_bundle.read_model(), outlier_bundle.signature, Settings())
        referee = Referee(engine, data, resolve_metric(None, outlier_bundle.manifest, [data[0]]))
        yield Trials(referee, split_data(data), Budget(0.01), Limits(), Settings())


@pytest.fixture
def calibrated(outlier_bundle, trials):
    graph = outlier_bundle.read_model()
    return Calibrated(graph, calibrate(graph, trials.signature, trials.split.calibration, Recipe()))


def modules(calibrated, bundle, site_name):
    site = next(site for site in calibrated.sites if site.name == site_name)
    return [module_of(layer, bundle.manifest.modules) for layer in site.layers]


def test_local_noise_and_output_damage_both_find_the_planted_layer(calibrated, trials, outlier_bundle):
    noise = {name: n.score for name, n in measure_noise(calibrated, trials.signature, trials.probe_feeds).items()}
    (standout,) = ranking.standouts(noise)
    assert modules(calibrated, outlier_bundle, standout) == ["blocks.1.conv2"]
    damage = ranking.measure_damage(calibrated, calibrated.sites, dict.fromkeys(noise, 0.01), trials)
    assert max(damage, key=damage.get) == standout


def test_weights_that_round_to_zero_stand_out_where_the_activations_show_nothing(stubborn_bundle, trials):
    graph = stubborn_bundle.read_model()
    calibrated = Calibrated(graph, calibrate(graph, trials.signature, trials.split.calibration, Recipe()))
    noise = measure_noise(calibrated, trials.signature, trials.probe_feeds)
    scores = site_scores(calibrated, noise)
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
        calibrated = Calibrated(graph, calibrate(graph, bundle.signature, data, Recipe()))
        noise = measure_noise(calibrated, bundle.signature, [sample.inputs for sample in data])
        return max(site_scores(calibrated, noise).values())

    assert score(inputs) < 0.01
    inputs[:, ::2] = 0
    assert score(inputs) == pytest.approx(1, abs=0.01)


def test_reverting_every_site_gives_back_the_float_model(calibrated, trials, model):
    batch = tiny.tensors(tiny.pictures(6, seed=4)[0])
    engine = trials.compile(calibrated, [site.name for site in calibrated.sites])
    np.testing.assert_allclose(engine(batch)["output"], tiny.run_torch(model, batch), atol=1e-4)


@pytest.mark.parametrize("misled", [False, True])
def test_only_the_layer_that_is_needed_ends_in_float(calibrated, trials, outlier_bundle, misled):
    noise = {name: n.score for name, n in measure_noise(calibrated, trials.signature, trials.probe_feeds).items()}
    if misled:
        noise = dict.fromkeys(noise, 0.01) | {calibrated.sites[0].name: 0.9}
    pick = next(Reverter(Candidate("plain", calibrated), noise, trials).picks())
    graph = pick.build()
    compiled = Engine(graph, trials.signature, Settings()).compiled
    assert float_layer_names(layer_precisions(graph, compiled, outlier_bundle.manifest.modules)) == ("blocks.1.conv2",)


def test_standouts_reach_down_to_the_last_gap():
    usual = {f"usual {number}": 0.002 for number in range(20)}
    assert ranking.standouts({"a": 0.33, "b": 0.09, "c": 0.016} | usual) == ["a", "b", "c"]
    assert ranking.standouts({"a": 0.008} | usual) == []


def test_of_two_equally_harmful_sites_the_cheaper_goes_first():
    assert ranking.by_benefit({"a": 1.0, "b": 1.0, "c": 0.1}, {"a": 5.0, "b": 1.0, "c": 1.0}) == ["b", "a", "c"]


def test_the_three_parts_of_the_data_share_no_sample(trials):
    data, split = trials.referee.data, trials.split
    parts = [list(split.calibration), data.subset(split.search), data.subset(split.held_out)]
    names = [sample.name for part in parts for sample in part]
    assert len(set(names)) == len(names) == 240
