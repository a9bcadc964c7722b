import dataclasses
from pathlib import Path

import numpy as np
import openvino as ov
import pytest
import torch
from PIL import Image
from torch import nn

import ovdeploy
import tiny
import tiny_vits
from ovdeploy import InputError
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.graph.multiply_adds import multiply_adds_by_node
from ovdeploy.graph.residuals import find_residuals
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.search.study.rewrite_path import RewritePath
from ovdeploy.search.study.rewrite_planner import RewritePlanner
from ovdeploy.search.study.standings import Standings
from ovdeploy.tasks.base import Task
from ovdeploy.transforms import resizing
from ovdeploy.transforms.base import Level
from ovdeploy.transforms.dropped_blocks import without_blocks
from ovdeploy.transforms.merged_graph import MERGING, with_merged_tokens
from ovdeploy.transforms.registry import recipe_for
from small_models import Model


def exported(model, shape=tiny_vits.SHAPE):
    return ovdeploy.export(model.eval(), input_shape=shape, mean=0.5, std=0.5, output="model.ov")


def run(graph, x):
    return ov.Core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)[0]


def work(graph):
    return sum(multiply_adds_by_node(graph, [tiny_vits.SHAPE]).values())


@pytest.fixture(autouse=True)
def _untuned(monkeypatch):
    """Tuning compiles each winner several times, for settings that no test here reads."""
    monkeypatch.setattr("ovdeploy.search.study.selection._tuned", lambda *_: None)


@pytest.mark.parametrize(
    "build",
    [
        lambda: tiny_vits.from_timm(global_pool="avg", reg_tokens=2),
        tiny_vits.from_torchvision,
        tiny_vits.from_transformers,
        tiny_vits.Pooled,
    ],
    ids=["timm", "torchvision", "transformers", "own"],
)
def test_merging_equal_tokens_saves_work_and_changes_no_output(build):
    """Which holds only if the right ones are merged, and attention and pooling weigh each by its size."""
    graph = exported(tiny_vits.without_positions(build())).read_model()
    merged, rng = with_merged_tokens(graph, 12), np.random.default_rng(0)
    # Each image has two kinds of patch, in unequal shares.
    x = np.tile(rng.standard_normal((2, 3, 4, 4), np.float32), (1, 1, 8, 8))
    x[0, :, :8], x[1, :, 12:] = 1, -1
    np.testing.assert_allclose(run(merged, x), run(graph, x), atol=1e-4)
    assert work(merged) < 0.85 * work(graph)
    noise = rng.standard_normal(x.shape, np.float32)
    assert np.abs(run(merged, noise) - run(graph, noise)).max() > 1e-4
    graph.reshape(tiny_vits.SHAPE)
    np.testing.assert_allclose(run(merged, noise)[1:], run(with_merged_tokens(graph, 12), noise[1:]), atol=1e-4)


@pytest.mark.parametrize(("kind", "reason"), [("per_token", "per token"), ("relative", "where each token lies")])
def test_tokens_are_not_merged_where_their_places_matter(kind, reason):
    with pytest.raises(InputError, match=reason):
        with_merged_tokens(exported(tiny_vits.Pooled(**{kind: True})).read_model(), 4)


def test_a_smaller_transformer_is_the_one_that_timm_makes():
    model = tiny_vits.from_timm()
    nn.init.normal_(model.pos_embed)
    bundle = exported(model)
    assert resizing.smaller_sides(bundle.read_model(), bundle.manifest) == [28, 24, 20, 16]
    graph = resizing.resized_graph(bundle.read_model(), bundle.manifest, (24, 24))
    model.set_input_size((24, 24))
    x = np.random.default_rng(0).standard_normal((2, 3, 24, 24), np.float32)
    np.testing.assert_allclose(run(graph, x), tiny.run_torch(model, x), atol=1e-4)


def test_a_smaller_input_keeps_the_crop_and_pools_over_all_of_it():
    model = nn.Sequential(nn.Conv2d(3, 4, 2, 2), nn.AvgPool2d(8), nn.Flatten())
    bundle = exported(model, tiny.SHAPE)
    manifest = dataclasses.replace(bundle.manifest, preprocessing=ImagePreprocessing(resize=20, crop=(16, 16)))
    graph = resizing.resized_graph(bundle.read_model(), manifest, (12, 12))
    x = np.random.default_rng(0).standard_normal((2, 3, 12, 12), np.float32)
    np.testing.assert_allclose(run(graph, x), tiny.run_torch(model[0], x).mean((2, 3)), atol=1e-5)
    assert resizing.resized_manifest(manifest, (12, 12), graph).preprocessing == ImagePreprocessing(15, crop=(12, 12))


