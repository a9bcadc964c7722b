"""Recipes: which transforms a trial's parameters choose, how they are applied, and how manifests record them."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from openvino import opset13

import ovdeploy
import tiny
from ovdeploy import InputError
from ovdeploy.bundle.shareable import NOT_STORED, shareable_step
from ovdeploy.search.pruning import Pruning
from ovdeploy.transforms import balancing
from ovdeploy.transforms.base import Context, Recipe, Rewrite
from ovdeploy.transforms.float_training import FloatTraining
from ovdeploy.transforms.masking import Masking
from ovdeploy.transforms.model import Model, TorchForm
from ovdeploy.transforms.registry import recipe_for
from ovdeploy.transforms.thinning import Thinning


@pytest.mark.parametrize(
    ("parameters", "steps", "title"),
    [
        (
            {"input_size": 8, "dropped_blocks": 2},
            ["dropped-blocks", "smaller-input", "int8"],
            "8-pixel input, 2 blocks dropped, INT8",
        ),
        ({"macs": 0.01, "ranges": "minmax"}, ["balancing", "int8"], "INT8, minmax ranges"),
        ({"macs": 0.3, "quantization": "none"}, ["channel-pruning", "keep-float"], "30% pruned, FP32"),
        (
            {"input_size": 8, "epochs": 1},
            ["float-training", "balancing", "smaller-input", "int8"],
            "8-pixel input, INT8",
        ),
        (
            {"merged_tokens": 1, "macs": 0.3, "quantization": "train"},
            ["channel-pruning", "quantized-training", "token-merging"],
            "30% pruned, 1 token merged per block, INT8 by training",
        ),
    ],
)
def test_a_trials_parameters_choose_its_steps(parameters, steps, title):
    recipe = recipe_for(parameters)
    assert ([step.name for step in recipe.steps], recipe.title) == (steps, title)


def test_a_rewrite_maps_over_the_graphs_that_it_suits(bundle):
    class Doubled(Rewrite):
        def rewrite(self, graph, model, context):
            if graph.get_friendly_name() == "unsuitable":
                raise InputError("it does not suit")
            port = graph.get_results()[0].input(0)
            port.replace_source_output(opset13.multiply(port.get_source_output(), np.float32(2)).output(0))
            return graph

    def last_operator(graph):
        return graph.get_results()[0].input_value(0).get_node().get_type_name()

    graphs = {name: bundle.read_model() for name in ("first", "unsuitable", "last")}
    graphs["unsuitable"].set_friendly_name("unsuitable")
    model = dataclasses.replace(Model.of(bundle), graphs=graphs)
    rewritten = Doubled().apply(model, None)
    assert [last_operator(graph) for graph in rewritten.graphs.values()] == ["Multiply", "Add", "Multiply"]
    assert [last_operator(graph) for graph in model.graphs.values()] == ["Add"] * 3
    with pytest.raises(InputError, match="does not suit"):
        Doubled().apply(dataclasses.replace(model, graphs={"only": graphs["unsuitable"]}), None)


def test_the_recipe_that_prune_records_makes_its_model_again(model, monkeypatch):
    repeated = []
    conclude = Pruning.conclude

    def also_apply(pruning, session, best):
        context = Context(session, session.request.scope, session.request.limits)
        made = best.recipe.apply(Model.of(session.source, TorchForm(pruning.trainable)), context)
        repeated.append(context.bundle_of(made).read_file("model.bin"))
        return conclude(pruning, session, best)

    monkeypatch.setattr(Pruning, "conclude", also_apply)
    options = {"sparsity": 0.5, "granularity": "filter", "thin": True, "drop": 1.0}
    result = ovdeploy.prune(model, input_shape=tiny.SHAPE, output="out.ov", **options)
    assert result.bundle.manifest.steps[-1]["transforms"] == Recipe((Masking(0.5, "filter"), Thinning())).to_json()
    assert result.parameters < result.float_parameters and repeated == [Path("out.ov/model.bin").read_bytes()]


def test_a_model_trained_for_a_smaller_input_is_balanced_at_that_size(model, images, train_images, monkeypatch):
    sides = set()
    monkeypatch.setattr(balancing, "balance", lambda _, calls: sides.update(args[0].shape[-1] for args, _ in calls))
    search = {"input_size": 8, "macs": 0, "quantization": "calibrate", "epochs": 1}
    options = {"input_shape": tiny.SHAPE, "labels": tiny.CLASSES, "allow_resize": True, "max_trials": 1, "drop": 0.5}
    ovdeploy.optimize(model, images, train_data=train_images, search=search, output="out.ov", **options)
    assert sides == {8}


def test_quantize_records_its_transform(bundle, images):
    calibrated = ovdeploy.quantize(bundle, images, output="int8.ov")
    converted = ovdeploy.quantize(bundle, weights_only=True, output="weights.ov")
    assert calibrated.bundle.manifest.steps[-1]["transforms"] == [{"name": "int8", "settings": {}}]
    assert converted.bundle.manifest.steps[-1]["transforms"] == [
        {"name": "conversion", "settings": {"precision": "int8", "weights_only": True}}
    ]


def test_a_setting_that_names_a_file_is_not_stored():
    recipe = Recipe((FloatTraining(options={"epochs": 2, "optimizer": "private/mine.py:make"}),))
    assert shareable_step({"transforms": recipe.to_json()})["transforms"] == [
        {"name": "float-training", "settings": {"epochs": 2, "optimizer": NOT_STORED}}
    ]
