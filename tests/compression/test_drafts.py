"""`optimize` lets a cheap form of an image model answer first."""

from pathlib import Path

import numpy as np
import openvino as ov
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.ndimage import gaussian_filter

import ovdeploy
from ovdeploy import Predictor
from ovdeploy.evaluation import cost
from ovdeploy.search.study import selection
from ovdeploy.transforms.cascading import draft_graphs, drafts, shortcuts

SIDE = 48
COLOURS = np.float32([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])


@pytest.fixture(scope="module", autouse=True)
def _stages_are_free():
    """Going on to the next stage takes about as long as the whole of a model as small as these."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shortcuts, "STAGE_COST", 0)
        patch.setattr(cost, "STAGE_COST", 0)
        # No test here reads the runtime settings that tuning would find.
        patch.setattr(selection, "_tuned", lambda *_: None)
        yield


def pictures(count, seed, classes=(0, 1, 2, 3)):
    rng = np.random.default_rng(seed)
    colours = COLOURS[rng.choice(classes, count)] + rng.normal(0, 0.5, (count, 3))
    grain = rng.uniform(2, 3, (count, 1, 1, 1)) * rng.normal(size=(count, 3, SIDE, SIDE))
    return (colours[:, :, None, None] + grain).astype("f")


class NearestColour(torch.nn.Module):
    """Tells the nearest colour, through a few blocks that each change it a little. Most of its work comes first."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        spread = torch.linalg.qr(torch.randn(24, 3))[0]
        self.stem = torch.nn.Conv2d(3, 24, 1, bias=False)
        self.stem.weight.data = spread[:, :, None, None]
        self.blocks = torch.nn.ModuleList(torch.nn.Conv2d(24, 24, 3, padding=1) for _ in range(4))
        self.pool = torch.nn.AvgPool2d(SIDE)
        self.last = torch.nn.Linear(24, 4, bias=False)
        self.last.weight.data = 2 * torch.from_numpy(COLOURS) @ spread.T

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + 0.05 * block(x).relu()
        return self.last(self.pool(x).flatten(1)).softmax(1)


def saved_as_onnx(model, path):
    example = (torch.zeros(2, 3, SIDE, SIDE),)
    torch.onnx.export(model.eval(), example, path, input_names=["x"], dynamic_axes={"x": {0: "batch"}}, dynamo=False)
    return path


@pytest.fixture(scope="module")
def onnx_file(store):
    return saved_as_onnx(NearestColour(), store / "colours.onnx")


@pytest.fixture(scope="module")
def optimized(onnx_file, store):
    """The data lacks the last class, so only the model's own last layer may answer."""
    rows = pictures(320, 1, classes=(0, 1, 2))
    np.save(store / "three-colours.npy", rows[Predictor(onnx_file)(rows).argmax(1) != 3])
    options = {"search": {"dropped_blocks": 0}, "confidence": 0.5, "drop": 0.02, "max_trials": 1}
    return ovdeploy.optimize(onnx_file, store / "three-colours.npy", output=store / "with-draft.ov", **options)


def run(bundle, rows):
    """Return a cascade's outputs, and the share of the rows that left early."""
    predictor = Predictor(bundle)
    return predictor(rows), 1 - predictor.stage_counts["full"] / len(rows)


def test_an_onnx_file_gets_a_draft_and_keeps_its_input(optimized):
    manifest = optimized.bundle.manifest
    assert optimized.met and manifest.graphs[0].name == "draft_1"
    assert manifest.signature.inputs[0].shape == (None, 3, SIDE, SIDE)
    assert optimized.cascade.shares["full"] < 0.3


def test_a_draft_knows_a_class_that_the_data_lacked_and_its_scores_mean_the_same(optimized, onnx_file):
    rows = pictures(200, 2, classes=(3,))
    wanted = Predictor(onnx_file)(rows)
    got, early = run(optimized.bundle, rows)
    assert early > 0.5 and np.mean(wanted.argmax(1) != got.argmax(1)) < 0.04
    assert got.max(1).mean() == pytest.approx(wanted.max(1).mean(), abs=0.02)
    assert np.mean(np.argsort(wanted, 1)[:, -2] == np.argsort(got, 1)[:, -2]) > 0.8