def test_a_model_that_flattens_its_pixels_keeps_its_size():
    class Flat(nn.Linear):
        def forward(self, x):
            # At half the size, four images would fill one row.
            return super().forward(x.reshape(-1, 192))

    bundle = exported(Flat(192, 3), (1, 3, 8, 8))
    with pytest.raises(InputError, match="holds only for 8×8"):
        resizing.resized_graph(bundle.read_model(), bundle.manifest, (4, 4))


def test_a_pyramid_is_tried_at_the_sizes_that_it_takes(images):
    def forward(m, x):
        return m.head(((y := m.a(x).relu()) + nn.functional.interpolate(m.b(y), scale_factor=2.0)).mean((2, 3)))

    pyramid = Model(forward, a=nn.Conv2d(3, 8, 8, 8), b=nn.Conv2d(8, 8, 3, 2, 1), head=nn.Linear(8, 3))
    bundle = ovdeploy.export(pyramid.eval(), input_shape=(1, 3, 64, 64), mean=0.5, std=0.5, task="other")
    result = ovdeploy.optimize(bundle, sorted(images.glob("*/*.png")), drop=0.9, allow_resize=True, max_trials=3)
    assert any("32-pixel input" in row.title or "48-pixel input" in row.title for row in result.candidates)


class Residuals(nn.Module):
    """Of its three blocks, the second does almost nothing."""

    def __init__(self, trained):
        super().__init__()
        self.trained, self.extra = trained, nn.ModuleList(nn.Conv2d(3, 3, 9, padding=4) for _ in range(3))
        for layer, scale in zip(self.extra, (0.3, 1e-4, 0.3), strict=True):
            layer.weight.data *= scale
            layer.bias.data *= scale

    def forward(self, x, skipped=None):
        for number, layer in enumerate(self.extra):
            x = x if number == skipped else x + layer(x)
        return self.trained(x)


def test_the_block_that_matters_least_is_dropped(model, images):
    deep = Residuals(model).eval()
    graph = ovdeploy.export(deep, input_shape=tiny.SHAPE, labels=tiny.CLASSES, output="deep.ov").read_model()
    x = tiny.tensors(tiny.pictures(2, 0)[0])
    assert len(find_residuals(graph)) == 3
    np.testing.assert_allclose(run(without_blocks(graph, [2]), x), deep(torch.tensor(x), 2).detach(), atol=1e-4)
    result = ovdeploy.optimize("deep.ov", images, drop=0.02, confidence=0.5, output="out.ov")
    assert result.method == "1 block dropped, INT8" and result.met
    assert [layer.name for layer in result.layers if "extra" in layer.name] == ["extra.0", "extra.2"]


