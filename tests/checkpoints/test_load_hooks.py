"""What load_state_dict(strict=True) accepts gives the same model here."""

import argparse

import numpy as np
import pytest
import torch
from torch import nn

from ovdeploy import InputError, training
from ovdeploy.checkpoints.loading import load_model

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.linspace(-1, 1, 8).reshape(2, 4)


class Scaled(nn.Linear):
    """Version 1 stored its weights in hundredths, under the same name."""

    _version = 2

    def __init__(self):
        super().__init__(4, 4)

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version") == 1:
            state[f"{prefix}weight"] = state[f"{prefix}weight"] / 100
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Tempered(nn.Linear):
    def __init__(self, settings=None):
        super().__init__(4, 4)
        self.settings = settings or {"temperature": 1}

    def get_extra_state(self):
        return self.settings

    def set_extra_state(self, state):
        self.settings = state

    def forward(self, x):
        settings = self.settings if isinstance(self.settings, dict) else vars(self.settings)
        return super().forward(x) / torch.as_tensor(settings["temperature"])


class Growing(nn.Module):
    def __init__(self, count=0):
        super().__init__()
        self.register_buffer("centres", torch.randn(count, 4))
        self.register_load_state_dict_pre_hook(
            lambda module, state, prefix, *_: module.centres.resize_(state[f"{prefix}centres"].shape)
        )

    def forward(self, x):
        return x @ self.centres.T


class Gain(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(gain))

    def forward(self, x):
        return x * self.gain


LAYERS = {
    "weight_norm": (
        lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    ),
    "old_version": (lambda: nn.Linear(4, 4), Scaled),
    "new_version": (Scaled, Scaled),
    "extra_state": (lambda: Tempered({"temperature": np.full(4, 3, "f"), "weight": torch.ones(1)}), Tempered),
    "resized": (lambda: Growing(5), Growing),
    "scalar": (lambda: Gain([3.0]), Gain),
}


def build(layer="extra_state"):
    return nn.Sequential(LAYERS[layer][1](), nn.Tanh())


def loaded(**options):
    return load_model("saved.pth", {"arch": f"{__file__}:build", **options}).module


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("wrapping", ["none", "parallel", "student"])
def test_the_model_is_the_one_that_torch_loads(layer, wrapping):
    saved, wanted = nn.Sequential(LAYERS[layer][0](), nn.Tanh()), build(layer)
    wanted.load_state_dict(saved.state_dict(), strict=True)
    wrappers = {"parallel": {"module": saved}, "student": {"student": saved, "other": nn.Linear(1, 1)}}
    state = (nn.ModuleDict(wrappers[wrapping]) if wrapping in wrappers else saved).state_dict()
    torch.save({"state_dict": state, "epoch": 3}, "saved.pth")
    module = loaded(arch_args={"layer": layer}, key="student" if wrapping == "student" else None)
    assert torch.equal(module(X), wanted(X))


def test_extra_state_that_holds_an_object_needs_trust():
    saved = nn.Sequential(Tempered(argparse.Namespace(temperature=4)), nn.Tanh())
    torch.save(saved.state_dict(), "saved.pth")
    with pytest.raises(InputError, match=r"0\._extra_state holds a argparse\.Namespace.*--trust-pickle"):
        loaded()
    assert torch.equal(loaded(trust_pickle=True)(X), saved(X))


def test_our_own_checkpoint_keeps_extra_state():
    saved = nn.Sequential(Tempered({"temperature": 4}), nn.Tanh())
    training.save_checkpoint(saved, "saved.safetensors")
    assert torch.equal(training.load_checkpoint(build(), "saved.safetensors")[0](X), saved(X))


class Lenient(nn.Linear):
    def load_state_dict(self, state, strict=True):
        return super().load_state_dict(state, strict=False)


def test_a_lenient_module_is_still_not_left_with_random_weights():
    torch.save({"weight": torch.ones(4, 4)}, "saved.pth")
    with pytest.raises(InputError, match=r"missing from the checkpoint \(bias\)"):
        training.load_checkpoint(Lenient(4, 4), "saved.pth")