def test_blurred_and_dark_pictures_go_through_the_whole_model(optimized):
    rows = pictures(100, 3)
    assert run(optimized.bundle, rows)[1] > 0.7
    for unfamiliar in (gaussian_filter(rows, (0, 0, 1, 1)), gaussian_filter(rows, (0, 0, 1, 0)), 0.3 * rows, 0 * rows):
        assert run(optimized.bundle, unfamiliar)[1] == 0


def test_a_package_answers_as_the_bundle_does_and_holds_the_weights_once(optimized):
    ovdeploy.package(optimized.bundle, output="package")
    (graph,) = Path("package").rglob("*.xml")
    rows = pictures(30, 4)
    assert_allclose(
        ov.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(rows)[0],
        run(optimized.bundle, rows)[0],
        atol=0.02,
    )
    stages = [optimized.bundle.path / f"{name}.bin" for name in ("draft_1", "full")]
    assert graph.with_suffix(".bin").stat().st_size < 0.7 * sum(path.stat().st_size for path in stages)


def pinned(model, rows, risk):
    """Return the cascade that leaves at this risk, whether or not it wins."""
    np.save("rows.npy", rows)
    result = ovdeploy.optimize(model, "rows.npy", search={"exit_risk": risk}, max_trials=1, drop=0.2, confidence=0.5)
    assert result.candidates[-1].state == "complete", result.candidates[-1].error
    return ovdeploy.Bundle(result.study / "candidates" / str(result.candidates[-1].number) / "model.ov")


def test_with_every_class_a_head_answers_before_the_drafts_last_block(onnx_file, monkeypatch):
    # This model's own last layer is so sure that no head could beat it.
    monkeypatch.setattr(drafts, "_DRAFTS_WITH_OWN_HEADS", 0)
    cascade = pinned(onnx_file, pictures(160, 5), 0.1)
    kinds = [node.get_type_name() for node in cascade.read_graphs()["draft_1"].get_ops()]
    assert "Interpolate" in kinds and kinds.count("Convolution") < 5
    rows = pictures(200, 6)
    got, early = run(cascade, rows)
    assert early > 0.6 and np.mean(got.argmax(1) != Predictor(onnx_file)(rows).argmax(1)) < 0.05


def test_a_slightly_later_shortcut_is_taken_if_it_is_far_surer():
    def route(number, share_of_time, risk):
        return shortcuts.Route(0.1, (number,), np.zeros(100, int), share_of_time, risk, np.full(100, risk))

    early = route(0, 0.3, 0.08)
    assert shortcuts.best_of([early, route(1, 0.35, 0.01)]).taken == (1,)
    assert shortcuts.best_of([early, route(1, 0.9, 0.01)]).taken == (0,)
    assert shortcuts.best_of([early, route(1, 0.35, 0.08)]).taken == (0,)


def test_a_vision_transformers_draft_has_a_smaller_image_and_merged_tokens(monkeypatch):
    import timm

    # In so small a model, much of the time does not shrink with the tokens.
    monkeypatch.setattr(shortcuts, "_WORST_CASE", 2)
    monkeypatch.setattr(draft_graphs, "_MOST_WORK", 1)
    torch.manual_seed(0)
    model = timm.models.VisionTransformer(SIDE, 4, num_classes=40, embed_dim=64, depth=3, num_heads=2).eval()
    model.head.weight.data *= 20
    bundle = saved_as_onnx(torch.nn.Sequential(model, torch.nn.Softmax(1)), "vit.onnx")
    rows = pictures(172, 7)
    # With less grain, what the smaller image lacks hardly matters.
    rows = (rows + 9 * rows.mean((2, 3), keepdims=True)) / 10
    cascade = pinned(bundle, rows[:132], 0.3)
    kinds = {node.get_type_name() for node in cascade.read_graphs()["draft_1"].get_ops()}
    assert {"Interpolate", "FakeQuantize", "TopK"} <= kinds
    assert any("token_merging" in node.get_friendly_name() for node in cascade.read_graphs()["draft_1"].get_ops())
    got, early = run(cascade, rows[132:])
    assert early > 0.5 and np.mean(got.argmax(1) != Predictor(bundle)(rows[132:]).argmax(1)) < 0.2
