"""What Python does with a tensor's values is kept, shown to be harmless, or refused."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn

import ovdeploy
import tiny
from ovdeploy.evaluation.parity import compare_outputs

USUAL = torch.rand(2, 4, generator=torch.Generator().manual_seed(0))
# No check input is like this.
RARE = np.array([[7777, 0.5, 0.25, 0]], np.float32)


class Sentinel(nn.Module):
    def forward(self, x):
        if (x == 7777).any():
            x = x.clamp(max=1)
        return x * 2


class ItemBranch(nn.Module):
    def forward(self, x):
        if x.max().item() > 1000:
            return x / 1000
        return x * 2


class WholeNumber(nn.Module):
    def forward(self, x):
        return x + int(x.abs().max() / 1000)


class Loop(nn.Module):
    def forward(self, x):
        while x.max() > 1000:
            x = x / 2
        return x * 2


class Selection(nn.Module):
    def forward(self, x):
        large = x[x > 1000]
        count = large.numel()
        if count > 0:
            return x - large.sum()
        return x * 2


class WrittenInto(nn.Module):
    def forward(self, x):
        peak = torch.zeros(1)
        peak[0] = x.max()
        if peak[0] > 1000:
            return x / 1000
        return x * 2


class AgreesByChance(nn.Module):
    """Some check inputs take the other branch, and none is changed by it."""

    def forward(self, x):
        if x.max() > 3:
            x = x.clamp(max=1000)
        return x * 2


@pytest.mark.parametrize("kind", [Sentinel, ItemBranch, WholeNumber, Loop, Selection, WrittenInto, AgreesByChance])
def test_a_value_that_no_check_input_has_gets_the_models_own_answer(kind):
    bundle = ovdeploy.export(kind(), USUAL, task="regression")
    assert bundle.manifest.steps[0]["route"] in ("dynamo", "script")
    for x in (RARE, USUAL.numpy()):
        np.testing.assert_allclose(ovdeploy.Predictor(bundle)(x), tiny.run_torch(kind(), x), rtol=1e-5)


def test_a_whole_number_is_rounded_in_a_script_too():
    bundle = ovdeploy.export(torch.jit.script(WholeNumber()), USUAL, task="regression")
    np.testing.assert_allclose(ovdeploy.Predictor(bundle)(RARE), RARE + 7)


class ThroughNumpy(nn.Module):
    def forward(self, x):
        return x / 1000 if np.asarray(x).max() > 1000 else x * 2


class Compared(nn.Module):
    def forward(self, x):
        return x * 2 if torch.equal(x, x.clamp(max=1000)) else x


class Silenced(nn.Module):
    def forward(self, x):
        with warnings.catch_warnings(action="ignore"):
            return x / 1000 if x.max() > 1000 else x * 2


class ThroughAView(nn.Module):
    def forward(self, x):
        kept = torch.zeros(8)
        kept[:1].copy_(x.max())
        return x / 1000 if kept.max() > 1000 else x * 2


class AfterAScript(nn.Module):
    def __init__(self):
        super().__init__()
        self.scripted = torch.jit.script(nn.ReLU())

    def forward(self, x):
        return x / 1000 if self.scripted(x).max() > 1000 else x * 2


@pytest.mark.parametrize("kind", [ThroughNumpy, Compared, Silenced, Sentinel, ThroughAView, AfterAScript])
@pytest.mark.parametrize("route", ["legacy", "direct"])
def test_a_trace_that_froze_a_value_is_refused_and_names_the_line(kind, route):
    with pytest.raises(ovdeploy.ExportError, match=r"test_value_branches\.py, line \d+.*\n.*torch\.where"):
        ovdeploy.export(kind(), USUAL, route=route)


def test_a_branch_that_no_route_keeps_writes_nothing(tmp_path):
    with pytest.raises(ovdeploy.ExportError, match=r"(?s)legacy: tracing.*dynamo:.*script:"):
        ovdeploy.export(ThroughNumpy(), USUAL, output="m.ov", fixed_batch=True)
    assert not (tmp_path / "m.ov").exists()


class Guarded(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.tensor(2.0))

    def forward(self, x, mask):
        assert x.max().item() < 1e6, "too large"
        if torch.isnan(x).any() or torch.isinf(x).any():
            raise ValueError("not finite")
        if x.min() < -1e6:
            warnings.warn(f"{x.min().item()} is unusual", stacklevel=1)
        if not torch.jit.is_tracing() and (x == 7777).any():
            self.has_seen_a_sentinel = True
        if self.gain.to(x) > 1:
            x = x * self.gain
        if not mask.all():
            x = x * mask
        return x


def test_checks_constants_and_a_shortcut_on_a_mask_are_traced_without_a_warning():
    mask = torch.tensor([[1, 1, 1, 0], [1, 1, 1, 1]])
    bundle = ovdeploy.export(Guarded(), (USUAL, mask), task="regression")
    assert (bundle.manifest.steps[0]["route"], bundle.manifest.steps[0]["warnings"]) == ("legacy", [])
    np.testing.assert_allclose(ovdeploy.Predictor(bundle)(RARE, np.ones((1, 4), int)), RARE * 2)


class Detector(nn.Module):
    """Lists the cells whose brightness is over a threshold."""

    def __init__(self, threshold):
        super().__init__()
        self.threshold = threshold

    def forward(self, x):
        scores = nn.functional.avg_pool2d(x, 8)[0].amax(0).flatten()
        rows = (scores > self.threshold).nonzero()[:, 0]
        boxes = rows[:, None] + torch.tensor([0.0, 0, 8, 8])
        return {"boxes": boxes, "scores": scores[rows], "labels": rows % 2}


def test_a_detector_that_finds_nothing_in_noise_is_checked_on_a_drawing_or_refused(monkeypatch):
    compared = []
    monkeypatch.setattr(
        "ovdeploy.exporting.checking.compare_outputs",
        lambda expected, *rest: compared.append(len(expected["scores"])) or compare_outputs(expected, *rest),
    )
    ovdeploy.export(Detector(0.8), torch.rand(1, 3, 32, 32))
    assert compared[0] == 0 and max(compared) > 0
    with pytest.raises(ovdeploy.InputError, match=r"finds no object.*--data"):
        ovdeploy.export(Detector(2), torch.rand(1, 3, 32, 32))
