"""The transform that gives a model a smaller image. `resizing.py` has the changes to the graph and the manifest."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import openvino as ov

from ovdeploy import journal
from ovdeploy.errors import InputError
from ovdeploy.settings.fields import setting
from ovdeploy.tasks.abilities import ListsObjects
from ovdeploy.training import smaller_input
from ovdeploy.training.policies import Policy
from ovdeploy.transforms import resizing
from ovdeploy.transforms.base import Context, Rewrite, Stage
from ovdeploy.transforms.model import Model


@dataclass(frozen=True)
class SmallerInput(Rewrite):
    """Shrinks the image size that the model takes, and changes its preprocessing to produce that size."""

    name = "smaller-input"
    plural = "smaller inputs"
    stage = Stage.INPUT
    changes_input = True
    can_be_trained_for = True

    input_size: int = setting(0, "The length of the image's shorter side.", searchable=True)

    @classmethod
    def applies_to(cls, model: Model, context: Context) -> str | None:
        """Return None if the model is one graph that takes a fixed-size image and gives no pixels; or else why not."""
        if len(model.graphs) > 1:
            return "it has several graphs"
        if model.manifest.signature.other_shapes:
            return "its padding is trimmed, so it has several sizes"
        try:
            resizing.preprocessing_of(model.manifest)
        except InputError as error:
            return str(error)
        return None

    @classmethod
    def report_skipped(cls, reason: str) -> None:
        """Warn that no smaller input is tried, since the user asked for one."""
        journal.warn(f"--allow-resize does nothing for this model: {reason}.")

    @classmethod
    def levels(cls, model: Model, context: Context) -> Iterator[Self]:
        """Yield the smaller sizes that the graph takes, largest first.

        A feature pyramid takes only the multiples of its largest stride, so sizes in between are skipped.
        """
        sizes = [cls(side) for side in resizing.smaller_sides(model.graph, model.manifest)]
        if sizes and all(size._refusal(model, context) for size in sizes):
            cls.report_skipped(str(sizes[-1]._refusal(model, context)))
            return
        for size in sizes:
            refusal = size._refusal(model, context)
            if refusal:
                journal.log.info("Skipping %s: %s", size.title, refusal)
            else:
                yield size

    @property
    def title(self) -> str:
        """The size in words, such as "160-pixel input"."""
        return f"{self.input_size}-pixel input"

    def rewrite(self, graph: ov.Model, model: Model, context: Context) -> ov.Model:
        """Return the graph for images of the smaller size."""
        return resizing.resized_graph(graph, model.manifest, self._size(context))

    def apply(self, model: Model, context: Context) -> Model:
        """Return the model with its graph, its signature and its preprocessing at the smaller size."""
        resized = super().apply(model, context)
        manifest = resizing.resized_manifest(model.manifest, self._size(context), resized.graph)
        return dataclasses.replace(resized, manifest=manifest)

    def training_policies(self, context: Context) -> list[Policy]:
        """Return a list with the policy that trains the torch model on images of this size.

        The list is empty without training data, for a detector, and if the torch model cannot take the size.
        """
        if context.training is None or isinstance(context.session.evaluator.task, ListsObjects):
            return []
        policy = smaller_input.SmallerInput(self._size(context))
        return [policy] if policy.suits(context.training.trainable) else []

    def _size(self, context: Context) -> resizing.Size:
        return resizing.size_for(self.input_size, context.source.graph, context.source.manifest)

    def _refusal(self, model: Model, context: Context) -> str | None:
        """Return why the model cannot take this size, or None if it can."""
        try:
            self.apply(model, context)
        except InputError as error:
            return str(error)
        return None
