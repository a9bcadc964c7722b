"""A package is held to the budget, counted from the original model, and holds nothing of the data."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import ovdeploy
from ovdeploy.bundle.publishing import write_manifest

COUNT = 100


class Contrast(nn.Module):
    """Tells an image with stripes from a flat one."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(1, 2)
        self.head.weight.data, self.head.bias.data = torch.tensor([[-100.0], [100.0]]), torch.tensor([5.0, -5.0])

    def forward(self, x):
        return self.head((x - 0.5).abs().mean((1, 2, 3))[:, None])


def photos(fine=0, faint=0):
    """Write two classes. Fast decoding blurs the `fine` flat photos' lines away, and a package sees them.

    The `faint` striped photos have so little contrast that `weakened` loses them.
    """
    rng = np.random.default_rng(0)
    for number in range(COUNT):
        is_striped, rank = number % 2, number // 2
        strength = (20 if rank < faint else 90) if is_striped else 90 * (rank < fine)
        stripes = (np.arange(64) // (16 if is_striped else 1) % 2 * 2 - 1) * strength
        pixels = 128 + stripes + np.kron(rng.integers(-5, 6, (8, 8)), np.ones((8, 8), int))
        folder = Path("ward7", "striped" if is_striped else "flat")
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"patient_{number}.jpg", quality=100)
    return "ward7"


@pytest.fixture(autouse=True)
def _cache_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setenv("OVDEPLOY_CACHE_DIR", str(tmp_path / "cache"))


def exported(model=None, output="float.ov"):
    options = {"input_shape": (1, 3, 8, 8), "interpolation": "nearest", "mean": 0, "std": 1, "fast_decode": True}
    return ovdeploy.export(model or Contrast(), labels=["flat", "striped"], output=output, **options)


def weakened(original, data):
    """Return a bundle that was judged against `original` at ten points, and that loses the faint photos."""
    model = Contrast()
    model.head.bias.data *= 2
    options = {"drop": 0.1, "confidence": 0.5, "original": original, "output": "weak.ov", "weights_only": True}
    return ovdeploy.quantize(exported(model, "changed.ov"), data, **options)


def test_a_package_that_costs_more_than_the_budget_is_not_written(cli):
    bundle, data = exported(), photos(fine=3)
    with pytest.raises(ovdeploy.BudgetError, match=r"resizing in the graph costs 3\.00 points") as miss:
        ovdeploy.package(bundle, data=data, output="out")
    assert (miss.value.result.met, miss.value.result.drop) == (False, pytest.approx(0.03))
    outcome = cli("package", bundle.path, "--data", data, "--for", "ovms", "--standalone-graph", "-o", "out")
    assert outcome.status == 3 and "budget is missed" in outcome.out and not list(Path().glob("*out*"))


def test_few_samples_do_not_confirm_a_package(cli):
    command = ("package", exported().path, "--data", photos(fine=3), "--drop", "0.04", "-o", "out")
    outcome = cli(*command, "--confidence", "0.95")
    assert outcome.status == 4 and "not confirmed" in outcome.out.splitlines()[0]
    stored = json.loads(Path("out/ovdeploy-package.json").read_text())["verdict"]
    assert stored["met"] is None and stored["drop_bound"] > 0.04
    assert cli(*command, "--confidence", "0.5").status == 0


@pytest.mark.parametrize("has_original", [True, False])
def test_what_the_bundle_lost_counts_too(has_original):
    data = photos(fine=5, faint=6)
    earlier = weakened(exported(), data)
    assert earlier.met and earlier.drop == pytest.approx(0.06)
    if not has_original:
        shutil.rmtree("float.ov")
    with pytest.raises(ovdeploy.BudgetError) as miss:
        ovdeploy.package(earlier.bundle, data=data)
    result = miss.value.result
    assert (result.accuracy.drop, result.drop, result.allowed_drop) == pytest.approx((0.05, 0.11, 0.1))
    assert ovdeploy.package(earlier.bundle, data=data, drop=0.12).met


def test_a_package_with_the_bundles_own_answers_has_its_verdict(cli):
    earlier = weakened(exported(), photos(faint=6))
    result = ovdeploy.package(earlier.bundle, "triton")
    assert (result.met, result.drop, result.samples) == (True, earlier.drop, earlier.samples)
    assert ovdeploy.package(earlier.bundle).metric is None
    *before, step = earlier.bundle.manifest.steps
    unconfirmed = (*before, {**step, "met": None, "drop_bound": 0.13})
    write_manifest(earlier.bundle.path, dataclasses.replace(earlier.bundle.manifest, steps=unconfirmed))
    for target in ("ovms", "standalone"):
        outcome = cli("package", earlier.bundle.path, "--for", target)
        assert outcome.status == 4 and "13.00" in outcome.out
    assert ovdeploy.Predictor(earlier.bundle).predict("ward7/flat/patient_0.jpg").label == "flat"


def test_a_bundle_for_onnx_runtime_is_judged_again(bundle, images):
    made = ovdeploy.quantize(bundle, images, format="onnx", drop=0.1, confidence=0.5, output="q.ov")
    with pytest.raises(ovdeploy.InputError, match="--data"):
        ovdeploy.package(made.bundle, "ovms")
    result = ovdeploy.package(made.bundle, "ovms", data=images)
    assert result.met and result.achieved == ovdeploy.evaluate(made.bundle, images).value


@pytest.mark.parametrize("target", ["standalone", "ovms", "triton"])
def test_a_package_holds_no_name_from_the_data_or_an_earlier_manifest(target, tmp_path):
    bundle = weakened(exported(), photos()).bundle
    stored = json.loads((bundle.path / "manifest.json").read_text())
    stored["data"] = stored["source"]["path"] = "../ward7"
    stored["steps"][-1]["warnings"] = ["ward7/flat/patient_0.jpg is dark"]
    (bundle.path / "manifest.json").write_text(json.dumps(stored))
    result = ovdeploy.package(bundle.path, target, data=Path("ward7").resolve())
    assert result.parity.inputs_checked > 16
    for name in result.files:
        content = (result.path / name).read_bytes()
        assert not [word for word in ("ward7", "patient_", tmp_path.name) if word.encode() in content]
