"""`evaluate`: a model's metric on labelled data."""

from __future__ import annotations

import itertools
import operator
from dataclasses import dataclass
from typing import Any, Unpack

from ovdeploy import journal
from ovdeploy.data.sources import open_data
from ovdeploy.errors import InputError
from ovdeploy.evaluation.choosing import SAMPLES_TO_SEE, resolve_metric
from ovdeploy.evaluation.referee import with_target
from ovdeploy.evaluation.sanity import doubt_about
from ovdeploy.evaluation.scoring import run_over
from ovdeploy.results import Result
from ovdeploy.runtime.encoding import Encoder
from ovdeploy.runtime.engine import Engine, Settings
from ovdeploy.workflows.defaults import find_data
from ovdeploy.workflows.models import ModelOptions, as_bundle, display_name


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


def evaluate(
    model: Any = None, data: Any = None, *, metric: Any = None, device: str = "CPU", **options: Unpack[ModelOptions]
) -> EvaluateResult:
    """Score a model on all of `data`, at the precision that it runs in. Other than a bundle is exported first."""
    with journal.recording() as remarks, as_bundle(model, options) as bundle:
        data = find_data(bundle) if data is None else data
        if data is None:
            raise InputError("There is no data to evaluate on. Name it with --data, or put it in ./data.")
        dataset = open_data(data, Encoder.of(bundle), options)
        samples = iter(dataset)
        some = list(itertools.islice(samples, SAMPLES_TO_SEE))
        chosen = resolve_metric(metric, bundle.manifest, some)
        if chosen.imitate and metric is not None:
            raise InputError("Agreement is between two models: see 'ovdeploy quantize' and 'ovdeploy compare'.")
        if chosen.imitate:
            raise InputError(
                "evaluate needs labels, and the data has none. Put images in a subfolder for each class, or "
                "add a 'labels' array or column."
            )
        settings = Settings(device, "throughput", bundle.manifest.inference_precision)
        engine = Engine(bundle.read_model(), bundle.signature, settings)
        scored = run_over(engine, itertools.chain(some, samples))
        tracked = journal.track(scored, "Scoring", operator.length_hint(dataset))
        records = [chosen.record(outputs, with_target(sample)) for _, sample, outputs in tracked]
        if doubt := doubt_about(chosen, records):
            journal.warn(doubt)
    return EvaluateResult(
        model=display_name(bundle if model is None else model),
        metric=chosen.name,
        value=chosen.value(records),
        samples=len(records),
        device=engine.device,
        is_share=chosen.is_share,
        assumptions=tuple(remarks.assumptions),
        warnings=tuple(remarks.warnings),
    )
