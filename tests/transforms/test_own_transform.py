"""A transform from outside the package, as one class and one registration."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

import ovdeploy
import tiny
from ovdeploy import InputError
from ovdeploy.settings.fields import setting
from ovdeploy.transforms import registry
from ovdeploy.transforms.base import Rewrite
from trimmed_kernels import TrimmedKernels


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setattr(registry, "_CUTTING_WORK", list(registry._CUTTING_WORK))
    monkeypatch.setattr("ovdeploy.search.study.selection._tuned", lambda *_: None)
    registry.register(TrimmedKernels)


@pytest.fixture
def padded(model):
    """The usual tiny model, with a 3×3 kernel padded to 9×9 by tiny weights, which is then most of its work."""
    wide = tiny.TinyNet().eval()
    wide.load_state_dict(model.state_dict())
    small = wide.blocks[0].conv1.weight.detach()
    wide.blocks[0].conv1 = nn.Conv2d(16, 16, 9, padding=4, bias=False)
    wide.blocks[0].conv1.weight.data = nn.functional.pad(small, [3] * 4) + 1e-6 * torch.randn(16, 16, 9, 9)
    return ovdeploy.export(wide, input_shape=tiny.SHAPE, labels=tiny.CLASSES, output="padded.ov")


def kernel_sides(bundle):
    convolutions = [node for node in bundle.read_model().get_ops() if node.get_type_name() == "Convolution"]
    return {node.input_value(1).get_shape()[-1] for node in convolutions}


def test_optimize_searches_it_combines_it_records_it_and_repeats_it(cli, padded, images):
    result = ovdeploy.optimize(padded, images, drop=0.05, confidence=0.5, allow_resize=True, output="out.ov")

    searched = [trial for trial in result.candidates if trial.kind == "searched"]
    assert searched and all("rings" in trial.parameters for trial in searched)
    side = result.input_size[0]
    assert result.met and result.method == f"{side}-pixel input, trimmed-kernels 3, INT8"
    assert (kernel_sides(padded), kernel_sides(result.bundle), result.float_layers) == ({3, 9}, {3}, ())
    assert ovdeploy.Predictor("out.ov").predict(next((images / "red").iterdir())).label == "red"
    assert json.loads(Path("out.ov/manifest.json").read_text())["steps"][-1]["transforms"] == [
        {"name": "smaller-input", "settings": {"input_size": side}},
        {"name": "trimmed-kernels", "settings": {"rings": 3}},
        {"name": "int8", "settings": {}},
    ]

    again = cli("optimize", "--config", "out.toml", "-o", "again.ov", "--json")
    assert [trial["title"] for trial in again.json["candidates"] if trial["kind"] == "searched"] == [result.method]
    for name in ("model.xml", "model.bin"):
        assert Path("again.ov", name).read_bytes() == Path("out.ov", name).read_bytes()


def test_a_trial_in_another_process_knows_it(padded, images):
    result = ovdeploy.optimize(padded, images, drop=0.05, search={"rings": 2}, parallel=2, output="out.ov")
    assert result.method == "trimmed-kernels 2, INT8" and kernel_sides(result.bundle) == {3, 5}


def test_a_name_that_is_taken_is_refused():
    @dataclass(frozen=True)
    class Clashing(Rewrite):
        name = "clashing"

        input_size: int = setting(0, "A size.", searchable=True)

    class Undecorated(Rewrite):
        name = "undecorated"

    with pytest.raises(InputError, match="setting called 'input_size'"):
        registry.register(Clashing)
    with pytest.raises(InputError, match="needs the decorator"):
        registry.register(Undecorated)
    registry.register(TrimmedKernels)
    assert registry.registered().count(TrimmedKernels) == 1
