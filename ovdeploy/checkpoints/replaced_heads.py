"""Gives a library's classifier the head that its user trained in place of its own, as the weights' names show it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ovdeploy import journal
from ovdeploy.checkpoints.reading import Weights
from ovdeploy.errors import InputError, choose

# The argument that names the head's layers without weights, of which a checkpoint shows only the places.
HEAD_LAYERS = "head_layers"
_WITHOUT_WEIGHTS: dict[str, Callable[[], nn.Module]] = {
    # Its rate is not stored, and changes no output.
    "dropout": lambda: nn.Dropout(0),
    "flatten": nn.Flatten,
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "hardswish": nn.Hardswish,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "softmax": lambda: nn.Softmax(1),
    "log_softmax": lambda: nn.LogSoftmax(1),
}


@dataclass(frozen=True)
class SavedHead:
    """A head of linear layers and batch norms that a checkpoint has in place of the architecture's own.

    Attributes:
        path: The name of the module that it replaces.
        layers: Its layers with weights, by their place in an nn.Sequential. A bare linear layer has the place None.
    """

    path: str
    layers: dict[int | None, nn.Module]

    @classmethod
    def of(cls, module: nn.Module, weights: Weights) -> SavedHead | None:
        """Return the head that the weights have for the module's last linear layer, or for the sequence that ends in
        it. Return None if they have the module's own head, or one of other layers.
        """
        linear = [name for name, layer in module.named_modules() if isinstance(layer, nn.Linear)]
        if not linear:
            return None
        own = module.state_dict().keys()
        parent = linear[-1].rpartition(".")[0]
        in_a_sequence = parent and isinstance(module.get_submodule(parent), nn.Sequential)
        for path in (linear[-1], parent) if in_a_sequence else (linear[-1],):
            saved = {name: tensor for name, tensor in weights.items() if name.startswith(f"{path}.")}
            if saved.keys() - own:
                layers = _layers({name.removeprefix(f"{path}."): tensor for name, tensor in saved.items()})
                return cls(path, layers) if layers else None
        return None

    @property
    def gaps(self) -> list[int]:
        """The places of the layers that have no weights."""
        last = max(place or 0 for place in self.layers)
        return [place for place in range(last) if place not in self.layers]

    def put_into(self, module: nn.Module, names: Sequence[str] | None = None) -> None:
        """Replace the module's head by this one, with the layers of these `names` in its gaps, and then at its end.

        Without names, the gaps change nothing in a batch of vectors.
        """
        fillers = [_WITHOUT_WEIGHTS[name]() for name in names or ["flatten"] * len(self.gaps)]
        places = (place for place in itertools.count() if place not in self.layers)
        layers = self.layers | dict(zip(places, fillers, strict=False))
        head = layers[None] if None in layers else nn.Sequential(*(layers[place] for place in range(len(layers))))
        module.set_submodule(self.path, head)


def _layers(saved: Weights) -> dict[int | None, nn.Module] | None:
    """Return empty layers for a head's weights, by their places; or None unless they are linear ones or batch norms."""
    parts: dict[int | None, dict[str, Any]] = {}
    for name, tensor in saved.items():
        match = re.fullmatch(r"(?:(\d\d?)\.)?(\w+)", name)
        if match is None:
            return None
        parts.setdefault(int(match[1]) if match[1] else None, {})[match[2]] = tensor
    layers: dict[int | None, nn.Module] = {}
    for place, tensors in parts.items():
        if "running_mean" in tensors:
            layers[place] = nn.BatchNorm1d(tensors["running_mean"].numel(), affine="weight" in tensors)
        elif "weight" in tensors and tensors["weight"].ndim == 2:
            outputs, inputs = tensors["weight"].shape
            layers[place] = nn.Linear(inputs, outputs, bias="bias" in tensors)
        else:
            return None
    return None if None in layers and len(layers) > 1 else layers


def replace_head(module: nn.Module, weights: Weights, given: Any) -> list[str] | None:
    """Give the module, in place, the head that the weights have. Return the names of its layers without weights.

    `given` is the user's list of those. Raise InputError if they are needed, because one may be an activation.
    """
    head = SavedHead.of(module, weights)
    if head is None:
        if given:
            raise InputError(f"{HEAD_LAYERS} is for a replaced head, and the weights have none.")
        return None
    typed = re.findall(r"\w+", given) if isinstance(given, str) else list(given or ())
    names = [choose("layer", name, _WITHOUT_WEIGHTS) for name in typed]
    if None in head.layers:
        if names:
            raise InputError(f"{HEAD_LAYERS} is for a sequence of layers, and '{head.path}' is one linear layer.")
    elif not names and len(head.layers) == 1:
        # Weights cannot show what follows the last layer, either.
        example = ",".join([*["dropout"] * len(head.gaps), "sigmoid"])
        journal.assume(
            f"'{head.path}' was replaced by {'dropout and ' if head.gaps else ''}a linear layer with nothing after it "
            f"(name the layers without weights, as in --arch-arg {HEAD_LAYERS}={example})"
        )
    elif len(names) < len(head.gaps):
        known = {place: type(layer).__name__ for place, layer in head.layers.items()}
        shown = ", ".join(known.get(place, "?") for place in range(len(known) + len(head.gaps)))
        example = ",".join(["relu", *["dropout"] * len(head.gaps)][: len(head.gaps)])
        raise InputError(
            f"'{head.path}' was replaced by a head of {shown}, and weights cannot tell the layers without any. Name "
            f"those {len(head.gaps)} in order, and then any at its end, such as --arch-arg {HEAD_LAYERS}={example}; "
            f"choose from {', '.join(_WITHOUT_WEIGHTS)}. For any other head, name your own factory with --arch."
        )
    head.put_into(module, names)
    return names or None


def with_any_saved_head(module: nn.Module, weights: Weights) -> nn.Module:
    """Return the module with the layers of the head that the weights have, only to compare its names and shapes."""
    if head := SavedHead.of(module, weights):
        head.put_into(module)
    return module
