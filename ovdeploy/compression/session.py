"""One run of a verb with a budget: its work folder, and the models that it makes there."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.manifest import ONLY_GRAPH
from ovdeploy.bundle.publishing import Staging, save_graphs, staging, write_manifest_like
from ovdeploy.calibration.planning import needs_half_range
from ovdeploy.calibration.quantizer import INT8, Precision
from ovdeploy.compression.inputs import SessionInputs
from ovdeploy.compression.request import Request
from ovdeploy.compression.results import Speed, Trial
from ovdeploy.compression.timing import time_bundles
from ovdeploy.config.recipes import as_recipe
from ovdeploy.data.sources import is_data_path
from ovdeploy.evaluation.kept_outputs import keep_outputs_of_bundle
from ovdeploy.evaluation.memory import release_memory
from ovdeploy.evaluation.speed import speedup_reaches
from ovdeploy.graph.precision import has_full_range_weights
from ovdeploy.runtime.devices import precision_title, saturates
from ovdeploy.runtime.loading import LoadedModel
from ovdeploy.runtime.timing import Timing, time_for_a_choice

if TYPE_CHECKING:
    from ovdeploy.training.trainable import TrainableModel


class CompressionSession(SessionInputs):
    """A context that holds a run's work folder, as well as its opened model and data.

    Attributes:
        destination: Where the result is to be published.
        stage: The work folder beside it, which is removed when the context ends.
        messages: The guesses and warnings of the run so far.
        trials: The calibration search's records, for the result.
    """

    stage: Staging

    def __init__(self, request: Request, destination: Path) -> None:
        super().__init__(request)
        self.destination = destination
        self.trials: list[Trial] = []
        self._last_loaded: LoadedModel | None = None

    def __enter__(self) -> CompressionSession:
        with contextlib.ExitStack() as entering:
            self.messages = entering.enter_context(journal.recording())
            self.stage = entering.enter_context(staging(self.destination))
            self.push(entering.pop_all())
        return self

    def timings(self, bundles: Sequence[Bundle], seconds: float, mode: str = "latency") -> list[Timing]:
        """Time the bundles in alternating turns, on different real samples if there are any."""
        device = self.settings.device
        if self.has_data:
            self.evaluator.release_reference()
        return time_bundles(bundles, self.timed_feeds, self.resized_for, device=device, seconds=seconds, mode=mode)

    def speed_of(self, bundle: Bundle, seconds: float, mode: str = "latency") -> tuple[Speed, Timing, bool]:
        """Time `bundle` against `default_float`, and return its speed, its own timing and whether that was steady."""
        bundles = [self.default_float, bundle]
        (before, after), is_steady = time_for_a_choice(lambda: self.timings(bundles, seconds, mode), mode)
        by_throughput = after.calls_per_second / before.calls_per_second
        speed = Speed(
            speedup=before.mean_ms / after.mean_ms if mode == "latency" else by_throughput,
            latency_ms=after.mean_ms,
            float_latency_ms=before.mean_ms,
            float_precision=precision_title(self.default_float.manifest.inference_precision),
        )
        return speed, after, is_steady

    def is_faster(self, first: Bundle, second: Bundle, by: float = 1.0) -> tuple[float, bool | None]:
        """Time both bundles, and return the speed-up of `second` over `first` and whether that exceeds the factor `by`.

        The second value is None if the timings are too noisy to tell.
        """
        return speedup_reaches(lambda: self.timings([first, second], 0.5), by)

    def recipe(self, changes: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return the settings that repeat this run, with `changes`, and paths relative to the published bundle."""
        found = {"data": self._data} if is_data_path(self._data) else {}
        return as_recipe({**self.request.arguments, **found, **(changes or {})}, self.stage.relative)

    def save(
        self, model: ov.Model | Mapping[str, ov.Model], precision: Precision = INT8, like: Bundle | None = None
    ) -> Bundle:
        """Save a graph, or several by name, as a new bundle in the work folder, and return the bundle.

        Its manifest is that of `like`, or else of the source, with `precision` recorded in it.
        """
        graphs = model if isinstance(model, Mapping) else {ONLY_GRAPH: model}
        folder = self.stage.new_folder()
        like = like or self.source
        # Activations are quantized at run time only where the named target can do so, and this device can evaluate it.
        is_dynamic = precision.weights_only and not (
            needs_half_range(self.request.scope.target_device) or saturates("CPU")
        )
        save_graphs(graphs, folder, fp16=precision.name == "fp16", dynamic_quantization=is_dynamic)
        return write_manifest_like(
            folder,
            like,
            precision=precision.name,
            towers=like.manifest.with_compressed_towers(graphs, precision.name),
            inference_precision=precision.arithmetic,
            full_range_weights=any(map(has_full_range_weights, graphs.values())),
        )

    def load(self, bundle: Bundle) -> LoadedModel:
        """Compile a bundle for scoring. The last compiled model is cached, so loading it again costs nothing."""
        if self._last_loaded is None or self._last_loaded.bundle is not bundle:
            self._last_loaded = None
            self._last_loaded = LoadedModel.load(bundle, self.settings)
            keep_outputs_of_bundle(self._last_loaded.engine, bundle)
        return self._last_loaded

    def unload(self) -> None:
        """Let go of the last compiled model, and of the memory that is no longer used."""
        self._last_loaded = None
        release_memory()

    def export(self, trainable: TrainableModel) -> LoadedModel:
        """Export a torch model into the work folder, and compile it for scoring."""
        return self.load(trainable.export(self.stage.new_folder()))
