"""One run of a verb with a budget: what was asked, the work folder, the evaluator, and publishing the result."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle, is_graph
from ovdeploy.bundle.graph import has_full_range_weights
from ovdeploy.bundle.manifest import ONLY_GRAPH
from ovdeploy.bundle.originals import original_mark, original_of, remember_original
from ovdeploy.bundle.publishing import Staging, save_graphs, staging, write_manifest_like
from ovdeploy.calibration.planning import QuantizationScope, needs_half_range
from ovdeploy.calibration.quantizer import INT8, Precision
from ovdeploy.compression.advice import explain_if_slow, explain_miss, explain_nothing_quantized
from ovdeploy.compression.changed_samples import changes_of
from ovdeploy.compression.original import evaluator_against, open_original
from ovdeploy.compression.publishing import publish_result
from ovdeploy.compression.reductions.resizing import resampled_inputs
from ovdeploy.compression.reductions.samples import resampled, resized_samples
from ovdeploy.compression.results import QuantizeResult, Speed, TrainedResult, Trial, profile_bundle
from ovdeploy.compression.select import EvaluatedModel, Outcome
from ovdeploy.config.defaults import as_bundle, display_name, is_compressed, only_float_bundle
from ovdeploy.config.options import DataSources, TrainingOptions
from ovdeploy.config.recipes import arguments_of, as_recipe
from ovdeploy.data.sources import is_data_path, table_modality
from ovdeploy.data.splits import open_splits
from ovdeploy.errors import BudgetError, InputError
from ovdeploy.evaluation.budget import Budget
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.evaluation.limits import Limits
from ovdeploy.evaluation.speed import speedup_reaches
from ovdeploy.exporting.options import ModelOptions
from ovdeploy.exporting.origins import changed_checkpoint
from ovdeploy.modalities.base import Encoder
from ovdeploy.runtime.devices import Settings, resolve_device, saturates, this_machine
from ovdeploy.runtime.examples import example_inputs
from ovdeploy.runtime.kernels import time_by_module
from ovdeploy.runtime.loading import LoadedModel, Loader
from ovdeploy.runtime.onnx_session import OnnxSession
from ovdeploy.runtime.timing import Timing, one_at_a_time, settled, time_for_a_choice, time_in_turns, turn_for
from ovdeploy.signature import Tensors
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import Changes

if TYPE_CHECKING:
    from ovdeploy.training.trainable import TrainableModel

R = TypeVar("R", bound=QuantizeResult)
_TIMING_SECONDS = 0.25


@dataclass(frozen=True)
class Request:
    """The arguments that the verbs with a budget share, checked once."""

    verb: str
    model: Any
    sources: DataSources
    budget: Budget
    limits: Limits
    scope: QuantizationScope
    metric: Any
    lower_is_better: bool
    device: str
    options: ModelOptions
    # Only the training options that the caller set.
    training: Mapping[str, Any]
    # All that the caller set, for the result's recipe.
    arguments: Mapping[str, Any]
    # The model that the user said the budget counts from.
    original: Any = None

    @property
    def has_default_output(self) -> bool:
        return self.arguments.get("output") is None

    @classmethod
    def of(cls, verb: Callable[..., Any], values: Mapping[str, Any], **changes: Any) -> Request:
        """`values` is the verb's locals(), before it changes an argument."""

        def part(kind: Any) -> Any:
            return kind(**{name: values[name] for name in kind.__dataclass_fields__ if values.get(name) is not None})

        model, options = only_float_bundle() if values["model"] is None else values["model"], dict(values["options"])
        training = {name: options.pop(name) for name in TrainingOptions.__annotations__ if name in options}
        fields = {
            "original": options.pop("original", None),
            **{name: values[name] for name in ("metric", "lower_is_better", "device")},
            "sources": part(DataSources),
            "budget": part(Budget),
            "limits": Limits(values["timeout"]),
            "scope": part(QuantizationScope),
            "options": options,
            "arguments": arguments_of(verb, {**values, "model": model}),
        }
        return cls(verb.__name__, model, training=training, **fields | changes)


