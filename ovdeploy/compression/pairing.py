"""Makes any two models of one task fit to be scored side by side: the same task, classes and order of classes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.labels import are_placeholders, indices_by_name
from ovdeploy.errors import InputError, first_few
from ovdeploy.evaluation.kept_outputs import with_kept_outputs
from ovdeploy.runtime.sequences import Runner
from ovdeploy.runtime.towers import LazyTower, towers_of
from ovdeploy.signature import Signature, Tensors
from ovdeploy.tasks.abilities import ListsObjects
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.samples import Transcript


@dataclass(frozen=True)
class Side:
    """One of two models that are compared.

    Attributes:
        name: What messages call it.
        bundle: The model as it ships.
        manifest: How its outputs are read here. Both sides have the same class names, in the old model's order.
        class_order: The model's own index of each of those classes, if its order is another.
    """

    name: str
    bundle: Bundle
    manifest: Manifest
    class_order: tuple[int, ...] | None = None

    def runner(self, engine: Runner) -> Runner:
        """Return a runner that gives the outputs of the bundle's `engine` as `manifest` describes them."""
        axes = _class_axes(self.manifest) if self.class_order else {}
        return _Restated(
            with_kept_outputs(engine), self.manifest.signature, axes, self.class_order or (), towers_of(engine)
        )


@dataclass(eq=False)
class _Restated:
    """Gives a model's outputs the names in `signature`, and takes their classes in `order` along `axes`."""

    model: Runner
    signature: Signature
    axes: dict[str, int]
    order: tuple[int, ...]
    towers: Mapping[str, LazyTower]

    def map(self, stream: Iterable[Tensors]) -> Iterator[Tensors]:
        names = [spec.name for spec in self.signature.outputs]
        for outputs in self.model.map(stream):
            named = dict(zip(names, outputs.values(), strict=True))
            yield named | {name: named[name].take(self.order, axis) for name, axis in self.axes.items()}


def paired(old: Side, new: Side) -> tuple[Side, Side]:
    """Return both sides with one task and one order of classes, or raise InputError if their answers cannot be matched.

    Where only one of them knows its task or the names of its classes, the other is taken to have the same.
    """
    old, new = _with_task_of(new, old), _with_task_of(old, new)
    if old.manifest.task != new.manifest.task:
        raise InputError(
            f"The task of {old.name} is '{old.manifest.task}', and that of {new.name} is '{new.manifest.task}'. A "
            "verdict needs two models of one task; if they are that, name it with --task."
        )
    old, new = _with_same_classes(old, new)
    outputs, own = old.manifest.signature.outputs, new.manifest.signature.outputs
    if len(outputs) == len(own) == 1 and not isinstance(Task.of(new.manifest), ListsObjects):
        renamed = (dataclasses.replace(own[0], name=outputs[0].name),)
        new = _changed(new, signature=dataclasses.replace(new.manifest.signature, outputs=renamed))
    return old, new


def _changed(side: Side, **fields: object) -> Side:
    return dataclasses.replace(side, manifest=dataclasses.replace(side.manifest, **fields))  # type: ignore[arg-type]


def _with_task_of(other: Side, side: Side) -> Side:
    """Return `side` with the task of `other`, if only that one is known and the outputs allow it."""
    is_guess = other.manifest.task_known and not side.manifest.task_known
    if is_guess and Task.of(other.manifest).accepts(side.manifest.signature.outputs):
        return _changed(side, task=other.manifest.task, task_known=True)
    return side


