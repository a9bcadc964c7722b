"""`evaluate`: a model's metric on labelled data."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack, cast

from ovdeploy import journal
from ovdeploy.bundle.folder import StrPath
from ovdeploy.config.defaults import as_bundle, display_name, find_data
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.sources import open_data, some_of
from ovdeploy.data.splits import check_scale
from ovdeploy.errors import InputError
from ovdeploy.evaluation.confusion import Confusion, ConfusionCounter
from ovdeploy.evaluation.exits import ExitCounter, ExitScore
from ovdeploy.evaluation.metric_choice import SAMPLES_TO_SEE, accuracy_metric
from ovdeploy.evaluation.preprocessing_check import require_right_preprocessing
from ovdeploy.evaluation.scoring import Scores, run_over, with_target
from ovdeploy.exporting.options import ModelOptions
from ovdeploy.modalities.base import Encoder
from ovdeploy.reports.destinations import check_destinations
from ovdeploy.reports.tables import confusion_table, write_csv
from ovdeploy.results import Result
from ovdeploy.runtime.devices import Settings, precision_named
from ovdeploy.runtime.loading import Loader, warn_if_saturating
from ovdeploy.runtime.onnx_session import OnnxSession, OnnxSettings
from ovdeploy.runtime.read_ahead import ThreadQuota
from ovdeploy.runtime.several_graphs import ModelEngine
from ovdeploy.tasks.base import Task


@dataclass(frozen=True)
class EvaluateResult(Result):
    model: str
    metric: str
    value: float
    samples: int
    device: str
    is_share: bool
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]
    confusion: Confusion | None = None
    exits: tuple[ExitScore, ...] | None = None
    backend: str = "openvino"


def evaluate(  # type: ignore[misc]  # exit_thresholds is an option of export too.
    model: Any = None,
    data: Any = None,
    *,
    metric: Any = None,
    device: str = "CPU",
    samples: int | None = None,
    exit_thresholds: float | Sequence[float] | None = None,
    confusion: bool = False,
    csv: StrPath | None = None,
    plot: StrPath | None = None,
    backend: str = "openvino",
    providers: str | Sequence[str] | None = None,
    graph_optimization: str | None = None,
    backend_options: Mapping[str, Any] | None = None,
    threads: int | None = None,
    inference_precision: str | None = None,
    **options: Unpack[ModelOptions],
) -> EvaluateResult:
    """Score a model on all of `data`, at the precision that it runs in. Any other form is exported first.

    With `exit_thresholds`, each sample is scored at the first output whose top probability reaches its
    threshold. `confusion` adds the confusion matrix, which `csv` and `plot` also write to files.
    `inference_precision` defaults to the one that the bundle was evaluated at.
    `backend="onnxruntime"` runs the model's ONNX form; docs/onnx-runtime.md has its options.
    """
    session = OnnxSettings.for_backend(backend, providers, graph_optimization, backend_options)
    if session:
        session.refuse_device(device)
        if inference_precision:
            raise InputError("--inference-precision is for --backend openvino.")
    precision = None if inference_precision is None else precision_named(inference_precision)
    given = cast(ModelOptions, {**options, "exit_thresholds": exit_thresholds})
    with journal.recording() as messages, as_bundle(model, given) as bundle, contextlib.ExitStack() as scope:
        data = find_data(bundle) if data is None else data
        if data is None:
            raise InputError("There is no data to evaluate on. Name it with --data, or put it in ./data.")
        check_destinations(csv, plot, data)
        exits = ExitCounter(bundle.manifest) if bundle.manifest.exits else None
        manifest = exits.manifest if exits else bundle.manifest
        counter = ConfusionCounter(manifest) if confusion or csv or plot else None
        dataset = open_data(data, Encoder.of(bundle), given)
        dataset = dataset if samples is None else some_of(dataset, samples, scope)
        quota = ThreadQuota(threads)
        remaining = iter(dataset.within(quota))
        some = list(itertools.islice(remaining, SAMPLES_TO_SEE))
        check_scale(some, manifest)
        chosen = accuracy_metric(metric, manifest, some)
        if chosen is None:
            raise InputError(f"evaluate needs labels, and the data has none. {Task.of(manifest).data_advice}")
        settings = Settings(device, "throughput", precision or bundle.manifest.inference_precision, threads)
        engine = (
            OnnxSession.of(bundle, threads=threads, settings=session)
            if session
            else Loader(bundle, batch=None, use_tuning=False, checks_ranges=False).model_engine(settings)
        )
        if isinstance(engine, ModelEngine):
            engine.quota = quota
        warn_if_saturating(bundle, engine.device if isinstance(engine, ModelEngine) else "CPU")
        if not session and bundle.backend == "onnxruntime":
            journal.note(f"{bundle} is QDQ ONNX, and runs under OpenVINO here; --backend onnxruntime uses ONNX Runtime")
        samples_to_try = dataset if isinstance(dataset, Indexed) else some
        require_right_preprocessing(bundle, samples_to_try, engine, None if exits else chosen)
        scored, scores = run_over(engine, itertools.chain(some, remaining)), Scores(chosen)
        for position, sample, outputs in journal.track(scored, "Scoring", operator.length_hint(dataset)):
            answer = exits.take(outputs, with_target(sample), chosen) if exits else outputs
            scores.add(position, answer, sample)
            if counter:
                counter.add(answer, sample)
        if messages.assumptions and (problem := scores.problem()):
            raise InputError(f"{problem} One of these guesses may be wrong: {'; '.join(messages.assumptions)}.")
        scores.warn_of_problems()
        if math.isnan(value := scores.value):
            cause = "the outputs" if any(scores.not_finite.values()) else "the labels, or for a class that is missing"
            raise InputError(f"The {chosen.name} is NaN, so there is no score. Look for NaN in {cause}.")
        matrix = counter.matrix(dataset.class_names) if counter else None
    name = display_name(bundle if model is None else model)
    if matrix:
        _write(matrix, name, csv, plot)
    return EvaluateResult(
        model=name,
        metric=chosen.name,
        value=value,
        samples=len(scores.records),
        device=engine.device,
        is_share=chosen.is_share,
        assumptions=tuple(messages.assumptions),
        warnings=tuple(messages.warnings),
        confusion=matrix,
        exits=exits.scores(chosen) if exits else None,
        backend="onnxruntime" if session else "openvino",
    )


def _write(matrix: Confusion, model: str, csv: StrPath | None, plot: StrPath | None) -> None:
    if csv is not None:
        write_csv(csv, confusion_table(matrix))
    if plot is not None:
        from ovdeploy.reports.confusion_figure import confusion_figure
        from ovdeploy.reports.figures import write_png

        write_png(plot, confusion_figure(matrix, model))