class MixedAtTheEnd(nn.Module):
    """Its second block changes the outputs the most, but only as another last layer would."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.bending = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))
        self.mixing = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
        self.mixing[1].weight.data *= 10
        self.last = nn.Linear(16, 3)

    def forward(self, x):
        x = x + self.bending(x)
        return self.last((x + self.mixing(x)).clamp(-100, 100))


@pytest.mark.usefixtures("slow_multiplying")
def test_the_last_layer_is_fitted_again_to_make_up_for_a_dropped_block(cli):
    model = MixedAtTheEnd().eval()
    rows = np.random.default_rng(0).normal(size=(900, 16)).astype("f")
    np.save("rows.npy", rows[:600])
    ovdeploy.export(model, input_shape=(1, 16), task="other", output="model.ov")
    given = ["--search", "dropped-blocks=1", "--max-trials", 1, "--drop", 0.05, "--confidence", 0.5]
    outcome = cli("optimize", "model.ov", "--data", "rows.npy", *given, "-o", "out.ov")
    assert outcome.status == 0, outcome.err
    wanted = model(torch.tensor(rows[600:])).detach().numpy()
    assert np.square(ovdeploy.Predictor("out.ov")(rows[600:]) - wanted).mean() < 0.01 * wanted.var()
    assert "1 of 2 residual branches" in outcome.out and "inputs of --data" in outcome.out
    assert "keeps 1 of 2 residual branches" in Path("out.html").read_text()


@pytest.mark.usefixtures("slow_multiplying")
def test_a_block_that_holds_the_last_layer_is_ranked_by_the_models_own_outputs():
    def forward(m, x):
        x = x + 0.05 * m.slight(x)
        return x + 5 * m.strong(x)

    model = Model(forward, slight=nn.Linear(32, 32), strong=nn.Linear(32, 32)).eval()
    rows = np.random.default_rng(0).normal(size=(900, 32)).astype("f")
    bundle = ovdeploy.export(model, input_shape=(1, 32), task="other")
    result = ovdeploy.optimize(bundle, rows, search={"dropped_blocks": 1}, max_trials=1, drop=0.05, confidence=0.5)
    assert [layer.name for layer in result.layers] == ["strong"]
    assert (result.removed.branches, result.removed.fitted_to) == ((1, 2), {})


def test_a_smaller_input_needs_its_flag(cli, bundle, images):
    given = ["optimize", bundle.path, "--data", images, "--drop", 0.03, "-o", "out.ov", "--json"]
    given.append("--confidence=0.5")
    assert "needs --allow-resize" in cli(*given, "--search", "input-size=12").err
    assert cli(*given, "--max-trials", 0).json["input_size"] is None
    # As ovdeploy wrote it before there were reductions.
    journal = Path("out.study/study.jsonl")
    assert '"format_version":2' in journal.read_text() and '"work":1.0' in journal.read_text()
    journal.write_text(
        journal.read_text().replace('"format_version":2', '"format_version":1').replace(',"work":1.0', "")
    )

    outcome = cli(*given, "--allow-resize", "--resume")
    result = outcome.json
    assert [c["title"] for c in result["candidates"]].count("plain INT8") == 1
    assert {c["parameters"]["input_size"] for c in result["candidates"] if c["kind"] == "searched"} <= {14, 12, 10, 8}
    side = result["input_size"][0]
    assert (result["met"], result["looks"]) == (True, 2) and side <= 10
    predictor, red = ovdeploy.Predictor("out.ov"), next((images / "red").iterdir())
    assert predictor.predict(Image.open(red).resize((40, 40))).label == "red"
    assert [array.shape for array in predictor.encode(red).values()] == [(1, 3, side, side)]
    assert ovdeploy.evaluate("out.ov", images).value > 0.95
    assert "--allow-resize was True" in cli(*given, "--resume").err
    assert cli("optimize", "--config", "out.toml", "-o", "again.ov").status == 0
    assert Path("again.ov/model.bin").read_bytes() == Path("out.ov/model.bin").read_bytes()


def test_a_smaller_input_that_only_int8_takes_over_the_budget_is_repaired(stubborn_bundle, images):
    options = {"drop": 0.05, "allow_resize": True, "search": {"input_size": 14}, "max_trials": 1}
    result = ovdeploy.optimize(stubborn_bundle, images, output="out.ov", **options)
    assert result.input_size == (14, 14) and result.float_layers


@pytest.mark.usefixtures("slow_multiplying")
@pytest.mark.parametrize(
    ("least", "expected"), [(9, (True, "int8", 3)), (16, (False, "int8", 1)), (99, (False, "fp32", 4))]
)
def test_the_held_out_samples_send_the_search_back_to_a_milder_reduction(bundle, images, monkeypatch, least, expected):
    def rejecting(evaluator, model, title, **options):
        verdict, scores = test(evaluator, model, title, **options)
        is_kept = title == "FP32" or evaluator.signature.inputs[0].shape[-1] >= least
        return dataclasses.replace(verdict, met=verdict.met and is_kept), scores

    test = Evaluator.test
    monkeypatch.setattr(Evaluator, "test", rejecting)
    result = ovdeploy.optimize(bundle, images, drop=0.5, allow_resize=True, output="out.ov")
    assert (result.input_size is not None, result.precision, result.looks) == expected
    assert result.input_size is None or result.input_size[0] >= least


@pytest.mark.usefixtures("slow_multiplying")
def test_a_rejected_reduction_with_no_milder_one_is_tried_with_its_int8_repaired(bundle, images, monkeypatch):
    def rejecting(evaluator, model, title, **options):
        verdict, scores = test(evaluator, model, title, **options)
        return dataclasses.replace(verdict, met=verdict.met and not title.endswith("input, INT8")), scores

    test = Evaluator.test
    monkeypatch.setattr(Evaluator, "test", rejecting)
    monkeypatch.setattr(RewritePlanner, "milder_than", lambda *_: None)
    monkeypatch.setattr(RewritePlanner, "errs_mostly_by_int8", lambda *_: True)
    result = ovdeploy.optimize(bundle, images, drop=0.5, allow_resize=True, cascade=False, output="out.ov")
    *earlier, repaired = result.candidates
    (rejected,) = (one for one in earlier if {**one.parameters, "repair": "always"} == repaired.parameters)
    assert repaired.title == rejected.title.replace("INT8", "repaired INT8")
    assert repaired.accepted and repaired.distance != rejected.distance


def test_a_smaller_input_is_judged_on_what_it_loses():
    """Stripes one pixel wide tell the class, and no smaller image holds them. These are ready tensors."""
    model = nn.Sequential(nn.Conv2d(3, 2, 2, bias=False), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model[0].weight.data[:] = torch.tensor([[[1.0, -1], [1, -1]], [[0, 0], [0, 0]]])[:, None]
    model.append(nn.Linear(2, 2))
    model[4].weight.data[:], model[4].bias.data[:] = torch.eye(2), torch.tensor([0, 2.2])
    labels = np.arange(120) % 2
    x = np.random.default_rng(0).uniform(0, 0.1, (120, 3, 16, 16)).astype(np.float32)
    x[labels == 0, :, :, ::2] += 0.9
    ovdeploy.export(model.eval(), input_shape=tiny.SHAPE, labels=["striped", "plain"], output="stripes.ov")
    np.savez("data.npz", x=x, y=labels)
    result = ovdeploy.optimize(
        "stripes.ov", "data.npz", allow_resize=True, search={"input_size": 8}, max_trials=1, output="out.ov"
    )
    assert (result.met, result.baseline, result.input_size) == (True, 1, None)
    assert {c.state for c in result.candidates if c.kind == "searched"} == {"stopped"}
    assert any("tensors are scaled down" in told for told in result.assumptions)


def test_merging_and_a_smaller_input_combine_and_the_merging_stays_in_float(images, monkeypatch):
    # A transformer this small would be fastest as it is.
    monkeypatch.setattr(Standings, "estimated_speedup", lambda _, candidate: 1 + (candidate.kind == "searched"))
    exported(tiny_vits.from_timm())
    search = {"merged_tokens": 4, "input_size": 24}
    options = {"drop": 0.5, "metric": "agreement", "allow_resize": True, "search": search, "max_trials": 1}
    result = ovdeploy.optimize("model.ov", sorted(images.glob("*/*.png")), confidence=0.5, output="out.ov", **options)
    assert result.method == "24-pixel input, 4 tokens merged per block, INT8"
    # A Predictor fixes the batch, and so gets other kernels than the verdict did.
    assert ovdeploy.Predictor("out.ov").predict(next((images / "red").iterdir())).scores[0] > 0.3
    products = [
        n for n in result.bundle.read_model().get_ops() if n.get_friendly_name().startswith(f"{MERGING}/MatMul")
    ]
    assert len(products) == 4
    assert all(value.get_node().get_type_name() != "FakeQuantize" for node in products for value in node.input_values())


def test_training_for_a_smaller_input_shows_the_teacher_the_whole_one(model, images, train_images):
    seen, watched = set(), tiny.TinyNet().eval()
    watched.load_state_dict(model.state_dict())
    watched.stem.register_forward_pre_hook(
        lambda stem, inputs: (
            seen.add((stem.weight.requires_grad, inputs[0].shape[-1])) if len(inputs[0]) == 32 else None
        )
    )
    search = {"input_size": 8, "macs": 0, "quantization": "calibrate", "epochs": 1, "lr": 1e-4}
    options = {"input_shape": tiny.SHAPE, "labels": tiny.CLASSES, "allow_resize": True, "max_trials": 1, "drop": 0.05}
    result = ovdeploy.optimize(watched, images, train_data=train_images, search=search, output="out.ov", **options)
    assert (result.method, result.input_size, len(result.history)) == ("trained for 8-pixel input, INT8", (8, 8), 2)
    assert seen == {(True, 8), (False, 16)}


def test_a_detectors_boxes_stay_in_place_at_a_smaller_size():
    class Finder(nn.Module):
        """YOLOX's head for one class: an object four cells wide wherever a cell is bright."""

        def __init__(self):
            super().__init__()
            self.cells = nn.ModuleList(nn.Conv2d(3, 6, stride, stride) for stride in (8, 16, 32))
            for layer in self.cells:
                layer.weight.data[:], layer.bias.data[:] = 0, torch.tensor([0.5, 0.5, 0, 0, -8, 8])
            self.cells[0].weight.data[4] = 16 / 255 / 192

        def forward(self, x):
            rows = torch.cat([layer(x).flatten(2) for layer in self.cells], 2).transpose(1, 2)
            return torch.cat([rows[..., :4], rows[..., 4:].sigmoid()], 2)

    ovdeploy.export(Finder(), input_shape=(1, 3, 64, 64), decoder="yolox", labels=["light"], output="finder.ov")
    Path("photos").mkdir()
    for number in range(16):
        pixels, (top, left) = np.zeros((64, 64, 3), np.uint8), 16 * np.array(divmod(number, 4))
        pixels[top : top + 16, left : left + 16] = 255
        Image.fromarray(pixels).save(f"photos/{number}.png")
    options = {"allow_resize": True, "search": {"input_size": 32}, "drop": 0.02}
    result = ovdeploy.optimize("finder.ov", "photos", output="out.ov", **options)
    # It finds one large box where the float model finds four small ones.
    assert result.input_size is None and result.candidates[-1].drop > 0.5
    source = ovdeploy.Bundle("finder.ov")
    graph = resizing.resized_graph(source.read_model(), source.manifest, (32, 32))
    manifest = resizing.resized_manifest(source.manifest, (32, 32), graph)
    encoded = Encoder(manifest)("photos/6.png")
    found = Task.of(manifest).decode({"output": run(graph, *encoded.inputs.values())}, encoded.context)
    np.testing.assert_allclose(found.boxes, [[32, 16, 48, 32]], atol=0.01)


