"""Distillation into a pruned graph."""

from types import SimpleNamespace

import numpy as np
import openvino as ov
import pytest

from ovdeploy.graph.layers import find_linear_layers
from ovdeploy.graph.units import find_unit_layers, keep_units, weights_of
from ovdeploy.pruning.recovery import distilled
from ovdeploy.signature import Signature
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.divergence import Divergence
from tiny_transformers import graph_of

RANDOM = np.random.default_rng(0)
BATCHES = [{"x": RANDOM.normal(size=(24, 3, 32, 32)).astype("f4")} for _ in range(11)]


def compile_model(model):
    return ov.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def outputs_of(model):
    return [{"scores": compile_model(model)(BATCHES[0])[0].copy()}]


@pytest.fixture(scope="module")
def job():
    teacher = graph_of("timm").clone()
    teacher.output(0).get_tensor().set_names({"scores"})
    task = Task(SimpleNamespace(signature=Signature.of(teacher), probabilities=False))
    divergence = Divergence(task, outputs_of(teacher))

    def distil(pruned, steps):
        trained = [layer.product.get_friendly_name() for layer in find_linear_layers(pruned)[1:]]
        return distilled(pruned, teacher, trained, BATCHES[2:], BATCHES[1:2], steps, divergence, compile_model, bool)

    return SimpleNamespace(teacher=teacher, divergence=divergence, distil=distil)


def test_it_cuts_the_error_on_new_inputs_and_trains_only_the_named_layers_of_a_copy(job):
    pruned = job.teacher.clone()
    for layer in find_unit_layers(pruned):
        weights, bias = weights_of(layer.down)
        keep_units(layer, range(layer.count * 3 // 4), weights[: len(weights) * 3 // 4], bias)
    pruned.validate_nodes_and_infer_types()
    before = job.divergence.between(outputs_of(job.teacher), outputs_of(pruned))
    student = job.distil(pruned, 60)
    assert job.divergence.between(outputs_of(job.teacher), outputs_of(student)) < 0.95 * before
    assert job.divergence.between(outputs_of(job.teacher), outputs_of(pruned)) == before
    pairs = zip(find_linear_layers(student), find_linear_layers(pruned), strict=True)
    assert [np.array_equal(weights_of(a)[0], weights_of(b)[0]) for a, b in pairs] == [True] + [False] * 8


def test_a_graph_that_training_does_not_improve_stays_as_it_is(job):
    same = job.teacher.clone()
    assert job.distil(same, 2) is same


@pytest.mark.parametrize(
    "facts",
    [
        {},
        {"_has_unit_length": True},
        {"_competing": ["scores"]},
        {"_competing": ["scores"], "_are_probabilities": True},
    ],
)
def test_the_gradient_is_that_of_the_divergence(job, facts, monkeypatch):
    for name, value in facts.items():
        monkeypatch.setattr(job.divergence, name, value)
    if "_competing" in facts:
        monkeypatch.setattr(job.divergence, "_variances", {})
    wanted, got, direction = np.random.default_rng(1).uniform(0.1, 1, (3, 4, 9))
    ahead, behind = (
        job.divergence.between([{"scores": wanted}], [{"scores": got + h * direction}]) for h in (1e-6, -1e-6)
    )
    slope = job.divergence.gradients({"scores": wanted}, {"scores": got})["scores"]
    assert (slope * direction).sum() == pytest.approx((ahead - behind) / 2e-6, rel=1e-4)
