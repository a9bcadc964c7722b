"""The first step of `optimize`: it does what `quantize` does, so that the search can only improve on that."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator
from typing import Any

from ovdeploy.bundle.folder import Bundle
from ovdeploy.calibration.backend import Backend
from ovdeploy.compression.select import Candidate, EvaluatedModel
from ovdeploy.compression.session import CompressionSession
from ovdeploy.evaluation.limits import Limit, StopReason
from ovdeploy.search.ptq import PostTrainingQuantization
from ovdeploy.search.study.fixed import PLAIN_INT8, REPAIRED_INT8
from ovdeploy.search.study.loop import SearchLoop
from ovdeploy.search.study.records import StudyTrial
from ovdeploy.search.study.storage import Secured
from ovdeploy.search.study.trial_runner import TrialModel
from ovdeploy.transforms.base import Context
from ovdeploy.transforms.int8 import source_backend

# The share of the time and of the held-out tests that INT8 may take, without training data and with it.
_SHARE = 0.75
_SHARE_BEFORE_TRAINING = 0.5

# Yields candidates, is sent their verdicts, and returns those that passed.
Securing = Generator[Candidate, EvaluatedModel, list[EvaluatedModel]]


class _Quantization(PostTrainingQuantization):
    """The pass of `quantize`, on the back end whose statistics the study's trials share."""

    def __init__(self, context: Context) -> None:
        super().__init__(_SHARE_BEFORE_TRAINING if context.training else _SHARE)
        self._context = context

    def backend(self, session: CompressionSession) -> Backend[Any]:
        """Return the run's one back end for its float model."""
        return self._context.once(source_backend)


def secure(loop: SearchLoop) -> Securing:
    """Offer the candidates of `quantize` for held-out tests, record each in the study, and return those that passed.

    A resumed study offers only the one that it ended with, unless the time ran out before that.
    """
    session = loop.runner.session
    confidence = session.request.budget.confidence
    earlier = loop.study.secured
    if earlier and earlier.confidence == confidence:
        return (yield from _again(loop, earlier))

    quantization = _Quantization(loop.runner.context)
    offers = quantization.candidates(session, None)
    passed: list[EvaluatedModel] = []
    secured = Secured(confidence)
    stopped: StopReason | None = None
    candidate = next(offers, None)
    assert quantization.first is not None
    plain = quantization.first.bundle
    if candidate is None or candidate.model.bundle.fingerprint != plain.fingerprint:
        _record(loop, _scored(loop, PLAIN_INT8, plain, PLAIN_INT8), has_passed=False)
    while candidate is not None:
        bundle = candidate.model.bundle
        name = PLAIN_INT8 if bundle.fingerprint == plain.fingerprint else REPAIRED_INT8
        record = _scored(loop, name, bundle, candidate.title)
        tested = yield dataclasses.replace(candidate, details=record)
        _record(loop, record, has_passed=tested.passed)
        if tested.passed and (tested.is_confirmed or not passed):
            secured = Secured(confidence, record.number, session.evaluator.tests_used, candidate.is_unsearched)
        if tested.passed:
            passed.append(tested)
        try:
            candidate = offers.send(tested)
        except StopIteration as end:
            candidate = None
            stopped = end.value
    is_cut_short = stopped is not None and stopped.limit is Limit.TIMEOUT
    if not is_cut_short or any(one.is_confirmed for one in passed):
        loop.study.secured = dataclasses.replace(secured, tests_used=session.evaluator.tests_used)
    return passed


def _again(loop: SearchLoop, earlier: Secured) -> Securing:
    """Repeat the held-out test of the model that an earlier run secured, and count that run's other tests."""
    evaluator = loop.runner.session.evaluator
    passed = []
    if earlier.number is not None:
        record = next(one for one in loop.study.candidates if one.number == earlier.number)
        evaluator.resume(earlier.test - 1)
        tested = yield dataclasses.replace(loop.offer(record), is_unsearched=earlier.is_unsearched)
        passed = [tested] if tested.passed else []
    evaluator.resume(earlier.tests_used)
    return passed


def _scored(loop: SearchLoop, name: str, bundle: Bundle, title: str) -> StudyTrial:
    """Return the record of an INT8 model: the one that the study has of it already, or else a new one."""
    for known in loop.study.candidates:
        if (
            known.accepted
            and known.fixed_name == name
            and loop.standings.bundle_of(known).fingerprint == bundle.fingerprint
        ):
            return known
    return loop.attempt_fixed(name, lambda: TrialModel(bundle, title))


def _record(loop: SearchLoop, record: StudyTrial, *, has_passed: bool) -> None:
    """Store a new record. Its held-out test decides whether it is accepted, since that had the most samples."""
    if all(known.number != record.number for known in loop.study.candidates):
        loop.record(dataclasses.replace(record, accepted=has_passed and record.state == "complete", borderline=False))
