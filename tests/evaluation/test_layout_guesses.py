"""What is guessed from the layout of the data is checked against the model's answers."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch

import lookup_models as made
import ovdeploy
import tiny
from ovdeploy import InputError
from ovdeploy.bundle.publishing import write_manifest
from ovdeploy.evaluation.layout_guesses import check_guessed_target, check_learned_classes

FEATURES = np.random.default_rng(0).integers([1, 30, 0], [7, 200, 60], (40, 3))
PRICES = FEATURES @ [100, 10, 1]


def table(header, *columns):
    np.savetxt("a.csv", np.column_stack(columns), "%g", ",", header=header, comments="")
    return "a.csv"


def test_the_last_column_is_the_target_only_if_the_model_predicts_it():
    bundle = ovdeploy.Bundle(made.pricer(names=None))
    assert check_guessed_target(bundle, table("rooms,area,age,price", FEATURES, PRICES), {}) is None
    with pytest.raises(InputError, match="seems to be 'price'"):
        check_guessed_target(bundle, table("price,rooms,area,age", PRICES, FEATURES), {})
    assert check_guessed_target(bundle, "a.csv", {"label_column": "price"}) is None
    with pytest.raises(InputError, match=r"\('age'\) may not be the target"):
        check_guessed_target(bundle, table("postcode,rooms,area,age", PRICES[::-1], FEATURES), {})


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_classifiers_last_column_is_checked_too(outputs):
    model, x = torch.nn.Linear(4, outputs, bias=False), torch.randn(100, 4)
    labels = model(x).argmax(1) + 1 if outputs > 1 else model(x)[:, 0] > 0
    bundle = ovdeploy.export(model, x[:1])
    assert check_guessed_target(bundle, table("a,b,c,d,kind", x, labels), {}) is None
    with pytest.raises(InputError, match="seems to be 'kind'"):
        check_guessed_target(bundle, table("kind,a,b,c,d", labels, x), {})


def test_sorted_folder_names_are_kept_only_in_the_models_order(bundle_copy):
    named = write_manifest(bundle_copy, dataclasses.replace(ovdeploy.Bundle(bundle_copy).manifest, labels=tuple("abc")))
    pictures = tiny.pictures(60, seed=3)
    assert check_learned_classes(named, tiny.write_folder(Path("right"), *pictures, "abc"), {}) is None
    with pytest.raises(InputError, match=r"not those of wrong in sorted order.*'b' for 'c'"):
        check_learned_classes(named, tiny.write_folder(Path("wrong"), *pictures, "acb"), {})


@pytest.mark.parametrize("verb", [ovdeploy.evaluate, ovdeploy.quantize])
def test_no_verb_scores_on_shifted_columns(verb):
    with pytest.raises(InputError, match="seems to be 'column 1'"):
        verb(made.pricer(names=None), table("", PRICES, FEATURES))
