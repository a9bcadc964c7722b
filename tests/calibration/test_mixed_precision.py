import contextlib
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

import ovdeploy
import tiny
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.calibration import fitting
from ovdeploy.calibration.plan import PrecisionPlan
from ovdeploy.calibration.planning import QuantizationScope
from ovdeploy.compression.results import Trial
from ovdeploy.data.sources import open_data
from ovdeploy.data.splits import split_data
from ovdeploy.evaluation.budget import Budget
from ovdeploy.evaluation.distance import Distance
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.evaluation.limits import Limits
from ovdeploy.evaluation.paired_scores import PairedScores
from ovdeploy.graph.names import module_of
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.kernels import float_layer_names, layer_precisions
from ovdeploy.search.precision import mixed_precision, ranking
from ovdeploy.search.precision.mixed_precision import MixedPrecisionSearch
from ovdeploy.search.precision.quantized_graph import QuantizedGraph
from ovdeploy.search.precision.search import PrecisionSearch
from ovdeploy.search.ptq import ir_backend


@pytest.fixture(scope="module")
def evaluator(stubborn_bundle, images):
    with contextlib.ExitStack() as scope:
        data = open_data(images, Encoder.of(stubborn_bundle), {}).stored(scope)
        yield Evaluator(stubborn_bundle, split_data(data), Budget(0.01), "CPU")


@pytest.fixture
def search(evaluator):
    return PrecisionSearch(ir_backend(evaluator, QuantizationScope(), Settings()), evaluator, Limits())


@pytest.fixture(scope="module")
def calibrated(evaluator):
    return (
        PrecisionSearch(ir_backend(evaluator, QuantizationScope(), Settings()), evaluator, Limits()).first().calibrated
    )


PLANTED = {"blocks.0.conv2", "blocks.1.conv2"}


def worst_two(calibrated, bundle, scores):
    groups = sorted(calibrated.groups, key=lambda group: scores[group.name])[-2:]
    return {module_of(layer, bundle.manifest.modules) for group in groups for layer in group.layers}


def test_the_effect_on_the_outputs_finds_the_planted_layers(calibrated, search, stubborn_bundle):
    noise = calibrated.noise()
    sensitivity = ranking.measure_sensitivity(calibrated, list(noise), dict.fromkeys(noise, 0.01), search.judge)
    assert worst_two(calibrated, stubborn_bundle, sensitivity) == PLANTED


def test_reverting_every_group_gives_back_the_float_model(calibrated, search, stubborn_bundle):
    batch = tiny.tensors(tiny.pictures(6, seed=4)[0])
    engine = search.backend.compile(
        calibrated.build(PrecisionPlan.with_float(group.name for group in calibrated.groups))
    )
    np.testing.assert_allclose(engine(batch)["output"], search.evaluator.reference(batch)["output"], atol=1e-4)


@pytest.mark.parametrize("misled", [False, True])
def test_only_the_layers_that_are_needed_end_in_float(calibrated, search, stubborn_bundle, misled):
    noise = calibrated.noise()
    if misled:
        noise = dict.fromkeys(noise, 0.01) | {calibrated.groups[0].name: 0.9}
    graph = next(MixedPrecisionSearch(QuantizedGraph(calibrated), noise, search.judge).graphs()).build()
    compiled = Engine(graph, search.evaluator.signature, Settings()).compiled
    assert (
        set() < set(float_layer_names(layer_precisions(graph, compiled, stubborn_bundle.manifest.modules))) <= PLANTED
    )


@pytest.mark.parametrize(
    ("lost", "error", "safe"), [(1, 1, True), (2, 0.5, False), (2, 0.05, True), (3, 0.05, True), (6, 0.001, False)]
)
def test_the_margin_is_waived_only_near_the_budget_and_for_a_small_output_error(search, lost, error, safe):
    def losing(count):
        return PairedScores(search.evaluator.metric, [True] * 240, [False] * count + [True] * (240 - count))

    search.judge.note_miss(Distance(1, 0), losing(8))
    assert search.judge._is_safe(Distance(error, 0), losing(lost)) == safe


def test_a_ranking_that_misses_what_matters_is_made_again(calibrated, search, stubborn_bundle, monkeypatch):
    measure, rankings = mixed_precision.measure_sensitivity, []

    def blind_at_first(*arguments):
        rankings.append(measure(*arguments))
        median = np.median(list(rankings[-1].values()))
        return {name: float(error <= median) if len(rankings) == 1 else error for name, error in rankings[-1].items()}

    monkeypatch.setattr(mixed_precision, "measure_sensitivity", blind_at_first)
    noise = dict.fromkeys(calibrated.noise(), 0.01)
    graph = next(MixedPrecisionSearch(QuantizedGraph(calibrated), noise, search.judge).graphs())
    assert len(rankings) == 2 and len(rankings[1]) < len(rankings[0]) and search.judge.run(graph).divergence < 0.01


def test_steps_that_did_nothing_are_taken_back_together(calibrated, search):
    order = [ranking.Step(group.name) for group in calibrated.groups]

    def run(graph):
        has_it = order[-2].group in graph.plan.schemes
        return Trial(graph.title, 0.1 if has_it else 1.0, 0, None, 0, accepted=has_it)

    search.judge.run = run
    mixed = MixedPrecisionSearch(QuantizedGraph(calibrated), {}, search.judge)
    mixed._costs.are_notable = bool
    assert len(order) > 5 and not mixed._accepts(order[:1])
    assert mixed._fewest(order, 1, len(order) - 1) == [order[0], order[-2]]


def test_other_settings_need_no_new_statistics(search, monkeypatch):
    first = search.first()
    monkeypatch.setattr(fitting, "collect", None)
    other = search.backend.calibrate(dataclasses.replace(search.backend.config, smoothing=0.9))
    assert other.noise() != first.calibrated.noise()


def test_loud_tokens_get_dynamic_activations_and_no_layer_goes_to_float():
    inputs = torch.randn(120, 10, 16)
    inputs[:, 0] *= 300
    source = ovdeploy.export(nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 4)), inputs[:1])
    result = ovdeploy.quantize(source, inputs.numpy(), task="other")
    assert "1 layer with dynamic activations" in result.method and result.float_layers == ()


def test_standouts_reach_down_to_the_last_gap():
    usual = {f"usual {number}": 0.002 for number in range(20)}
    assert ranking.noisiest({"a": 0.9, "b": 0.25, "c": 0.06} | usual) == ["a", "b", "c"]
    assert ranking.noisiest({"a": 0.008} | usual) == []


def test_of_two_equally_harmful_sites_the_cheaper_goes_first():
    assert ranking.by_benefit({"a": 1.0, "b": 1.0, "c": 0.1}, {"a": 5.0, "b": 1.0, "c": 1.0}) == ["b", "a", "c"]


def test_the_three_parts_of_the_data_share_no_sample(search):
    data, split = search.evaluator.data, split_data(search.evaluator.data)
    parts = [list(split.calibration), data.subset(split.search), data.subset(split.held_out)]
    names = [sample.name for part in parts for sample in part]
    assert len(set(names)) == len(names) == 240
