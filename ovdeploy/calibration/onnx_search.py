"""The search for a QDQ graph within a budget. Trials, reverting and verdicts are those of the search for an IR."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from ovdeploy.calibration.onnx_layers import kernel_times
from ovdeploy.calibration.qdq import QdqGraph
from ovdeploy.calibration.quantizer import Recipe
from ovdeploy.calibration.reverting import Reverter
from ovdeploy.calibration.search import WORTH_KEEPING, Search
from ovdeploy.calibration.trials import Candidate
from ovdeploy.runtime.onnx_session import OnnxSession
from ovdeploy.runtime.profiling import seconds_by_layer


class OnnxSearch(Search):
    def _first(self, model: QdqGraph, recipe: Recipe) -> tuple[Candidate, Recipe]:
        return Candidate("plain INT8", model), recipe

    def _picks(self, first: Candidate, recipe: Recipe) -> Iterator[Candidate]:
        trials, graph = self._trials, first.calibrated
        assert isinstance(graph, QdqGraph)
        if not graph.sites:
            return
        wide = graph.unclipped()
        repaired = Candidate("INT8, unclipped ranges", wide)
        trial = trials.run(repaired)
        if trial.accepted:
            yield repaired
        if trial.divergence < WORTH_KEEPING * trials.history[0].divergence:
            first, graph = repaired, wide
        trials.check_limits()
        yield from _OnnxReverter(first, graph.noise(trials.probe_feeds), trials).picks()


class _OnnxReverter(Reverter):
    @functools.cached_property
    def _costs(self) -> dict[str, float]:
        """The seconds that each layer adds to a call under ONNX Runtime when it goes back to float."""
        graph, trials = self._calibrated, self._trials
        assert isinstance(graph, QdqGraph)
        layers, feed = graph.int8_layers(()), trials.probe_feeds[0]
        slow, fast = (
            seconds_by_layer(kernel_times(OnnxSession(graph.build(out), trials.signature), graph.wiring, feed), layers)
            for out in (layers, ())
        )
        # Even a layer that is no slower in float costs a conversion.
        floor = max(0.1 * sum(slow.values()) / len(layers), 1e-9)
        return {layer: floor + max(slow[layer] - fast[layer], 0) for layer in layers}
