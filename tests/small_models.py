"""Models made of one function, and a comparison of their exports with them."""

import numpy as np
import torch
from torch import nn

import ovdeploy


class Model(nn.Module):
    """`function` takes the model, whose layers are the keywords, and then the inputs."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def exported(model, *example, **options):
    return ovdeploy.Predictor(ovdeploy.export(model, example, output="m.ov", **options))


def assert_agrees(predictor, model, *inputs):
    answer = predictor(*inputs)
    with torch.no_grad():
        wanted = model(*inputs).numpy()
    slack = 1e-4 * (wanted.dtype.kind == "f")
    assert answer.shape == wanted.shape
    np.testing.assert_allclose(answer, wanted, rtol=slack, atol=slack)
