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
from ovdeploy.modalities.image import Geometry, ImagePreprocessing, load_image
from ovdeploy.modalities.image_graph import Axes
from ovdeploy.signature import Array, Tensors, TensorSpec, format_shape, to_array
from ovdeploy.symbolic import Symbols
from ovdeploy.tasks.base import Task, largest_changes
from ovdeploy.tasks.changes import Answer, AnswerPairs, Changes, SampleChange
from ovdeploy.tasks.depth import delta1, fitted, read_depth
from ovdeploy.tasks.graph_decoding import Decoded, picture
from ovdeploy.tasks.image_quality import mean_squared_error, psnr, ssim
from ovdeploy.tasks.metrics import Check, Metric, Parts, first_output
from ovdeploy.tasks.planes import input_planes, region, resized, shared_part, size_of
from ovdeploy.tasks.prediction import Prediction
from ovdeploy.tasks.samples import Sample, TargetImage
from ovdeploy.tasks.segmentation import Segmentation, are_colour_images

# The words that a manifest's `output_range` may be, in place of the values of black and white.
LIKE_INPUT, DEPTH = "input", "depth"
# What the float model scores against itself: about the rounding of 8-bit pixels.
EQUAL_PSNR = 60.0
# A colour is right in a block of pixels whose mean is within ten of 255 levels.
_BLOCK, _VISIBLE_CAST = 8, 10 / 255
# Of a large output, a grid of tiles stands for the float model's image, so that a thousand of them fit in memory.
_TILE, _TILES = 64, 8
# Targets are often a few pixels larger than a whole multiple of the input.
_SPARE_PIXELS = 8
_POINTS, _NOTABLE_SCALE = 1024, 0.05

Measure = Callable[[Array, Array], float]


