"""What every verb with a budget shares: its terms, its work folder, its evidence, and how its result is published."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle, StrPath
from ovdeploy.bundle.manifest import library_versions
from ovdeploy.bundle.publishing import Staging, save_ir, seal, seal_like, staging
from ovdeploy.calibration.judging import Judged
from ovdeploy.calibration.precisions import Precision
from ovdeploy.calibration.trials import Limits, Trials
from ovdeploy.data.options import DataOptions
from ovdeploy.errors import InputError
from ovdeploy.evaluation.budget import Budget
from ovdeploy.runtime.devices import resolve_device
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.examples import example_inputs
from ovdeploy.runtime.loading import Loader
from ovdeploy.runtime.onnx_session import OnnxSession, backend_of
from ovdeploy.runtime.settings import Settings
from ovdeploy.runtime.timing import NOISY, Timing, one_at_a_time, settled, time_for_a_choice, time_in_turns, turn_for
from ovdeploy.signature import Tensors
from ovdeploy.workflows.defaults import is_data_path, output_for
from ovdeploy.workflows.evidence import Evidence, open_evidence
from ovdeploy.workflows.models import is_graph
from ovdeploy.workflows.particulars import changes_of, float_costs, this_machine
from ovdeploy.workflows.quantize_result import QuantizeResult, Speed, remark_on_speed
from ovdeploy.workflows.reproducing import as_recipe

R = TypeVar("R", bound=QuantizeResult)
_TIMING_SECONDS = 0.25


@dataclass(frozen=True)
class Terms:
    """What a result is held to."""

    budget: Budget
    limits: Limits
    metric: Any
    lower_is_better: bool
    device: str
    # The verb's arguments, for the result's recipe.
    asked: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)


def destination_for(model: Any, output: StrPath | None, kind: str) -> Path:
    destination = output_for(model, f".{kind}.ov") if output is None else Path(output)
    if is_graph(model) and destination.resolve() in (Path(model).resolve(), Path(model).resolve().parent):
        raise InputError(f"The output would replace the float model, {model}. Choose another with -o.")
    return destination


class Assignment(contextlib.ExitStack):
    """A context that holds the work folder and the opened data."""

    stage: Staging
    source: Bundle

    def __init__(self, terms: Terms, destination: Path) -> None:
        super().__init__()
        self.terms, self.destination = terms, destination
        self.settings = Settings(resolve_device(terms.device), "throughput")
        self.evidence: Evidence | None = None
        self._data: Any = None

    def __enter__(self) -> Assignment:
        with contextlib.ExitStack() as entering:
            self.remarks = entering.enter_context(journal.recording())
            self.stage = entering.enter_context(staging(self.destination))
            self.push(entering.pop_all())
        return self

    def take_evidence(self, data: Any, calibration_data: Any, options: DataOptions, *, calibrates: bool = True) -> None:
        source, terms, self._data = self.source, self.terms, data
        if earlier := [step["name"] for step in source.manifest.steps if step["name"] != "export"]:
            journal.note(f"The baseline is this model as {earlier[-1]} left it; what that lost comes on top")
        samples, split = open_evidence(data, calibration_data, source, options, self, calibrates=calibrates)
        reference = Engine(source.read_model(), source.signature, Settings(self.settings.device, "throughput"))
        self.evidence = Evidence.of(
            reference, source, samples, split, terms.metric, lower_is_better=terms.lower_is_better
        )

    @functools.cached_property
    def trials(self) -> Trials:
        assert self.evidence is not None
        return Trials(self.evidence.referee, self.evidence.split, self.terms.budget, self.terms.limits, self.settings)

    @functools.cached_property
    def feed(self) -> Tensors:
        """What models are timed on."""
        return self.evidence.typical_feed() if self.evidence else example_inputs(self.source.signature)

    @property
    def _labels(self) -> tuple[str, ...] | None:
        return self.source.manifest.labels or (self.evidence.referee.data.class_names if self.evidence else None)

    def timings(self, bundles: Sequence[Bundle], seconds: float, mode: str = "latency") -> list[Timing]:
        """Measured in turns, each compiled as a Predictor would. ONNX Runtime takes one call at a time."""
        turns = []
        for bundle in bundles:
            if backend_of(bundle) == "onnxruntime":
                turns.append(settled(one_at_a_time(functools.partial(OnnxSession.of(bundle), self.feed))))
                continue
            settings = Settings(self.settings.device, mode, bundle.manifest.inference_precision)
            turns.append(settled(turn_for(Loader(bundle, use_tuning=False).engine(settings), [self.feed], mode)))
        return time_in_turns(turns, seconds, rounds=5 if seconds < 1 else 10)

    def latencies(self, bundles: Sequence[Bundle], seconds: float = 0.5) -> tuple[list[float], bool]:
        """The medians, and whether they are steady enough to choose by."""
        timings, is_steady = time_for_a_choice(lambda: self.timings(bundles, seconds))
        return [timing.latency_ms.p50 for timing in timings], is_steady

    def recipe(self, changes: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """With paths as the published bundle sees them."""
        found = {"data": self._data} if is_data_path(self._data) else {}
        return as_recipe({**self.terms.asked, **found, **(changes or {})}, self.stage.relative)

    def save(self, model: ov.Model, precision: Precision, like: Bundle | None = None) -> Bundle:
        """A graph made from the source, or from `like`, as a bundle in the work folder."""
        folder, like = self.stage.new_folder(), like or self.source
        save_ir(model, folder, fp16=precision.name == "fp16")
        return seal_like(folder, like, precision=precision.name, inference_precision=precision.arithmetic)

    def conclude(self, judged: Judged, kind: type[R], speed: Speed | None = None, **more: Any) -> R:
        """Time the judged model, and put together all that is known of it. `more` adds fields, or replaces them."""
        evidence, manifest = self.evidence, judged.bundle.manifest
        settings = dataclasses.replace(self.settings, inference_precision=manifest.inference_precision)
        if evidence and judged.verdict.met:
            evidence.remark_on(judged, settings)
        if speed is None:
            (before, after), _ = self.latencies([self.source, judged.bundle], _TIMING_SECONDS)
            speed = Speed(before / after, after, before)
        kernel_times = functools.cache(lambda: judged.kernel_times(self.feed, settings))
        if NOISY not in self.remarks.warnings:
            remark_on_speed(speed.speedup, speed.latency_ms, judged.bundle, kernel_times)
        has_costs = manifest.precision == "int8" and judged.float_layers
        fields = {
            **vars(judged.verdict if judged.is_compressed else dataclasses.replace(judged.verdict, met=False)),
            **vars(speed),
            "bundle": None,
            "precision": manifest.precision,
            "method": judged.title,
            "float_layers": judged.float_layers,
            "layers": tuple(judged.layers),
            "size_bytes": judged.bundle.size_bytes,
            "float_size_bytes": self.source.size_bytes,
            "device": settings.device,
            "budget": self.terms.budget,
            "calibration_samples": len(evidence.split.calibration) if evidence else 0,
            "trials": tuple(self.trials.history) if "trials" in vars(self) else (),
            "seconds": round(time.monotonic() - self.terms.limits.started, 2),
            "recipe": self.recipe(),
            "assumptions": tuple(dict.fromkeys(self.remarks.assumptions)),
            "warnings": tuple(dict.fromkeys(self.remarks.warnings)),
            "backend": backend_of(judged.bundle),
            "higher_is_better": evidence.referee.metric.higher_is_better if evidence else True,
            "destination": self.destination,
            "changes": changes_of(judged, dataclasses.replace(manifest, labels=self._labels), self.stage.relative),
            "float_costs": float_costs(judged, kernel_times()) if has_costs else (),
            "machine": this_machine(settings.device),
        }
        return kind(**fields | more)

    def publish(self, judged: Judged, result: R, verb: str, weights: dict[str, Any] | None = None) -> R:
        """`weights` describes the checkpoint behind the result, where that is no longer the source's."""
        source, stage = self.source, self.stage
        origin = dict(source.manifest.source)
        if origin.get("path"):
            origin["path"] = stage.relative(source.path.resolve() / origin["path"])
        measured = {key: value for key, value in result.to_dict().items() if key not in result.not_stored}
        manifest = dataclasses.replace(
            judged.bundle.manifest,
            labels=self._labels,
            source=weights or origin,
            data=stage.relative(self._data) if is_data_path(self._data) else None,
            versions={
                **source.manifest.versions,
                **library_versions(["openvino", "nncf" if result.backend == "openvino" else result.backend]),
            },
            steps=(*source.manifest.steps, {"name": verb, **measured}),
        )
        seal(judged.bundle.path, manifest)
        return dataclasses.replace(result, bundle=stage.publish(judged.bundle.path))