def test_the_path_takes_the_cheapest_step_and_is_measured_only_as_far_as_it_is_tried():
    measured = []

    def rewrites(**parameters):
        return recipe_for(parameters).rewrites

    def levels(name, *rows):
        for value, work, distance in rows:
            measured.append(value)
            yield Level(*rewrites(**{name: value}), work, distance)

    path = RewritePath(
        [
            levels("merged_tokens", (4, 0.86, 0.01), (8, 0.72, 0.04), (12, 0.6, 0.2), (16, 0.5, 0.6)),
            levels("input_size", (192, 0.73, 0.15), (160, 0.5, 0.9), (128, 0.3, 2)),
        ],
        lambda: True,
    )
    first = path.next_point({})
    assert first == rewrites(input_size=192, merged_tokens=8) and measured == [4, 192, 8, 12]
    first = rewrites(merged_tokens=8)
    assert path.forecast_point({first: False}, lambda point: point.distance < 0.02) == rewrites(merged_tokens=4)
    assert path.forecast_point({first: False}, lambda point: point.distance < 0.001) is None
    assert path.next_point({first: False}) == rewrites(merged_tokens=4)
    second = path.next_point({first: True})
    assert second == rewrites(input_size=192, merged_tokens=8)
    assert path.next_point({first: True, second: False}) is None
    assert path.first_miss({first: True, second: False}) == second and 128 not in measured


