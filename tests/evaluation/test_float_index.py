"""An embedding model from `optimize` must still query an index of the float model's vectors."""

import numpy as np
import pytest
import torch
from torch import nn

import ovdeploy
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.splits import split_data
from ovdeploy.evaluation.budget import Budget
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.tasks.samples import Sample, Similarity


def embedder(name, weights):
    layer = nn.Linear(8, 8, bias=False)
    layer.weight.data = torch.tensor(weights, dtype=torch.float32)
    return ovdeploy.export(layer.eval(), input_shape=(1, 8), task="embedding", output=name)


@pytest.mark.parametrize("labelled", [True, False])
def test_turned_vectors_keep_the_metric_and_miss_the_budget(labelled):
    random = np.random.default_rng(0)
    pairs = random.normal(size=(200, 2, 1, 8)).astype(np.float32)
    source = embedder("source.ov", np.eye(8))
    turned = embedder("turned.ov", np.linalg.qr(random.normal(size=(8, 8)))[0])
    name = source.signature.inputs[0].name

    def sample(index):
        first, second = pairs[index]
        if not labelled:
            return Sample({name: first})
        return Sample({name: first}, Similarity(float((first * second).sum())), more=({name: second},))

    def verdict(bundle, **options):
        evaluator = Evaluator(source, split_data(Indexed(200, sample)), Budget(confidence=0.5), "CPU", **options)
        return evaluator.test(Engine(bundle.read_model(), bundle.signature, Settings()), "it")[0]

    assert verdict(turned).met and verdict(source, keeps_index=True).met
    missed = verdict(turned, keeps_index=True)
    assert missed.drop == pytest.approx(0, abs=1e-3) and missed.met is False
    assert "index that was built in float" in missed.faults[0]