class CompressionSession(contextlib.ExitStack):
    """A context that holds the work folder and the opened data."""

    stage: Staging
    source: Bundle
    # Set by `open_data`, where there is data.
    evaluator: Evaluator

    def __init__(self, request: Request, destination: Path) -> None:
        super().__init__()
        self.request, self.destination = request, destination
        self.settings = Settings(resolve_device(request.device), "throughput")
        # The calibration search's records, for the result.
        self.trials: list[Trial] = []
        self._data: Any = None
        self._last_loaded: LoadedModel | None = None

    def __enter__(self) -> CompressionSession:
        with contextlib.ExitStack() as entering:
            self.messages = entering.enter_context(journal.recording())
            self.stage = entering.enter_context(staging(self.destination))
            self.push(entering.pop_all())
        return self

    def open_source(self) -> None:
        """Take the float model as a bundle, exporting it first if need be."""
        self.source = self.enter_context(as_bundle(self.request.model, self.request.options))
        if is_compressed(self.source):
            raise InputError(f"{display_name(self.request.model)} is quantized already. Start from its float model.")
        if is_graph(self.request.model) and (changed := changed_checkpoint(self.source)):
            journal.note(f"{changed} has changed since the export. The weights in {self.source} are used, as named")
        self._name_columns(self.request.sources.train_data, self.request.sources.data)

    def open_trainable(self) -> TrainableModel:
        """Take the torch model, with its float bundle as the source. Its checkpoints will name the original."""
        from ovdeploy.training.sources import open_trainable

        trainable = open_trainable(self.request.model, self.request.options, self)
        self.source = trainable.source
        metadata = dataclasses.replace(trainable.model.metadata, original=self.mark_of_original())
        return dataclasses.replace(trainable, model=dataclasses.replace(trainable.model, metadata=metadata))

    def _name_columns(self, *sources: Any) -> None:
        """A model of rows learns its features' names from the first table that it meets."""
        for data in sources:
            if table := table_modality(data, self.source.manifest, self.request.options):
                self.source = self.source.with_preprocessing(table)

    def open_data(self, data: Any, calibration_data: Any, *, calibrates: bool = True) -> None:
        self._name_columns(data)
        if not self.request.options.get("task"):
            self.source = self.source.without_task_from_class_names()
        source, request, self._data = self.source, self.request, data
        # Before the data is read, since it may not be found.
        original = self._original
        split = open_splits(data, calibration_data, Encoder.of(source), request.options, self, calibrates=calibrates)
        self.evaluator = evaluator_against(
            original,
            source,
            split,
            data,
            budget=request.budget,
            device=self.settings.device,
            metric=request.metric,
            lower_is_better=request.lower_is_better,
            options=request.options,
        )
        judged, recorded = self.evaluator.task.name, self.task_fields["task"]
        # A metric such as mse, if the user asks for it, holds the raw outputs to the labels whatever the task.
        is_on_raw_outputs = request.metric is not None and self.evaluator.metric.name in Task.metrics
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
        return open_original(self)

    def mark_of_original(self) -> str:
        """Return what the result notes of the model that its budget counts from."""
        if self.request.original is None and (mark := original_mark(self.source)):
            return mark
        return remember_original(self._original)

    @property
    def data_path(self) -> Path | None:
        return Path(self._data).resolve() if is_data_path(self._data) else None

    @property
    def has_data(self) -> bool:
        return self._data is not None

    @functools.cached_property
    def feed(self) -> Tensors:
        """What models are timed on."""
        return self.evaluator.typical_feed() if self.has_data else example_inputs(self.source.signature)

    def is_resized(self, bundle: Bundle) -> bool:
        return bundle.manifest.modality.size != self.source.manifest.modality.size

    def feed_for(self, bundle: Bundle) -> Tensors:
        return resampled_inputs(self.feed, bundle.manifest) if self.is_resized(bundle) else self.feed

    def evaluator_for(self, bundle: Bundle) -> Evaluator:
        """The one that has the samples at the size that `bundle` takes."""
        return self.evaluator_from(bundle) if self.is_resized(bundle) else self.evaluator

    def evaluator_from(self, bundle: Bundle) -> Evaluator:
        """One whose distances are from `bundle`, which was made from the source."""
        data, calibration = self.evaluator.data, self.evaluator.calibration
        if self.is_resized(bundle):
            data = resized_samples(data, self._data, bundle.manifest, self.request.options)
            calibration = resampled(calibration, bundle.manifest)
        return self.evaluator.for_model(bundle, data, calibration)

    def timings(self, bundles: Sequence[Bundle], seconds: float, mode: str = "latency") -> list[Timing]:
        """Measured in turns, each compiled as a Predictor would. ONNX Runtime takes one call at a time."""
        turns = []
        for bundle in bundles:
            if bundle.backend == "onnxruntime":
                turns.append(settled(one_at_a_time(functools.partial(OnnxSession.of(bundle), self.feed))))
                continue
            settings = Settings(self.settings.device, mode, bundle.manifest.inference_precision)
            engine = Loader(bundle, use_tuning=False, checks_ranges=False, avoids_saturation=False).model_engine(
                settings
            )
            turns.append(settled(turn_for(engine, [self.feed_for(bundle)], mode)))
        return time_in_turns(turns, seconds, rounds=5 if seconds < 1 else 10)

    def is_faster(self, first: Bundle, second: Bundle, by: float = 1.0) -> tuple[float, bool | None]:
        """The speed-up of `second` over `first`, and whether it reaches `by`; None where timings cannot tell."""
        return speedup_reaches(lambda: self.timings([first, second], 0.5), by)

    def recipe(self, changes: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """With paths as the published bundle sees them."""
        found = {"data": self._data} if is_data_path(self._data) else {}
        return as_recipe({**self.request.arguments, **found, **(changes or {})}, self.stage.relative)

    def save(
        self, model: ov.Model | Mapping[str, ov.Model], precision: Precision = INT8, like: Bundle | None = None
    ) -> Bundle:
        """Save a graph, or graphs by name, made from the source or from `like`, as a bundle in the work folder."""
        graphs = model if isinstance(model, Mapping) else {ONLY_GRAPH: model}
        folder, like = self.stage.new_folder(), like or self.source
        # Only where the named target has it, and this device can evaluate it.
        is_dynamic = precision.weights_only and not (
            needs_half_range(self.request.scope.target_device) or saturates("CPU")
        )
        save_graphs(graphs, folder, fp16=precision.name == "fp16", dynamic_quantization=is_dynamic)
        return write_manifest_like(
            folder,
            like,
            precision=precision.name,
            inference_precision=precision.arithmetic,
            full_range_weights=any(map(has_full_range_weights, graphs.values())),
        )

    def load(self, bundle: Bundle) -> LoadedModel:
        """The last one is kept, since it is nearly always the result, which is then run again."""
        if self._last_loaded is None or self._last_loaded.bundle is not bundle:
            self._last_loaded = None
            self._last_loaded = LoadedModel.load(bundle, self.settings)
        return self._last_loaded

    def export(self, trainable: TrainableModel) -> LoadedModel:
        return self.load(trainable.export(self.stage.new_folder()))

    def conclude(self, best: EvaluatedModel, kind: type[R], speed: Speed | None = None, **more: Any) -> R:
        """Time the model, and put together all that is known of it. `more` adds fields, or replaces them."""
        evaluator, manifest = self.evaluator if self.has_data else None, best.bundle.manifest
        settings = dataclasses.replace(self.settings, inference_precision=manifest.inference_precision)
        if evaluator and best.scores and best.passed:
            evaluator.warn_of_limits(best.scores)
        if speed is None:
            timings, _ = time_for_a_choice(lambda: self.timings([self.source, best.bundle], _TIMING_SECONDS))
            before, after = (timing.latency_ms.p50 for timing in timings)
            speed = Speed(before / after, after, before)
        times = functools.cache(lambda: profile_bundle(best.bundle, self.feed_for(best.bundle), settings))
        not_faster = explain_if_slow(speed, best, self.request.verb, settings.device, times) if best.passed else None
        costs = time_by_module(times(), manifest.modules) if manifest.precision == "int8" and best.float_layers else ()
        fields = {
            **vars(best.verdict if best.is_compressed else dataclasses.replace(best.verdict, met=False)),
            **vars(speed),
            "bundle": None,
            "precision": manifest.precision,
            "method": best.title,
            "float_layers": best.float_layers,
            "layers": tuple(best.layers),
            "size_bytes": best.bundle.size_bytes,
            "float_size_bytes": self.source.size_bytes,
            "device": settings.device,
            "budget": self.request.budget,
            "calibration_samples": len(evaluator.calibration) if evaluator else 0,
            "trials": tuple(self.trials),
            "seconds": round(time.monotonic() - self.request.limits.started, 2),
            "recipe": self.recipe(),
            "assumptions": tuple(self.messages.assumptions),
            "warnings": tuple(self.messages.warnings),
            "backend": best.bundle.backend,
            "higher_is_better": evaluator.metric.higher_is_better if evaluator else True,
            "destination": self.destination,
            "changes": self._changes(best) if evaluator else None,
            "float_costs": tuple(row for row in costs if row.module in best.float_layers),
            "not_faster": not_faster,
            "faster_unconfirmed": best.faster_unconfirmed,
            "machine": this_machine(settings.device),
        }
        return kind(**fields | more)

    def publish(self, outcome: Outcome, result: R, remedies: Sequence[str] = ()) -> R:
        """Publish the bundle, and beside it any new torch weights. A miss raises BudgetError, and writes nothing."""
        best = outcome.best
        if result.met is False:
            has_model = best.is_compressed or isinstance(result, TrainedResult)
            raise BudgetError(
                explain_miss(result, outcome.stopped, remedies) if has_model else explain_nothing_quantized(result),
                result,
            )
        return publish_result(self, best, result)

    def _changes(self, best: EvaluatedModel) -> Changes | None:
        return changes_of(best, dataclasses.replace(self.evaluator.task.manifest, labels=self.labels))

    @property
    def task_fields(self) -> dict[str, Any]:
        """The task that the labels showed takes the place of a guess. For the user's own metric they show nothing."""
        manifest = self.source.manifest
        if self.has_data and not manifest.task_known and not self._has_own_metric:
            manifest = self.evaluator.task.manifest
        return {"task": manifest.task, "task_known": manifest.task_known}

    @property
    def _has_own_metric(self) -> bool:
        metric = self.request.metric
        return metric is not None and (not isinstance(metric, str) or ":" in metric)

    @property
    def labels(self) -> tuple[str, ...] | None:
        return self.source.manifest.labels or (self.evaluator.data.class_names if self.has_data else None)
