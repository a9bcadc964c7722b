"""Tests a guessed image preprocessing against the labels. docs/internals.md has the method."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.dataset import Indexed, shuffled
from ovdeploy.errors import InputError
from ovdeploy.evaluation.formatting import format_value
from ovdeploy.evaluation.kept_outputs import with_kept_outputs
from ovdeploy.evaluation.metric_choice import resolve_metric
from ovdeploy.evaluation.paired_scores import PairedScores, value_on_part
from ovdeploy.evaluation.scoring import Scores, run_over
from ovdeploy.evaluation.usual_preprocessing import (
    all_alternatives,
    distinct_alternatives,
    flags_for,
    prepared_as,
    restated_image,
)
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.sequences import Runner
from ovdeploy.signature import Array, Signature, Tensors
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.samples import Sample

_FIRST_SAMPLES = 16
_SAMPLES_TO_NAME = 128
MOST_SAMPLES = 512
# The most that chance may stop a right model, over all the alternatives.
_FALSE_ALARMS = 0.005
# An alternative is given up once it is this unlikely to gain so much.
_GIVE_UP_TAIL = 0.1
_GAIN_SOUGHT = 0.05
# A smaller difference is no reason to stop, or to prefer a rarer alternative.
_NOTABLE_GAIN = 0.02
# A rarer alternative is named only if chance would seldom put it so far ahead.
_NAMING_TAIL = 0.025


class WrongPreprocessing(InputError):
    """Raised when the model scores clearly better with another image preprocessing than with the guessed one."""


def require_right_preprocessing(
    bundle: Bundle,
    data: Indexed | Sequence[Sample],
    model: Runner,
    metric: Metric | None = None,
    groups: Array | None = None,
) -> None:
    """Raise InputError, with the flags to pass, if the labels clearly favour another preprocessing than the guess.

    `model` runs the bundle, and `groups` numbers the related samples. Without a `metric` that reads labels, the task's
    default is used.
    """
    manifest = bundle.manifest
    images = manifest.modality.image_steps
    if not manifest.guessed or images is None:
        return
    data = _independent_samples(data, groups)
    # Ready tensors have no context, and did not pass through the preprocessing.
    if len(data) < 2 or data[0].target is None or data[0].context is None:
        return
    first = list(data.subset(range(min(len(data), _FIRST_SAMPLES))))
    if metric is None or metric.imitate:
        metric = _default_metric(manifest, first)
    if metric is None:
        return
    with journal.progress("Checking the guessed preprocessing"), journal.muted():
        model = _taking_any_values(bundle) if images.embedded else with_kept_outputs(model)
        contest = _Contest(manifest, images, model, dataclasses.replace(metric, checks=()), data)
        winner = contest.clear_winner(distinct_alternatives(images, manifest.guessed, first))
        if winner is None:
            return
        best = contest.best_of(all_alternatives(images, manifest.guessed, first), winner)
        scores = contest.against_guess(best, MOST_SAMPLES)
    guessed, found = (format_value(value, metric.is_share) for value in (scores.baseline, scores.achieved))
    raise WrongPreprocessing(
        f"The preprocessing was guessed, and the labels show that it is wrong. On {len(scores):,} samples, "
        f"{metric.name} is {guessed} with the guess ({images}), and {found} with: {flags_for(best)}\n"
        "Export the model with those flags, or with the values in its training script. If the guess is right after "
        f"all, state it: {flags_for(images)}"
    )


def _independent_samples(data: Indexed | Sequence[Sample], groups: Array | None) -> Indexed:
    """Return one sample of each group, in a fixed random order."""
    indexed = data if isinstance(data, Indexed) else Indexed(len(data), data.__getitem__)
    order = shuffled(len(indexed))
    if groups is not None:
        order = list({groups[index]: index for index in order}.values())
    return indexed.subset(order[:MOST_SAMPLES])


def _default_metric(manifest: Manifest, samples: Sequence[Sample]) -> Metric | None:
    """Return the task's usual metric for these samples, or None if their labels do not fit the task."""
    with journal.muted(), contextlib.suppress(InputError):
        return resolve_metric(None, manifest, samples)
    return None


def _taking_any_values(bundle: Bundle) -> Engine:
    """Compile a bundle whose graph normalises its own pixels, with its input changed to unbounded float32 values."""
    graph = bundle.read_model()
    graph.get_parameters()[0].set_element_type(ov.Type.f32)
    graph.validate_nodes_and_infer_types()
    inputs = (dataclasses.replace(bundle.signature.inputs[0], dtype="float32"),)
    return Engine(graph, dataclasses.replace(bundle.signature, inputs=inputs), Settings("CPU", "throughput"))


@dataclass(eq=False)
class _Alternative:
    """Runs the model as if its images had been prepared by `images`, given tensors that were prepared by `guess`."""

    model: Runner
    signature: Signature
    manifest: Manifest
    guess: ImagePreprocessing
    images: ImagePreprocessing

    def map(self, stream: Iterable[Tensors]) -> Iterator[Tensors]:
        feeds = ({name: prepared_as(self.images, self.guess, array) for name, array in feed.items()} for feed in stream)
        return (restated_image(outputs, self.manifest, self.images) for outputs in self.model.map(feeds))


