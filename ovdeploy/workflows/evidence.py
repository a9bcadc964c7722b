"""The data behind a verdict: opened, checked, divided, and tried on the float model."""

from __future__ import annotations

import contextlib
import dataclasses
from dataclasses import dataclass
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.calibration.data_checks import checked_calibration, require_finite
from ovdeploy.calibration.judging import Judged, Shipped
from ovdeploy.data.batching import stack
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.options import DataOptions
from ovdeploy.data.sources import open_data
from ovdeploy.data.splits import CALIBRATION_SAMPLES, Split, split_data
from ovdeploy.errors import InputError
from ovdeploy.evaluation.choosing import SAMPLES_TO_SEE, resolve_metric
from ovdeploy.evaluation.referee import Referee
from ovdeploy.evaluation.sanity import doubt_about
from ovdeploy.evaluation.scoring import outputs_in_order
from ovdeploy.modalities.base import Encoder
from ovdeploy.runtime.engine import Engine
from ovdeploy.runtime.settings import Settings
from ovdeploy.signature import Tensors
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.metrics import gaps, unexplained_by_output

_SANITY_SAMPLES = 64
_NOTABLE_ERROR = 0.02


def open_evidence(
    data: Any,
    calibration_data: Any,
    source: Bundle,
    options: DataOptions,
    scope: contextlib.ExitStack,
    *,
    calibrates: bool,
) -> tuple[Indexed, Split]:
    encoder = Encoder.of(source)
    samples = open_data(data, encoder, options).stored(scope).mapped(require_finite)
    if not calibrates:
        return samples, split_data(samples, samples.subset([]))
    calibration = None
    if calibration_data is not None:
        calibration = open_data(calibration_data, encoder, options, labelled=False).stored(scope, CALIBRATION_SAMPLES)
    split = split_data(samples, calibration)
    return samples, dataclasses.replace(split, calibration=checked_calibration(split.calibration, source.manifest))


@dataclass(frozen=True)
class Evidence:
    referee: Referee
    split: Split

    @classmethod
    def of(
        cls, reference: Engine, source: Bundle, samples: Indexed, split: Split, metric: Any, *, lower_is_better: bool
    ) -> Evidence:
        some = list(samples.subset(split.outside_calibration[:SAMPLES_TO_SEE]))
        chosen = resolve_metric(metric, source.manifest, some, lower_is_better=lower_is_better)
        if chosen.imitate and metric is None:
            journal.note("The data has no labels, so the metric is agreement with the float model")
        referee, indices = Referee(reference, samples, chosen, source.manifest), split.outside_calibration
        # The first samples are enough to clear a sound model; an accusation rests on all of them.
        is_suspect = chosen.chance is not None and doubt_about(chosen, referee.baseline(indices[:_SANITY_SAMPLES]))
        if is_suspect and (doubt := doubt_about(chosen, referee.baseline(indices))):
            raise InputError(f"{doubt} A budget on such a score means nothing; --metric agreement needs no labels.")
        return cls(referee, split)

    def remark_on(self, judged: Judged, settings: Settings) -> None:
        """Warn of what a verdict that was met does not show."""
        verdict, signature = judged.verdict, judged.bundle.signature
        if verdict.drop_interval[1] < -verdict.allowed_drop:
            journal.warn(
                f"The result scores clearly better than the float model, which quantization rarely does. Check that "
                f"{verdict.metric} fits the labels, and which way it runs."
            )
        if len(signature.outputs) > 1 and not Task.of(judged.bundle.manifest).lists_objects:
            some = list(self.referee.data.subset(self.split.held_out[:_SANITY_SAMPLES]))
            engine = Shipped.load(judged.bundle, settings).engine
            sides = (outputs_in_order(runner, some) for runner in (self.referee.reference, engine))
            shares = unexplained_by_output(list(map(gaps, *sides)))
            for name in (spec.name for spec in signature.outputs[1:] if shares[spec.name] > _NOTABLE_ERROR):
                journal.warn(
                    f"The error in output '{name}' is {shares[name]:.0%} of its variance. To hold every output to "
                    "the budget, use --metric agreement or your own metric."
                )

    def typical_feed(self) -> Tensors:
        """A real sample of middling size, to time on."""
        samples = list(self.referee.data.subset(self.split.held_out[:9]))
        samples.sort(key=lambda sample: sum(array.size for array in sample.inputs.values()))
        return stack([samples[len(samples) // 2]], self.referee.reference.signature.fixed_batch)