class ImageToImage(Task):
    """Targets are kept as the model would give them, so that any metric or loss can compare the two."""

    name = "image-to-image"
    needs = "a float first output of shape [batch, 1 or 3, height, width], channels last, or [batch, height, width]"
    label_type = TargetImage
    gives_images = gives_pixels = True
    inferred_from_labels = True
    no_label = math.nan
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

    @property
    def is_depth(self) -> bool:
        return self.manifest.output_range == DEPTH

    def fits(self, targets: Sequence[Any]) -> bool:
        if self.manifest.task_known:
            return True
        return not self._are_masks(targets) if self.manifest.output_range else are_colour_images(targets)

    def for_labels(self, targets: Sequence[Any]) -> Task:
        if self.manifest.task_known or not targets or not self._are_masks(targets):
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
        """Masks correct a guess that the output is an image."""
        return None if self.manifest.task_known or not Segmentation.accepts(self.outputs) else self._as_segmenter()

    def target_from(self, label: Any, context: Geometry | None) -> Any:
        """Files, Pillow images and uint8 arrays are pictures. Other arrays are in the model's own units."""
        if not is_raw(label):
            if not hasattr(label, "shape") or (label := to_array(label)).ndim not in (2, 3):
                return label
            if not self.manifest.task_known and self._are_masks([label]):
                return self._as_segmenter().target_from(label, context)
        elif isinstance(label, str | os.PathLike) and os.fspath(label).lower().endswith(".npy") and not self.is_depth:
            label = _read_array(label)
        planes = self._target_planes(label)
        planes = planes if context is None else self._placed(planes, context)
        return planes.transpose(1, 2, 0) if self._has_channels_last else planes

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
        return Prediction((), (), (), values=np.array(planes[0]) if self.is_depth else self.pixels(planes))

    def planes(self, outputs: Tensors) -> Array:
        """The first sample's output as [channels, height, width]."""
        output = first_output(outputs)[0].astype(np.float32, copy=False)
        return np.asarray(
            output[None] if output.ndim == 2 else output.transpose(2, 0, 1) if self._has_channels_last else output
        )

    def image(self, outputs: Tensors) -> Array:
        """The same on a 0–1 scale; depths stay as they are."""
        return self._scaled(self.planes(outputs))

    def pixels(self, planes: Array) -> Array:
        """uint8 in RGB order, [height, width, 3] or [height, width]."""
        levels = np.rint(np.nan_to_num(planes).clip(0, 1) * 255).astype(np.uint8)
        return np.ascontiguousarray(levels[0] if len(levels) == 1 else self._in_model_order(levels).transpose(1, 2, 0))

    def decode_in_graph(self, outputs: Symbols, axes: Axes | None) -> Decoded | None:
        scale = None if self.is_depth else self._black_and_span(self._output_shape[0] or 3)
        return axes and picture(self.manifest, outputs, axes, scale, channels_last=self._has_channels_last)

    def default_metric(self, targets: Sequence[Any]) -> str:
        """Not PSNR: the default budget of 0.01 would be a hundredth of a decibel."""
        if np.ndim(targets[0]) not in (2, 3):
            return super().default_metric(targets)
        return "delta1" if self.is_depth else "ssim"

    def against_targets(self, name: str, measure: Measure) -> Metric:
        return Metric(
            name,
            lambda outputs, sample: measure(*self._pair(outputs, sample)),
            is_share=measure is ssim,
            is_gradual=True,
        )

    def depth_accuracy(self) -> Metric:
        if not self.is_depth:
            raise InputError("delta1 is for depth maps. Export with --output-range depth, or use psnr or ssim.")
        return Metric("delta1", lambda outputs, sample: delta1(*self._depth_pair(outputs, sample)), is_gradual=True)

    def agreement_metric(self) -> Metric:
        return self.beside_other_outputs(self._against_float("agreement", ssim))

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
            return (self._colour_check(self._pair, self._baseline_problem),)
        return super().checks(metric, targets)

    def loss(self, metric: Metric, targets: Sequence[Array]) -> str:
        return "mse" if metric.name == "mse" else "fitted-l1" if self.is_depth else "l1"

    def answer(self, outputs: Tensors, sample: Sample, metric: Metric) -> Answer:
        """The model's error and the input's, where there is a target to tell them by; then some of the pixels."""
        image, errors = self.image(outputs), [math.nan, math.nan]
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
            peak = _spread(before) if self.is_depth else 1
            if not (before == after).all() and math.isfinite(score := psnr(after / peak, before / peak)):
                moved.append(
                    (-score, SampleChange(old.sample, outcome=f"about {score:.0f} dB against the float model"))
                )
        return Changes(len(pairs), None, None, (), largest_changes(moved))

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

    @property
    def _has_channels_last(self) -> bool:
        shape = self.outputs[0].shape
        return len(shape) == 4 and shape[1] not in (1, 3) and shape[3] in (1, 3)

    @property
    def _output_shape(self) -> tuple[int | None, ...]:
        """Channels, height and width, as far as they are fixed."""
        shape = self.outputs[0].shape[1:]
        return (1, *shape) if len(shape) == 2 else (shape[2], *shape[:2]) if self._has_channels_last else shape

    def _in_model_order(self, planes: Array) -> Array:
        """From RGB, and back."""
        return planes[::-1] if getattr(self.manifest.preprocessing, "color", None) == "BGR" else planes

    def _black_and_span(self, channels: int) -> tuple[Array, Array]:
        given = self.manifest.output_range
        return black_and_span((0, 1) if given == DEPTH else given or LIKE_INPUT, self.manifest.preprocessing, channels)

    def _scaled(self, planes: Array) -> Array:
        black, span = self._black_and_span(len(planes))
        return np.asarray((planes - black) / span)

    def _as_segmenter(self) -> Segmentation:
        return Segmentation(dataclasses.replace(self.manifest, task=Segmentation.name, output_range=None))

    def _are_masks(self, targets: Sequence[Any]) -> bool:
        """Whole numbers, one for each pixel, that could be this output's classes."""
        if not Segmentation.accepts(self.outputs):
            return False
        return all(
            y.dtype.kind in "iub" and y.squeeze().ndim == 2 and np.mean((y > 2) & (y < 255)) < 0.1
            for y in map(np.asarray, targets)
        )

    def _target_planes(self, label: Any) -> Array:
        if self.is_depth:
            return read_depth(label)
        if not is_raw(label) and label.dtype not in (np.uint8, np.uint16):
            return self._as_planes(label).astype(np.float32)
        if is_raw(label):
            image = load_image(label, getattr(self.manifest.preprocessing, "pixel_range", None))
            wanted = {1: "L", 3: "RGB", None: image.mode}[self._output_shape[0]]
            label = np.asarray(image if image.mode == wanted else image.convert(wanted))
        if label.dtype == np.uint16:
            from ovdeploy.modalities.deep_images import DeepImage

            pixel_range = getattr(self.manifest.preprocessing, "pixel_range", None)
            DeepImage.of_pixels(self._as_planes(label).transpose(1, 2, 0)).check_range(pixel_range, "A target")
        planes = self._in_model_order(self._as_planes(label)).astype(np.float32) / np.iinfo(label.dtype).max
        if label.dtype == np.uint16 and (stated := getattr(self.manifest.preprocessing, "pixel_range", None)):
            planes = ((planes * np.iinfo(label.dtype).max - stated[0]) / (stated[1] - stated[0])).clip(0, 1)
        black, span = self._black_and_span(len(planes))
        return np.asarray(planes * span + black)

    def _as_planes(self, image: Array) -> Array:
        """From either layout."""
        is_last = image.ndim == 3 and image.shape[2] in (1, 3) and (self._has_channels_last or len(image) not in (1, 3))
        return image[None] if image.ndim == 2 else image.transpose(2, 0, 1) if is_last else image

    def _placed(self, planes: Array, geometry: Geometry) -> Array:
        """The target, cropped and resized as its input was."""
        if geometry.original == geometry.resized == geometry.size:
            return planes
        factors = (1, 1) if self.is_depth else np.divide(planes.shape[1:], geometry.original)
        sizes = zip(self._output_shape[1:], geometry.size, factors, strict=True)
        size = tuple(fixed or round(side * factor) for fixed, side, factor in sizes)
        of_original, of_input = shared_part(geometry)
        inside = region(of_input, size)
        interpolation = (
            "nearest" if self.is_depth else getattr(self.manifest.preprocessing, "interpolation", "bilinear")
        )
        placed = np.full((len(planes), *size), np.nan, np.float32)
        placed[:, *inside] = resized(planes, size_of(inside), interpolation, of_original)
        return placed

    def _pair(self, outputs: Tensors, sample: Sample) -> tuple[Array, Array]:
        """The output and its target, of one size and on a 0–1 scale. They are equal where the target has no value."""
        if self.is_depth:
            image, target = self._depth_pair(outputs, sample)
            low, spread = np.nanmin(target), _spread(target)
            image, target = (image - low) / spread, (target - low) / spread
        else:
            image, target = self.image(outputs), self._scaled(self._target_of(sample))
            gaps = np.subtract(target.shape, image.shape)
            if gaps[0] or np.abs(gaps[1:]).max() >= min(_SPARE_PIXELS, min(image.shape[1:]) / 4):
                raise InputError(
                    f"The model makes an image of shape {format_shape(image.shape)} from {sample.name}, and its target "
                    f"is {format_shape(target.shape)}. Check that the pairs are for this model's scale and colours."
                )
            height, width = np.minimum(image.shape, target.shape)[1:]
            image, target = image[:, :height, :width], target[:, :height, :width]
            # As in the file that predict writes, unless the target itself goes further.
            image = image.clip(np.fmin(target, 0), np.fmax(target, 1))
        is_known = np.isfinite(target)
        return (image, target) if is_known.all() else (np.where(is_known, image, 0), np.where(is_known, target, 0))

    def _depth_pair(self, outputs: Tensors, sample: Sample) -> tuple[Array, Array]:
        target = self._target_of(sample)
        if not np.isfinite(target).any():
            raise InputError(f"The depth map of {sample.name} has no measured pixel. Remove that sample.")
        return fitted(resized(self.image(outputs), target.shape[1:]), target), target

    def _target_of(self, sample: Sample) -> Array:
        target = np.asarray(sample.target)
        if target.ndim not in (2, 3) or target.dtype.kind not in "iuf":
            raise InputError(
                f"The target of {sample.name} is {format_shape(target.shape)} {target.dtype}, and not an image. Give "
                "pairs of images, or name the model's task with --task."
            )
        # Labels that corrected the task were read before it was known.
        is_ready = target.dtype.kind == "f"
        return self._as_planes(target if is_ready else self.target_from(target, sample.context))

    def _against_float(self, name: str, measure: Measure) -> Metric:
        def imitate(outputs: Tensors, _: Sample) -> tuple[Array, float]:
            tiles = _tiles(self.image(outputs))
            # Nothing is clipped, and a wider range is scaled, so that a wrong --output-range cannot hide the error.
            peak = _spread(tiles) if self.is_depth or _spread(tiles) > 2 else 1.0
            return _compact(tiles / peak), peak

        def pair(outputs: Tensors, sample: Sample) -> tuple[Array, Array]:
            wanted, peak = sample.target
            return _compact(_tiles(self.image(outputs)) / peak).astype(np.float32), wanted.astype(np.float32)

        checks = (self._colour_check(pair),)
        return Metric(
            name,
            lambda outputs, sample: measure(*pair(outputs, sample)),
            imitate=imitate,
            checks=checks,
            is_gradual=True,
        )

    def _colour_check(
        self,
        pair: Callable[[Tensors, Sample], tuple[Array, Array]],
        baseline_problem: Callable[[Sequence[Array]], str | None] | None = None,
    ) -> Check:
        """SSIM hardly sees a colour cast, and PSNR's mean hides one channel."""

        def record(outputs: Tensors, sample: Sample, _: Any) -> Array:
            """For each channel: the share of blocks that are right, the squared error, and the target's moments."""
            image, target = pair(outputs, sample)
            errors = image - target
            rows = (np.abs(_block_means(errors)) < _VISIBLE_CAST, np.square(errors), target, np.square(target))
            return np.stack([row.reshape(len(row), -1).mean(1, np.float64) for row in rows])

        def parts(records: Sequence[Array]) -> Parts:
            shares = np.stack([record[0] for record in records])
            return Parts.of_columns(shares, np.ones_like(shares))

        colours = self._in_model_order(np.array(["red", "green", "blue"]))
        return Check(
            lambda index: "the output" if self._output_shape[0] == 1 else f"the {colours[index]} channel",
            "share of correct levels",
            record,
            parts,
            baseline_problem,
            is_of_classes=False,
        )

    def _baseline_problem(self, records: Sequence[Array]) -> str | None:
        _, errors, means, squares = np.stack(records, 1)
        if self.is_depth:
            # A fit is never worse than a flat map.
            if not np.median(errors / np.maximum(squares - means**2, 1e-12)) > 0.9:
                return None
            return (
                f"The model's depths are no closer to the targets than a flat map, on {len(records):,} samples. Check "
                "that each target belongs to its image, and the preprocessing (--mean, --std)."
            )
        error, guess = errors.mean(), max((squares.mean(0) - means.mean(0) ** 2).mean(), 1e-10)
        if not error >= guess:
            return None
        return (
            f"The model has a PSNR of {-10 * math.log10(error):.1f} dB on {len(records):,} samples, and one flat "
            f"colour would have {-10 * math.log10(guess):.1f}. Likely causes: the output has another range "
            "(--output-range), the preprocessing is not that of training (--mean, --std), or the pairs do not match."
        )


