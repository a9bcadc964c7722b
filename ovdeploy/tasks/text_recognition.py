"""Text recognition with CTC: the first output scores each character, and a blank, in each column of a line's image."""

from __future__ import annotations

import functools
import operator
import unicodedata
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.signature import Array, Tensors
from ovdeploy.tasks.abilities import ChecksParts, ExplainsOutputs, FeedsOwnMetrics, PreparesTargets, ReportsChanges
from ovdeploy.tasks.changes import Answer, AnswerPairs, Changes
from ovdeploy.tasks.ctc import BLANK, SILENT, writing_frames, written_text
from ovdeploy.tasks.error_rates import count_edits, error_rate, guessing_check, text_agreement
from ovdeploy.tasks.metrics import Check, Metric
from ovdeploy.tasks.outputs import first_output, softmax
from ovdeploy.tasks.prediction import Prediction
from ovdeploy.tasks.reporting import changes_in_words
from ovdeploy.tasks.samples import Sample, Transcript
from ovdeploy.tasks.sequence_labelling import SequenceLabelling

_WHY_GUESSED = (
    "--labels is not this model's list of characters, the texts belong to other images, or an image is not one line"
)


class TextRecognition(
    SequenceLabelling, PreparesTargets, ChecksParts, FeedsOwnMetrics, ReportsChanges, ExplainsOutputs
):
    """Reads the text in an image of one line."""

    name = "text-recognition"
    needs = "a first output with a score for each column and character"
    output_meaning = (
        f"For the text, take each column's best class, merge repeats, drop {BLANK} and other special tokens, and join "
        "the labels."
    )
    label_type = Transcript
    metrics: ClassVar = {
        "cer": lambda task: error_rate("cer", task.texts, list),
        "wer": lambda task: error_rate("wer", task.texts, str.split),
        "exact-match": lambda task: task.exact_match(),
        # This is what `--metric accuracy` asks for.
        "top1": lambda task: task.exact_match(),
    }

    @functools.cached_property
    def pieces(self) -> list[str]:
        """The text that each class writes, which is empty for the blank and other special tokens."""
        if not self.manifest.labels:
            raise InputError("The model has no list of characters. Export it with --labels.")
        return ["" if SILENT.fullmatch(token) else token for token in self.manifest.labels]

    def target_from(self, label: Any, context: Any) -> Any:
        return Transcript(label) if isinstance(label, str) else label

    def text(self, outputs: Tensors) -> str:
        """Return what the model read, by taking each column's best class and dropping repeats and blanks."""
        return written_text(_columns(outputs).argmax(-1), self.pieces)

    def decode(self, outputs: Tensors, context: Any, **options: Any) -> Prediction:
        """Return the line's text, which is also its one label, scored by its characters' mean probability."""
        columns = _columns(outputs)
        classes = columns.argmax(-1)
        text = written_text(classes, self.pieces)
        if not text:
            return Prediction((), (), (), text="")
        writing = columns[writing_frames(classes, self.pieces)]
        probabilities = writing if self.manifest.probabilities else softmax(writing)
        return Prediction((text,), (float(probabilities.max(-1).mean()),), (0,), text=text)

    def default_metric(self, targets: Sequence[Any]) -> str:
        return "cer"

    def exact_match(self) -> Metric:
        """Return the metric that is the share of lines read without any error."""
        return Metric("exact-match", lambda outputs, sample: operator.eq(*self.texts(outputs, sample)))

    def agreement_metric(self) -> Metric:
        return text_agreement(self.texts, lambda outputs, _: self.text(outputs))

    def checks(self, metric: Metric, targets: Sequence[Any]) -> tuple[Check, ...]:
        return (guessing_check(self.texts, _WHY_GUESSED),) if isinstance(targets[0], Transcript) else ()

    def for_own_metric(self, outputs: Tensors, sample: Sample) -> tuple[Any, Any]:
        wanted, read = self.texts(outputs, sample)
        return read, wanted

    def answer(self, outputs: Tensors, sample: Sample, metric: Metric) -> Answer:
        read = self.text(outputs)
        if not isinstance(sample.target, Transcript):
            return Answer(sample.name, np.array([read]))
        edits, _ = count_edits(self.texts, list, outputs, sample)
        return Answer(sample.name, np.array([read, sample.target.text]), -edits)

    def changes(self, pairs: AnswerPairs) -> Changes:
        return changes_in_words(pairs)

    def texts(self, outputs: Tensors, sample: Sample) -> tuple[str, str]:
        """Return a sample's true text and the model's, as they are compared."""
        if not isinstance(sample.target, Transcript):
            raise InputError(f"The label of {sample.name} is no text. {self.label_type.advice}")
        return self._as_compared(sample.target.text), self._as_compared(self.text(outputs))

    def _as_compared(self, text: str) -> str:
        """Return a text with single spaces between its words, and in lower case if the model has only one case."""
        text = " ".join(unicodedata.normalize("NFC", text).split())
        return text if self._has_both_cases else text.lower()

    @functools.cached_property
    def _has_both_cases(self) -> bool:
        known = "".join(self.pieces)
        return known.lower() != known != known.upper()


def _columns(outputs: Tensors) -> Array:
    """Return one sample's scores as [columns, classes], whether the model puts its batch axis first or second."""
    scores = first_output(outputs)
    return scores.reshape(-1, scores.shape[-1])
