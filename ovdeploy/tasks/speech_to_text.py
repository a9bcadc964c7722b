"""What the tasks share that write down speech: their labels, their error rates and their part of the report."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.signature import Tensors
from ovdeploy.tasks.abilities import ChecksParts, PreparesTargets, ReportsChanges
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.changes import Answer, AnswerPairs, Changes
from ovdeploy.tasks.error_rates import count_edits, error_rate, guessing_check, text_agreement
from ovdeploy.tasks.metrics import Check, Metric
from ovdeploy.tasks.reporting import changes_in_words
from ovdeploy.tasks.samples import Sample, Transcript

_WHY_GUESSED = "the transcripts belong to other files, the language differs, or the sample rate is not the model's"


class SpeechToText(Task, PreparesTargets, ChecksParts, ReportsChanges):
    """The base of the tasks whose answer is a transcript."""

    label_type = Transcript
    metrics: ClassVar = {
        "wer": lambda task: error_rate("wer", task.texts, str.split),
        "cer": lambda task: error_rate("cer", task.texts, list),
    }

    def transcript(self, outputs: Tensors, context: Any) -> str:
        """Return what the model heard in one sample. `context` is what the modality kept of it."""
        raise NotImplementedError

    def as_compared(self, text: str) -> str:
        """Return a true transcript or the model's in the form in which its errors are counted."""
        raise NotImplementedError

    def target_from(self, label: Any, context: Any) -> Any:
        return Transcript(label) if isinstance(label, str) else label

    def default_metric(self, targets: Sequence[Any]) -> str:
        return "wer"

    def checks(self, metric: Metric, targets: Sequence[Any]) -> tuple[Check, ...]:
        return (guessing_check(self.texts, _WHY_GUESSED),) if isinstance(targets[0], Transcript) else ()

    def agreement_metric(self) -> Metric:
        return text_agreement(self.texts, lambda outputs, sample: self.transcript(outputs, sample.context))

    def answer(self, outputs: Tensors, sample: Sample, metric: Metric) -> Answer:
        said = self.transcript(outputs, sample.context)
        if not isinstance(sample.target, Transcript):
            return Answer(sample.name, np.array([said]))
        edits, _ = count_edits(self.texts, str.split, outputs, sample)
        return Answer(sample.name, np.array([said, sample.target.text]), -edits)

    def changes(self, pairs: AnswerPairs) -> Changes:
        return changes_in_words(pairs)

    def texts(self, outputs: Tensors, sample: Sample) -> tuple[str, str]:
        """Return a sample's true transcript and the model's, as they are compared."""
        if not isinstance(sample.target, Transcript):
            raise InputError(f"The label of {sample.name} is no transcript. {self.label_type.advice}")
        return self.as_compared(sample.target.text), self.as_compared(self.transcript(outputs, sample.context))
