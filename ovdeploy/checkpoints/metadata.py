"""Holds what a model's library or checkpoint says about how to use it, such as its task, labels and preprocessing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import resources
from typing import Any, NamedTuple

from ovdeploy.modalities.base import Modality
from ovdeploy.tasks.decoders import Decoder
from ovdeploy.tasks.model_facts import Matching

# The attribute in which a wrapped module keeps a call that it was calibrated on.
EXAMPLE = "ovdeploy_example"


class Arguments(NamedTuple):
    """An example call of a module's forward, as positional and keyword arguments."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


@dataclass(frozen=True)
class Unfollowed:
    """Says that a bundle cannot reproduce a model's own preprocessing.

    `reason` is the message for the user, and `options` names the export options, such as "resize", that the user must
    give instead.
    """

    reason: str
    # Empty where no option can, and the reason names the next step.
    options: tuple[str, ...] = ()


@dataclass(frozen=True)
class ModelMetadata:
    """What a model's library or checkpoint says about how to use it. Whatever is unknown keeps its default."""

    preprocessing: Modality | None = None
    # Whether the preprocessing is only the architecture's usual one, not read from the model's own config.
    guessed: bool = True
    labels: tuple[str, ...] | None = None
    label_ids: tuple[str, ...] | None = None
    task: str | None = None
    # What the preprocessing keeps in a bundle, such as a tokenizer.
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    example: Any = field(default=None, repr=False)
    # Whether ovdeploy made the example up. Any other may be a sample of the user's data, and is never stored.
    example_is_made_up: bool = False
    # By input position. A program that lists its free axes allows no others, not even the batch.
    free_axes: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    shapes_are_final: bool = False
    # The outputs worth keeping, where the model gives more.
    outputs: tuple[str, ...] | None = None
    input_names: tuple[str, ...] | None = None
    output_range: tuple[float, float] | str | None = None
    # A detector's decoder; or only its family's name, before the outputs have been seen.
    decoder: Decoder | str | None = None
    # The options whose values in the preprocessing are a guess, where `guessed` does not say so of them all.
    guessed_options: tuple[str, ...] = ()
    unfollowed: Unfollowed | None = None
    # For weights that a verb pruned or trained: the fingerprint of the model that their budget counts from.
    original: str | None = None
    # How its embeddings are compared, where that is not by cosine.
    similarity: str | None = None
    # How an image and text model scores an image against a text.
    matching: Matching | None = None


def imagenet_classes() -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the names and the WordNet ids of ImageNet's 1,000 classes."""
    from torchvision.models import ResNet18_Weights

    return tuple(ResNet18_Weights.DEFAULT.meta["categories"]), imagenet_ids()


def imagenet_ids() -> tuple[str, ...]:
    return tuple((resources.files(__package__) / "imagenet_ids.txt").read_text(encoding="ascii").split())
