"""A budget counts from the original model, through any chain of commands."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import ovdeploy
import tiny
from ovdeploy import training

ANY_DROP = {"drop": 1.0, "confidence": 0.5}
TINY = {"arch": tiny.ARCH, "input_shape": tiny.SHAPE, "labels": tiny.CLASSES}


@pytest.fixture(scope="module")
def pruned(tmp_path_factory, checkpoint, images):
    """Pruned straight from the checkpoint, so that no float bundle exists, and far enough to lose accuracy."""
    output = tmp_path_factory.mktemp("chain") / "pruned.ov"
    result = ovdeploy.prune(checkpoint, images, ratio=0.8, align=1, output=output, **ANY_DROP, **TINY)
    assert result.baseline == 1 and result.achieved < 0.8
    return result


def verdict_of(verb, *arguments, **options):
    try:
        return verb(*arguments, output="out.ov", **{"confidence": 0.5, **options})
    except ovdeploy.BudgetError as miss:
        return miss.result


def lose_the_cache(monkeypatch):
    monkeypatch.setenv("OVDEPLOY_CACHE_DIR", str(Path("new cache").absolute()))


@pytest.mark.parametrize("way", ["bundle", "checkpoint", "export", "pixels", "graph", "export of the graph"])
def test_what_pruning_lost_counts_against_the_budget_of_quantize(way, pruned, images):
    weights, graph, arch = pruned.checkpoint, pruned.bundle.path / "model.xml", {"arch": tiny.ARCH}
    model = {
        "bundle": lambda: pruned.bundle,
        "checkpoint": lambda: weights,
        "export": lambda: ovdeploy.export(weights, **arch),
        "pixels": lambda: ovdeploy.export(weights, embed_preprocessing=True, **arch),
        "graph": lambda: graph,
        "export of the graph": lambda: ovdeploy.export(graph),
    }[way]()
    data = images
    if way == "graph":
        pixels, labels = tiny.pictures(240, seed=1)
        data = tiny.tensors(pixels), labels
    result = verdict_of(ovdeploy.quantize, model, data, weights_only=True, **(arch if way == "checkpoint" else {}))
    assert (result.met, result.baseline) == (False, 1) and result.drop > 0.2


def test_a_chain_of_three_verbs_keeps_its_original(pruned, images, train_images):
    options = {"train_data": train_images, "precision": "fp32", "epochs": 1, "arch": tiny.ARCH, **ANY_DROP}
    trained = ovdeploy.finetune(pruned.bundle, images, output="trained.ov", **options)
    assert trained.baseline == 1
    last_epoch = verdict_of(ovdeploy.quantize, "trained.training/last.safetensors", images, arch=tiny.ARCH, drop=1.0)
    assert last_epoch.baseline == 1
    assert verdict_of(ovdeploy.optimize, trained.bundle, images, max_trials=0, drop=1.0).baseline == 1


def test_an_original_that_is_not_found_must_be_named(pruned, bundle, checkpoint, images, monkeypatch, cli):
    lose_the_cache(monkeypatch)
    arguments = ("quantize", pruned.bundle, "--data", images, "--weights-only", "--confidence", 0.5, "-o", "out.ov")
    refused = cli(*arguments)
    assert refused.status == 2 and "--original" in refused.err
    assert cli(*arguments, "--original", bundle, "--json").json["baseline"] == 1
    from_weights = verdict_of(ovdeploy.quantize, pruned.checkpoint, images, original=checkpoint, drop=1.0, **TINY)
    assert from_weights.baseline == 1
    on_purpose = verdict_of(ovdeploy.quantize, pruned.bundle, images, original=pruned.bundle, drop=1.0)
    assert on_purpose.baseline < 0.8


def test_an_original_that_was_named_holds_for_the_checkpoint_too(pruned, images):
    options = {"ratio": 0.1, "align": 1, "arch": tiny.ARCH, **ANY_DROP}
    again = ovdeploy.prune(pruned.bundle, images, original=pruned.bundle, output="again.ov", **options)
    assert verdict_of(ovdeploy.quantize, again.checkpoint, images, arch=tiny.ARCH, drop=1.0).baseline < 0.8


def test_an_original_is_known_by_its_content_and_not_by_its_place(bundle_copy, stubborn_bundle, images, monkeypatch):
    smaller = ovdeploy.prune(bundle_copy, images, ratio=0.8, align=1, arch=tiny.ARCH, **ANY_DROP).bundle
    lose_the_cache(monkeypatch)
    bundle_copy.rename("renamed.ov")
    assert verdict_of(ovdeploy.quantize, smaller, images, weights_only=True).baseline == 1
    shutil.rmtree("renamed.ov")
    shutil.copytree(stubborn_bundle.path, bundle_copy)
    with pytest.raises(ovdeploy.InputError, match="--original"):
        ovdeploy.quantize(smaller, images, weights_only=True)


def test_a_pruned_bundle_of_an_earlier_version_finds_its_original_beside_it(bundle_copy, images):
    smaller = ovdeploy.prune(bundle_copy, images, ratio=0.8, align=1, arch=tiny.ARCH, **ANY_DROP).bundle.path
    stored = json.loads((smaller / "manifest.json").read_text())
    del stored["id"], stored["original"]
    (smaller / "manifest.json").write_text(json.dumps(stored))
    assert verdict_of(ovdeploy.quantize, smaller, images, weights_only=True).baseline == 1
    shutil.rmtree(bundle_copy)
    with pytest.raises(ovdeploy.InputError, match="--original"):
        ovdeploy.quantize(smaller, images, weights_only=True)


def test_an_original_with_other_outputs_is_refused(pruned, images):
    with_softmax = ovdeploy.export(pruned.checkpoint, arch=tiny.ARCH, softmax=True)
    with pytest.raises(ovdeploy.InputError, match="outputs are not like this one's"):
        ovdeploy.quantize(with_softmax, images)


class Stepped(torch.nn.Module):
    """Its class is the larger of two inputs, and it is right only while its quantizers round a weight to zero."""

    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(3, 2, bias=False)
        self.head.weight.data = torch.tensor([[1.0, 0, 0.003], [0, 1.0, -0.003]])

    def forward(self, x):
        return self.head(x)


def test_float_weights_that_work_only_behind_their_quantizers_are_no_baseline():
    inputs = torch.rand(600, 3) * 1000
    inputs[:, :2] = 0
    labels = torch.arange(600) % 2
    inputs[torch.arange(600), labels] = 5
    inputs[:, :2] += torch.rand(600, 1) * 4
    wrapped = training.wrap(Stepped(), [(inputs[:64], labels[:64])])
    data, train_data = (inputs[:400], labels[:400]), (inputs[400:], labels[400:])
    with pytest.raises(ovdeploy.InputError, match=r"no baseline.*--original"):
        ovdeploy.finetune(wrapped, data, train_data=train_data, example=inputs[:1], task="classification")


def test_labels_of_another_task_than_the_bundle_s_are_refused():
    model, inputs = torch.nn.Linear(4, 3), torch.randn(200, 4)
    tags = (model(inputs) > 0).float()
    bundle = ovdeploy.export(model, inputs[:1], task="classification")
    for metric in (None, "f1"):
        with pytest.raises(ovdeploy.InputError, match="--task multi-label"):
            ovdeploy.quantize(bundle, (inputs, tags), metric=metric)
    guessed = ovdeploy.export(model, inputs[:1])
    assert (
        verdict_of(ovdeploy.quantize, guessed, (inputs, tags), metric="f1", drop=1.0).bundle.manifest.task
        == "multi-label"
    )
