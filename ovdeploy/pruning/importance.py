"""Measures what losing each channel would cost, and fits the remaining channels to stand in for it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.exporting.flattening import output_tensors
from ovdeploy.pruning.groups import Group, Removal, input_axis, positions_by_module, readers_of
from ovdeploy.training.distillation import class_logits
from ovdeploy.training.layers import by_channel, forward, watching, with_gradients

# A layer with more input channels is not refitted, since its moments would take too much memory.
_WIDEST_REFIT = 4096
# The most rows that one batch adds to a layer's moments.
_ROWS_A_BATCH = 2048


@dataclass(frozen=True)
class Importance:
    """How much each of a model's channels matters.

    Attributes:
        scores: By group, a number for each channel, comparable across groups.
        moments: By reading layer, the second moments of its input channels, and how many rows they sum.
    """

    scores: Mapping[str, Tensor]
    moments: Mapping[str, tuple[Tensor, int]]

    @classmethod
    def from_weights(cls, module: nn.Module, groups: Sequence[Group]) -> Importance:
        """Score each channel without data, by its share of the squared weights that read its group."""
        squares = {
            p.module: _by_input(module, p.module, _weight(module, p.module) ** 2) for g in groups for p in g.readers
        }
        totals = {group.name: _by_group(group, squares) for group in groups}
        return cls({name: total / total.sum().clamp(min=1e-30) for name, total in totals.items()}, {})

    @classmethod
    def from_data(
        cls, module: nn.Module, groups: Sequence[Group], calls: Iterable[Arguments], kind: str, heads: Sequence[str]
    ) -> Importance:
        """Return an `Importance` that scores each channel by how far the outputs on `calls` would move without it.

        The score is the Fisher information of a factor on the channel, which needs no labels. `kind` says what the
        first output holds: "logits", "probabilities" or "values". If `heads` names any layers, their outputs are used
        in place of the model's.
        """
        readers = readers_of(module, groups)
        # Where the data says nothing, as behind a head of zeros, the weights decide.
        scores = {name: 1e-20 * score for name, score in cls.from_weights(module, groups).scores.items()}
        moments: dict[str, tuple[Tensor, int]] = {}
        random = torch.Generator().manual_seed(0)
        ends = list[Tensor]()

        def see(name: str, values: Tensor, _: object) -> None:
            rows = by_channel(readers[name], values.detach())
            if rows.shape[1] <= _WIDEST_REFIT and len(rows):
                rows = rows[torch.randperm(len(rows), generator=random)[:_ROWS_A_BATCH]]
                total, count = moments.get(name, (0, 0))
                moments[name] = total + (rows.T @ rows).double(), count + len(rows)

        head_modules = {name: module.get_submodule(name) for name in heads}
        with with_gradients(module), watching(readers, see), watching(head_modules, lambda n, _, out: ends.append(out)):
            for call in calls:
                ends.clear()
                outputs = list(output_tensors(forward(module, call)).values())
                probe = _probe([t for t in ends or outputs if t.requires_grad], "values" if ends else kind, random)
                weights = [_weight(module, name) for name in readers]
                gradients = torch.autograd.grad(probe, weights, materialize_grads=True)
                gates = {
                    n: _by_input(module, n, w.detach() * g) for n, w, g in zip(readers, weights, gradients, strict=True)
                }
                for group in groups:
                    scores[group.name] += _by_group(group, gates).nan_to_num(0) ** 2
        return cls(scores, moments)

    @torch.no_grad()
    def refit(self, module: nn.Module, groups: Sequence[Group], removal: Removal) -> None:
        """Change the weights that stay so that they make up for the channels about to be cut, by least squares."""
        for name, gone in positions_by_module(groups, removal, reads=True).items():
            if name in self.moments:
                moments, rows = self.moments[name]
                kept = sorted(set(range(len(moments))) - set(gone))
                among = moments[kept][:, kept]
                ridge = max(1e-3, len(kept) / rows) * among.diagonal() + 1e-9 * among.diagonal().mean() + 1e-30
                shares = torch.linalg.solve(among + ridge.diag(), moments[kept][:, gone])
                weight = _weight(module, name).movedim(input_axis(module.get_submodule(name)), -1)
                weight[..., kept] += weight[..., gone] @ shares.T.to(weight.dtype)


def _probe(outputs: Sequence[Tensor], kind: str, random: torch.Generator) -> Tensor:
    """Return a scalar loss that weights the `outputs` by random noise, for measuring importance without labels.

    On average, its squared gradient tells how sharply the outputs move when a parameter changes. `kind` says whether
    the first output holds "logits", "probabilities" or "values".
    """
    total = torch.zeros(())
    for output in (output for output in outputs if output.numel()):
        if kind != "values" and output.shape == outputs[0].shape:
            logs = class_logits(output, kind == "probabilities").log_softmax(-1)
            # Weighting every class, instead of drawing one, lets the many confident samples count too.
            total = total + (logs * (logs.detach() / 2).exp() * torch.randn(logs.shape, generator=random)).sum()
        else:
            spread = (output.detach().var(correction=0) * output[0].numel()).sqrt().clamp(min=1e-12)
            total = total + (output * torch.randn(output.shape, generator=random)).sum() / spread
    return total


def _weight(module: nn.Module, name: str) -> Tensor:
    return module.get_submodule(name).get_parameter("weight")


def _by_input(module: nn.Module, name: str, values: Tensor) -> Tensor:
    """Sum a tensor of the shape of a layer's weight into one number for each of the layer's input channels."""
    return values.detach().movedim(input_axis(module.get_submodule(name)), 0).flatten(1).sum(1).double()


def _by_group(group: Group, by_reader: Mapping[str, Tensor]) -> Tensor:
    """Return one number for each of the group's channels: the sum over all the layers that read that channel.

    `by_reader` holds, by layer name, one number for each of the layer's input channels.
    """
    total = torch.zeros(group.width, dtype=torch.float64)
    for place in group.readers:
        total.index_add_(0, place.channels, by_reader[place.module][place.positions])
    return total
