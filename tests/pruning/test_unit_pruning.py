"""The mathematics of removing heads and neurons: the sums, the order, the plan and the fit."""

import itertools
from types import SimpleNamespace

import numpy as np
import openvino as ov
import pytest
import torch

import tiny_transformers
from ovdeploy.graph.units import find_unit_layers
from ovdeploy.pruning.moments import Moments
from ovdeploy.pruning.refitting import refit, without_units
from ovdeploy.pruning.unit_order import UnitOrder, order_units
from ovdeploy.pruning.unit_plan import LayerCost, unit_plans
from ovdeploy.pruning.unit_survey import RankedLayer, survey
from ovdeploy.signature import Signature
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.divergence import Divergence


def compile_model(model):
    return ov.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def test_moments_are_the_weighted_ones_however_large_the_mean():
    random = np.random.default_rng(0)
    rows = (random.normal(size=(1500, 450)) + 1000).astype(np.float32)
    weights = random.uniform(0.1, 2, 1500).astype(np.float32)
    moments = Moments(400, 50)
    for part in np.array_split(np.arange(1500), 7):
        moments.add(*map(torch.from_numpy, (weights[part], rows[part, :400], rows[part, 400:])))
    wanted = np.cov(rows.T.astype(np.float64), aweights=weights, bias=True)[:400]
    np.testing.assert_allclose(torch.cat(moments.covariances(), 1), wanted, atol=1e-4)
    np.testing.assert_allclose(torch.cat(moments.means()), np.average(rows, 0, weights), atol=2e-3)


@pytest.mark.parametrize("width", [1, 3])
def test_each_error_is_that_of_a_least_squares_fit_to_the_units_that_are_left(width):
    random = np.random.default_rng(0)
    inputs = random.normal(size=(400, 8 * width))
    # The last unit all but repeats the first, so one of the two can go for next to nothing.
    inputs[:, -width:] = inputs[:, :width] + 0.05 * random.normal(size=(400, width))
    weights = random.normal(size=(8 * width, 5)) + 1
    covariance = torch.tensor(inputs.T @ inputs / 400, dtype=torch.float32)
    order = order_units(covariance, torch.tensor(weights, dtype=torch.float32), width, torch.ones(8))
    assert order.units[0] in (0, 7) and sorted(order.units) == list(range(8))
    for count in range(1, 8):
        kept = inputs[:, np.isin(np.arange(8), order.kept(count)).repeat(width)]
        squares = np.linalg.lstsq(kept, inputs @ weights)[1].sum() / 400
        assert order.errors[8 - count] == pytest.approx(squares, rel=0.01, abs=1e-3)


def test_no_other_plan_saves_as_much_for_less_error():
    random = np.random.default_rng(0)
    layers = [SimpleNamespace(kind="heads", count=4)] * 3
    orders = [UnitOrder(np.arange(4), np.r_[0, np.sort(random.exponential(size=4)).cumsum()]) for _ in layers]
    costs = [LayerCost(fixed=0.1, shrinking=shrinking) for shrinking in (0.1, 0.2, 0.3)]

    def totals(kept):
        saved = sum(cost.shrinking * (4 - k) / 4 + cost.fixed * (k == 0) for cost, k in zip(costs, kept, strict=True))
        return saved, sum(order.errors[4 - k] for order, k in zip(orders, kept, strict=True))

    every = [totals(kept) for kept in itertools.product(range(5), repeat=3)]
    plans = unit_plans(layers, orders, costs)
    assert (plans[0].kept, plans[-1].kept) == ((4, 4, 4), (0, 0, 0))
    for plan in plans:
        assert (plan.saved, plan.error) == pytest.approx(totals(plan.kept))
        assert plan.error <= min(error for saved, error in every if saved >= plan.saved - 1e-9) + 1e-9


def test_wide_layers_keep_widths_that_the_kernels_like():
    order = UnitOrder(np.arange(1000), np.arange(1001.0) ** 2)
    plans = unit_plans([SimpleNamespace(kind="neurons", count=1000)], [order], [LayerCost(0, 1)])
    assert [plan.kept[0] for plan in plans] == [1000, *range(960, -1, -64)]


def random_batches(name, count, seed):
    random = np.random.default_rng(seed)
    for _ in range(count):
        batch = tiny_transformers.FAMILIES[name].inputs(8, 12)
        for key, array in batch.items():
            if key != "attention_mask":
                fresh = random.integers(3, 50, array.shape) if key.endswith("ids") else random.normal(size=array.shape)
                batch[key] = fresh.astype(array.dtype)
        yield batch


@pytest.mark.parametrize("name", ["bert", "modernbert", "deberta", "dinov2", "swin", "wav2vec2"])
def test_the_ranking_and_the_fit_each_cut_the_error_on_new_inputs(name, tmp_path_factory):
    graph = tiny_transformers.graph_of(name).clone()
    graph.output(0).get_tensor().set_names({"states"})
    batches, unseen = list(random_batches(name, 16, seed=1)), list(random_batches(name, 3, seed=2))

    def outputs_of(model):
        compiled = compile_model(model)
        return [{"states": compiled(list(batch.values()))[0].copy()} for batch in unseen]

    reference = outputs_of(graph)
    task = Task(SimpleNamespace(signature=Signature.of(graph), probabilities=False))
    divergence = Divergence(task, reference)
    layers = find_unit_layers(graph)
    ranked, targets = survey(graph, layers, batches, divergence, compile_model, tmp_path_factory.mktemp("a"), bool)
    names = [layer.down.product.get_friendly_name() for layer in layers]
    # The first attention goes altogether, and half of all else.
    kept = {name: layer.count // 2 for name, layer in zip(names, layers, strict=True)} | {names[0]: 0}

    def error_of(ranked, fits):
        pruned = without_units(graph, dict(zip(names, ranked, strict=True)), kept)
        if fits:
            refit(pruned, 0, batches, targets, compile_model, tmp_path_factory.mktemp("b"), bool)
        return divergence.between(reference, outputs_of(pruned))

    backwards = [RankedLayer(UnitOrder(one.order.units[::-1], one.order.errors), one.means) for one in ranked]
    fitted = error_of(ranked, fits=True)
    assert fitted < 0.9 * error_of(ranked, fits=False)
    assert fitted < error_of(backwards, fits=True)
