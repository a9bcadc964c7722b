"""`compare --drop` holds any model to any other of the same task."""

import copy
import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch

import ovdeploy
import tiny
from ovdeploy.bundle.publishing import save_ir, write_manifest_like
from ovdeploy.errors import InputError
from timings import steadied

PIXELS, LABELS = tiny.pictures(60, seed=5)


@pytest.fixture(autouse=True)
def _brief_timing(monkeypatch):
    monkeypatch.setattr("ovdeploy.compression.gate.TIMING_SECONDS", 0.01)
    monkeypatch.setattr(
        "ovdeploy.compression.gate.time_for_a_choice", lambda measure: (list(map(steadied, measure())), True)
    )


def variant(bundle, name, graph=None, **changes):
    """Return a bundle like this one, with another graph or other fields in its manifest."""
    Path(name).mkdir()
    save_ir(graph or bundle.read_model(), Path(name))
    return write_manifest_like(Path(name), bundle, **changes)


@pytest.fixture(scope="module")
def reordered(store, model):
    """The same classifier, with its classes in another order, a softmax, and larger images."""
    other = copy.deepcopy(model)
    order = [1, 2, 0]
    other.head.load_state_dict({name: values[order] for name, values in model.head.state_dict().items()})
    labels = [tiny.CLASSES[index] for index in order]
    shape = (1, 3, 20, 20)
    return ovdeploy.export(other, input_shape=shape, labels=labels, softmax=True, mean=0, std=1, output=store / "re.ov")


def test_the_three_outcomes_have_the_usual_statuses_and_the_scores_of_evaluate(cli, bundle, quantized, images):
    met = cli("compare", bundle, quantized.bundle, "--data", images, "--drop", "5%", "--json")
    assert (met.status, met.json["met"], met.json["samples"], met.json["metric"]) == (0, True, 240, "top1")
    assert met.json["speedup"] == pytest.approx(met.json["first_latency_ms"] / met.json["latency_ms"])
    unsure = cli("compare", bundle, quantized.bundle, "--data", images, "--drop", 0.005)
    assert unsure.status == 4 and "not confirmed" in unsure.out and "as fast" in unsure.out
    swapped = dataclasses.replace(bundle.manifest.preprocessing, color="BGR")
    # Red and blue change places, so only the green third is still right.
    worse = variant(bundle, "bgr.ov", preprocessing=swapped, guessed=())
    missed = cli("compare", bundle, worse, "--data", images, "--drop", 0.01, "--json")
    assert (missed.status, missed.json["met"]) == (3, False)
    assert missed.json["baseline"] == ovdeploy.evaluate(bundle, images).value
    assert missed.json["achieved"] == pytest.approx(1 / 3)


def test_classes_are_matched_by_name_with_labels_and_without(bundle, reordered, images):
    result = ovdeploy.compare(bundle, reordered, data=images, drop=0.05)
    assert result.met and result.achieved == ovdeploy.evaluate(reordered, images).value > 0.9
    unlabelled = tiny.write_folder(Path("plain"), PIXELS, LABELS, names=("", "", ""))
    result = ovdeploy.compare(reordered, bundle, data=unlabelled, drop=0.05, confidence=0.5)
    assert result.met and result.metric == "weighted-agreement"
    shifted = variant(reordered, "shifted.ov", labels=tiny.CLASSES)
    result = ovdeploy.compare(bundle, shifted, data=unlabelled, drop=0.05, metric="agreement")
    assert result.met is False and result.achieved < 0.1


def test_a_checkpoint_and_a_plain_graph_are_held_to_a_bundle(bundle, checkpoint, images):
    options = {"arch": tiny.ARCH, "input_shape": tiny.SHAPE}
    result = ovdeploy.compare(bundle, checkpoint, data=images, drop=0.05, **options)
    assert result.met and result.drop == 0 and any("have no names" in guess for guess in result.assumptions)
    result = ovdeploy.compare(bundle.path / "model.onnx", bundle, data=images, drop=0.05)
    assert result.met and result.drop == 0 and result.baseline > 0.9


def test_a_model_keeps_any_budget_against_itself_and_copies_of_a_sample_count_once(bundle):
    inputs, labels = np.tile(tiny.tensors(PIXELS), (2, 1, 1, 1)), np.tile(LABELS, 2)
    result = ovdeploy.compare(bundle, bundle, data=list(zip(torch.tensor(inputs), labels, strict=True)), drop=0)
    assert (result.met, result.samples, result.groups) == (True, 120, 60)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": ("cat", "dog", "red")}, "cannot be matched by name"),
        ({"task": "multi-label"}, "two models of one task"),
    ],
)
def test_models_whose_answers_cannot_be_matched_are_refused(bundle, images, changes, message):
    with pytest.raises(InputError, match=message):
        ovdeploy.compare(bundle, variant(bundle, "other.ov", **changes), data=images, drop=0.01)


def test_samples_that_come_only_once_cannot_serve_two_kinds_of_preprocessing(bundle, reordered):
    with pytest.raises(InputError, match="read once for each"):
        ovdeploy.compare(bundle, reordered, data=zip(PIXELS, LABELS, strict=True), drop=0.01)


def test_only_its_own_drop_asks_for_a_verdict_and_each_kind_refuses_the_others_flags(cli, bundle, images):
    Path("ovdeploy.toml").write_text('drop = 0.01\nmetric = "f1"\n[compare]\ntolerance = 0.1\n')
    assert cli("compare", bundle, bundle, "--json").json["match"]
    assert cli("compare", bundle, bundle, "--data", images, "--drop", 0, "--json").json["metric"] == "f1"
    assert "--metric is for a verdict" in cli("compare", bundle, bundle, "--metric", "top1").err
    assert "--layers is for comparing outputs" in cli("compare", bundle, bundle, "--drop", 0.01, "--layers").err


def test_an_output_that_cannot_be_compared_keeps_the_budget_from_being_met(cli, bundle, model, images):
    class WithFeatures(torch.nn.Sequential):
        def forward(self, x):
            return self[0](x), x.mean(1).flatten(1)[:, :5]

    options = {"input_shape": tiny.SHAPE, "labels": tiny.CLASSES, "mean": 0, "std": 1}
    both = ovdeploy.export(WithFeatures(model).eval(), output="both.ov", **options)
    lost = cli("compare", both, bundle, "--data", images, "--drop", 0.05)
    assert lost.status == 4 and "could not be compared" in " ".join(lost.out.split())
    assert ovdeploy.compare(bundle, both, data=images, drop=0.05).met
