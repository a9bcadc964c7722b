"""Data for inputs that are scalars, that all samples share, or whose batch axis is not the first."""

import numpy as np
import pytest
import torch
from torch import nn

import ovdeploy
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.sources import open_data
from ovdeploy.signature import Signature, TensorSpec
from small_models import Model

RNG = np.random.default_rng(0)
SOUND, STATE, STEPS = (RNG.random(shape, np.float32) for shape in ((5, 8), (2, 5, 4), (7, 5, 3)))
GAINS = np.float32([1, 2, 3, 4, 5])
STREAMING = (
    TensorSpec("sound", (None, 8), "float32", 0),
    TensorSpec("state", (2, None, 4), "float32", 1),
    TensorSpec("rate", (), "int64"),
    TensorSpec("gains", (5,), "float32"),
)


def read(data, *inputs):
    manifest = Manifest(Signature(inputs, (TensorSpec("y", (None, 2), "float32", 0),)))
    return list(open_data(data, Encoder(manifest), {}, labelled=False))


def in_a_file(**arrays):
    np.savez("data.npz", **arrays)
    return "data.npz"


@pytest.mark.parametrize("form", ["file", "rows in a file", "dict", "tuple", "batches", "samples"])
def test_a_state_and_a_scalar_are_read_in_each_form(form):
    whole = {"sound": SOUND, "state": STATE, "rate": 16000, "gains": GAINS}
    rows = {"sound": SOUND, "state": STATE.swapaxes(0, 1), "rate": np.full(5, 16000), "gains": np.tile(GAINS, (5, 1))}
    data = {
        "file": lambda: in_a_file(**whole),
        "rows in a file": lambda: in_a_file(**rows),
        "dict": lambda: whole,
        "tuple": lambda: tuple(whole.values()),
        "batches": lambda: [(SOUND[part], STATE[:, part], 16000, GAINS) for part in (slice(2), slice(2, 5))],
        "samples": lambda: [(SOUND[n], STATE[:, n], 16000, GAINS) for n in range(5)],
    }[form]()
    samples = read(data, *STREAMING)
    assert len(samples) == 5
    for n, sample in enumerate(samples):
        for got, wanted in zip(sample.inputs.values(), (SOUND[[n]], STATE[:, [n]], 16000, GAINS), strict=True):
            np.testing.assert_array_equal(got, np.asarray(wanted), strict=True)


@pytest.mark.parametrize("form", ["rows", "as the model takes it", "labelled", "batch"])
def test_sequences_whose_steps_come_first(form):
    data = {
        "rows": lambda: in_a_file(x=STEPS.swapaxes(0, 1)),
        "as the model takes it": lambda: in_a_file(x=STEPS),
        "labelled": lambda: in_a_file(x=STEPS, y=np.zeros(5, int)),
        "batch": lambda: [STEPS],
    }[form]()
    length = 7 if form == "as the model takes it" else None
    samples = read(data, TensorSpec("x", (length, None, 3), "float32", 1))
    np.testing.assert_array_equal(np.concatenate([sample.inputs["x"] for sample in samples], 1), STEPS)


def test_arrays_of_other_lengths_are_still_refused():
    with pytest.raises(ovdeploy.InputError, match="one row for every sample"):
        read(in_a_file(sound=SOUND, state=STATE[:, :3], rate=1, gains=GAINS), *STREAMING)


def test_such_a_model_is_quantized_and_called_with_a_plain_number():
    model = Model(lambda m, x, state, rate: m.head(torch.cat([x, state.sum(0)], 1)) * rate, head=nn.Linear(12, 3))
    example = torch.rand(1, 8), torch.rand(2, 1, 4), torch.tensor(2)
    bundle = ovdeploy.export(model, example, task="other")
    rng = np.random.default_rng(1)
    data = in_a_file(input_0=rng.random((60, 8)), input_1=rng.random((2, 60, 4)), input_2=2)
    result = ovdeploy.quantize(bundle, data, drop=0.2, confidence=0.5)
    got = ovdeploy.Predictor(result.bundle)(example[0], example[1], 2)
    np.testing.assert_allclose(got, model(*example).detach(), atol=0.05)
