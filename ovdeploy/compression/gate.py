"""Holds any model to an earlier one: the usual verdict on the drop between them, and their speeds."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.folder import Bundle, is_bundle, is_graph
from ovdeploy.checkpoints.options import LoadOptions
from ovdeploy.compression.changed_samples import changes_of
from ovdeploy.compression.pairing import Side, give_like_outputs, paired, take_same_inputs
from ovdeploy.compression.timing import time_bundles
from ovdeploy.config.defaults import FOR_ANY_BUNDLE, as_bundle, display_name, find_data
from ovdeploy.data.dataset import Indexed, stack
from ovdeploy.data.options import DataOptions
from ovdeploy.data.sources import open_data, table_modality
from ovdeploy.data.splits import Split, check_scale, open_splits, require_finite
from ovdeploy.data.tower_choice import tower_for
from ovdeploy.errors import InputError
from ovdeploy.evaluation.baseline import require_meaningful_baseline
from ovdeploy.evaluation.budget import Budget, Verdict
from ovdeploy.evaluation.kept_outputs import keep_outputs_of_bundle
from ovdeploy.evaluation.metric_choice import SAMPLES_TO_SEE, resolve_metric
from ovdeploy.evaluation.paired_scores import PairedScores
from ovdeploy.evaluation.preprocessing_check import require_right_preprocessing
from ovdeploy.evaluation.scoring import PairedScorer
from ovdeploy.exporting.options import ModelOptions
from ovdeploy.modalities.text import warn_of_truncation
from ovdeploy.results import Result
from ovdeploy.runtime.arithmetic import judged_precision
from ovdeploy.runtime.devices import Settings, resolve_device, this_machine
from ovdeploy.runtime.loading import LoadedModel, warn_if_saturating
from ovdeploy.runtime.sequences import Runner
from ovdeploy.runtime.timing import time_for_a_choice
from ovdeploy.settings.budget import Scoring
from ovdeploy.tasks.abilities import Embeds
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import Changes
from ovdeploy.tasks.choosing import task_for_labels, with_task_of
from ovdeploy.tasks.classification import WEIGHTED_AGREEMENT
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.samples import Annotation, Mask, TargetImage, Values

TIMING_SECONDS = 1.0
# The models are timed on so many samples, or on fewer if their inputs would take more than so many bytes.
_TIMED_SAMPLES = 128
_TIMED_BYTES = 128 << 20
# The answers of tasks with these labels are the outputs' own numbers, or lie on the outputs' own grid.
_IN_THE_OUTPUTS_FORM = (Mask, TargetImage, Values)


@dataclass(frozen=True)
class GateResult(Verdict, Result):
    """The verdict on one model against another. `Verdict` describes fields such as `met` and `drop`.

    Attributes:
        first: The name of the old model, whose score is the baseline.
        second: The name of the new model.
        speedup: How many times as fast as the old model the new one is, with each at the precision that it ships in.
        latency_ms: The new model's mean time for one sample, in milliseconds.
        first_latency_ms: The old model's time on the same samples.
        size_bytes: The size of the new model's files.
        first_size_bytes: The size of the old model's files.
        device: The device that they were judged and timed on.
        budget: The budget that was asked for.
        higher_is_better: Whether higher values of the metric are better.
        changes: How the new model's answers differ, where they have the same form as the old one's.
        assumptions: The guesses that were made, such as the preprocessing.
        warnings: The warnings that were given.
        machine: The hardware that they were measured on.
    """

    first: str
    second: str
    speedup: float
    latency_ms: float
    first_latency_ms: float
    size_bytes: int
    first_size_bytes: int
    device: str
    budget: Budget
    higher_is_better: bool
    changes: Changes | None = field(repr=False)
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]
    machine: Mapping[str, str] = field(repr=False)


@dataclass(frozen=True)
class _Scored:
    """One side with what it is scored by: the samples as it takes them, and its own reading of its outputs."""

    side: Side
    data: Indexed
    task: Task
    metric: Metric


def hold_to(
    first: Any, second: Any, data: Any, *, budget: Budget, scoring: Scoring, device: str, options: ModelOptions
) -> GateResult:
    """Score both models on all of `data`, and return the verdict on the drop from `first` to `second`."""
    settings = Settings(resolve_device(device), "throughput")
    with journal.recording() as messages, contextlib.ExitStack() as scope:
        bundles = _open_models([first, second], options, scope)
        data = find_data(bundles[0]) if data is None else data
        if data is None:
            raise InputError("A verdict needs real samples. Name them with --data, or put them in ./data.")
        sides = paired(_side(first, bundles[0], data, options), _side(second, bundles[1], data, options))
        split, new_data = _read_for_both(*sides, data, options, scope)
        seen = split.outside_calibration[:SAMPLES_TO_SEE]
        old = _scored(sides[0], split.data, seen, scoring)
        new = _scored(sides[1], new_data, seen, scoring)
        scores = _score(old, new, split, budget, settings)
        verdict = budget.judge(scores)
        if verdict.met is not False and old.metric.unscored and scores.unscored is None:
            doubt = f"{old.metric.unscored.name} could not be compared, since the models' outputs differ in form"
            verdict = dataclasses.replace(verdict, met=None, certain=False, doubts=(doubt, *verdict.doubts))
        if verdict.is_unconfirmed and _are_one_model(*sides):
            verdict = verdict.without_chance()
        if verdict.met is not False and (harms := budget.harm_to_report(scores)):
            journal.warn(f"The metric hides that {'; '.join(harms)}. If that matters, lower --drop.")
        before, after = _latencies(old, new, split.outside_calibration, settings.device)
        manifest = with_task_of(old.task, old.side.manifest)
        return GateResult(
            **vars(verdict),
            first=old.side.name,
            second=new.side.name,
            speedup=before / after,
            latency_ms=after,
            first_latency_ms=before,
            size_bytes=bundles[1].size_bytes,
            first_size_bytes=bundles[0].size_bytes,
            device=settings.device,
            budget=budget,
            higher_is_better=old.metric.higher_is_better,
            changes=changes_of(scores, dataclasses.replace(manifest, labels=manifest.labels or split.data.class_names)),
            assumptions=tuple(messages.assumptions),
            warnings=tuple(messages.warnings),
            machine=this_machine(settings.device),
        )


def _open_models(models: Sequence[Any], options: ModelOptions, scope: contextlib.ExitStack) -> list[Bundle]:
    """Open each model as a bundle. An option that suits only one of them, such as --arch, goes to that one."""

    def suits(name: str, model: Any) -> bool:
        if not is_graph(model):
            return True
        if is_bundle(model):
            return name in (*DataOptions.__annotations__, *FOR_ANY_BUNDLE)
        return name not in LoadOptions.__annotations__

    # One that suits neither goes to both, and is refused there.
    for_one = {name for name in options if suits(name, models[0]) != suits(name, models[1])}
    bundles = []
    for model in models:
        own = {name: value for name, value in options.items() if name not in for_one or suits(name, model)}
        bundles.append(scope.enter_context(as_bundle(model, cast(ModelOptions, own))))
    return bundles


def _side(model: Any, bundle: Bundle, data: Any, options: ModelOptions) -> Side:
    bundle = tower_for(bundle, data, options)
    if not options.get("task"):
        bundle = bundle.without_task_from_class_names()
    if table := table_modality(data, bundle.manifest, options):
        bundle = bundle.with_preprocessing(table)
    return Side(display_name(model), bundle, bundle.manifest)


def _read_for_both(
    old: Side, new: Side, data: Any, options: ModelOptions, scope: contextlib.ExitStack
) -> tuple[Split, Indexed]:
    """Return the data as the old model takes it, with its groups, and the same samples as the new model takes them."""

    def encoder(side: Side) -> Encoder:
        # A plain graph has no preprocessing of its own.
        guide = next((one for one in (side, old, new) if one.manifest.preprocessing), side) if is_alike else side
        manifest = dataclasses.replace(side.manifest, preprocessing=guide.manifest.preprocessing)
        return Encoder(manifest, guide.bundle.modality_files())

    is_alike = take_same_inputs(old, new)
    split = open_splits(data, None, encoder(old), options, scope, calibrates=False)
    # A query's corpus is embedded by the task of the model that it was read for.
    if is_alike and split.data[0].corpus is None:
        return split, split.data
    with journal.muted():
        again = None if isinstance(data, Iterator) else open_data(data, encoder(new), options)
    if not isinstance(again, Indexed):
        raise InputError(
            "The models prepare their inputs differently, so the data is read once for each. A loader or a generator "
            "may not give the same samples twice; pass a path, a list or a dataset with an index."
        )
    samples = again.stored(scope).mapped(require_finite)
    some = split.outside_calibration[:SAMPLES_TO_SEE]
    if len(samples) != len(split.data) or any(samples[index].name != split.data[index].name for index in some):
        raise InputError(
            f"The models read different samples from the data: {len(split.data):,} for {old.name} and "
            f"{len(samples):,} for {new.name}. Check that they take the same kind of input."
        )
    check_scale(samples.subset(some), new.manifest)
    return split, samples


def _scored(side: Side, data: Indexed, seen: Sequence[int], scoring: Scoring) -> _Scored:
    some = list(data.subset(seen))
    metric = resolve_metric(scoring.metric, side.manifest, some, lower_is_better=scoring.lower_is_better)
    task = task_for_labels(side.manifest, [sample.target for sample in some if sample.target is not None])
    return _Scored(side, data, task, metric)


def _score(old: _Scored, new: _Scored, split: Split, budget: Budget, settings: Settings) -> PairedScores:
    """Run both models on all the samples, one model at a time, and return their scores."""
    if old.metric.name != new.metric.name or len(old.metric.checks) != len(new.metric.checks):
        raise InputError(
            f"The outputs of the two models are not read alike: {old.side.name} would be scored by {old.metric.name} "
            f"and {new.side.name} by {new.metric.name}. Name their task with --task, or a --metric that suits both."
        )
    has_like_outputs = give_like_outputs(old.side, new.side)
    if not has_like_outputs:
        old, new = _by_answers_alone(old, new)
    has_like_answers = has_like_outputs or not (
        old.task.label_type in _IN_THE_OUTPUTS_FORM or isinstance(old.task, Embeds)
    )
    indices = split.outside_calibration
    runner = _runner(old, split, settings)
    scorer = PairedScorer(runner, old.data, old.metric, old.task if has_like_answers else None, split.groups)
    baseline = scorer.baseline(indices, f"Scoring {old.side.name}")
    warn_of_truncation(baseline.truncated.values(), "sample(s)")
    try:
        require_meaningful_baseline(baseline, budget)
    except InputError as error:
        raise InputError(f"{old.side.name} cannot be the baseline, in the float model's place. {error}") from error
    scorer = scorer.for_other_model(new.data, new.metric, new.task if has_like_answers else None)
    return scorer.compare(_runner(new, split, settings), indices, f"Scoring {new.side.name}")


def _by_answers_alone(old: _Scored, new: _Scored) -> tuple[_Scored, _Scored]:
    """Return both sides with metrics that compare no outputs number by number, or raise InputError if there is none."""
    if old.metric.imitate and not (_compares_answers(old) and _compares_answers(new)):
        raise InputError(
            f"Without labels, {old.metric.name} compares these models' outputs number by number, and the outputs of "
            f"{old.side.name} and {new.side.name} differ in form. Give --data with labels, and a metric that reads "
            "them. If the outputs are class scores, --task classification needs none."
        )
    old, new = (dataclasses.replace(one, metric=dataclasses.replace(one.metric, unscored=None)) for one in (old, new))
    return old, new


def _compares_answers(scored: _Scored) -> bool:
    """Return whether a side's label-free metric reads only decoded answers, such as classes, boxes or words."""
    task = scored.task
    if issubclass(task.label_type, Annotation) or scored.metric.name == WEIGHTED_AGREEMENT:
        return True
    return task.label_type not in _IN_THE_OUTPUTS_FORM and len(task.answer_outputs) == len(task.outputs) == 1


