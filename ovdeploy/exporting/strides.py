"""Finds the stride of an image model whose size is free: many run only where each side is a multiple of 16 or 32."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.errors import InputError
from ovdeploy.exporting.free_axes import Axis, free_axes, resized
from ovdeploy.exporting.probing import Run, attempt
from ovdeploy.signature import Limit, Signature, Tensors
from ovdeploy.tasks.abilities import MakesImages
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.samples import Transcript

# Their bits are opposite, so one of them lies in each half of any stride that is a power of two.
_FIRST_OFFSETS = (21, 42)
_POWERS_OF_TWO = (64, 32, 16, 8, 4, 2, 1)


def find_strides(run: Run, signature: Signature, example: Tensors) -> list[Limit]:
    """Return a limit for each free side of an image or a volume on which the model runs only at every n-th size.

    The model is run at sizes a little above the example's. Most run at the first two that are tried.
    """

    def runs(sizes: Mapping[Axis, int]) -> bool:
        return any(attempt(run, inputs) is not None for inputs in resized(example, sizes))

    sides = [axis for axis in free_axes(signature, example) if _is_open_side(axis, example)]
    if not sides or all(runs({axis: axis.size + offset for axis in sides}) for offset in _FIRST_OFFSETS):
        return []
    limits = []
    for axis in sides:
        runs_at = functools.cache(lambda size, axis=axis: runs({axis: size}))
        step = _step(runs_at, axis.size)
        if step > 1:
            # A model may run a little off the multiples too, and the example may be such a size.
            start = step if runs_at(-(-axis.size // step) * step) else axis.size % step
            least = next(filter(runs_at, range(start, axis.size + step, step)))
            reason = "the model itself fails at other sizes"
            limits += [Limit(name, axis.index, least, None, reason, step) for name in axis.inputs]
    return limits


def _is_open_side(axis: Axis, example: Tensors) -> bool:
    """Return whether the axis could be a side of an image or a volume, and has no known stride yet."""
    return axis.index > 0 and not axis.is_batch and axis.step == 1 and example[axis.inputs[0]].ndim > 3


def _step(runs_at: Callable[[int], bool], size: int) -> int:
    """Return the period of the sizes at which a model runs, or 1 if they have none. It is known to run at `size`."""
    half = next((offset for offset in _POWERS_OF_TWO if not runs_at(size + offset)), None)
    if half is None:
        return 1
    # A model that only has a largest size, or fails at one, shows no such pattern.
    if runs_at(size + 2 * half) and not runs_at(size + 3 * half):
        return 2 * half
    # Patches of 14 pixels, or windows of 7 patches.
    divisors = (step for step in range(3, size + 1) if size % step == 0 and not runs_at(size + step // 2))
    return next((step for step in divisors if all(runs_at(size + n * step) for n in (1, 2, 3))), 1)


def limited_to(strides: Sequence[Limit], signature: Signature, example: Tensors) -> Signature:
    """Return the signature with the strides as limits, except any that would refuse the example itself."""
    kept = (limit for limit in strides if limit.outlier(example[limit.input]) is None)
    return dataclasses.replace(signature, limits=(*signature.limits, *kept))


def rounding_to(strides: Sequence[Limit], manifest: Manifest) -> Manifest:
    """Return the manifest with a preprocessing that brings each image to multiples of the strides.

    Raise InputError if it brings all images to one size, which the model does not take.
    """
    images = manifest.modality.image_steps
    if not strides or images is None:
        return manifest
    axes = range(images.size_axes.start, images.size_axes.stop)
    if images.size:
        sizes = dict(zip(axes, images.size, strict=True))
        for limit in manifest.signature.limits:
            if limit.axis in sizes and (sizes[limit.axis] - (limit.least or 0)) % limit.step:
                raise InputError(
                    f"In this model {limit}, and the preprocessing ({images}) gives {sizes[limit.axis]}. "
                    "Change --resize or --crop."
                )
        return manifest
    steps = {limit.axis: limit.step for limit in strides if (limit.least or 0) % limit.step == 0}
    down, across = (steps.get(axis, 1) for axis in axes)
    if (down, across) == (1, 1):
        return manifest
    # Resizing there and back would blur the picture that a model makes. A line of text is padded anyway.
    task = Task.of(manifest)
    pads = isinstance(task, MakesImages) or task.label_type is Transcript
    images = dataclasses.replace(images, stride=(down, across), pads=pads)
    journal.note(f"The model does not run at every size, so images are read as: {images}")
    return dataclasses.replace(manifest, preprocessing=images)
