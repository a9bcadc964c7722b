"""The only owner of the data's splits, and of the count of held-out tests."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.data.dataset import Indexed, stack, unstack
from ovdeploy.data.splits import Split, fingerprint
from ovdeploy.errors import InputError
from ovdeploy.evaluation.budget import TEST_SHARES, Budget, PairedScores, Verdict, format_drop, value_on_part
from ovdeploy.evaluation.parity import TOLERANCES, Parity, compare_outputs
from ovdeploy.evaluation.scoring import (
    SAMPLES_TO_SEE,
    PairedScorer,
    near_chance_warning,
    outputs_in_order,
    resolve_metric,
)
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.loading import LoadedModel
from ovdeploy.runtime.onnx_session import OnnxSession
from ovdeploy.signature import Tensors
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.metrics import first_output, gaps, unexplained_by_output
from ovdeploy.tasks.samples import Sample

_DISTANCE_SAMPLES, _SANITY_SAMPLES, _FIRST_SCREEN = 16, 64, 64
# A candidate is dropped early only if chance would make it look so bad once in a thousand times.
_HOPELESS_TAIL = 0.001
_NOTABLE_ERROR = 0.02

Model = Engine | OnnxSession


@dataclass(frozen=True)
class Distance:
    """How far a model's outputs are from the float model's on a few samples: far less noisy than a metric on many."""

    divergence: float
    # The share of the error that is the same on every sample.
    offset_share: float


@dataclass(frozen=True)
class ValidationScore:
    """A model's score on the search samples, and the drop that a search should stay within."""

    baseline: float
    achieved: float
    drop: float
    aim: float
    divergence: float

    @property
    def is_safe(self) -> bool:
        return self.drop <= self.aim


