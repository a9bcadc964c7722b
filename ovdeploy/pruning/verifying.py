"""Finds out by running the model which groups can really be pruned.

Removing a channel must do just what zeroing it does. Tracing cannot promise that: it takes a zero-padded
shortcut, a split or a reshape for a plain connection, and the result may even run, with its channels out of step.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ovdeploy.checkpoints.loading import copy_module
from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.exporting.flattening import output_tensors
from ovdeploy.exporting.routes import plain_attention
from ovdeploy.pruning.groups import Group, cut, input_axis, positions_by_module, weighted_layers
from ovdeploy.tasks.heads import has_decoded_boxes
from ovdeploy.training.layers import by_channel, forward, watching

_TOLERANCE = 1e-3


def unsound_groups(module: nn.Module, groups: Sequence[Group], call: Arguments) -> list[Group]:
    """Return the groups for which removing a channel does not do the same as zeroing it.

    All are tried at once, and only a set that fails is halved.
    """
    if not groups or _is_sound(module, groups, call):
        return []
    if len(groups) == 1:
        return list(groups)
    half = len(groups) // 2
    return unsound_groups(module, groups[:half], call) + unsound_groups(module, groups[half:], call)


@torch.no_grad()
def _is_sound(module: nn.Module, groups: Sequence[Group], call: Arguments) -> bool:
    """Return whether cutting two channels from each group gives the same as zeroing the weights that read them."""
    removal = {group.name: sorted({0, (group.width - 1) // 2}) for group in groups}
    trial = copy_module(module)
    try:
        for name, positions in positions_by_module(groups, removal, reads=True).items():
            layer = trial.get_submodule(name)
            layer.get_parameter("weight").index_fill_(input_axis(layer), torch.tensor(positions), 0)
        expected = _everything(trial, call, positions_by_module(groups, removal, reads=False))
        cut(trial, groups, removal)
        found = _everything(trial, call, {})
    # A model with the wrong widths fails in its own way.
    except Exception:
        return False
    return len(found) == len(expected) and all(map(nearly_equal, expected, found))


def _everything(module: nn.Module, call: Arguments, without: dict[str, list[int]]) -> list[Tensor]:
    """Run the model, and return a list of every layer's output followed by the model's own outputs.

    `without` lists, by layer name, the channels to leave out of that layer's output. The layers are included because
    the model's outputs alone may not show a fault. A detector's decoded boxes are left out.
    """
    layers = weighted_layers(module)
    seen = []

    def see(name: str, _: Tensor, output: Tensor) -> None:
        columns = by_channel(layers[name], output)
        kept = torch.ones(columns.shape[1], dtype=torch.bool)
        kept[without.get(name, [])] = False
        seen.append(columns[:, kept])

    with watching(layers, see), plain_attention():
        outputs = output_tensors(forward(module, call))
    # Rounding can tip NMS another way, so a detector is compared by its heads.
    return seen + ([] if has_decoded_boxes(outputs) else list(outputs.values()))


def nearly_equal(expected: Tensor, found: Tensor) -> bool:
    """Return whether two tensors have one shape, and differ by at most a thousandth of the largest expected value."""
    if expected.shape != found.shape or not expected.numel():
        return expected.shape == found.shape
    allowed = _TOLERANCE * float(expected.float().nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found.float(), expected.float(), rtol=0, atol=allowed, equal_nan=True)
