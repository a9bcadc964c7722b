"""The passes that need no training: post-training quantization, and precisions that need no calibration."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.calibration.backend import Backend
from ovdeploy.calibration.planning import QuantizationScope
from ovdeploy.calibration.quantizer import Precision
from ovdeploy.calibration.towers import backend_with_towers
from ovdeploy.compression.select import Candidate, Candidates, EvaluatedModel, is_settled
from ovdeploy.compression.session import CompressionSession
from ovdeploy.errors import InputError
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.evaluation.limits import LimitReached, StopReason
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.loading import LoadedModel
from ovdeploy.search.precision.quantized_graph import QuantizedGraph
from ovdeploy.search.precision.search import PrecisionSearch
from ovdeploy.transforms.base import Context, Recipe
from ovdeploy.transforms.conversion import Conversion
from ovdeploy.transforms.int8 import Int8
from ovdeploy.transforms.model import Model

# The search chooses all of its settings, and the result's `method` and `float_layers` tell what it chose.
_CALIBRATED = Recipe((Int8(),))


class PostTrainingQuantization:
    """The pass that offers plain INT8, and after a miss the graphs that the precision search finds.

    Args:
        share: Its part of the time and of the held-out tests, where a later pass needs some.

    Attributes:
        first: The first candidate, with every layer in INT8 that can be. It is None until the pass has run.
    """

    def __init__(self, share: float = 1.0) -> None:
        self._share = share
        self.first: LoadedModel | None = None

    def candidates(self, session: CompressionSession, best: EvaluatedModel | None) -> Candidates:
        """Yield plain INT8 and then safer graphs, until one passes its held-out test or a limit is reached."""
        evaluator = session.evaluator
        search = self.search(session)
        judge = search.judge
        session.trials = judge.trials
        most_tests = math.ceil(evaluator.tests_left * self._share)
        tested: list[QuantizedGraph] = []

        plain = search.first()
        model = self.first = session.load(self.save(session, plain))
        scores = evaluator.screen(model.engine, plain.title)
        result = None
        if not evaluator.is_hopeless(scores):
            tested.append(plain)
            result = yield Candidate(plain.title, model, _CALIBRATED, is_unsearched=True)
        accepted = bool(result and is_settled(result, session))
        faults = result.verdict.faults if result else evaluator.budget.harm_to_avoid(scores)
        distance = evaluator.distance(model.engine)
        if not accepted:
            judge.note_miss(distance, scores)
        judge.record(plain, distance, result.scores if result else scores, faults, accepted=accepted)
        if result and (accepted or not result.is_compressed):
            return None

        stopped = None
        try:
            for improved in search.improve(plain):
                model = session.load(self.save(session, improved))
                result = yield Candidate(improved.title, model, _CALIBRATED)
                if is_settled(result, session):
                    return None
                judge.note_rejection(evaluator.distance(model.engine), len(tested))
                tested.append(improved)
                if len(tested) == most_tests:
                    return StopReason(f"{most_tests} candidates missed the budget on the held-out samples")
        except LimitReached as limit:
            stopped = limit.reason
        if judge.closest and judge.closest not in tested:
            model = session.load(self.save(session, judge.closest))
            yield Candidate(judge.closest.title, model, _CALIBRATED, is_unsearched=len(judge.trials) == 1)
        return stopped

    def search(self, session: CompressionSession) -> PrecisionSearch:
        """Return a new precision search on the session's float model, with this pass's share of the time."""
        limits = session.request.limits
        if limits.timeout:
            limits = dataclasses.replace(limits, timeout=limits.timeout * self._share)
        return PrecisionSearch(self.backend(session), session.evaluator, limits)

    def backend(self, session: CompressionSession) -> Backend[Any]:
        """Return the back end that calibrates the session's float model as IR."""
        return ir_backend(session.evaluator, session.request.scope, session.settings)

    def save(self, session: CompressionSession, graph: QuantizedGraph) -> Bundle:
        """Build `graph`, and save it as a bundle in the session's work folder."""
        return session.save(graph.build())


def ir_backend(evaluator: Evaluator, scope: QuantizationScope, settings: Settings) -> Backend[Any]:
    """Return the back end that calibrates the evaluator's float model as IR, on the evaluator's samples."""
    source = evaluator.source
    return backend_with_towers(source.read_graphs(), source.manifest, evaluator, scope, settings)


@dataclass(frozen=True)
class PrecisionConversion:
    """The pass that compresses only the weights, or switches to 16-bit arithmetic.

    No sample is used to make its candidate, so all of them test it.
    """

    precision: Precision

    def candidates(self, session: CompressionSession, best: EvaluatedModel | None) -> Candidates:
        """Yield the converted model, which is this pass's only candidate."""
        recipe = Recipe((Conversion(self.precision.type, self.precision.weights_only),))
        if session.request.scope.patterns and not self.precision.weights_only:
            raise InputError(f"--ignore has no effect on {recipe.title}, which the device applies to every layer.")
        context = Context(session, session.request.scope, session.request.limits)
        model = session.load(context.bundle_of(recipe.apply(Model.of(session.source), context)))
        if not session.has_data:
            journal.warn(
                "There is no data, so the accuracy is not measured. Pass --data to hold the result to a budget."
            )
        yield Candidate(recipe.title, model, recipe, is_unsearched=True)
        return None