def black_and_span(output_range: Sequence[float] | str, images: Any, channels: int) -> tuple[Array, Array]:
    """For each channel, the output's value for black, and the step from there to white."""
    black, span = np.zeros(1), np.ones(1)
    if not isinstance(output_range, str):
        black, span = black + output_range[0], span * (output_range[1] - output_range[0])
    elif isinstance(images, ImagePreprocessing):
        black, span = -np.divide(images.mean, images.std), 1 / np.array(images.std)
    black, span = (a if len(a) == channels else a.mean(keepdims=True) for a in (black, span))
    return black.astype(np.float32)[:, None, None], span.astype(np.float32)[:, None, None]


def _read_array(path: str | os.PathLike[str]) -> Array:
    try:
        array: Array = np.load(path)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path} cannot be read as a NumPy array. Save it again, or remove it.") from error
    if array.ndim not in (2, 3) or array.dtype.kind not in "iuf":
        raise InputError(f"{path} is {format_shape(array.shape)} {array.dtype}; a target must be one image.")
    return array


def _spread(values: Array) -> float:
    finite = values[np.isfinite(values)]
    return (float(np.ptp(finite)) or float(np.abs(finite).max()) or 1.0) if finite.size else 1.0


def _compact(values: Array) -> Array:
    return np.nan_to_num(values).clip(-6e4, 6e4).astype(np.float16)


def _tiles(planes: Array) -> Array:
    """[channels, rows, columns, height, width]: the whole image, or tiles that reach from edge to edge."""
    rows, columns = (
        np.linspace(0, size - _TILE, _TILES).astype(int)[:, None] + np.arange(_TILE)
        if size > _TILE * _TILES
        else np.arange(size)[None]
        for size in planes.shape[1:]
    )
    return planes.take(rows, 1).take(columns, 3).swapaxes(2, 3)


def _block_means(values: Array) -> Array:
    for axis in (-2, -1):
        starts = np.arange(0, max(values.shape[axis] - _BLOCK + 1, 1), _BLOCK)
        counts = np.diff(starts, append=values.shape[axis]).astype(np.float32)
        values = np.add.reduceat(values, starts, axis) / (counts[:, None] if axis == -2 else counts)
    return values