@pytest.mark.usefixtures("slow_multiplying")
def test_after_two_misses_the_last_test_goes_to_a_far_safer_candidate(bundle, images, monkeypatch):
    expected_drops = {8: 0.4, 10: 0.3, 12: 0.2, 14: 0.1}
    sides = iter(expected_drops)
    tested = []

    def rejecting(evaluator, model, title, **options):
        verdict, scores = test(evaluator, model, title, **options)
        tested.append(evaluator.signature.inputs[0].shape[-1])
        return dataclasses.replace(verdict, met=tested[-1] >= 14), scores

    def judged(_, trial, **options):
        return dataclasses.replace(trial, accepted=True, expected_drop=expected_drops[trial.parameters["input_size"]])

    def next_side(*_):
        side = next(sides, None)
        return side and recipe_for({"input_size": side}).rewrites

    test = Evaluator.test
    monkeypatch.setattr(Evaluator, "test", rejecting)
    monkeypatch.setattr("ovdeploy.search.study.steering.Steering.judged", judged)
    monkeypatch.setattr(RewritePlanner, "untrained", next_side)
    monkeypatch.setattr(RewritePlanner, "milder_than", lambda *_: None)
    monkeypatch.setattr(RewritePlanner, "errs_mostly_by_int8", lambda *_: False)
    result = ovdeploy.optimize(bundle, images, drop=0.5, confidence=0.5, allow_resize=True, cascade=False)
    assert tested == [16, 8, 10, 14] and result.input_size == (14, 14)
