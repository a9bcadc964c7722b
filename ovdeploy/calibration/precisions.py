"""The precisions that `quantize` makes, and the making of those that need no calibration."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.calibration.judging import Judged, Shipped
from ovdeploy.calibration.quantizer import compress_weights
from ovdeploy.data.dataset import shuffled
from ovdeploy.errors import InputError, choose
from ovdeploy.evaluation.budget import Budget, Verdict
from ovdeploy.evaluation.referee import Referee
from ovdeploy.runtime.devices import capabilities
from ovdeploy.runtime.settings import Settings


@dataclass(frozen=True)
class Precision:
    type: str
    weights_only: bool

    @classmethod
    def of(cls, name: str, *, weights_only: bool) -> Precision:
        kind = choose("precision", name, ("int8", "int4", "fp16", "bf16"))
        if weights_only and not kind.startswith("int"):
            raise InputError("--weights-only makes INT8 or INT4. For FP16 weights, export with --weights-dtype fp16.")
        if kind == "int4" and not weights_only:
            raise InputError("INT4 is for weights alone; add --weights-only.")
        return cls(kind, weights_only)

    @property
    def name(self) -> str:
        return f"{self.type}-weights" if self.weights_only else self.type

    @property
    def calibrates(self) -> bool:
        return self.name == "int8"

    @property
    def arithmetic(self) -> str:
        """OpenVINO's name for what the float layers compute in."""
        return {"fp16": "f16", "bf16": "bf16"}.get(self.type, "f32")

    def require_support(self, device: str) -> None:
        """A device that lacks a precision ignores the request, and runs in f32."""
        if self.arithmetic != "f32" and self.type.upper() not in capabilities(device):
            raise InputError(
                f"This {device} has no {self.type.upper()} arithmetic: the model would run in FP32, so nothing could "
                "be judged. Use --precision int8 or another --device; for a smaller file, export with "
                "--weights-dtype fp16."
            )


def convert_without_calibration(
    model: ov.Model,
    wanted: Precision,
    ignored: frozenset[str],
    save: Callable[[ov.Model], Bundle],
    settings: Settings,
    referee: Referee | None,
    budget: Budget,
) -> Judged:
    """The one candidate there is, judged on all the data, since no sample shaped it."""
    if ignored and not wanted.weights_only:
        raise InputError(f"--ignore has no effect on {wanted.type.upper()}, which the device applies to every layer.")
    shipped = Shipped.of(
        compress_weights(model, wanted.type, ignored) if wanted.weights_only else model, save, settings
    )
    if referee:
        verdict = budget.judge(referee.compare(shipped.engine, shuffled(len(referee.data)), {}, "Judging"))
    else:
        journal.warn("There is no data, so the accuracy is not measured. Pass --data to hold the result to a budget.")
        verdict = Verdict.unjudged()
    title = f"{wanted.type.upper()} weights" if wanted.weights_only else wanted.type.upper()
    return Judged(title, shipped.bundle, shipped.layers, verdict)
