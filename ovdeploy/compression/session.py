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
from ovdeploy.bundle.folder import Bundle, file_hash, library_versions
from ovdeploy.bundle.graph import has_full_range_weights
from ovdeploy.bundle.publishing import Staging, save_ir, staging, write_manifest, write_manifest_like
from ovdeploy.calibration.planning import QuantizationScope, needs_half_range
from ovdeploy.calibration.quantizer import INT8, Precision
from ovdeploy.calibration.search import Trial
from ovdeploy.compression.advice import explain_if_slow, explain_miss, explain_nothing_quantized
from ovdeploy.compression.changed_samples import changes_of
from ovdeploy.compression.reductions.resizing import resampled_inputs
from ovdeploy.compression.reductions.samples import resampled, resized_samples
from ovdeploy.compression.results import QuantizeResult, Speed, TrainedResult, profile_bundle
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
from ovdeploy.modalities.base import Encoder
from ovdeploy.runtime.devices import Settings, resolve_device, saturates, this_machine
from ovdeploy.runtime.examples import example_inputs
from ovdeploy.runtime.kernels import time_by_module
from ovdeploy.runtime.loading import LoadedModel, Loader
from ovdeploy.runtime.onnx_session import OnnxSession
from ovdeploy.runtime.timing import Timing, one_at_a_time, settled, time_for_a_choice, time_in_turns, turn_for
from ovdeploy.signature import Tensors
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import SHOWN_SIDE_BY_SIDE, AnswerImages, Changes

if TYPE_CHECKING:
    from ovdeploy.training.trainable import TrainableModel

