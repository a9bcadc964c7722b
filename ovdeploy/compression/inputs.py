"""Opens what a run works on: the float model, the original that its budget counts from, and the data."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.folder import Bundle, is_graph
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.bundle.originals import original_mark, original_of, remember_original
from ovdeploy.compression.original import evaluator_against, open_original
from ovdeploy.compression.request import Request
from ovdeploy.config.defaults import as_bundle, display_name, is_compressed
from ovdeploy.data.sources import is_data_path, table_modality
from ovdeploy.data.splits import open_splits
from ovdeploy.data.tower_choice import tower_for
from ovdeploy.errors import InputError
from ovdeploy.evaluation.cost import bundle_cost
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.evaluation.layout_guesses import check_guessed_target
from ovdeploy.evaluation.memory import LARGE_MODEL_BYTES, release_memory
from ovdeploy.exporting.origins import changed_checkpoint
from ovdeploy.runtime.builds import default_precision
from ovdeploy.runtime.devices import Settings, resolve_device
from ovdeploy.runtime.examples import example_inputs
from ovdeploy.signature import Tensors
from ovdeploy.tasks.base import Task
from ovdeploy.transforms.resized_samples import fitted_feed, resampled, resized_samples, trimmed

if TYPE_CHECKING:
    from ovdeploy.training.trainable import TrainableModel


class SessionInputs(contextlib.ExitStack):
    """A context that keeps a request's model and data open.

    Attributes:
        request: What the verb was asked.
        settings: How models are compiled for scoring.
        source: The float bundle. `open_source` or `open_trainable` sets it.
        whole: The float bundle of which `source` is one tower, where the data is for that tower alone; or None.
        evaluator: Holds the samples, and scores models on them. `open_data` sets it.
        fits_transforms: Whether `open_data` keeps all of the calibration data, for transforms to be fitted to.
            Such transforms can move a model's vectors, so its verdict then covers an index of the old ones.
    """

    source: Bundle
    evaluator: Evaluator

    def __init__(self, request: Request) -> None:
        super().__init__()
        self.request = request
        self.settings = Settings(resolve_device(request.device), "throughput")
        self.fits_transforms = False
        self.whole: Bundle | None = None
        self._data: Any = None

    def open_source(self) -> None:
        """Open the float model as the `source` bundle, exporting it first if need be."""
        self.source = self.enter_context(as_bundle(self.request.model, self.request.options)).with_shared_weights()
        # An export leaves the torch model behind, in cycles that only a collection frees.
        if self.source.size_bytes > LARGE_MODEL_BYTES:
            gc.collect()
            release_memory()
        if is_compressed(self.source):
            raise InputError(f"{display_name(self.request.model)} is quantized already. Start from its float model.")
        if self.source.signature.other_shapes:
            name = display_name(self.request.model)
            raise InputError(f"{name} has its padding trimmed already. Start from the model that it was made from.")
        if is_graph(self.request.model) and (changed := changed_checkpoint(self.source)):
            journal.note(f"{changed} has changed since the export. The weights in {self.source} are used, as named")
        self._name_columns(self.request.sources.train_data, self.request.sources.data)

    def open_trainable(self) -> TrainableModel:
        """Open and return the torch model for training, and set `source` to its float bundle.

        The model's metadata names the original model, so that budgets count from that in runs on its checkpoints.
        """
        from ovdeploy.training.sources import open_trainable

        trainable = open_trainable(self.request.model, self.request.options, self)
        self.source = trainable.source
        metadata = dataclasses.replace(trainable.model.metadata, original=self.mark_of_original())
        return dataclasses.replace(trainable, model=dataclasses.replace(trainable.model, metadata=metadata))

    def _name_columns(self, *sources: Any) -> None:
        """If the model takes table rows, store its feature columns in `source`, from the first table in `sources`."""
        for data in sources:
            if table := table_modality(data, self.source.manifest, self.request.options):
                check_guessed_target(self.source, data, self.request.options)
                self.source = self.source.with_preprocessing(table)

    def open_data(self, data: Any, calibration_data: Any, *, calibrates: bool = True) -> None:
        """Read the data, divide it into calibration, search and held-out samples, and set `evaluator`."""
        self._name_columns(data)
        if (tower := tower_for(self.source, data, self.request.options)) is not self.source:
            self.whole = self.source
            self.source = tower
        if not self.request.options.get("task"):
            self.source = self.source.without_task_from_class_names()
        source = self.source
        request = self.request
        self._data = data
        # Before the data is read, since it may not be found.
        original = self._original
        split = open_splits(
            data,
            calibration_data,
            Encoder.of(source),
            request.options,
            self,
            calibrates=calibrates,
            fits=self.fits_transforms,
        )
        self.evaluator = evaluator_against(
            original,
            source,
            split,
            data,
            budget=request.budget,
            device=self.settings.device,
            metric=request.scoring.metric,
            lower_is_better=request.scoring.lower_is_better,
            options=request.options,
            keeps_index=self.fits_transforms,
        )
        self._require_same_task()
        if self.source.manifest.towers and not self.evaluator.judged_towers:
            journal.note("The data has no captions, so the text tower stays in float")
        elif self.whole:
            journal.note("The data has no images, so the image tower stays in float")

    @property
    def towers_to_compress(self) -> list[str]:
        """The names of the further towers that the data can judge; or all of them, if nothing is judged."""
        return self.evaluator.judged_towers if self.has_data else [tower.name for tower in self.source.manifest.towers]

    def _require_same_task(self) -> None:
        """Raise InputError if the data's labels are for another task than the one that the model's manifest records."""
        judged = self.evaluator.task.name
        recorded = self.task_fields["task"]
        # A metric such as mse, if the user asks for it, holds the raw outputs to the labels whatever the task.
        is_on_raw_outputs = self.request.scoring.metric is not None and self.evaluator.metric.name in Task.metrics
        if judged != recorded and not (is_on_raw_outputs or self._has_own_metric):
            raise InputError(
                f"The labels are those of the task '{judged}', but the model's task is '{recorded}', and predict would "
                f"read its outputs that way. Pass --task {judged} if that is what it does; otherwise check the labels."
            )

    @functools.cached_property
    def _original(self) -> Bundle:
        """The model that the budget counts from. It is the source, unless that was pruned or trained before."""
        if self.request.original is None:
            return original_of(self.source)
        original = open_original(self.request, self.source, self)
        return original.part(self.source.tower) if self.source.tower else original

    def mark_of_original(self) -> str:
        """Return the identifier of the original model, which the result stores so that later runs can find that model.

        If the source does not name an original already, or --original is given, the original is remembered in the
        cache.
        """
        if self.request.original is None and (mark := original_mark(self.source)):
            return mark
        # A tower alone is no bundle that could be found again.
        return remember_original(Bundle(self._original.path) if self._original.tower else self._original)

    @property
    def data_path(self) -> Path | None:
        """The absolute path of the data, or None if it was given in memory or not at all."""
        return Path(self._data).resolve() if is_data_path(self._data) else None

    @property
    def has_data(self) -> bool:
        """Whether data was opened, so that `evaluator` is set."""
        return self._data is not None

    @functools.cached_property
    def default_float(self) -> Bundle:
        """The float model as OpenVINO runs it by default on the device. Reported speed-ups are against it."""
        return self.source.with_inference_precision(default_precision(self.settings.device))

    @property
    def prefers_bf16(self) -> bool:
        """Whether the device is a CPU on which OpenVINO runs float layers in BF16 by default."""
        return self.settings.device == "CPU" and self.default_float.manifest.inference_precision == "bf16"

    @functools.cached_property
    def feed(self) -> Tensors:
        """The input tensors that costs are estimated on: a typical sample, or made-up values if there is no data."""
        return self.evaluator.typical_feed() if self.has_data else example_inputs(self.source.signature)

    @functools.cached_property
    def timed_feeds(self) -> list[Tensors]:
        """The input tensors that models are timed on: those of many samples, or made-up values if there is no data."""
        return self.evaluator.varied_feeds() if self.has_data else [self.feed]

    def is_resized(self, bundle: Bundle) -> bool:
        """Return whether `bundle` takes another input size than the source."""
        return bundle.manifest.modality.size != self.source.manifest.modality.size

    def feed_for(self, bundle: Bundle) -> Tensors:
        """Return the tensors of a typical sample, at the input size that `bundle` takes."""
        return self.resized_for(self.feed, bundle)

    def resized_for(self, feed: Tensors, bundle: Bundle) -> Tensors:
        """Return the source's input tensors `feed` at the input size that `bundle` takes."""
        return fitted_feed(feed, bundle.manifest) if self._takes_other_tensors(bundle.manifest) else feed

    def costed_feeds(self, manifest: Manifest) -> list[tuple[Tensors, float]]:
        """Return the inputs that the cost of a model made from the source is estimated on, each with its weight.

        That is one typical sample. If the model has several shapes, it is one of each, with its share of the samples.
        """
        if not self._takes_other_tensors(manifest):
            return [(self.feed, 1.0)]
        feeds = self.timed_feeds if manifest.signature.other_shapes else [self.feed]
        by_shape: dict[tuple[int, ...], tuple[Tensors, float]] = {}
        for feed in (fitted_feed(feed, manifest) for feed in feeds):
            (pixels,) = feed.values()
            _, share = by_shape.get(pixels.shape, (feed, 0.0))
            by_shape[pixels.shape] = feed, share + 1 / len(feeds)
        return list(by_shape.values())

    def cost_of(self, bundle: Bundle) -> float:
        """Return the estimated microseconds of one call of a bundle that was made from the source.

        On a CPU that prefers BF16, its float parts count as BF16, which `select` tries on the model that it chooses.
        """
        if self.prefers_bf16 and bundle.manifest.inference_precision == "f32" and bundle.backend == "openvino":
            bundle = bundle.with_inference_precision("bf16")
        feeds = self.costed_feeds(bundle.manifest)
        return sum(share * bundle_cost(bundle, feed, self.settings.device) for feed, share in feeds)

    def evaluator_for(self, bundle: Bundle) -> Evaluator:
        """Return an evaluator whose samples have the input size that `bundle` takes."""
        return self.evaluator_from(bundle) if self._takes_other_tensors(bundle.manifest) else self.evaluator

    def _takes_other_tensors(self, manifest: Manifest) -> bool:
        source = self.source.manifest
        is_trimmed = manifest.signature.other_shapes != source.signature.other_shapes
        return is_trimmed or manifest.modality.size != source.modality.size

    def evaluator_from(self, bundle: Bundle) -> Evaluator:
        """Return an evaluator for `bundle`, a float model made from the source, with the samples at its input size.

        Its output distances are measured against `bundle`. Its drops still count from the original model.
        """
        data = self.evaluator.data
        calibration = self.evaluator.calibration
        if self.is_resized(bundle):
            data = resized_samples(data, self._data, bundle.manifest, self.request.options)
            calibration = resampled(calibration, bundle.manifest)
        return self.evaluator.for_model(bundle, data, calibration, trimmed(data, bundle.manifest))

    @property
    def task_fields(self) -> dict[str, Any]:
        """The values of `task` and `task_known` for the result's manifest.

        If the source's task was only a guess, the task that the data's labels show replaces it, unless the metric is
        the user's own function.
        """
        manifest = self.source.manifest
        if self.has_data and not manifest.task_known and not self._has_own_metric:
            shown = self.evaluator.task.manifest
            return {"task": shown.task, "task_known": shown.task_known}
        return {"task": manifest.task, "task_known": manifest.task_known}

    @property
    def _has_own_metric(self) -> bool:
        """Whether the metric is the user's own function, and not one of ours by name."""
        metric = self.request.scoring.metric
        return metric is not None and (not isinstance(metric, str) or ":" in metric)

    @property
    def labels(self) -> tuple[str, ...] | None:
        """The class names: the model's own, or else those of the data."""
        return self.source.manifest.labels or (self.evaluator.data.class_names if self.has_data else None)
