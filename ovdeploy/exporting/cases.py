"""Makes the inputs on which an export is checked. Tracing freezes branches and sizes, so one input proves little."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.dataset import stack
from ovdeploy.errors import InputError
from ovdeploy.evaluation.parity import TOLERANCES
from ovdeploy.exporting.integer_cases import integer_cases
from ovdeploy.exporting.pixels import from_pixels, to_pixels
from ovdeploy.exporting.probing import run_example
from ovdeploy.exporting.reference import Case, Reference, Watch
from ovdeploy.exporting.size_cases import SizeCases
from ovdeploy.exporting.size_log import SizeLog
from ovdeploy.modalities.base import Modality, image_steps_of
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.signature import Limit, Signature, Tensors
from ovdeploy.tasks.heads import has_decoded_boxes
from ovdeploy.tasks.samples import Sample

# Scale and shift. Together they send most branches on a value's sign or size the other way.
_STRESSES = ((-1, 0), (0, 0), (0.01, 0), (30, 0), (1, 5), (1, -5))
# The most values in a sample that is cheap enough to run at several larger sizes.
_SMALL_SAMPLE = 1 << 18


@dataclass(frozen=True)
class Observations:
    """What a torch model's Python code did with sizes and values when it ran on the example, to guide the choice of
    check inputs.

    `log` lists the sizes that it read and compared. `watch` runs the model on other inputs, and returns their outputs
    with such a log.
    """

    log: SizeLog
    watch: Watch
    # Given where Python reads the inputs' values: the whole numbers that it compares them with.
    thresholds: Collection[int] | None


@dataclass(frozen=True)
class Cases:
    """All the inputs on which an export is checked, each with the outputs that the original gives for it."""

    # The example first. A mismatch on these is the easier one to understand, so they are run first.
    usual: Sequence[Case]
    further: Sequence[Case] = ()
    # Beyond these lie branches that no case takes.
    unchecked: Sequence[Limit] = ()
    other_example: Callable[[], Case | None] = lambda: None

    def __iter__(self) -> Iterator[Case]:
        yield from (*self.usual, *self.further)

    def within(self, signature: Signature) -> Cases:
        """Return only the cases whose inputs have shapes and values that the signature allows."""

        def fits(case: Case) -> bool:
            has_right_shapes = all(spec.fits(case.inputs[spec.name].shape) for spec in signature.inputs)
            return has_right_shapes and all(
                limit.outlier(case.inputs[limit.input]) is None for limit in signature.limits
            )

        free = {(spec.name, axis) for spec in signature.inputs for axis, size in enumerate(spec.shape) if size is None}
        unchecked = [limit for limit in self.unchecked if (limit.input, limit.axis) in free]
        usual = [case for case in self.usual if fits(case)]
        further = [case for case in self.further if fits(case)]
        return dataclasses.replace(self, usual=usual, further=further, unchecked=unchecked)


def make_cases(
    reference: Reference,
    signature: Signature,
    example: Tensors,
    samples: Sequence[Sample],
    outputs: Tensors | None = None,
    observed: Observations | None = None,
) -> Cases:
    """Return the inputs to check an export on, each with the original model's outputs.

    They are the example, the real `samples`, and made-up inputs of other values and sizes. `outputs` are the model's
    outputs for the example, if they are known already. `observed` adds inputs that should take the model's other Python
    branches. Raise InputError if the model gives only NaN or infinity on the usual inputs.
    """
    first = reference.case("the example", example) if outputs is None or reference.embedded else None
    first = first or reference.known("the example", example, outputs or run_example(reference.run, example))
    first = dataclasses.replace(first, log=observed.log if observed else None)
    usual = [first, reference.varied("another input", example)]
    for number, sample in enumerate(samples, 1):
        usual.append(reference.case(f"sample {number} of the data", stack([sample], signature.fixed_batch)))
    thresholds = observed.thresholds if observed else None
    stresses = () if thresholds is None else _STRESSES
    for scale, shift in stresses:
        moved = {n: a * np.float32(scale) + np.float32(shift) if a.dtype.kind == "f" else a for n, a in example.items()}
        case = reference.case(f"the example times {scale} plus {shift}", moved)
        usual.append(None if case and _has_tied_objects(case.expected) else case)
    sizes = SizeCases(reference, signature, first, observed.watch if observed else None)
    # A graph's file may call an axis free that is not. No tracing can freeze it, so that does no harm.
    usable = [case for case in (*usual, *sizes.usual(must_vary=observed is not None)) if case and case.is_informative]
    if not usable:
        raise InputError(
            "The model gives only NaN or infinity on every input tried, so an export cannot be checked. "
            "Check the weights, or give a realistic --example or --data."
        )
    further = [
        case for case in (*integer_cases(reference, example, thresholds), *sizes.further()) if case.is_informative
    ]
    return Cases(usual=usable, further=further, unchecked=sizes.unchecked, other_example=sizes.other_example)


def _has_tied_objects(outputs: Tensors) -> bool:
    """Return whether most of the objects in a detector's outputs have the same score, as in a blank image.

    Rounding then decides which objects are kept, so two correct models may disagree.
    """
    scores = outputs["scores"] if has_decoded_boxes(outputs) else np.zeros(0)
    return bool(scores.size > 1 and np.mean(np.diff(np.sort(scores, None)) < 1e-6) > 0.5)


def realistic_example(
    example: Tensors, manifest: Manifest, samples: Sequence[Sample], *, any_size: bool
) -> Tensors | None:
    """Return a better input than the made-up `example` to derive the check's inputs from, or None if there is none.

    That is a real sample of the example's shapes, or with `any_size` any small one; or else random pixels.
    """
    for sample in samples:
        real = stack([sample], manifest.signature.fixed_batch)
        is_alike = all(real[name].shape == array.shape for name, array in example.items())
        if is_alike or (any_size and sum(array.size for array in real.values()) <= _SMALL_SAMPLE):
            return real
    return _in_pixel_range(example, manifest.preprocessing)


def _in_pixel_range(example: Tensors, modality: Modality | None) -> Tensors | None:
    """Return a replacement for the example, made of random pixels, if the image model expects values far above 1.

    That is a model whose preprocessing leaves pixels at about 0 to 255, for which a random example near zero is
    unrealistic. Return None for every other model.
    """
    images = image_steps_of(modality)
    if images is None or len(example) > 1:
        return None
    ((name, like),) = example.items()
    if like.dtype.kind != "f" or min(images.std) > 0.05:
        return None
    pixels = np.random.default_rng(0).integers(0, 256, to_pixels(like, images).shape, np.uint8)
    return {name: from_pixels(pixels, images).astype(like.dtype)}


def with_pixel_ranges(cases: Cases, reference: Reference, images: ImagePreprocessing) -> Cases:
    """Return the cases plus a random image in two scales: normalised as `images` says, and with raw values from 0 to
    255.

    This is for a model whose input range is unknown. A model may hardly respond to a range that it was not made for,
    and then even a wrong export would agree with it.
    """
    ((name, like),) = cases.usual[0].inputs.items()
    pixels = reference.rng.integers(0, 256, to_pixels(like, images).shape, np.uint8)
    unscaled = dataclasses.replace(images, mean=(0.0,), std=(1 / 255,))
    ranges = {"random pixels": images}
    if images != unscaled:
        ranges["pixels from 0 to 255"] = unscaled
    made = (reference.case(told, {name: from_pixels(pixels, spec).astype(like.dtype)}) for told, spec in ranges.items())

    def unless_unstable(case: Case) -> Case:
        # Outside its range a model may also amplify rounding without bound, which says nothing against the export.
        def noise(tolerance: float) -> Tensors:
            own = case.noise(tolerance) if case.noise else {}
            changes = reference.rounding(case.inputs, case.expected)
            allowed = {k: TOLERANCES["fp32"] * np.abs(a).max(initial=1) for k, a in case.expected.items()}
            return own | {k: np.asarray(np.inf) for k, c in changes.items() if c.max(initial=0) > allowed[k]}

        return dataclasses.replace(case, noise=noise)

    finite = [
        unless_unstable(case) for case in made if case and all(np.isfinite(a).all() for a in case.expected.values())
    ]
    return dataclasses.replace(cases, further=[*cases.further, *finite])
