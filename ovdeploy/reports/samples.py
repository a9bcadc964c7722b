"""Finds the samples that a bundle answers most differently from its original model, for a report with data."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.options import DataOptions
from ovdeploy.data.sources import is_data_path, open_data
from ovdeploy.data.tower_choice import tower_for
from ovdeploy.errors import InputError, first_few
from ovdeploy.evaluation.metric_choice import SAMPLES_TO_SEE, resolve_metric
from ovdeploy.evaluation.scoring import run_over
from ovdeploy.modalities.abilities import Tokenizing
from ovdeploy.reports.answer_images import answer_images, input_image
from ovdeploy.reports.side_by_side import data_url, pictures
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.loading import LoadedModel
from ovdeploy.runtime.onnx_session import OnnxSession
from ovdeploy.runtime.sequences import Runner
from ovdeploy.runtime.several_graphs import ModelEngine
from ovdeploy.signature import Tensors
from ovdeploy.tasks.answers import answers_in_pixels
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import Answer, SampleChange, short_name
from ovdeploy.tasks.choosing import task_for_labels
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.reporting import reporter_of
from ovdeploy.tasks.samples import Sample
from ovdeploy.transforms.resized_samples import resized_samples, trimmed

# So many samples are shown with both models' answers drawn on them.
_SIDE_BY_SIDE = 6
# The longer side of a thumbnail, in pixels.
_THUMBNAIL = 192
# A picture up to this size is stored without loss.
_SHARP_UP_TO = 64
# The most that is shown of one text.
_CHARACTERS = 300
# The most texts that are shown of a sample that takes several calls.
_TEXTS = 2
# The most cells that are shown of a table's row.
_COLUMNS = 12


@dataclass(frozen=True)
class ShownSample:
    """A sample as the report shows it.

    Attributes:
        change: How its answer changed.
        texts: Its texts, or its row of a table.
        image: Its thumbnail, as a data URL.
        pictures: Both models' boxes, masks or output images as data URLs, by their captions.
    """

    change: SampleChange
    texts: tuple[str, ...] = ()
    image: str | None = None
    pictures: Mapping[str, str] | None = None


@dataclass(frozen=True)
class ChangedSamples:
    """The samples whose answers changed most.

    Attributes:
        compared: The number of samples that both models answered.
        changed: The number with another answer; None for outputs that are plain numbers, which always differ a
            little.
        shown: The samples to show, the most changed first.
    """

    compared: int
    changed: int | None
    shown: tuple[ShownSample, ...]


def changed_samples(original: Bundle, bundle: Bundle, data: Any, options: DataOptions) -> ChangedSamples:
    """Run both models on all of `data`, on the CPU, and return the samples whose answers differ most."""
    original, bundle = (tower_for(side, data, options) for side in (original, bundle))
    _require_same_model(original, bundle)
    # The bundle knows what its data showed: the task, the classes, the columns and the preprocessing.
    original = original.with_outputs_like(bundle)
    is_resized = original.manifest.modality.size != bundle.manifest.modality.size
    if bundle.manifest.preprocessing is not None and not is_resized:
        original = original.with_preprocessing(bundle.manifest.preprocessing)
    manifest = original.manifest
    encoder = Encoder.of(original)
    with contextlib.ExitStack() as scope:
        samples = open_data(data, encoder, options).stored(scope)
        if not len(samples):
            raise InputError("The data holds no samples.")
        own_samples = resized_samples(samples, data, bundle.manifest, options) if is_resized else samples
        task, metric = _task_and_metric(manifest, samples)
        models = [LoadedModel.load(side, Settings("CPU", "throughput")).engine for side in (original, bundle)]
        before = _answers(models[0], samples, task, metric, "Running the original model")
        after = _answers(models[1], trimmed(own_samples, bundle.manifest), task, metric, "Running the bundle")
        changes = reporter_of(task).changes(list(zip(before, after, strict=True)))
        shown = []
        for rank, change in enumerate(changes.samples):
            sample = samples[int(change.name)]
            is_drawn = answers_in_pixels(task) and not is_resized and rank < _SIDE_BY_SIDE
            drawn = _both_answers(sample, models, task) if is_drawn else None
            shown.append(
                ShownSample(
                    change=dataclasses.replace(change, name=_name_in(data, sample.name)),
                    texts=_texts_of(sample, encoder),
                    image=None if drawn else _thumbnail(input_image(sample, manifest)),
                    pictures=drawn,
                )
            )
    return ChangedSamples(changes.compared, changes.changed, tuple(shown))


def _require_same_model(original: Bundle, bundle: Bundle) -> None:
    def form(side: Bundle) -> object:
        specs = (*side.signature.inputs, *side.signature.outputs)
        return [(spec.name, spec.dtype, len(spec.shape)) for spec in specs], side.manifest.class_count

    if form(original) != form(bundle):
        raise InputError(
            f"{original} has other inputs or outputs than {bundle}. Export the original model with the same options, "
            "and name that bundle with --original."
        )


def _task_and_metric(manifest: Manifest, samples: Indexed) -> tuple[Task, Metric]:
    """Return the task and the metric that suit the samples' labels, which decide what kind of answer is compared."""
    some = list(samples.subset(range(min(len(samples), SAMPLES_TO_SEE))))
    task = task_for_labels(manifest, [sample.target for sample in some if sample.target is not None])
    with journal.muted():
        try:
            return task, resolve_metric(None, manifest, some)
        except InputError:
            # Such labels are for a metric of the user's own.
            return task, task.agreement_metric()


