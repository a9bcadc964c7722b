"""Checks that a saved package computes what its bundle does."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov
from openvino import opset13 as ops
from PIL import Image

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.folder import Bundle
from ovdeploy.data.dataset import Indexed, Stream, stack
from ovdeploy.data.options import DataOptions
from ovdeploy.data.sources import open_data, some_of
from ovdeploy.errors import InputError, ParityError
from ovdeploy.evaluation.parity import TOLERANCES, compare_outputs
from ovdeploy.modalities.base import Encoded, ItemEncoder, Modality
from ovdeploy.modalities.image import ImagePreprocessing, open_image
from ovdeploy.modalities.image_graph import IMAGE
from ovdeploy.packaging.graphs import PackagedGraph, Port
from ovdeploy.packaging.judging import Samples
from ovdeploy.parity import OutputParity, Parity
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.examples import example_inputs
from ovdeploy.runtime.loading import Loader, exact_engine
from ovdeploy.signature import Array, Signature, Tensors, TensorSpec
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.prediction import Prediction
from ovdeploy.tasks.samples import Sample

_REAL_SAMPLES = 16
# Wide, tall and small, with odd sides.
_MADE_UP_SIZES = ((375, 501), (641, 427), (45, 61))
# In levels of 255, on average. A crop that is one pixel off causes several.
_PIXEL_ERROR = 0.5
# A pixel at the edge of two classes may go to either, and a box at NMS's threshold may stay or go.
_UNLIKE_SHARE = 0.03
# The key of a sample's whole image among its inputs.
_PIXELS = "whole image"
# The key of the tensor that the package makes of that image.
_PACKAGED = "as the package makes it"


@dataclass(frozen=True)
class Checked:
    """The result of comparing a package's outputs with those of the bundle that it was made from.

    Attributes:
        parity: How far each of the package's outputs is from the bundle's.
        pixel_error: The mean difference between the graph's resized pixels and the bundle's, in levels of 255.
        samples: The user's data, prepared for testing the package's accuracy; None if that was not asked for.
    """

    parity: Parity
    pixel_error: float | None
    samples: Samples | None


class _WithPixels(ImagePreprocessing):
    """Image preprocessing whose result holds the image's raw pixels, at full size, beside the usual tensor.

    The bundle takes the tensor and a standalone package takes the pixels, so one pass over the data serves both.
    """

    def encode(self, item: Any, encoder: ItemEncoder, **options: Any) -> Encoded:
        encoded = super().encode(item, encoder, **options)
        image = open_image(item)
        if not isinstance(image, Image.Image) and self.pixel_range:
            bands = [np.asarray(band) for band in image.bands(self.pixel_range, self.channels)]
            levels = np.dstack(bands * (self.channels // len(bands)))
        else:
            image = image if isinstance(image, Image.Image) else image.eight_bit(None)
            levels = np.atleast_3d(np.asarray(image.convert("L" if self.color == "L" else "RGB")))
        if self.pixel_range:
            black, white = self.pixel_range
            levels = (black + levels * ((white - black) / 255)).astype(np.float32)
        return Encoded({**encoded.inputs, _PIXELS: levels[None]}, encoded.context)


def _with_pixels(images: Modality) -> Modality:
    """Return a copy of an image preprocessing, of whichever class, that is a `_WithPixels` too."""
    both: type[Modality] = type("WithPixels", (_WithPixels, type(images)), {})
    return both(**vars(images))


def check(
    bundle: Bundle,
    graph: PackagedGraph,
    data: Any,
    options: DataOptions,
    scope: contextlib.ExitStack,
    *,
    count: int | None,
    is_judged: bool,
) -> Checked:
    """Run the package and its bundle on made-up inputs and a few samples of `data`, and return how far they differ.

    Raise ParityError if they differ by more than rounding. `is_judged` says that the package's accuracy will be tested
    next. The result then also holds `count` samples of the data for that test (all, if `count` is None), which can be
    read until `scope` closes.
    """
    pair = _Pair(bundle, graph)
    manifest = bundle.manifest
    if graph.bundle_input:
        manifest = dataclasses.replace(manifest, preprocessing=_with_pixels(manifest.modality))
    encoder = Encoder(manifest, bundle.modality_files())
    dataset = Stream(()) if data is None else open_data(data, encoder, options, labelled=is_judged)
    dataset = dataset if count is None else some_of(dataset, count, scope)
    if isinstance(dataset, Indexed):
        real = list(dataset.subset(range(min(len(dataset), _REAL_SAMPLES))))
    else:
        remaining = iter(dataset)
        real = list(itertools.islice(remaining, _REAL_SAMPLES))
        dataset = Stream(itertools.chain(real, remaining))
    parity = _parity(pair, list(_made_up(encoder)), real)
    if not parity.passed:
        raise ParityError(f"The package differs from {bundle}: {parity.worst}. Nothing was written.", parity)
    pixel_error = float(np.mean(pair.pixel_errors)) if pair.pixel_errors else None
    if not is_judged:
        return Checked(parity, pixel_error, None)
    if not graph.bundle_input:
        return Checked(parity, pixel_error, Samples(data, options, dataset.stored(scope), None))
    name = bundle.signature.inputs[0].name
    both = dataset.mapped(pair.with_both_tensors).stored(scope)
    of_bundle = both.mapped(lambda sample: dataclasses.replace(sample, inputs={name: sample.inputs[name]}))
    of_package = both.mapped(lambda sample: dataclasses.replace(sample, inputs={name: sample.inputs[_PACKAGED]}))
    return Checked(parity, pixel_error, Samples(data, options, of_bundle, of_package))


def _parity(pair: _Pair, made_up: list[Sample], real: list[Sample]) -> Parity:
    """Compare the package with the bundle on made-up samples and on real ones, and return the differences."""
    cases = []
    for sample in made_up:
        try:
            cases.append(pair.compare(sample, is_made_up=True))
        except InputError as error:
            if not real:
                raise InputError(
                    f"The package cannot be checked on {sample.name}; name real samples with --data. {error}"
                ) from error
    for number, sample in enumerate(journal.track(real, "Checking the package"), 1):
        # The package stores this name, so it must not be the file's.
        numbered = dataclasses.replace(sample, name=f"sample {number} of the data")
        cases.append(pair.compare(numbered, is_made_up=False))
    return Parity.of(cases)


def _engine(model: ov.Model, signature: Signature, settings: Settings) -> Engine:
    return exact_engine(model, signature, settings) or Engine(model, signature, settings)


class _Pair:
    """Runs a bundle and its saved package on the same samples, to compare them.

    It also reads the model's own input and raw outputs from inside the package's graph, so that the preprocessing, the
    model and the decoding can each be compared alone.
    """

    def __init__(self, bundle: Bundle, graph: PackagedGraph) -> None:
        self.graph = graph
        self.manifest = bundle.manifest
        self.signature = bundle.signature
        settings = Settings(inference_precision=self.manifest.inference_precision)
        self.reference = Loader(bundle, batch=None, use_tuning=False).model_engine(settings)
        saved = graph.read()

        def engine(ports: Iterable[Port], *, keeps_outputs: bool) -> Engine:
            model = saved.clone()
            nodes = {node.get_friendly_name(): node for node in model.get_ops()}
            own = model.get_results()
            model.add_results([ops.result(nodes[name].output(index)) for name, index in ports])
            if not keeps_outputs:
                for result in own:
                    model.remove_result(result)
            outputs = tuple(TensorSpec(str(index), (), "float32") for index in range(len(model.outputs)))
            return _engine(model, Signature(graph.signature.inputs, outputs), settings)

        self._package = engine(graph.bundle_outputs.values(), keeps_outputs=True)
        self._preprocess = engine([graph.bundle_input], keeps_outputs=False) if graph.bundle_input else None
        is_exact = not self.manifest.precision.startswith("int") and self.manifest.inference_precision == "f32"
        self._tolerance = TOLERANCES["fp32" if is_exact else "int8"]
        self.pixel_errors: list[float] = []

    def compare(self, sample: Sample, *, is_made_up: bool) -> list[OutputParity]:
        """Run the bundle and the package on one sample, and return their differences in pixels, outputs and decoded
        answers.

        The bundle's model is fed the package's preprocessed tensor, since an INT8 model would turn one differently
        rounded pixel into errors that hide a real one. `is_made_up` says that the sample is generated, and not from the
        user's data.
        """
        found = []
        inputs = sample.inputs
        if self._preprocess:
            name = self.signature.inputs[0].name
            tensor = self._packaged_tensor(sample)
            found.append(self._pixel_parity(inputs[name], tensor, sample.name, is_made_up=is_made_up))
            inputs = {name: tensor}
        # The bundle goes first, as it has the clearer words for an input that both refuse.
        wanted = self._of_bundle(Sample(inputs))
        outputs, answers = self._of_package(sample)
        found += compare_outputs(wanted, outputs, sample.name, self._tolerance)
        if answers:
            options = {} if self.graph.least_score is None else {"threshold": self.graph.least_score}
            prediction = Task.of(self.manifest).decode(outputs, sample.context, **options)
            found += _compare_answers(prediction, answers, self.graph.threshold, sample.name)
        return found

    def with_both_tensors(self, sample: Sample) -> Sample:
        """Return the sample with two inputs: the image as the bundle preprocesses it, and as the package's graph does.

        The raw pixels are dropped.
        """
        name = self.signature.inputs[0].name
        return dataclasses.replace(sample, inputs={name: sample.inputs[name], _PACKAGED: self._packaged_tensor(sample)})

    def _packaged_tensor(self, sample: Sample) -> Array:
        """Return the input tensor that the package makes of a sample's pixels."""
        assert self._preprocess
        if _PIXELS not in sample.inputs:
            raise InputError("The data holds ready tensors, and this package takes whole images. Name some images.")
        return self._preprocess.in_order(sample.inputs[_PIXELS])[0]

    def _of_bundle(self, sample: Sample) -> Tensors:
        return self._first(self.reference(stack([sample], self.signature.fixed_batch)))

    def _of_package(self, sample: Sample) -> tuple[Tensors, Tensors]:
        """Run the package on a sample. Return the raw outputs of the model inside it, and the package's decoded
        outputs.
        """
        feed = {IMAGE: sample.inputs[_PIXELS]} if self._preprocess else stack([sample], self.signature.fixed_batch)
        arrays = iter(self._package.in_order(feed))
        given = {spec.name: next(arrays) for spec in self.graph.signature.outputs}
        outputs = dict(zip(self.graph.bundle_outputs, arrays, strict=True))
        return self._first(outputs), {name: given[name] for name in self.graph.answers}

    def _first(self, outputs: Tensors) -> Tensors:
        """Return those of the bundle's `outputs` that the package also computes, for the first sample of the batch.

        A model with a fixed batch size is fed copies of one sample, whose other rows are dropped here.
        """
        specs = [spec for spec in self.signature.outputs if spec.name in self.graph.bundle_outputs]
        is_filled = (self.signature.fixed_batch or 1) > 1
        return {s.name: outputs[s.name].take([0], s.batch_axis) if is_filled else outputs[s.name] for s in specs}

    def _pixel_parity(self, wanted: Array, got: Array, case: str, *, is_made_up: bool) -> OutputParity:
        """Return how far the package's preprocessed image is from the bundle's, in levels of 255."""
        images = self.manifest.modality.image_steps
        assert images is not None
        if wanted.shape != got.shape:
            return compare_outputs({"pixels": wanted}, {"pixels": got}, case, 0)[0]
        errors = np.abs(wanted.astype(np.float32) - got) * (1 if images.embedded else 255 * np.mean(images.std))
        self.pixel_errors.append(float(errors.mean()))
        # The package gets whole photos, where such a bundle shrinks them as it decodes. Made-up images are no JPEGs.
        is_comparable = not images.fast_decode or is_made_up
        error = self.pixel_errors[-1] if is_comparable else 0.0
        return OutputParity("pixels", case, 0.0, error, _PIXEL_ERROR)