def _with_same_classes(old: Side, new: Side) -> tuple[Side, Side]:
    """Return both sides with the same class names in the same order."""
    before, after = old.manifest, new.manifest
    # A speech model's classes are its own letters, and only its transcripts are compared.
    if Task.of(before).label_type is Transcript:
        return old, new
    if before.class_count and after.class_count and before.class_count != after.class_count:
        raise InputError(
            f"{old.name} has {before.class_count} classes and {new.name} has {after.class_count}, so their answers "
            "cannot be matched. Score each with 'ovdeploy evaluate'."
        )
    if before.labels == after.labels:
        return old, new
    names = before.labels or ()
    places = indices_by_name(names, after)
    order = tuple(places.get(name, -1) for name in names)
    like_old = _changed(new, labels=before.labels, label_ids=before.label_ids)
    if names and sorted(order) == list(range(len(names))):
        return old, _reordered(like_old, order, old.name)
    if are_placeholders(after.labels or ()):
        journal.assume("the second model's classes, which have no names, are the first's in the same order")
        return old, like_old
    if are_placeholders(names):
        journal.assume("the first model's classes, which have no names, are the second's in the same order")
        return _changed(old, labels=after.labels, label_ids=after.label_ids), new
    unmatched = [name for name in names if name not in places]
    if 2 * len(unmatched) < len(names) and all(place in (own, -1) for own, place in enumerate(order)):
        journal.assume(f"the classes {first_few(unmatched, 3)} are only renamed, since all others keep their places")
        return old, like_old
    raise InputError(
        f"The classes of {old.name} ({first_few(unmatched or names)}) cannot be matched by name with those of "
        f"{new.name} ({first_few(after.labels or ())}). Export one of them with --labels and the other's names."
    )


def _reordered(side: Side, order: Sequence[int], other: str) -> Side:
    """Return `side` with its classes to be taken in `order`, or raise InputError if its outputs do not allow that."""
    if list(order) == sorted(order):
        return side
    if not _class_axes(side.manifest):
        raise InputError(
            f"{side.name} has the classes of {other} in another order, and its outputs have no one axis of class "
            "scores to reorder. Score each with 'ovdeploy evaluate'."
        )
    journal.note("The models have their classes in different orders, so those are matched by name")
    return dataclasses.replace(side, class_order=tuple(order))


def _class_axes(manifest: Manifest) -> dict[str, int]:
    """Return the axis of classes in each output that holds the answers. It is empty if that cannot be told."""
    task = Task.of(manifest)
    first = task.outputs[0]
    axes = [axis for axis, size in enumerate(first.shape) if axis and size == manifest.class_count]
    if len(axes) != 1 or isinstance(task, ListsObjects):
        return {}
    answers = {first.name, *task.answer_outputs}
    return {spec.name: axes[0] for spec in task.outputs if spec.name in answers and spec.shape == first.shape}


def take_same_inputs(old: Side, new: Side) -> bool:
    """Return whether the two models take the same tensors for a sample, so that the data need be read only once.

    A plain graph, which has no preprocessing, takes the other's if its inputs are the same.
    """

    def inputs(side: Side) -> object:
        return [(spec.name, spec.shape[1:], spec.dtype, spec.other_shapes) for spec in side.manifest.signature.inputs]

    steps = old.manifest.preprocessing, new.manifest.preprocessing
    is_prepared_alike = steps[0] == steps[1] and old.bundle.modality_files() == new.bundle.modality_files()
    return inputs(old) == inputs(new) and (None in steps or is_prepared_alike)


def give_like_outputs(old: Side, new: Side) -> bool:
    """Return whether the two models' outputs can be compared number by number."""

    def form(manifest: Manifest) -> object:
        shapes = {spec.name: spec.shape[1:] for spec in manifest.signature.outputs}
        return shapes, manifest.probabilities, manifest.output_range

    def framing(side: Side) -> object:
        images = side.manifest.modality.image_steps
        return (images.resize, images.longest_side, images.crop, images.letterbox) if images else None

    if form(old.manifest) != form(new.manifest):
        return False
    # An output for each pixel or token depends on how the item was cut up.
    has_places = any(len(spec.shape) > 2 for spec in old.manifest.signature.outputs)
    return not has_places or take_same_inputs(old, new) or (framing(old) is not None and framing(old) == framing(new))
