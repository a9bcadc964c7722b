"""Lengths, masks and ids at other values than the example's, and numbers that OpenVINO's arithmetic does not hold."""

import contextlib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn, tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import ovdeploy
from small_models import Model, assert_agrees, exported

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def packed(x, lengths):
    return pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)


def from_changed_data(model, x, lengths):
    sequence = packed(x, lengths)
    return model.rnn(sequence._replace(data=sequence.data.tanh()))[1][-1]


@pytest.mark.parametrize(
    ("function", "rnn"),
    [
        (lambda m, *x: torch.cat(m.rnn(packed(*x))[1], 2).transpose(0, 1), nn.LSTM(4, 3, 2, bidirectional=True)),
        (
            lambda m, *x: pad_packed_sequence(m.rnn(packed(*x))[0], True, -9.0, x[0].size(1))[0],
            nn.GRU(4, 3, bias=False),
        ),
        (from_changed_data, nn.RNN(4, 3, nonlinearity="relu")),
    ],
)
def test_packed_sequences_are_right_at_every_length(function, rnn):
    model = Model(function, rnn=rnn)
    predictor = exported(model, torch.randn(1, 6, 4), tensor([6]), input_shape=["?,?,4", "?"])
    for lengths in ([1], [2, 7, 7, 1], [3, 5]):
        assert_agrees(predictor, model, torch.randn(len(lengths), 7, 4), tensor(lengths))
    with pytest.raises(ovdeploy.InputError, match="at least one step"):
        predictor(torch.randn(1, 6, 4), tensor([0]))


@pytest.mark.parametrize(
    ("function", "steering"),
    [
        (lambda _, x, lengths: x[:, : int(lengths.max())].sum(1), tensor([6])),
        (lambda _, x, mask: x.sum(1) if mask.all() else x[:, 0], torch.ones(1, 6, dtype=torch.int64)),
        (lambda _, x, mode: -x if mode == 40 else x, tensor(0)),
    ],
)
def test_an_integer_that_python_reads_is_not_frozen(function, steering):
    with pytest.raises(ovdeploy.ParityError, match=rf"test_numbers.py, line {function.__code__.co_firstlineno}\)"):
        ovdeploy.export(Model(function), (torch.randn(1, 6, 4), steering), route="legacy")


@pytest.mark.parametrize(
    ("function", "good", "bad", "told"),
    [
        (lambda m, ids: m.table(ids), [0, 9], [3, 10], "index 10, .* has 10 entries"),
        (lambda m, ids: m.table(ids[:, 0] - 1) + ids[:, 1:], [10, 500], [0, 3], "index -1, .* from 0 to 9"),
        (lambda m, ids: m.table.weight[ids], [-10, 9], [-11, 3], "index -11"),
        (lambda m, ids: m.bag(ids), [0, 9], [3, 10], "has 10 rows"),
        (lambda m, ids: m.table((ids * 31 + 7) % 10), [-77, 500_001], [3, 600_001], "exactly only up to 16,777,215"),
        (lambda _, ids: ids[:, 0] * ids[:, 1], [40_001, 50_001], [70_000, 70_000], "32 bits"),
        (lambda _, ids: ids.cumsum(1), [10**9 + 1, 10**9], [2 * 10**9, 10**9], "32 bits"),
    ],
)
def test_an_integer_out_of_range_is_refused(function, good, bad, told):
    model = Model(function, table=nn.Embedding(10, 3), bag=nn.EmbeddingBag(10, 3))
    exported(model, tensor([[3, 5]]))
    # From the compile cache.
    predictor = ovdeploy.Predictor("m.ov")
    assert predictor.settings["cached"]
    with pytest.raises(ovdeploy.InputError, match=told):
        predictor(tensor([bad]))
    with pytest.raises(ovdeploy.InputError, match=told):
        list(predictor.map([tensor([good]), tensor([bad])]))
    assert_agrees(predictor, model, tensor([good]))


def test_a_division_that_is_wrong_below_zero_limits_the_values():
    # Only the first column counts, so one negative id at the end does not show it.
    model = Model(lambda m, ids: m.table(ids[:, 0] // 7 % 10), table=nn.Embedding(10, 3))
    predictor = exported(model, tensor([[3, 50]]))
    assert_agrees(predictor, model, tensor([[0, 1], [900, 2]]))
    with contextlib.suppress(ovdeploy.InputError):
        assert_agrees(predictor, model, tensor([[-4, 1]]))


def test_arithmetic_that_the_example_overflows_is_refused_with_its_cause():
    with pytest.raises(ovdeploy.ParityError, match=r"(?s)32 bits.*outside the model"):
        ovdeploy.export(Model(lambda _, ids: ids * 2654435761 % 97), tensor([[3, 5]]), route="legacy")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_the_loss_of_a_float64_model_is_reported(dtype):
    model = Model(lambda m, x: m.head(x.to(m.head.bias.dtype) + x.double()), head=nn.Linear(4, 3).double())
    assert_agrees(exported(model, torch.randn(1, 4, dtype=dtype)), model, torch.randn(2, 4))
    (warning,) = ovdeploy.Bundle("m.ov").manifest.steps[0]["warnings"]
    assert "float64" in warning and "differed by up to" in warning


@pytest.mark.parametrize("spread", [10, 0])
def test_a_model_that_needs_float64_is_refused(spread):
    # Without a spread the example itself loses nothing, and only the inputs near it do.
    seconds = 2.0**31 + spread * torch.randn(1, 4).double()
    with pytest.raises(ovdeploy.ParityError, match=r"(?s)needs float64.*Subtract large offsets"):
        ovdeploy.export(Model(lambda _, time: (time - 2.0**31).float()), seconds)
    assert not list(Path().iterdir())


def test_an_output_that_is_all_rounding_passes():
    model = Model(lambda _, x: nn.functional.layer_norm(x, (512,)).sum(1))
    assert abs(exported(model, torch.randn(1, 512))(np.random.default_rng(0).random((1, 512), np.float32))) < 1e-3


def test_an_image_model_is_checked_on_whole_pixels(monkeypatch):
    # Each gives the other's outputs on all inputs near zero.
    for name, cut in (("right", 100), ("wrong", 50)):
        model = Model(lambda _, x, cut=cut: x.clamp(max=cut).mean((2, 3)))
        torch.onnx.export(model, (torch.rand(1, 3, 8, 8),), f"{name}.onnx", dynamo=False, input_names=["x"])
    ovdeploy.export("right.onnx")
    wrong = ovdeploy.Bundle("wrong.onnx").read_model()
    monkeypatch.setattr("ovdeploy.exporting.graph_sources.onnx_to_ir", lambda *_: wrong)
    with pytest.raises(ovdeploy.ParityError, match="pixels from 0 to 255"):
        ovdeploy.export("right.onnx")
    with pytest.raises(ovdeploy.ParityError, match=r"on the example|on another input"):
        ovdeploy.export("right.onnx", std=1 / 255)
