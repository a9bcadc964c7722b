"""Scores models against the float model on a run's samples, and counts the held-out tests."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.data.dataset import Indexed, stack
from ovdeploy.data.splits import Split
from ovdeploy.evaluation.baseline import require_meaningful_baseline
from ovdeploy.evaluation.batch_check import is_batch_invariant
from ovdeploy.evaluation.budget import TEST_SHARES, Budget, Verdict
from ovdeploy.evaluation.distance import Distance, distance_between
from ovdeploy.evaluation.formatting import format_drop, format_metric
from ovdeploy.evaluation.kept_outputs import keep_outputs_of_bundle, seconds_saved
from ovdeploy.evaluation.memory import LARGE_MODEL_BYTES, release_memory
from ovdeploy.evaluation.metric_choice import SAMPLES_TO_SEE, resolve_metric
from ovdeploy.evaluation.paired_scores import PairedScores, value_on_part
from ovdeploy.evaluation.preprocessing_check import require_right_preprocessing
from ovdeploy.evaluation.rare_classes import of_rare_classes
from ovdeploy.evaluation.run_samples import RunSamples
from ovdeploy.evaluation.scoring import PairedScorer, outputs_in_order, outputs_with_documents
from ovdeploy.modalities.text import warn_of_truncation
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.loading import with_towers
from ovdeploy.runtime.onnx_session import OnnxSession
from ovdeploy.runtime.several_graphs import ModelEngine, engine_of
from ovdeploy.runtime.towers import towers_of
from ovdeploy.signature import Tensors
from ovdeploy.tasks.abilities import Embeds, Ranks
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.choosing import task_for_labels
from ovdeploy.tasks.judging import disagreement
from ovdeploy.tasks.metrics import Check, Metric, Parts
from ovdeploy.tasks.ranking import top_order
from ovdeploy.tasks.samples import Sample

_DISTANCE_SAMPLES = 16
# Of each of those, where they are queries, which may have hundreds.
_DISTANCE_PASSAGES = 8
_FIRST_SCREEN = 64
# A candidate is dropped early only if chance would make it look so bad once in a thousand times.
_HOPELESS_TAIL = 0.001
_TRAINING_SAMPLES = 96
_SMALL_SAMPLE_BYTES = 1e6
_RARE_SAMPLES = 32
# Where chance alone takes more of the budget than this, only a model that is all but float could be confirmed.
_MOST_FOR_CHANCE = 0.7

Model = ModelEngine | OnnxSession


@dataclass(frozen=True)
class ValidationScore:
    """A model's score on the search samples, and the drop that a search should stay within."""

    baseline: float
    achieved: float
    drop: float
    aim: float
    faults: tuple[str, ...]

    @property
    def is_safe(self) -> bool:
        return self.drop <= self.aim and not self.faults


@dataclass
class _Count:
    used: int = 0
    # Whether a model inside the budget could not be confirmed, so that the next must leave more room.
    was_unconfirmed: bool = False


def _float_engine(bundle: Bundle, device: str) -> ModelEngine:
    """Compile a float model for scoring."""
    settings = Settings(device, "throughput")
    engine = with_towers(engine_of(bundle.read_graphs(), bundle.manifest, settings), bundle, settings)
    keep_outputs_of_bundle(engine, bundle)
    return engine


def _counts_classes(metric: Metric) -> bool:
    return any(check.class_count for check in metric.checks)


