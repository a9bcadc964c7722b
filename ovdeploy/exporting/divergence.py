"""Compares two models module by module."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.exporting.compared_graph import Activations, ComparedModel
from ovdeploy.exporting.probing import run_example
from ovdeploy.signature import Array, Tensors


@dataclass(frozen=True)
class LayerDifference:
    """How far two models' outputs are apart at one module.

    Attributes:
        module: The module's name in the torch model.
        error: The largest difference, as a share of the module's largest output.
        match: Whether that is within the tolerance.
    """

    module: str
    error: float
    match: bool


def compare_layers(
    first: ComparedModel, second: ComparedModel, inputs: Tensors, tolerance: float
) -> tuple[LayerDifference, ...]:
    """Run both models on `inputs`, and return how far their outputs are apart at each module that both have.

    Raise InputError if they have no module in common.
    """
    run_example(second.run, inputs)
    ours = first.activations(inputs)
    theirs = second.activations(inputs)
    differences = []
    for module in (name for name in ours if name in theirs):
        errors = list(_errors(ours[module], theirs[module]))
        if errors:
            # An export folds a normalisation into the layer before it, which then gives the former's output.
            errors += _errors(_folded_into(module, ours, theirs), theirs[module])
            errors += _errors(ours[module], _folded_into(module, theirs, ours))
            differences.append(LayerDifference(module, min(errors), min(errors) <= tolerance))
    if not differences:
        raise InputError("The two models share no module names, so --layers has nothing to compare.")
    return tuple(differences)


def _folded_into(module: str, side: Activations, other: Activations) -> list[Array]:
    """Return the outputs, in `side`, of the modules that run right after `module` and are missing from `other`.

    `side` and `other` hold two models' outputs by module. An export may have folded such a module, as it does a
    BatchNorm, into `module`, which then gives that module's output.
    """
    names = list(side)
    outputs = []
    for name in names[names.index(module) + 1 :]:
        if name in other and not module.startswith(f"{name}."):
            break
        outputs += side[name]
    return outputs


def _errors(expected: list[Array], actual: list[Array]) -> Iterable[float]:
    for wanted in expected:
        for got in actual:
            if got.shape == wanted.shape and got.size:
                exact = np.nan_to_num(wanted).astype(np.float64)
                yield float(np.abs(exact - np.nan_to_num(got)).max() / max(np.abs(exact).max(), 1e-7))
