"""Image to image: the first output is a picture, as in super-resolution, denoising and enhancement, or a depth map."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from ovdeploy import journal
from ovdeploy.errors import InputError
from ovdeploy.modalities.base import is_raw
from ovdeploy.modalities.image import Geometry
from ovdeploy.modalities.image_graph import Axes
from ovdeploy.signature import Array, Tensors, TensorSpec, format_shape, to_array
from ovdeploy.symbolic import Symbols
from ovdeploy.tasks.abilities import (
    ChecksParts,
    ChoosesLoss,
    ConvertsLabels,
    DecodesInGraph,
    InferredFromLabels,
    MakesImages,
    MayTakeMasks,
    PreparesTargets,
    ReportsChanges,
    ReviewsLabels,
    ScoresAgainstFloat,
    SeesHiddenChanges,
)
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import Answer, AnswerPairs, Changes, SampleChange
from ovdeploy.tasks.depth import delta1, fitted
from ovdeploy.tasks.graph_decoding import Decoded, picture
from ovdeploy.tasks.image_checks import (
    colour_check,
    compact,
    flat_colour_problem,
    flat_map_problem,
    tiles_of,
    value_spread,
)
from ovdeploy.tasks.image_form import ImageForm, read_target_array
from ovdeploy.tasks.image_quality import mean_squared_error, psnr, ssim
from ovdeploy.tasks.judging import beside_other_outputs, plain_checks
from ovdeploy.tasks.mask_labels import are_colour_images
from ovdeploy.tasks.metrics import Check, Metric
from ovdeploy.tasks.model_facts import ModelFacts
from ovdeploy.tasks.planes import input_planes, region, resized, shared_part, size_of
from ovdeploy.tasks.prediction import Prediction
from ovdeploy.tasks.reporting import largest_changes
from ovdeploy.tasks.samples import Sample, TargetImage
from ovdeploy.tasks.segmentation import Segmentation

# What the float model scores against itself: about the rounding of 8-bit pixels.
EQUAL_PSNR = 60.0
# Targets are often a few pixels larger than a whole multiple of the input.
_SPARE_PIXELS = 8
# How many values of each output are kept to report its changes.
_POINTS = 1024
# A change in the scale of the depths by this share is worth a warning.
_NOTABLE_SCALE = 0.05

Measure = Callable[[Array, Array], float]


class ImageToImage(
    Task,
    InferredFromLabels,
    ReviewsLabels,
    PreparesTargets,
    ConvertsLabels,
    MayTakeMasks,
    MakesImages,
    ChecksParts,
    ScoresAgainstFloat,
    ChoosesLoss,
    ReportsChanges,
    SeesHiddenChanges,
    DecodesInGraph,
):
    """Makes an image or a depth map from an image.

    Targets are kept as the model would give them, so that any metric or loss can compare the two.
    """

    name = "image-to-image"
    needs = "a float first output of shape [batch, 1 or 3, height, width], channels last, or [batch, height, width]"
    label_type = TargetImage
    decodes_first_output = True
    metrics: ClassVar = {
        "ssim": lambda task: task.against_targets("ssim", ssim),
        "psnr": lambda task: task.against_targets("psnr", psnr),
        "delta1": lambda task: task.depth_accuracy(),
        **Task.metrics,
    }

    @classmethod
    def accepts(cls, outputs: Sequence[TensorSpec]) -> bool:
        shape = outputs[0].shape
        has_channels = len(shape) == 4 and (shape[1] in (1, 3, None) or shape[3] in (1, 3))
        return outputs[0].dtype.startswith("float") and (len(shape) == 3 or has_channels) and shape[-2:] != (1, 1)

    def __init__(self, manifest: ModelFacts) -> None:
        super().__init__(manifest)
        self._form = ImageForm(manifest)

    @property
    def is_depth(self) -> bool:
        """Whether the output is a depth map, and not a picture."""
        return self._form.is_depth

    def fits(self, targets: Sequence[Any]) -> bool:
        if self.manifest.task_known:
            return True
        return not self._are_masks(targets) if self.manifest.output_range else are_colour_images(targets)

    def for_labels(self, targets: Sequence[Any]) -> Task:
        if self.manifest.task_known or not self._are_masks(targets):
            return self
        journal.assume(f"the task is '{Segmentation.name}', from the labels (override with --task)")
        return self._as_segmenter().for_labels(targets)

    def label_reader(self, targets: Iterable[Any]) -> Callable[[Any], Any] | None:
        if self.manifest.task_known:
            return None
        rest = iter(targets)
        first = list(itertools.islice(rest, 1))
        return self._as_segmenter().label_reader(itertools.chain(first, rest)) if self._are_masks(first) else None

    def for_masks(self) -> Task | None:
        """Return a segmentation task for this model, to use if the data's labels are masks.

        Return None if the model is known to be image-to-image, or if its outputs do not suit segmentation.
        """
        return None if self.manifest.task_known or not Segmentation.accepts(self.outputs) else self._as_segmenter()

    def target_from(self, label: Any, context: Geometry | None) -> Any:
        """Return a target image as the model would give it, cropped and resized as its input was.

        Files, Pillow images and uint8 arrays are read as pictures. Other arrays are in the model's own units.
        """
        if not is_raw(label):
            if not hasattr(label, "shape"):
                return label
            label = to_array(label)
            if label.ndim not in (2, 3):
                return label
            if not self.manifest.task_known and self._are_masks([label]):
                return self._as_segmenter().target_from(label, context)
        elif isinstance(label, str | os.PathLike) and os.fspath(label).lower().endswith(".npy") and not self.is_depth:
            label = read_target_array(label)
        return self._form.target(label, context)

    def decode(self, outputs: Tensors, context: Geometry | None, **options: Any) -> Prediction:
        planes = self.image(outputs)
        if context:
            of_original, of_input = shared_part(context)
            # A model that enlarges does so to the original too.
            factors = [
                1 if self.is_depth else max(a / b, 1) for a, b in zip(planes.shape[1:], context.size, strict=True)
            ]
            whole = tuple(round(side * factor) for side, factor in zip(context.original, factors, strict=True))
            interpolation = "bilinear" if self.is_depth else "bicubic"
            planes = resized(planes, size_of(region(of_original, whole)), interpolation, of_input)
        return Prediction((), (), (), values=np.array(planes[0]) if self.is_depth else self._form.pixels(planes))

    def image(self, outputs: Tensors) -> Array:
        """Return one sample's output as [channels, height, width] on a 0–1 scale. Depths stay as they are."""
        return self._form.scaled(self._form.planes(outputs))

    def decode_in_graph(self, outputs: Symbols, axes: Axes | None) -> Decoded | None:
        scale = None if self.is_depth else self._form.black_and_span(self._form.shape[0] or 3)
        if axes is None:
            return None
        return picture(self.manifest, outputs, axes, scale, channels_last=self._form.has_channels_last)

    def default_metric(self, targets: Sequence[Any]) -> str:
        """Return the name of the default metric: "ssim" for images, and "delta1" for depth maps."""
        if np.ndim(targets[0]) not in (2, 3):
            return super().default_metric(targets)
        return "delta1" if self.is_depth else "ssim"

    def against_targets(self, name: str, measure: Measure) -> Metric:
        """Return a metric that applies `measure` to each output image and its target."""
        return Metric(
            name,
            lambda outputs, sample: measure(*self._pair(outputs, sample)),
            is_share=measure is ssim,
            is_gradual=True,
        )

    def depth_accuracy(self) -> Metric:
        """Return the metric delta1: the share of pixels whose depth is close to the target's."""
        if not self.is_depth:
            raise InputError("delta1 is for depth maps. Export with --output-range depth, or use psnr or ssim.")
        return Metric("delta1", lambda outputs, sample: delta1(*self._depth_pair(outputs, sample)), is_gradual=True)

    def agreement_metric(self) -> Metric:
        return beside_other_outputs(self, self._against_float("agreement", ssim))

    def without_labels(self, metric: Metric) -> Metric | None:
        if metric.name == "psnr":
            journal.note(
                f"The data has no targets, so PSNR is against the float model, which counts as {EQUAL_PSNR:g} dB: "
                f"--drop 20 asks for {EQUAL_PSNR - 20:g} dB"
            )
            return dataclasses.replace(
                self._against_float("psnr", functools.partial(psnr, most=EQUAL_PSNR)), is_share=False
            )
        if metric.name == "ssim":
            journal.note("The data has no targets, so SSIM is against the float model")
            return self._against_float("ssim", ssim)
        return None

    @property
    def answer_outputs(self) -> list[str]:
        return [self.outputs[0].name]

    def checks(self, metric: Metric, targets: Sequence[Any]) -> tuple[Check, ...]:
        if metric.name in self.metrics.keys() - Task.metrics.keys():
            problem = flat_map_problem if self.is_depth else flat_colour_problem
            return (colour_check(self._form, self._pair, problem),)
        return plain_checks(metric)

    def loss(self, metric: Metric, targets: Sequence[Array]) -> str:
        if metric.name == "mse":
            return "mse"
        return "fitted-l1" if self.is_depth else "l1"

    def answer(self, outputs: Tensors, sample: Sample, metric: Metric) -> Answer:
        """Summarise one sample's output for the report: two mean squared errors, and then some of its pixels.

        The errors are those of the output and of the merely resized input against the target, or NaN without a target.
        """
        image = self.image(outputs)
        errors = [math.nan, math.nan]
        has_target = metric.name in ("psnr", "ssim") and not (metric.imitate or self.is_depth)
        seen = input_planes(sample.inputs, self.manifest.preprocessing) if has_target else None
        if seen is not None and len(seen) == len(image):
            given, target = self._pair(outputs, sample)
            plain = resized(seen, image.shape[1:], "bicubic")[:, : target.shape[1], : target.shape[2]]
            errors = [mean_squared_error(side, target) for side in (given, plain.clip(0, 1))]
        places = np.random.default_rng(0).integers(image.size, size=_POINTS)
        return Answer(sample.name, np.concatenate([errors, image.flat[places]], dtype=np.float32))

    def changes(self, pairs: AnswerPairs) -> Changes:
        moved = []
        for old, new in pairs:
            before, after = old.values[2:], new.values[2:]
            peak = value_spread(before) if self.is_depth else 1
            if not (before == after).all() and math.isfinite(score := psnr(after / peak, before / peak)):
                moved.append(
                    (-score, SampleChange(old.sample, outcome=f"about {score:.0f} dB against the float model"))
                )
        return Changes(compared=len(pairs), changed=None, counted=None, classes=(), samples=largest_changes(moved))

    def hidden_change(self, pairs: AnswerPairs) -> str | None:
        before, after = (np.stack([answer.values for answer in side]) for side in zip(*pairs, strict=True))
        if self.is_depth:
            change = np.abs(after[:, 2:]).mean() / max(np.abs(before[:, 2:]).mean(), 1e-30) - 1
            return f"its depths are {change:+.0%} from the float model's" if abs(change) > _NOTABLE_SCALE else None
        # A model may gain less over its own input than the budget lets it lose.
        errors = before[:, 0], after[:, 0], before[:, 1]
        old, new, plain = (float(side.mean()) for side in errors)
        if not new - old > (plain - old) / 2 > 0.01 * plain:
            return None
        old, new, plain = (float(np.mean(-10 * np.log10(side + 1e-10))) for side in errors)
        return (
            f"it loses most of what the model gains: its PSNR is {new:.2f} dB, the float model's {old:.2f}, and the "
            f"input itself has {plain:.2f}"
        )

    def _as_segmenter(self) -> Segmentation:
        return Segmentation(dataclasses.replace(self.manifest, task=Segmentation.name, output_range=None))

    def _are_masks(self, targets: Sequence[Any]) -> bool:
        """Return whether the labels are whole numbers, one for each pixel, that could be this output's classes."""
        if not Segmentation.accepts(self.outputs):
            return False
        return all(
            y.dtype.kind in "iub" and y.squeeze().ndim == 2 and np.mean((y > 2) & (y < 255)) < 0.1
            for y in map(np.asarray, targets)
        )

    def _pair(self, outputs: Tensors, sample: Sample) -> tuple[Array, Array]:
        """Return a sample's output image and its target, at one size and on a 0–1 scale, ready to be compared.

        Both are 0 where the target has no value. Raise InputError if their shapes differ by more than a few pixels.
        """
        if self.is_depth:
            image, target = self._depth_pair(outputs, sample)
            low = np.nanmin(target)
            spread = value_spread(target)
            image = (image - low) / spread
            target = (target - low) / spread
        else:
            image = self.image(outputs)
            target = self._form.scaled(self._target_of(sample))
            gaps = np.subtract(target.shape, image.shape)
            if gaps[0] or np.abs(gaps[1:]).max() >= min(_SPARE_PIXELS, min(image.shape[1:]) / 4):
                raise InputError(
                    f"The model makes an image of shape {format_shape(image.shape)} from {sample.name}, and its target "
                    f"is {format_shape(target.shape)}. Check that the pairs are for this model's scale and colours."
                )
            height, width = np.minimum(image.shape, target.shape)[1:]
            image = image[:, :height, :width]
            target = target[:, :height, :width]
            # As in the file that predict writes, unless the target itself goes further.
            image = image.clip(np.fmin(target, 0), np.fmax(target, 1))
        is_known = np.isfinite(target)
        return (image, target) if is_known.all() else (np.where(is_known, image, 0), np.where(is_known, target, 0))

    def _depth_pair(self, outputs: Tensors, sample: Sample) -> tuple[Array, Array]:
        """Return the model's depths, fitted to the target's scale, and the target."""
        target = self._target_of(sample)
        if not np.isfinite(target).any():
            raise InputError(f"The depth map of {sample.name} has no measured pixel. Remove that sample.")
        return fitted(resized(self.image(outputs), target.shape[1:]), target), target

    def _target_of(self, sample: Sample) -> Array:
        """Return a sample's target as planes in the model's own units, or raise InputError if it is no image."""
        target = np.asarray(sample.target)
        if target.ndim not in (2, 3) or target.dtype.kind not in "iuf":
            raise InputError(
                f"The target of {sample.name} is {format_shape(target.shape)} {target.dtype}, and not an image. Give "
                "pairs of images, or name the model's task with --task."
            )
        # Labels that corrected the task were read before it was known.
        is_ready = target.dtype.kind == "f"
        return self._form.as_planes(target if is_ready else self.target_from(target, sample.context))

    def _against_float(self, name: str, measure: Measure) -> Metric:
        """Return a label-free metric that applies `measure` to each output image and the float model's."""

        def imitate(outputs: Tensors, _: Sample) -> tuple[Array, float]:
            tiles = tiles_of(self.image(outputs))
            # Nothing is clipped, and a wider range is scaled, so that a wrong --output-range cannot hide the error.
            peak = value_spread(tiles) if self.is_depth or value_spread(tiles) > 2 else 1.0
            return compact(tiles / peak), peak

        def pair(outputs: Tensors, sample: Sample) -> tuple[Array, Array]:
            wanted, peak = sample.target
            return compact(tiles_of(self.image(outputs)) / peak).astype(np.float32), wanted.astype(np.float32)

        checks = (colour_check(self._form, pair),)
        return Metric(
            name,
            lambda outputs, sample: measure(*pair(outputs, sample)),
            imitate=imitate,
            checks=checks,
            is_gradual=True,
        )
