import numpy as np
import pytest
import torch
from torch import nn

import ovdeploy
from ovdeploy.errors import ExportError
from ovdeploy.exporting.routes import StageFailure
from ovdeploy.exporting.tracing import Tracer
from ovdeploy.training.trainable import TrainableModel

ROWS = np.random.default_rng(0).standard_normal((120, 4), np.float32)
OPTIONS = {"train_data": ROWS[60:], "example": ROWS[:1], "precision": "fp32", "drop": 1, "output": "out.ov"}


class Clipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        if (x == 7777).any():
            x = x.clamp(max=1)
        return self.head(x)


def test_a_trained_model_keeps_its_branch_on_a_value():
    model, rare = Clipping().eval(), np.array([[7777, 0.5, 0.25, 0]], np.float32)
    ovdeploy.finetune(model, ROWS[:60], **OPTIONS)
    np.testing.assert_allclose(ovdeploy.Predictor("out.ov")(rare), model(torch.tensor(rare)).detach(), atol=1e-4)


def test_a_branch_is_not_traced_where_the_trained_model_cannot_be_scripted(monkeypatch):
    export, by_route = TrainableModel.export, Tracer.by_route

    def without_scripts(tracer, route, *arguments):
        if route == "script":
            raise StageFailure("torch to IR", RuntimeError("planted"))
        return by_route(tracer, route, *arguments)

    def failing_export(trainable, folder):
        monkeypatch.setattr(Tracer, "by_route", without_scripts)
        return export(trainable, folder)

    monkeypatch.setattr(TrainableModel, "export", failing_export)
    with pytest.raises(ExportError, match="No route could convert the compressed model"):
        ovdeploy.finetune(Clipping().eval(), ROWS[:60], **OPTIONS)