class Evaluator(RunSamples):
    """Holds a run's samples, and measures candidates on them against the float model.

    A search may call `distance`, `screen` and `validate` as often as it likes. Only `select` and the check of `package`
    call `test`, which uses the held-out samples. With `keeps_index`, an embedding model's budget also holds for a
    search of vectors that the float model made. A reranker's always holds for the order of the float top ten too.
    """

    def __init__(
        self,
        source: Bundle,
        split: Split,
        budget: Budget,
        device: str,
        metric: Any = None,
        *,
        lower_is_better: bool = False,
        keeps_index: bool = False,
    ) -> None:
        super().__init__(source, split)
        self.budget = budget
        self._original = source
        self._device = device
        self._reference: ModelEngine | None = _float_engine(source, device)
        indices = split.outside_calibration
        some = list(self.data.subset(indices[:SAMPLES_TO_SEE]))
        self.metric = resolve_metric(metric, source.manifest, some, lower_is_better=lower_is_better)
        if self.metric.imitate and metric is None:
            journal.note(f"The data has no labels, so the metric is {format_metric(self.metric.name)}")
        self.task = task_for_labels(source.manifest, [sample.target for sample in some if sample.target is not None])
        if keeps_index and isinstance(self.task, Embeds):
            self.metric = self.task.with_float_index(self.metric)
        self.orders_passages = isinstance(self.task, Ranks) and any(sample.more for sample in some)
        if isinstance(self.task, Ranks) and self.orders_passages:
            # Labels often name one relevant passage, and show nothing of the others that a user is given.
            order = top_order(self.task.relevance, are_probabilities=source.manifest.probabilities)
            order = dataclasses.replace(order, unscored=self.metric.unscored)
            self.metric = dataclasses.replace(self.metric, unscored=order)
        require_right_preprocessing(source, self.data, self.reference, self.metric, split.groups)
        self._scorer = PairedScorer(self.reference, self.data, self.metric, self.task, split.groups)
        self._tests = _Count()
        started = time.monotonic()
        self._baseline = self._scorer.baseline(indices)
        self.baseline_seconds = time.monotonic() - started + seconds_saved(self.reference)
        warn_of_truncation(self._baseline.truncated.values(), "sample(s)")
        require_meaningful_baseline(self._baseline, budget)
        self.release_reference()

    @property
    def reference(self) -> ModelEngine:
        """The float model's engine, which is compiled again if it was released."""
        if self._reference is None:
            self._reference = _float_engine(self.source, self._device)
            if self.source is self._original:
                self._scorer.reference = self._reference
        return self._reference

    def release_reference(self) -> None:
        """Free a large float model's engine until it is needed again. It takes twice the memory of its weights.

        The engine of a model with further towers stays, since candidates are scored with those.
        """
        if self._reference is None or self.source.size_bytes <= LARGE_MODEL_BYTES or towers_of(self._reference):
            return
        self._reference = None
        if self.source is self._original:
            self._scorer.reference = None
        release_memory()

    @property
    def tests_used(self) -> int:
        return self._tests.used

    @property
    def tests_left(self) -> int:
        return len(TEST_SHARES) - self._tests.used

    def resume(self, tests_used: int) -> None:
        """Raise the count of held-out tests to `tests_used`, the number that an interrupted run had made."""
        self._tests.used = max(self._tests.used, tests_used)

    def for_model(
        self, source: Bundle, data: Indexed, calibration: Indexed, scored: Indexed | None = None
    ) -> Evaluator:
        """Return an evaluator for a rewritten float model, given the same samples in the form that it takes.

        Drops still count from the original model, and the two share their held-out tests. Distances are from `source`.
        If `predict` gives the model other tensors than it is calibrated on, `scored` has the samples in that form.
        """
        self._scorer.baseline(self._split.outside_calibration)
        other = copy.copy(self)
        for name, _ in inspect.getmembers(Evaluator, lambda member: isinstance(member, functools.cached_property)):
            vars(other).pop(name, None)
        RunSamples.__init__(other, source, dataclasses.replace(self._split, data=data, calibration=calibration))
        other.task = Task.of(dataclasses.replace(source.manifest, task=self.task.manifest.task))
        other._reference = _float_engine(source, self._device)
        other._scorer = copy.copy(self._scorer)
        other._scorer.data = data if scored is None else scored
        return other

    def is_original(self, bundle: Bundle) -> bool:
        """Return whether `bundle` is the model that the drops count from, and runs at the same arithmetic."""
        manifest = bundle.manifest
        original = self._original
        is_same_graph = bundle.fingerprint is not None and bundle.fingerprint == original.fingerprint
        is_same_input = manifest.modality == original.manifest.modality
        is_same_input &= manifest.signature.other_shapes == original.signature.other_shapes
        is_same_input &= manifest.transcription == original.manifest.transcription
        return is_same_graph and is_same_input and manifest.inference_precision == "f32"

    def is_clearly_lost(self, model: Model, title: str) -> bool:
        """Return whether the first few search samples show that the model is far over the budget."""
        return self.is_hopeless(self._scorer.compare(model, self._split.search[:_FIRST_SCREEN], f"Trying {title}"))

    @property
    def allowed_drop(self) -> float:
        """The budget in the metric's own units."""
        return self.budget.allowed(self._baseline_value)

    @functools.cached_property
    def _baseline_value(self) -> float:
        return self._baseline.value

    @property
    def rare_samples(self) -> Indexed:
        """A few search samples of the rare classes, which the calibration samples may lack."""
        return self.data.subset(self._rare[:_RARE_SAMPLES])

    def float_parts(self) -> list[tuple[Check, Parts]]:
        """Return each of the metric's checks, with the float model's parts on the search and held-out samples.

        Where the metric tells no classes apart, as the user's own may not, those that the float model answers count.
        """
        indices = self._split.outside_calibration
        metric = self.metric
        baseline = self._baseline
        task = Task.of(self.source.manifest) if self.source.manifest.task_known else self.task
        with journal.muted():
            agreement = task.agreement_metric()
        if _counts_classes(agreement) and not _counts_classes(metric):
            metric = agreement
            baseline = PairedScorer(self.reference, self.data, metric, task, self._split.groups).baseline(indices)
        records = baseline.of_checks(indices)
        return [(check, check.parts(own)) for check, own in zip(metric.checks, records, strict=False)]

    @property
    def feeds(self) -> list[Tensors]:
        """The samples that `distance` uses, as inputs of the model."""
        return [stack([sample], self.signature.fixed_batch) for sample in self._few]

    def distance(self, model: Model) -> Distance:
        """Measure how far the model's outputs are from the float model's, on a few search samples without labels."""
        return distance_between(self._float_outputs, self._outputs_on_few(model), self.task)

    def rough_distance(self, model: Model) -> float:
        """Return the output error as `distance` does, but sooner: a large model runs on a third of the samples."""
        step = 3 if self.source.size_bytes > LARGE_MODEL_BYTES else 1
        return self.task.distance(self._float_outputs[::step], outputs_in_order(model, self._few[::step]))

    def screen(self, model: Model, title: str) -> PairedScores:
        """Score the model on more and more of the search samples, and stop early once it is hopeless."""
        indices = self._split.search
        count = _FIRST_SCREEN
        while True:
            scores = self._scorer.compare(model, indices[:count], f"Trying {title}")
            if count >= len(indices) or self.is_hopeless(scores):
                return scores
            count *= 2

    def score_outputs(
        self, samples: Sequence[Sample], outputs: Sequence[Tensors], *, without_spare: bool
    ) -> PairedScores:
        """Score recorded outputs as `search_scores` scores a model. `samples` are its samples, and need no inputs."""
        indices = self._split.steering if without_spare else self._split.search
        return self._scorer.compare_outputs(indices, samples, outputs)

    def is_hopeless(self, scores: PairedScores) -> bool:
        """Return whether the scores show NaN or infinite outputs, or a drop that is almost surely over the budget."""
        if scores.not_finite:
            return True
        # A few samples may have no baseline, or one of zero, where the whole data has.
        baseline = value_on_part(scores.metric, scores.before)
        if math.isnan(baseline) or (self.budget.relative and baseline == 0):
            return False
        return not scores.interval(_HOPELESS_TAIL)[0] <= self.budget.allowed(scores.baseline)

    def aim(self, scores: PairedScores) -> float:
        """Return the largest drop on the search samples that a search should accept, given a model's `scores` there.

        It lies below the budget, and may be lower still once a held-out test has failed to confirm a model.
        """
        aim = self.budget.aim(scores)
        if self._tests.was_unconfirmed and self.could_confirm():
            return min(aim, self.budget.confirmable_drop(scores, len(self._split.held_out), self._tests.used))
        return aim

    def margin(self, scores: PairedScores) -> float:
        """Return how far a second held-out test's bound would lie above the drop, given `scores` on search samples."""
        return math.nan if scores.fault else self.budget.margin(scores, len(self._split.held_out), 1)

    def search_scores(self, model: Model, *, without_spare: bool = False) -> PairedScores:
        """Score the model on the search samples; `without_spare` for one that was fitted to the spare ones."""
        indices = self._split.steering if without_spare else self._split.search
        return self._scorer.compare(model, indices, "Scoring on the search samples")

    def validate(self, model: Model) -> ValidationScore:
        """Score the model on all the search samples."""
        scores = self.search_scores(model)
        return ValidationScore(
            scores.baseline, scores.achieved, scores.drop, self.aim(scores), self.budget.harm_to_avoid(scores)
        )

    def disagreement(self, model: Model) -> float:
        """Return how far a trained model's answers are from the float model's.

        Unlike `distance`, this ignores moves of the raw outputs that change no answer.
        """
        some, expected = self._compared_in_training
        return disagreement(self.task, expected, outputs_in_order(model, some))

    def test(
        self, model: Model, title: str, *, is_unsearched: bool = False, is_repeat: bool = False
    ) -> tuple[Verdict, PairedScores]:
        """Score the model on the held-out samples, and return its verdict with the scores.

        Each test widens the interval of the next, unless `is_repeat` says that it repeats the last. With
        `is_unsearched` the search samples count too, as they had no part in choosing the model.
        """
        indices = self._split.outside_calibration if is_unsearched else self._split.held_out
        scores = self._scorer.compare(model, indices, f"Testing {title}")
        self._tests.used += not is_repeat
        verdict = self.budget.judge(scores, self._tests.used - 1)
        if verdict.met is False and not is_unsearched:
            reason = "; ".join(verdict.faults) or f"drop {format_drop(verdict.drop, verdict.is_share)}"
            journal.note(f"It misses the budget on the {verdict.samples:,} held-out samples: {reason}")
        if verdict.is_unconfirmed:
            reason = "; ".join(verdict.doubts) or f"drop up to {format_drop(verdict.drop_bound, verdict.is_share)}"
            journal.note(f"The {verdict.samples:,} held-out samples cannot confirm {title}: {reason}")
        if verdict.met is not False and not is_batch_invariant(model, self.signature, self._few):
            verdict = dataclasses.replace(
                verdict, met=False, faults=("a sample's outputs change with the batch that it is in",)
            )
            journal.note(f"Rejected {title}: {verdict.faults[0]}")
        self._tests.was_unconfirmed |= verdict.is_unconfirmed
        return verdict, scores

    def could_confirm(self) -> bool:
        """Return whether a held-out test is left, and has enough samples to confirm a model with a very small drop."""
        if not self.tests_left:
            return False
        held_out = self._split.held_out
        is_original = self.source is self._original
        unchanged = (
            self._scorer.unchanged(held_out) if is_original else self._scorer.compare(self.reference, held_out, "")
        )
        verdict = self.budget.judge(unchanged, self._tests.used)
        return not verdict.doubts and verdict.drop_bound <= _MOST_FOR_CHANCE * verdict.allowed_drop

    def warn_of_limits(self, scores: PairedScores) -> None:
        """Warn if `scores` show harm that the metric hides, such as a class that lost much of its accuracy."""
        if harms := self.budget.harm_to_report(scores):
            journal.warn(
                f"The metric hides that {'; '.join(harms)}. If that matters, lower --drop, add such samples to "
                "--data, or choose a --metric that weighs them."
            )

    @functools.cached_property
    def _few(self) -> list[Sample]:
        indices = [*self._split.search[:_DISTANCE_SAMPLES], *self._rare[: _DISTANCE_SAMPLES // 2]]
        samples = list(self.data.subset(list(dict.fromkeys(indices))))
        if not self.orders_passages:
            return samples
        return [dataclasses.replace(sample, more=sample.more[: _DISTANCE_PASSAGES - 1]) for sample in samples]

    @functools.cached_property
    def _compared_in_training(self) -> tuple[list[Sample], list[Tensors]]:
        """The samples that `disagreement` runs, and the float model's outputs on them.

        Epochs differ by little, so these are more than `distance` takes, unless they are large.
        """
        arrays = (*self._few[0].inputs.values(), *self._float_outputs[0].values())
        is_small = sum(array.nbytes for array in arrays) < _SMALL_SAMPLE_BYTES
        more = list(self.data.subset(self._split.search[_DISTANCE_SAMPLES:_TRAINING_SAMPLES])) if is_small else []
        return self._few + more, self._float_outputs + (outputs_in_order(self.reference, more) if more else [])

    @functools.cached_property
    def _rare(self) -> list[int]:
        return of_rare_classes(self._split.search, self._baseline)

    @functools.cached_property
    def _float_outputs(self) -> list[Tensors]:
        return self._outputs_on_few(self.reference)

    def _outputs_on_few(self, model: Model) -> list[Tensors]:
        # A tower that stays in float adds no error, and need not be compiled for this.
        run = outputs_with_documents if self.tower_calibration else outputs_in_order
        return run(model, self._few)
