"""Runs the float model forwards and backwards once, for all that pruning needs to know of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openvino as ov
import torch
from torch import Tensor

from ovdeploy import journal
from ovdeploy.evaluation.memory import release_memory
from ovdeploy.graph.activation_cache import ActivationCache
from ovdeploy.graph.layers import LinearLayer, find_linear_layers
from ovdeploy.graph.nodes import consumers, descendants
from ovdeploy.graph.units import UnitLayer, weights_of
from ovdeploy.pruning.moments import Moments
from ovdeploy.pruning.products import quick_products
from ovdeploy.pruning.unit_order import UnitOrder, order_units
from ovdeploy.signature import Array, Tensors
from ovdeploy.tasks.divergence import Divergence
from ovdeploy.training.graph_module import GraphModule

# A layer's units are ranked once it has seen so many rows for each of its inputs. Later rows serve only the fit.
_RANKING_ROWS = 5
# The same, in rows, for a narrow layer.
_LEAST_RANKING_ROWS = 8000
# Every row has at least this share of the mean weight, since one draw of the gradient says little.
_LEAST_WEIGHT = 0.05
# This share of an error counts in whichever direction it lies, since the samples show only some of those that matter.
_ANY_DIRECTION = 0.1
# This share of each input's variance is taken to be its own, which keeps the covariance invertible.
_DAMPING = 0.01
_TARGETS_IN_MEMORY = 32 * 2**20
# Batches of many sizes leave gaps in the heap, which would otherwise only grow.
_BATCHES_BETWEEN_RELEASES = 2
# A unit's own measured effect is noisy, so its ratio to the modelled one counts only to this power.
_EMPHASIS = 0.8


@dataclass(frozen=True)
class RankedLayer:
    """What the survey found of one layer of heads or neurons.

    Attributes:
        order: The order in which its units go.
        means: The mean of each input of the layer that reads them.
    """

    order: UnitOrder
    means: Array


class Targets:
    """What the float model gives after each layer that is fitted again, and how much each row of that matters.

    Args:
        layers: The friendly names of those layers' products, in running order.
        folder: An empty folder for what does not fit in memory. The caller removes it afterwards.
    """

    def __init__(self, layers: Sequence[str], folder: Path) -> None:
        self.layers = list(layers)
        self._cache = ActivationCache(folder, _TARGETS_IN_MEMORY)

    def put(self, layer: int, batch: int, values: Tensor, weights: Tensor) -> None:
        """Store one batch's rows, in 16 bits: least squares averages their rounding away."""
        self._cache.put((layer, 0), batch, values.bfloat16().view(torch.int16).numpy())
        self._cache.put((layer, 1), batch, weights.numpy())

    def get(self, layer: int, batch: int) -> tuple[Tensor, Tensor]:
        """Return one batch's rows, and their weights."""
        values = torch.from_numpy(self._cache.get((layer, 0), batch)).view(torch.bfloat16).float()
        return values, torch.from_numpy(self._cache.get((layer, 1), batch))

    def packed(self, layer: int, batches: int) -> Tensors:
        """Return all that is stored of one layer for so many batches, in a few arrays."""
        values, weights = ([self._cache.get((layer, kind), batch) for batch in range(batches)] for kind in (0, 1))
        ends = np.cumsum([len(rows) for rows in values])
        return {"values": np.concatenate(values), "weights": np.concatenate(weights), "starts": ends[:-1]}

    def unpack(self, layer: int, arrays: Tensors) -> None:
        """Store what `packed` returned for one layer."""
        for kind, name in enumerate(("values", "weights")):
            for batch, rows in enumerate(np.split(arrays[name], arrays["starts"])):
                self._cache.put((layer, kind), batch, rows)


def fitted_layers(model: ov.Model, layers: Sequence[UnitLayer]) -> list[LinearLayer]:
    """Return the layers that are fitted again, in running order: those that read units, and then the model's head."""
    after = descendants(model, layers[-1].down.product)
    heads = [layer for layer in find_linear_layers(model) if layer.product.get_name() in after]
    return [layer.down for layer in layers] + heads


def fitted_tensor(layer: LinearLayer) -> ov.Output:
    """Return the tensor that a layer is fitted to: the residual sum that it goes into, or else its own output.

    Fitted to the sum, it also makes up for the errors of the layers before it.
    """
    readers = consumers(layer.output.get_node())
    is_only_added = len(readers) == 1 and readers[0].get_type_name() == "Add"
    if is_only_added and readers[0].get_output_partial_shape(0).compatible(layer.output.get_partial_shape()):
        return readers[0].output(0)
    return layer.output


def rows_of(tensor: Tensor) -> Tensor:
    """Return a layer's input or output as a matrix, with a row for each token."""
    return tensor.detach().reshape(-1, tensor.shape[-1])