def _runner(scored: _Scored, split: Split, settings: Settings) -> Runner:
    """Compile a side's model as it ships, and check any preprocessing that was guessed for it."""
    bundle = scored.side.bundle
    bundle = bundle.with_inference_precision(judged_precision(bundle.manifest, settings.device))
    engine = LoadedModel.load(bundle, settings).engine
    keep_outputs_of_bundle(engine, bundle)
    warn_if_saturating(bundle, settings.device)
    runner = scored.side.runner(engine)
    try:
        require_right_preprocessing(bundle, scored.data, runner, scored.metric, split.groups)
    except InputError as error:
        raise InputError(f"{scored.side.name}: {error}") from error
    return runner


def _are_one_model(old: Side, new: Side) -> bool:
    """Return whether both sides run the same files in the same way, so that nothing can be lost on any sample."""
    fingerprint = old.bundle.fingerprint
    is_run_alike = old.bundle.manifest.without_history() == new.bundle.manifest.without_history()
    is_same = fingerprint is not None and fingerprint == new.bundle.fingerprint and is_run_alike
    return is_same and take_same_inputs(old, new)


def _latencies(old: _Scored, new: _Scored, indices: Sequence[int], device: str) -> tuple[float, float]:
    """Time both models on the same samples, each in the form that it takes, and return the milliseconds for one."""
    bundles = [old.side.bundle, new.side.bundle]
    size = max(sum(array.nbytes for array in one.data[indices[0]].inputs.values()) for one in (old, new))
    indices = indices[: min(_TIMED_SAMPLES, _TIMED_BYTES // max(size, 1) + 1)]
    feeds, own = (
        [stack([sample], one.side.bundle.signature.fixed_batch) for sample in one.data.subset(indices)]
        for one in (old, new)
    )
    for_new = dict(zip(map(id, feeds), own, strict=True))
    timings, _ = time_for_a_choice(
        lambda: time_bundles(
            bundles,
            feeds,
            lambda feed, bundle: for_new[id(feed)] if bundle is bundles[1] else feed,
            device=device,
            seconds=TIMING_SECONDS,
            mode="latency",
        )
    )
    # A model with a fixed batch answers several samples in each call.
    before, after = (one.mean_ms / (b.signature.fixed_batch or 1) for one, b in zip(timings, bundles, strict=True))
    return before, after