class _Contest:
    """Scores a model under its guessed image preprocessing and under alternatives, and caches each sample's score."""

    def __init__(
        self, manifest: Manifest, guess: ImagePreprocessing, model: Runner, metric: Metric, data: Indexed
    ) -> None:
        self._manifest = manifest
        self._guess = guess
        self._model = model
        self._metric = metric
        self._data = data
        self._scores: dict[ImagePreprocessing, Scores] = {}

    def clear_winner(self, alternatives: Sequence[ImagePreprocessing]) -> ImagePreprocessing | None:
        """Return a preprocessing among `alternatives` that scores clearly better than the guess, or None.

        Early rounds on few samples only remove alternatives. Each that is left is tested once, to limit false alarms.
        """
        if self._leaves_nothing_to_gain():
            return None
        left = list(alternatives)
        count = _FIRST_SAMPLES
        while left and count < len(self._data):
            left = [images for images in left if self._may_win(images, count)]
            if count >= _SAMPLES_TO_NAME:
                left = sorted(left, key=lambda images: -self._gain(images, count))[:1]
            count *= 2
        for images in sorted(left, key=lambda images: -self._gain(images, count)):
            scores = self.against_guess(images, count)
            is_sure = scores.is_clearly_better(_FALSE_ALARMS / len(alternatives))
            if is_sure and self._gain(images, count) >= _NOTABLE_GAIN and self._reads_the_images(images):
                return images
        return None

    def best_of(self, alternatives: Sequence[ImagePreprocessing], winner: ImagePreprocessing) -> ImagePreprocessing:
        """Return the earliest of `alternatives` that scores about as well as the best of them; or else `winner`."""
        gains = {images: self._gain(images, _SAMPLES_TO_NAME) for images in (*alternatives, winner)}
        best = max(gains, key=gains.__getitem__)

        def is_as_good(images: ImagePreprocessing) -> bool:
            before, after = (self.against_guess(side, _SAMPLES_TO_NAME).after for side in (best, images))
            least_drop = PairedScores(self._metric, before, after).interval(_NAMING_TAIL)[0]
            return least_drop <= 0 or gains[images] >= gains[best] - _NOTABLE_GAIN

        return next((images for images in gains if gains[images] > gains[best] / 2 and is_as_good(images)), winner)

    def against_guess(self, images: ImagePreprocessing, count: int) -> PairedScores:
        count = min(count, len(self._data))
        guessed = self._scored(self._guess, count)
        other = self._scored(images, count)
        return PairedScores(
            self._metric,
            [guessed.records[index] for index in range(count)],
            [other.records[index] for index in range(count)],
            not_finite=sum(other.not_finite[index] > guessed.not_finite[index] for index in range(count)),
        )

    def _leaves_nothing_to_gain(self) -> bool:
        """Return whether the guess scores so near to perfect that no alternative could be notably better."""
        if not self._metric.is_share:
            return False
        count = _FIRST_SAMPLES
        while True:
            value = value_on_part(self._metric, self.against_guess(self._guess, count).before)
            room = 1 - value if self._metric.higher_is_better else value
            if not room < _NOTABLE_GAIN or count >= len(self._data):
                return room < _NOTABLE_GAIN
            count *= 2

    def _may_win(self, images: ImagePreprocessing, count: int) -> bool:
        scores = self.against_guess(images, count)
        if scores.not_finite:
            return False
        # So few samples may give the metric no value, as when they lack a class.
        if math.isnan(value_on_part(self._metric, scores.before)):
            return True
        if self._gain_in(scores) >= _NOTABLE_GAIN:
            return True
        return -scores.interval(_GIVE_UP_TAIL)[0] >= _GAIN_SOUGHT * self._unit(scores)

    def _gain(self, images: ImagePreprocessing, count: int) -> float:
        return self._gain_in(self.against_guess(images, count))

    def _gain_in(self, scores: PairedScores) -> float:
        if scores.not_finite or math.isnan(value_on_part(self._metric, scores.before)):
            return -math.inf
        gain = -scores.drop / self._unit(scores)
        return gain if math.isfinite(gain) else -math.inf

    def _unit(self, scores: PairedScores) -> float:
        """Return the divisor that makes a gain in the metric relative: 1 for a 0-to-1 metric, or else the baseline."""
        return 1.0 if self._metric.is_share else max(abs(scores.baseline), 1e-30)

    def _reads_the_images(self, images: ImagePreprocessing) -> bool:
        """Return whether, with this preprocessing, the model scores better on the right images than on swapped ones.

        That rules out a preprocessing which wins only because the model then always gives the commonest label.
        """
        count = min(_SAMPLES_TO_NAME, len(self._data))

        def with_another_image(index: int) -> Sample:
            sample = self._data[index]
            other = self._data[(index + 1) % count]
            inputs = {name: np.resize(other.inputs[name], array.shape) for name, array in sample.inputs.items()}
            return dataclasses.replace(sample, inputs=inputs)

        blind = Scores(self._metric)
        self._score(images, Indexed(count, with_another_image), blind)
        seeing = self.against_guess(images, count).after
        records = [blind.records[index] for index in range(count)]
        return self._gain_in(PairedScores(self._metric, records, seeing)) >= _NOTABLE_GAIN

    def _scored(self, images: ImagePreprocessing, count: int) -> Scores:
        scores = self._scores.setdefault(images, Scores(self._metric))
        self._score(images, self._data.subset(range(len(scores.records), count)), scores)
        return scores

    def _score(self, images: ImagePreprocessing, samples: Indexed, scores: Scores) -> None:
        """Run the model on the samples, and append their records to `scores`."""
        model = _Alternative(self._model, self._model.signature, self._manifest, self._guess, images)
        start = len(scores.records)
        # A wrong scale may overflow in a decoder.
        with np.errstate(all="ignore"):
            for position, sample, outputs in run_over(model, samples):
                scores.add(start + position, outputs, sample)