class Evaluator:
    """Measures candidates against the float model.

    A search may call `distance`, `screen` and `validate` as often as it likes. Only `select` calls `test`.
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
    ) -> None:
        self.source, self.budget, self.task, self._split = source, budget, Task.of(source.manifest), split
        self.signature, self.data, self.calibration = source.signature, split.data, split.calibration
        self.reference = Engine(source.read_model(), source.signature, Settings(device, "throughput"))
        indices = split.outside_calibration
        some = list(self.data.subset(indices[:SAMPLES_TO_SEE]))
        self.metric = resolve_metric(metric, source.manifest, some, lower_is_better=lower_is_better)
        if self.metric.imitate and metric is None:
            journal.note("The data has no labels, so the metric is agreement with the float model")
        self._scorer, self._tests = PairedScorer(self.reference, self.data, self.metric, self.task), 0
        # The first samples are enough to clear a sound model; a refusal rests on all of them.
        is_suspect = self.metric.chance is not None and self._near_chance(indices[:_SANITY_SAMPLES])
        if is_suspect and (problem := self._near_chance(indices)):
            raise InputError(f"{problem} A budget on such a score means nothing; --metric agreement needs no labels.")

    @property
    def tests_used(self) -> int:
        return self._tests

    @property
    def tests_left(self) -> int:
        return len(TEST_SHARES) - self._tests

    def resume(self, tests_used: int) -> None:
        """Count the tests that an interrupted run had made on the same samples."""
        self._tests = max(self._tests, tests_used)

    @property
    def search_samples(self) -> Indexed:
        return self.data.subset(self._split.search)

    def fingerprints(self) -> frozenset[bytes]:
        """Of the search and held-out samples, which training must leave out."""
        return frozenset(map(fingerprint, self.data.subset(self._split.outside_calibration)))

    @property
    def feeds(self) -> list[Tensors]:
        """The samples that `distance` uses, as inputs of the model."""
        return [stack([sample], self.signature.fixed_batch) for sample in self._few]

    def typical_feed(self) -> Tensors:
        """A real sample of middling size, to time on."""
        samples = list(self.data.subset(self._split.held_out[:9]))
        samples.sort(key=lambda sample: sum(array.size for array in sample.inputs.values()))
        return stack([samples[len(samples) // 2]], self.signature.fixed_batch)

    def score_baseline(self) -> None:
        """Run the float model on every sample now, and not when it is first needed."""
        self._scorer.baseline(self._split.outside_calibration)

    def distance(self, model: Model) -> Distance:
        """On a few search samples, without labels."""
        outputs = outputs_in_order(model, self._few)
        divergence = self.task.distance(self._float_outputs, outputs)
        firsts = [(first_output(a), first_output(b)) for a, b in zip(self._float_outputs, outputs, strict=True)]
        if len({array.shape for pair in firsts for array in pair}) > 1:
            return Distance(divergence, 0.0)
        errors = np.nan_to_num([got.astype(np.float64) - wanted for wanted, got in firsts])
        return Distance(
            divergence, float(np.square(errors.mean(0)).sum() / max(np.square(errors).mean(0).sum(), 1e-30))
        )

    def screen(self, model: Model, title: str) -> PairedScores:
        """Score on more and more of the search samples, and stop once the model is hopeless."""
        indices, count = self._split.search, _FIRST_SCREEN
        while True:
            scores = self._scorer.compare(model, indices[:count], f"Trying {title}")
            if count >= len(indices) or self.is_hopeless(scores):
                return scores
            count *= 3

    def is_hopeless(self, scores: PairedScores) -> bool:
        # A few samples may have no baseline, or one of zero, where the whole data has.
        baseline = value_on_part(scores.metric, scores.before)
        if math.isnan(baseline) or (self.budget.relative and baseline == 0):
            return False
        return not scores.interval(_HOPELESS_TAIL)[0] <= self.budget.allowed(scores.baseline)

    def validate(self, model: Model) -> ValidationScore:
        """On all the search samples."""
        scores = self._scorer.compare(model, self._split.search, "Scoring on the search samples")
        aim, divergence = self.budget.aim(scores), self.distance(model).divergence
        return ValidationScore(scores.baseline, scores.achieved, scores.drop, aim, divergence)

    def test(
        self, model: Model, title: str, *, is_unsearched: bool = False, is_repeat: bool = False
    ) -> tuple[Verdict, PairedScores]:
        """The verdict on the held-out samples. Each test widens the interval of the next, unless it repeats the last.

        The search samples count too for a model that they had no part in choosing.
        """
        indices = self._split.outside_calibration if is_unsearched else self._split.held_out
        scores = self._scorer.compare(model, indices, f"Testing {title}")
        self._tests += not is_repeat
        verdict = self.budget.judge(scores, self._tests - 1)
        if verdict.met is False and not is_unsearched:
            drop = format_drop(verdict.drop, verdict.is_share)
            journal.note(f"It misses the budget on the {verdict.samples:,} held-out samples: drop {drop}")
        if verdict.met and not self._is_batch_invariant(model):
            journal.warn(f"Rejected {title}: a sample's outputs change with the batch that it is in.")
            verdict = dataclasses.replace(verdict, met=False)
        return verdict, scores

    def has_too_few_samples(self, verdict: Verdict) -> bool:
        """Whether --confidence would reject even the float model itself on the held-out samples."""
        if not self.budget.confidence or verdict.drop > verdict.allowed_drop:
            return False
        records = self._scorer.baseline(self._split.held_out)
        return not self.budget.judge(PairedScores(self.metric, records, records), test=1).met

    def warn_of_limits(self, verdict: Verdict, bundle: Bundle, settings: Settings) -> None:
        """Warn of what a verdict that was met does not show."""
        if verdict.drop_interval[1] < -verdict.allowed_drop:
            journal.warn(
                f"The result scores clearly better than the float model, which quantization rarely does. Check that "
                f"{verdict.metric} fits the labels, and whether higher or lower is better."
            )
        if len(self.signature.outputs) > 1 and not self.task.lists_objects:
            some = list(self.data.subset(self._split.held_out[:_SANITY_SAMPLES]))
            sides = (
                outputs_in_order(side, some) for side in (self.reference, LoadedModel.load(bundle, settings).engine)
            )
            shares = unexplained_by_output(list(map(gaps, *sides)))
            for name in (spec.name for spec in self.signature.outputs[1:] if shares[spec.name] > _NOTABLE_ERROR):
                journal.warn(
                    f"The error in output '{name}' is {shares[name]:.0%} of its variance. To hold every output to "
                    "the budget, use --metric agreement or your own metric."
                )

    @functools.cached_property
    def _few(self) -> list[Sample]:
        return [self.data[index] for index in self._split.search[:_DISTANCE_SAMPLES]]

    @functools.cached_property
    def _float_outputs(self) -> list[Tensors]:
        return outputs_in_order(self.reference, self._few)

    def _near_chance(self, indices: Sequence[int]) -> str | None:
        return near_chance_warning(self.metric, self._scorer.baseline(indices))

    def _is_batch_invariant(self, model: Model) -> bool:
        """OpenVINO has compiled partly quantized graphs that were right only for a batch's first sample."""
        if not self.signature.batched or self.signature.fixed_batch:
            return True
        shapes = [[array.shape for array in sample.inputs.values()] for sample in self._few]
        alike = [sample for sample, own in zip(self._few, shapes, strict=True) if own == shapes[0]][:3]
        samples = alike if len(alike) > 1 else alike * 2
        together = unstack(model(stack(samples)), self.signature, len(samples))
        apart = [model(sample.inputs) for sample in samples]
        cases = [compare_outputs(*pair, "", TOLERANCES["int8"]) for pair in zip(apart, together, strict=True)]
        floats = [spec.dtype.startswith("float") for spec in self.signature.outputs]
        return Parity.of([list(itertools.compress(case, floats)) or case for case in cases]).passed