def _answers(model: Runner, samples: Indexed, task: Task, metric: Metric, title: str) -> list[Answer]:
    """Run the model on all the samples, and return its answers in order. `title` labels the progress bar.

    Each answer is named by its sample's position, since the samples of one batch share a name.
    """
    answers = {}
    for position, sample, outputs in journal.track(run_over(model, samples), title, len(samples)):
        answers[position] = dataclasses.replace(reporter_of(task).answer(outputs, sample, metric), sample=str(position))
    return [answers[position] for position in range(len(samples))]


def _both_answers(sample: Sample, models: Sequence[ModelEngine | OnnxSession], task: Task) -> dict[str, str] | None:
    """Return pictures of both models' answers on a sample as data URLs by caption, or None if it is no image."""
    answers = answer_images(sample, models, task)
    if answers is None:
        return None
    # Output images go without loss, since JPEG's own noise is as large as INT8's.
    return {caption: data_url(one, is_exact=answers.before.is_image) for caption, one in pictures(answers).items()}


def _thumbnail(image: Image.Image | None) -> str | None:
    if image is None:
        return None
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    return data_url(image, is_exact=max(image.size) <= _SHARP_UP_TO)


def _texts_of(sample: Sample, encoder: Encoder) -> tuple[str, ...]:
    """Return what a model of texts or rows was given. A text is decoded from its tokens, so it may have lost case."""
    modality = encoder.modality
    if isinstance(modality, Tokenizing) and "input_ids" in sample.inputs:
        calls = [sample.inputs, *sample.more][:_TEXTS]
        texts = [_decoded(call, encoder) for call in calls]
        return tuple(text if len(text) <= _CHARACTERS else f"{text[:_CHARACTERS]}…" for text in texts)
    cells = modality.cells_of(sample.inputs)
    return (first_few(cells, _COLUMNS),) if cells else ()


def _decoded(call: Tensors, encoder: Encoder) -> str:
    """Decode the token ids in a model's inputs to text, without padding but with special tokens such as [SEP]."""
    ids = call["input_ids"]
    if "attention_mask" in call:
        ids = ids[call["attention_mask"] != 0]
    return str(encoder.resources.decode(ids.ravel().tolist(), skip_special_tokens=False))


def _name_in(data: Any, name: str) -> str:
    """Return a sample's name without the folders that lead to the data, as in "cats/1.png" or "line 3 of texts.csv"."""
    if is_data_path(data) and Path(name).parent.is_relative_to(data) and os.path.isfile(name):  # noqa: PTH113
        return Path(name).relative_to(data).as_posix()
    return short_name(name)