def _made_up(encoder: Encoder) -> Iterator[Sample]:
    """Yield made-up samples that the model can take, so that a package can be checked without data."""
    images = encoder.manifest.preprocessing
    signature = encoder.manifest.signature
    if made_up_sample := encoder.manifest.modality.made_up_sample(encoder):
        name, tensors = made_up_sample
        yield Sample(tensors, name=name)
        return
    if not isinstance(images, _WithPixels):
        inputs = example_inputs(signature)
        rows = {name: x[:1] for name, x in inputs.items()} if signature.fixed_batch else inputs
        yield Sample(rows, name="made-up inputs")
        return
    shape = signature.inputs[0].example_shape or (1, 224, 224, 224)
    exported = (shape[-3], shape[-2]) if images.layout == "NHWC" else (shape[-2], shape[-1])
    rng = np.random.default_rng(0)
    # A model that takes any size may not take every size.
    for height, width in (exported, *(_MADE_UP_SIZES if images.size or images.stride else ())):
        patches = Image.fromarray(rng.integers(0, 256, (12, 12, 3), np.uint8))
        encoded = encoder(patches.resize((width, height), Image.Resampling.BICUBIC))
        yield Sample(encoded.inputs, None, encoded.context, f"a made-up {width}×{height} image")


def _compare_answers(wanted: Prediction, got: Tensors, threshold: float | None, case: str) -> list[OutputParity]:
    """Return how far each of a package's decoded outputs (`got`) is from the bundle's own prediction (`wanted`).

    If `threshold` is given, the output `count` is checked against the number of scores that reach it. `case` names the
    sample.
    """
    found = []
    pairs: dict[str, tuple[Any, Any]] = {}
    noise = {}
    if "boxes" in got:
        pairs["boxes"] = np.reshape(wanted.boxes or (), (-1, 4)), got["boxes"]
        pairs["scores"] = wanted.scores, got["scores"]
        pairs["labels"] = np.array(wanted.indices), got["labels"]
    elif "labels" in got:
        # By their probabilities, since classes that tie may come in any order.
        shares = got["probabilities"][0]
        count = len(wanted.scores)
        pairs["probabilities"] = wanted.scores, shares[list(wanted.indices)]
        pairs["labels"] = wanted.scores, shares[got["labels"][0, :count]]
        pairs["scores"] = wanted.scores, got["scores"][0, :count]
    elif wanted.values is not None and "values" in got:
        pairs["values"] = wanted.values.squeeze(), got["values"][0].squeeze()
        noise["values"] = np.array(float(wanted.values.dtype == np.uint8))
    if "mask" in got:
        found.append(_compare_masks("mask", wanted.mask, got["mask"][0], case))
    if "masks" in got and wanted.masks is not None:
        found.append(_compare_masks("masks", wanted.masks.any(0), got["masks"].any(0), case))
    expected, actual = ({name: np.asarray(pair[side]) for name, pair in pairs.items()} for side in (0, 1))
    found += compare_outputs(expected, actual, case, TOLERANCES["fp32"], noise)
    if threshold is not None:
        # A score that rounding takes across the threshold may count or not.
        least, most = (sum(score >= threshold + margin for score in wanted.scores) for margin in (1e-4, -1e-4))
        error = float(max(least - got["count"][0], got["count"][0] - most, 0))
        found.append(OutputParity("count", case, 0.0, error, least * _UNLIKE_SHARE))
    return [dataclasses.replace(one, name=f"decoded {one.name}") for one in found]


def _compare_masks(name: str, wanted: Any, got: Any, case: str) -> OutputParity:
    """Compare two masks, and return a result whose error is the share of pixels in which they differ.

    It passes if that share is small. `name` and `case` name the output and the sample in the result.
    """
    if wanted.shape != got.shape:
        return compare_outputs({name: wanted}, {name: got}, case, 0)[0]
    return OutputParity(name, case, 0.0, float(np.mean(wanted != got)), _UNLIKE_SHARE)
