"""Removes heads and neurons, and fits each remaining layer by least squares to what the float model gives there.

Each layer is fitted on the outputs of the pruned and fitted layers before it.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import openvino as ov
import torch
from torch import Tensor

from ovdeploy import journal
from ovdeploy.evaluation.memory import release_memory
from ovdeploy.graph.block_runner import BlockRunner
from ovdeploy.graph.layers import LinearLayer, find_linear_layers
from ovdeploy.graph.units import find_unit_layers, keep_units, set_linear, weights_of
from ovdeploy.pruning.moments import Moments
from ovdeploy.pruning.unit_survey import RankedLayer, Targets, fitted_tensor, rows_of
from ovdeploy.signature import Array, Tensors

# How strongly the fitted weights may be held to the model's own, as shares of the inputs' variance.
_RIDGES = (0.003, 0.02, 0.1, 0.5, 3.0)
# The choice among them is made on every so many batches, left out of a first fit...
_CHECKED_EVERY = 5
# ...up to so many rows, and on so many random mixtures of the outputs.
_CHECKED_ROWS = 4096
_CHECKED_OUTPUTS = 48
_ACTIVATIONS_IN_MEMORY = 256 * 2**20

# The weights of a batch's rows, a layer's inputs, and what its outputs lack.
_Rows = tuple[Tensor, Tensor, Tensor]


def without_units(model: ov.Model, ranked: Mapping[str, RankedLayer], kept: Mapping[str, int]) -> ov.Model:
    """Return a copy of the graph with fewer heads and neurons. Each that is gone leaves its mean in the bias.

    `ranked` and `kept` give each layer's order and its new number of units, by the name of the product that reads them.
    """
    pruned = model.clone()
    for layer in find_unit_layers(pruned):
        name = layer.down.product.get_friendly_name()
        if kept.get(name, layer.count) == layer.count:
            continue
        units = ranked[name].order.kept(kept[name])
        stays = np.isin(np.arange(layer.count), units).repeat(layer.width)
        weights, bias = weights_of(layer.down)
        keep_units(layer, units, weights[stays], bias + ranked[name].means[~stays] @ weights[~stays])
    pruned.validate_nodes_and_infer_types()
    return pruned


def refit(
    pruned: ov.Model,
    first_changed: int,
    batches: Sequence[Tensors],
    targets: Targets,
    compile_model: Callable[[ov.Model], ov.CompiledModel],
    folder: Path,
    check_limits: Callable[[], None],
) -> None:
    """Fit the layers of a pruned graph in place, one after the other.

    Args:
        pruned: The graph.
        first_changed: The place, among the targets' layers, of the first that was pruned. Earlier ones are right.
        batches: The inputs that the targets were recorded on.
        targets: What the float model gives after each layer.
        compile_model: Compiles a part of the graph.
        folder: An empty folder for the activations that do not fit in memory.
        check_limits: Raises if the time has run out.
    """
    places = {name: place for place, name in enumerate(targets.layers) if place >= first_changed}
    layers = layers_named(pruned, places)
    if not layers:
        return
    ends = list({node.get_name(): node for node in (layer.input.get_node() for layer in layers.values())}.values())
    runner = BlockRunner(pruned, batches, compile_model, folder, memory_bytes=_ACTIVATIONS_IN_MEMORY, ends=ends)
    for block in journal.track(runner.blocks, "Fitting the remaining weights"):
        check_limits()
        release_memory()
        for name, own in layers_named(block.model, places).items():
            observed = runner.observe([own.input, fitted_tensor(own)])
            weights, bias = weights_of(own)
            change, shift = _correction(_rows(observed, targets, places[name]), *weights.shape)
            for layer in (own, layers[name]):
                set_linear(layer, weights + change, bias + shift)
        if block is not runner.blocks[-1]:
            runner.advance()
    pruned.validate_nodes_and_infer_types()


def layers_named(model: ov.Model, names: Container[str]) -> dict[str, LinearLayer]:
    """Return the linear layers whose products have one of these friendly names, by that name."""
    named = {layer.product.get_friendly_name(): layer for layer in find_linear_layers(model)}
    return {name: layer for name, layer in named.items() if name in names}


def _rows(observed: Iterable[Sequence[Array]], targets: Targets, place: int) -> Iterator[_Rows]:
    for batch, arrays in enumerate(observed):
        inputs, outputs = (rows_of(torch.from_numpy(array)) for array in arrays)
        wanted, weights = targets.get(place, batch)
        yield weights, inputs, wanted - outputs


def _correction(batches: Iterable[_Rows], inputs: int, outputs: int) -> tuple[Array, Array]:
    """Return what to add to a layer's weights and to its bias, by ridge regression of what its outputs lack."""
    moments = Moments(inputs, outputs)
    checked: list[_Rows] = []
    for number, rows in enumerate(batches, 1):
        if number % _CHECKED_EVERY == 0 and sum(len(one[0]) for one in checked) < _CHECKED_ROWS:
            checked.append(rows)
        else:
            moments.add(*rows)
    ridge = _best_ridge(moments, checked) if checked else _RIDGES[len(_RIDGES) // 2]
    for rows in checked:
        moments.add(*rows)
    change = _solved(*moments.covariances(), ridge)
    mean_input, mean_lack = moments.means()
    return change.numpy(), (mean_lack - mean_input @ change).numpy()


def _best_ridge(moments: Moments, checked: Sequence[_Rows]) -> float:
    """Return the ridge under which a fit to `moments` does best on other rows."""
    weights, inputs, lacks = (torch.cat(parts) for parts in zip(*checked, strict=True))
    mixtures = torch.randn(lacks.shape[1], _CHECKED_OUTPUTS, generator=torch.Generator().manual_seed(0))
    covariance, with_lacks = moments.covariances()
    mean_input, mean_lack = moments.means()
    inputs = inputs - mean_input
    wanted = (lacks - mean_lack) @ mixtures
    errors = {
        ridge: float(weights @ (inputs @ _solved(covariance, with_lacks @ mixtures, ridge) - wanted).square().sum(1))
        for ridge in _RIDGES
    }
    return min(errors, key=errors.__getitem__)


def _solved(covariance: Tensor, with_targets: Tensor, ridge: float) -> Tensor:
    """Return the ridge regression's weights, or zeros if the samples held values that are not finite."""
    variances = covariance.diagonal().clamp(min=0)
    damped = covariance.clone()
    # Half of the ridge is the same for all inputs, so that one that is seldom active gets no large weights.
    damped.diagonal().add_(ridge * (variances + variances.mean()) / 2 + 1e-20)
    factor, failure = torch.linalg.cholesky_ex(damped)
    return torch.zeros_like(with_targets) if failure else torch.cholesky_solve(with_targets, factor)
