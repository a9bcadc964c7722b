"""Recurrent layers, whose INT8 kernel has rules of its own."""

import numpy as np
import pytest
import torch
from torch import nn

import ovdeploy
from small_models import Model


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.memory = nn.ConvTranspose1d(4, 8, 2), nn.LSTM(8, 16, batch_first=True)
        self.twice = nn.Linear(16, 16)

    def forward(self, x):
        last = self.memory(self.up(x).transpose(1, 2))[0][:, -1]
        return self.twice(self.twice(last).relu()), last


def test_recurrent_transposed_and_shared_layers_have_their_names_and_can_be_ignored():
    source = ovdeploy.export(Sequence(), input_shape="1,4,5")
    assert [layer.name for layer in ovdeploy.inspect(source).layers] == ["up", "memory", "twice", "twice"]
    inputs = np.random.default_rng(0).standard_normal((40, 4, 5), np.float32)
    assert "memory" not in ovdeploy.quantize(source, inputs, drop=0.9).float_layers
    assert ovdeploy.quantize(source, inputs, drop=0.9, ignore=["up", "memory"]).float_layers == ("up", "memory")


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.low, self.high = (nn.LSTM(width, 8, batch_first=True, bidirectional=True) for width in (4, 16))

    def forward(self, x):
        return self.high(self.low(x)[0])[0]


def test_a_bidirectional_layer_is_reported_in_the_precision_that_it_runs_in():
    source, inputs = ovdeploy.export(Stacked(), input_shape="1,5,4"), torch.randn(40, 5, 4).numpy()
    result = ovdeploy.quantize(source, inputs, drop=1, ignore="low")
    assert [(layer.name, layer.precision) for layer in result.layers] == [("low", "fp32"), ("high", "int8")]


@pytest.mark.parametrize("state", [0, 1], ids=["hidden", "cell"])
def test_a_packed_lstm_runs_in_int8(state):
    def last_state(model, x, lengths):
        return model.memory(nn.utils.rnn.pack_padded_sequence(x, lengths, True, False))[1][state].sum(0)

    source = ovdeploy.export(
        Model(last_state, memory=nn.LSTM(8, 16, bidirectional=True)), (torch.randn(1, 5, 8), torch.tensor([5]))
    )
    np.savez("data.npz", input_0=torch.randn(40, 5, 8), input_1=torch.randint(1, 6, (40,)))
    result = ovdeploy.quantize(source, "data.npz", drop=1e3, task="other")
    assert [layer.precision for layer in result.layers] == ["int8", "int8"]
    assert result.drop < (0.3 if state else 0.03)


class Remembering(nn.Module):
    def __init__(self, input_scale, **options):
        super().__init__()
        self.memory = nn.LSTM(8, 16, batch_first=True, **options)
        self.memory.weight_ih_l0.data /= input_scale

    def forward(self, x):
        return self.memory(x)[0]


@pytest.mark.parametrize(
    ("scale", "signed", "fixed_batch", "options"),
    [(0.3, True, False, {}), (1, False, True, {}), (1, True, False, {"bidirectional": True, "num_layers": 2})],
)
def test_an_lstm_stays_close_in_int8(scale, signed, fixed_batch, options):
    torch.manual_seed(0)
    inputs = (torch.randn(40, 10, 8) if signed else torch.rand(40, 10, 8)).numpy() * scale
    source = ovdeploy.export(Remembering(scale, **options), inputs[:1], fixed_batch=fixed_batch)
    result = ovdeploy.quantize(source, inputs, metric="agreement", drop=1e3)
    assert (result.method, result.float_layers) == ("plain INT8", ())
    assert result.drop < 0.03
    with ovdeploy.Predictor(source) as exact, ovdeploy.Predictor(result.bundle) as near:
        np.testing.assert_allclose(near(inputs[:1]), exact(inputs[:1]), atol=0.04)


def test_an_lstm_that_starts_from_stored_states_stays_close_in_int8():
    states = torch.rand(1, 1, 16) - 0.5, 3 * torch.randn(1, 1, 16)
    model = Model(lambda model, x: model.memory(x, states)[0], memory=nn.LSTM(8, 16, batch_first=True))
    inputs = torch.rand(40, 10, 8).numpy()
    source = ovdeploy.export(model, inputs[:1], fixed_batch=True)
    result = ovdeploy.quantize(source, inputs, metric="agreement", drop=1e3)
    assert [layer.precision for layer in result.layers] == ["int8"]
    with ovdeploy.Predictor(source) as exact, ovdeploy.Predictor(result.bundle) as near:
        np.testing.assert_allclose(near(inputs[:1]), exact(inputs[:1]), atol=0.04)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("options", [{}, {"weights_only": True}, {"target_device": "vnni"}], ids=str)
def test_both_directions_stay_close_once_the_weights_are_stored_as_integers(kind, options):
    torch.manual_seed(0)
    model, inputs = Remembering(1), torch.randn(40, 10, 8).numpy()
    model.memory = kind(8, 16, batch_first=True, bidirectional=True)
    model.memory.weight_ih_l0_reverse.data *= 3
    model = nn.Sequential(nn.Linear(8, 8), model)
    result = ovdeploy.quantize(ovdeploy.export(model, inputs[:1]), inputs, drop=1e3, **options)
    assert result.drop < 0.01
