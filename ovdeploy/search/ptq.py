"""The passes that need no training: post-training quantization, and precisions that need no calibration."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.calibration.groups import QuantizedGraph
from ovdeploy.calibration.quantizer import Precision, compress_weights
from ovdeploy.compression.select import Candidate, Candidates, EvaluatedModel, is_settled
from ovdeploy.compression.session import CompressionSession
from ovdeploy.errors import InputError
from ovdeploy.evaluation.limits import LimitReached
from ovdeploy.runtime.loading import LoadedModel
from ovdeploy.search.precision.search import Search


class PostTrainingQuantization:
    """Plain INT8 first; after a miss, whatever the calibration search finds."""

    def __init__(self, share: float = 1.0) -> None:
        """`share` is its part of the time and of the held-out tests, where a later pass needs some."""
        self._share = share
        # The first candidate, with every layer in INT8 that can be.
        self.first: LoadedModel | None = None

    def candidates(self, session: CompressionSession, best: EvaluatedModel | None) -> Candidates:
        evaluator, search, tested = session.evaluator, self.search(session), list[QuantizedGraph]()
        most_tests, stopped = math.ceil(evaluator.tests_left * self._share), None
        session.trials, graph = search.trials, search.first()
        model = self.first = session.load(self.save(session, graph))
        scores, result = evaluator.screen(model.engine, graph.title), None
        if not evaluator.is_hopeless(scores):
            tested.append(graph)
            result = yield Candidate(graph.title, model, is_unsearched=True)
        accepted = bool(result and is_settled(result, session))
        faults = result.verdict.faults if result else evaluator.budget.harm_to_avoid(scores)
        distance = evaluator.distance(model.engine)
        if not accepted:
            search.note_miss(distance, scores)
        search.record(graph, distance, result.scores if result else scores, faults, accepted=accepted)
        if result and (accepted or not result.is_compressed):
            return None
        try:
            for improved in search.improve(graph):
                model = session.load(self.save(session, improved))
                if is_settled((yield Candidate(improved.title, model)), session):
                    return None
                search.note_rejection(evaluator.distance(model.engine), len(tested))
                tested.append(improved)
                if len(tested) == most_tests:
                    return f"{most_tests} candidates missed the budget on the held-out samples"
        except LimitReached as limit:
            stopped = str(limit)
        if (closest := search.closest) and closest not in tested:
            yield Candidate(
                closest.title, session.load(self.save(session, closest)), is_unsearched=len(search.trials) == 1
            )
        return stopped

    def search(self, session: CompressionSession) -> Search:
        limits = session.request.limits
        limits = dataclasses.replace(limits, timeout=limits.timeout and limits.timeout * self._share)
        return Search(session.evaluator, session.request.scope, limits, session.settings)

    def save(self, session: CompressionSession, graph: QuantizedGraph) -> Bundle:
        return session.save(graph.build())


@dataclass(frozen=True)
class PrecisionConversion:
    """Compressed weights, or 16-bit arithmetic. No sample is used to make the candidate, so all of them test it."""

    precision: Precision

    def candidates(self, session: CompressionSession, best: EvaluatedModel | None) -> Candidates:
        if session.request.scope.patterns and not self.precision.weights_only:
            raise InputError(f"--ignore has no effect on {self.title}, which the device applies to every layer.")
        model = session.load(self.convert(session))
        if not session.has_data:
            journal.warn(
                "There is no data, so the accuracy is not measured. Pass --data to hold the result to a budget."
            )
        yield Candidate(self.title, model, is_unsearched=True)
        return None

    @property
    def title(self) -> str:
        return self.precision.type.upper() + " weights" * self.precision.weights_only

    def convert(self, session: CompressionSession) -> Bundle:
        graph = session.source.read_model()
        if self.precision.weights_only:
            ignored = session.request.scope.float_nodes(graph, session.source.manifest, calibrates=False)
            graph = compress_weights(graph, self.precision.type, ignored)
        return session.save(graph, self.precision)