def survey(
    model: ov.Model,
    layers: Sequence[UnitLayer],
    batches: Sequence[Tensors],
    divergence: Divergence,
    compile_model: Callable[[ov.Model], ov.CompiledModel],
    folder: Path,
    check_limits: Callable[[], None],
) -> tuple[list[RankedLayer], Targets]:
    """Rank the units of each of `layers`, and record the targets for fitting what is left of them.

    Args:
        model: The float graph.
        layers: Its layers of heads or neurons, in running order.
        batches: The inputs to run, in random order.
        divergence: Says which changes in the outputs matter.
        compile_model: Compiles a part of the graph.
        folder: An empty folder for the targets.
        check_limits: Raises if the time has run out.
    """
    fitted = fitted_layers(model, layers)
    module = GraphModule(model, [layer.down.product for layer in layers], compile_model)
    watched = [*map(fitted_tensor, fitted), *(layer.down.input for layer in layers)]
    names = [output.get_any_name() for output in model.outputs]
    statistics = [_Statistics(layer) for layer in layers]
    targets = Targets([layer.product.get_friendly_name() for layer in fitted], folder)
    random = np.random.default_rng(0)

    def add(number: int, batch: Tensors) -> None:
        with torch.enable_grad(), quick_products():
            outputs, values = module(batch, watched)
            gradients = _gradients(dict(zip(names, outputs, strict=True)), values, divergence, random)
        calls = len(next(iter(batch.values())))
        for place in range(len(fitted)):
            weights = _row_weights(gradients[place])
            targets.put(place, number, rows_of(values[place]), weights)
            if place < len(layers):
                read = len(fitted) + place
                statistics[place].add(values[read], gradients[read], gradients[place], weights, calls)

    for number, batch in enumerate(journal.track(batches, "Weighing the heads and neurons")):
        check_limits()
        if number % _BATCHES_BETWEEN_RELEASES == 0:
            release_memory()
        add(number, batch)

    ranked = []
    for _ in journal.track(layers, "Ranking the heads and neurons"):
        check_limits()
        release_memory()
        ranked.append(statistics.pop(0).ranked())
    return ranked, targets


def _gradients(
    outputs: dict[str, Tensor], watched: Sequence[Tensor], divergence: Divergence, random: np.random.Generator
) -> Sequence[Tensor]:
    """Return the gradient, at each watched tensor, of the outputs along one random direction that matters."""
    directions = divergence.directions({name: output.detach().numpy() for name, output in outputs.items()}, random)
    counted = [name for name in directions if outputs[name].requires_grad]
    along = [torch.from_numpy(np.nan_to_num(directions[name])) for name in counted]
    found = torch.autograd.grad([outputs[name] for name in counted], watched, along, materialize_grads=True)
    return [gradient.nan_to_num(0, 0, 0) for gradient in found]


def _row_weights(gradient: Tensor) -> Tensor:
    """Return how much each token's error counts: the length of its gradient.

    The square would be exact, but would leave all the weight on a few tokens.
    """
    lengths = rows_of(gradient).square().sum(1).sqrt()
    return lengths + _LEAST_WEIGHT * lengths.mean() + 1e-12


class _Statistics:
    """Sums what the ranking needs of one layer: how its inputs go together, and where its errors matter."""

    def __init__(self, layer: UnitLayer) -> None:
        self._layer = layer
        inputs = layer.count * layer.width
        outputs = layer.down.output.get_partial_shape()[-1].get_length()
        self._rows_left = max(_RANKING_ROWS * inputs, _LEAST_RANKING_ROWS)
        self._inputs = Moments(inputs)
        self._gradients = Moments(outputs)
        self._calls = 0
        # For each unit, the squared change in the answers if it gave only its mean, summed over the calls.
        self._by_call = torch.zeros(layer.count, dtype=torch.float64)

    def add(self, inputs: Tensor, at_inputs: Tensor, at_outputs: Tensor, weights: Tensor, calls: int) -> None:
        """Add one batch of `calls` calls: the layer's inputs, the gradients there and at its outputs, and weights."""
        rows = rows_of(inputs)
        if self._rows_left > 0:
            self._rows_left -= len(rows)
            self._inputs.add(weights, rows)
            self._gradients.add(torch.ones(len(rows)), rows_of(at_outputs))
        changes = (rows - self._inputs.means()[0]).mul_(rows_of(at_inputs))
        changes = changes.reshape(len(rows), self._layer.count, -1).sum(2)
        self._by_call += changes.reshape(math.gcd(calls, len(rows)), -1, self._layer.count).sum(1).square().sum(0)
        self._calls += calls

    def ranked(self) -> RankedLayer:
        """Return the order of the layer's units, with their errors in units of the answers' divergence."""
        layer = self._layer
        covariance, _ = self._inputs.covariances()
        variances = covariance.diagonal().clamp(min=0)
        effects = torch.from_numpy(weights_of(layer.down)[0]) @ self._directions()
        # The Kronecker factors say how units stand in for each other. What each costs alone is measured directly.
        blocks = covariance.reshape(layer.count, layer.width, layer.count, layer.width)
        own = effects.reshape(layer.count, layer.width, -1)
        modelled = (own * (blocks.diagonal(dim1=0, dim2=2).permute(2, 0, 1) @ own)).sum((1, 2)).double().clamp(min=0)
        measured = self._by_call / self._calls
        scale = float(measured.sum() / modelled.sum().clamp(min=1e-300))
        floor = 0.01 * measured.mean() + 1e-300
        emphasis = scale * ((measured + floor) / (scale * modelled + floor)) ** _EMPHASIS
        # Few rows show ties between inputs that are only chance.
        damping = _DAMPING + len(variances) / self._inputs.effective_rows / 8
        covariance.diagonal().add_(damping * variances + _DAMPING * variances.mean() + 1e-20)
        return RankedLayer(order_units(covariance, effects, layer.width, emphasis), self._inputs.means()[0].numpy())

    def _directions(self) -> Tensor:
        """Return a matrix that turns an error in the layer's outputs into one whose squared length is its harm."""
        harm = self._gradients.covariances()[0].double()
        harm *= (1 - _ANY_DIRECTION) / harm.diagonal().mean().clamp(min=1e-300)
        harm.diagonal().add_(_ANY_DIRECTION)
        factor: Tensor = torch.linalg.cholesky(harm).float()
        return factor