R = TypeVar("R", bound=QuantizeResult)
_TIMING_SECONDS = 0.25
_NOT_STORED = ("bundle", "layers", "checkpoint", "study", "recipe_file", "tuning", "destination")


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

    @classmethod
    def of(cls, verb: Callable[..., Any], values: Mapping[str, Any], **changes: Any) -> Request:
        """`values` is the verb's locals(), before it changes an argument."""

        def part(kind: Any) -> Any:
            return kind(**{name: values[name] for name in kind.__dataclass_fields__ if values.get(name) is not None})

        model, options = only_float_bundle() if values["model"] is None else values["model"], dict(values["options"])
        training = {name: options.pop(name) for name in TrainingOptions.__annotations__ if name in options}
        fields = {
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
        self._name_columns(self.request.sources.train_data, self.request.sources.data)

    def _name_columns(self, *sources: Any) -> None:
        """A model of rows learns its features' names from the first table that it meets."""
        for data in sources:
            if table := table_modality(data, self.source.manifest, self.request.options):
                self.source = self.source.with_preprocessing(table)

    def open_data(self, data: Any, calibration_data: Any, *, calibrates: bool = True) -> None:
        self._name_columns(data)
        source, request, self._data = self.source, self.request, data
        if earlier := [step["name"] for step in source.manifest.steps if step["name"] != "export"]:
            journal.note(f"The baseline is this model after {earlier[-1]}; any accuracy lost there is not counted")
        split = open_splits(data, calibration_data, Encoder.of(source), request.options, self, calibrates=calibrates)
        self.evaluator = Evaluator(
            source, split, request.budget, self.settings.device, request.metric, lower_is_better=request.lower_is_better
        )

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
            engine = Loader(bundle, use_tuning=False, checks_ranges=False).engine(settings)
            turns.append(settled(turn_for(engine, [self.feed_for(bundle)], mode)))
        return time_in_turns(turns, seconds, rounds=5 if seconds < 1 else 10)

    def is_faster(self, first: Bundle, second: Bundle, by: float = 1.0) -> tuple[float, bool | None]:
        """The speed-up of `second` over `first`, and whether it reaches `by`; None where timings cannot tell."""
        return speedup_reaches(lambda: self.timings([first, second], 0.5), by)

    def recipe(self, changes: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """With paths as the published bundle sees them."""
        found = {"data": self._data} if is_data_path(self._data) else {}
        return as_recipe({**self.request.arguments, **found, **(changes or {})}, self.stage.relative)

    def save(self, model: ov.Model, precision: Precision = INT8, like: Bundle | None = None) -> Bundle:
        """A graph made from the source, or from `like`, as a bundle in the work folder."""
        folder, like = self.stage.new_folder(), like or self.source
        # Only where the named target has it, and this device can evaluate it.
        is_dynamic = precision.weights_only and not (
            needs_half_range(self.request.scope.target_device) or saturates("CPU")
        )
        save_ir(model, folder, fp16=precision.name == "fp16", dynamic_quantization=is_dynamic)
        return write_manifest_like(
            folder,
            like,
            precision=precision.name,
            inference_precision=precision.arithmetic,
            full_range_weights=has_full_range_weights(model),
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
            self.evaluator_for(best.bundle).warn_of_limits(
                best.verdict, best.scores, lambda: self.load(best.bundle).engine
            )
            judged, stored = evaluator.task.name, self._task_fields["task"]
            if judged != stored and self.request.metric is None:
                journal.warn(
                    f"The verdict is for the task '{judged}', which the labels show, but the bundle records "
                    f"'{stored}', and predict reads its outputs that way. Pass --task {judged} to record that."
                )
        if speed is None:
            timings, _ = time_for_a_choice(lambda: self.timings([self.source, best.bundle], _TIMING_SECONDS))
            before, after = (timing.latency_ms.p50 for timing in timings)
            speed = Speed(before / after, after, before)
        times = functools.cache(lambda: profile_bundle(best.bundle, self.feed_for(best.bundle), settings))
        not_faster = explain_if_slow(speed, best, self.request.verb, settings.device, times) if best.passed else None
        changes, answer_images = self._changes(best) if evaluator else (None, ())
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
            "changes": changes,
            "answer_images": answer_images,
            "float_costs": tuple(row for row in costs if row.module in best.float_layers),
            "not_faster": not_faster,
            "machine": this_machine(settings.device),
        }
        return kind(**fields | more)

    def publish(self, outcome: Outcome, result: R, remedies: Sequence[str] = ()) -> R:
        """Publish the bundle, and beside it any new torch weights. A miss raises BudgetError, and writes nothing."""
        best, source, stage = outcome.best, self.source, self.stage
        if result.met is False:
            has_model = best.is_compressed or isinstance(result, TrainedResult)
            raise BudgetError(
                explain_miss(result, outcome.stopped, remedies) if has_model else explain_nothing_quantized(result),
                result,
            )
        origin, draft = dict(source.manifest.source), stage.root / "weights"
        if best.save_weights:
            from ovdeploy.training.run_folder import checkpoint_path

            best.save_weights(draft)
            path = checkpoint_path(self.destination)
            origin = {
                "architecture": origin.get("architecture"),
                "path": stage.relative(path),
                "sha256": file_hash(draft),
            }
            result = dataclasses.replace(result, checkpoint=path)  # type: ignore[call-arg]
        elif origin.get("path"):
            origin["path"] = stage.relative(source.path.resolve() / origin["path"])
        measured = {key: value for key, value in result.to_dict().items() if key not in _NOT_STORED}
        libraries = library_versions(["openvino", "nncf" if result.backend == "openvino" else result.backend])
        manifest = dataclasses.replace(
            best.bundle.manifest,
            **self._task_fields,
            labels=self._labels,
            source=origin,
            data=stage.relative(self._data) if is_data_path(self._data) else None,
            versions={**source.manifest.versions, **libraries},
            steps=(*source.manifest.steps, {"name": self.request.verb, **measured}),
        )
        write_manifest(best.bundle.path, manifest)
        result = dataclasses.replace(result, bundle=stage.publish(best.bundle.path))
        if best.save_weights:
            draft.replace(path)
        return result

    def _changes(self, best: EvaluatedModel) -> tuple[Changes | None, tuple[AnswerImages | None, ...]]:
        evaluator = self.evaluator
        task = Task.of(dataclasses.replace(evaluator.task.manifest, labels=self._labels))
        changes, indices = changes_of(best, task.manifest, self.stage.relative)
        if not (changes and indices and task.answers_in_pixels) or self.is_resized(best.bundle):
            return changes, ()
        from ovdeploy.evaluation.answer_images import answer_images

        models = evaluator.reference, self.load(best.bundle).engine
        images = tuple(answer_images(evaluator.data[index], models, task) for index in indices[:SHOWN_SIDE_BY_SIDE])
        return dataclasses.replace(changes, float_fingerprint=self.source.fingerprint if any(images) else None), images

    @property
    def _task_fields(self) -> dict[str, Any]:
        """The task that the labels showed takes the place of a guess, unless the user chose the metric."""
        known = self.source.manifest
        shown = (
            self.evaluator.task.manifest
            if self.has_data and not known.task_known and self.request.metric is None
            else known
        )
        return {"task": shown.task, "task_known": shown.task_known}

    @property
    def _labels(self) -> tuple[str, ...] | None:
        return self.source.manifest.labels or (self.evaluator.data.class_names if self.has_data else None)
