"""Speech to text with CTC: the first output scores each character of the vocabulary, and a blank, in each frame."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.modalities.audio import AudioWindows
from ovdeploy.modalities.base import stitched
from ovdeploy.signature import Tensors
from ovdeploy.tasks.abilities import ChecksParts, ExplainsOutputs, PreparesTargets, ReportsChanges
from ovdeploy.tasks.changes import Answer, AnswerPairs, Changes
from ovdeploy.tasks.ctc import BLANK, SILENT, written_text
from ovdeploy.tasks.error_rates import count_edits, error_rate, guessing_check, text_agreement
from ovdeploy.tasks.metrics import Check, Metric
from ovdeploy.tasks.outputs import first_output
from ovdeploy.tasks.prediction import Prediction
from ovdeploy.tasks.reporting import changes_in_words
from ovdeploy.tasks.samples import Sample, Transcript
from ovdeploy.tasks.sequence_labelling import SequenceLabelling

SPACE = "|"
_WHY_GUESSED = "the transcripts belong to other files, the language differs, or the sample rate is not the model's"


class Speech(SequenceLabelling, PreparesTargets, ChecksParts, ReportsChanges, ExplainsOutputs):
    """Writes down what is said in a recording."""

    name = "speech"
    needs = "a first output with a score for each frame and character"
    output_meaning = (
        "For the text, take each frame's best class, merge repeats, drop blanks and special tokens, and join the "
        "labels, where | and ▁ are spaces."
    )
    label_type = Transcript
    reads_in_windows = True
    metrics: ClassVar = {
        "wer": lambda task: error_rate("wer", task.texts, str.split),
        "cer": lambda task: error_rate("cer", task.texts, list),
    }

    @functools.cached_property
    def pieces(self) -> list[str]:
        """The text that each class writes, which is empty for the blank and other special tokens."""
        labels = self.manifest.labels
        if not labels:
            raise InputError(f"The model has no vocabulary. Export it with --labels, and {BLANK} for the blank.")
        written = ["" if SILENT.fullmatch(token) else re.sub("[|▁]", " ", token) for token in labels]
        # torchaudio's blank is a hyphen, as the first class.
        return ["", *written[1:]] if all(written) and labels[0] in ("-", "_") else written

    def target_from(self, label: Any, context: Any) -> Any:
        return Transcript(label) if isinstance(label, str) else label

    def transcript(self, outputs: Tensors, windows: AudioWindows | None) -> str:
        """Return what the model heard, by taking each frame's best class and dropping repeats and blanks."""
        classes = first_output(outputs).argmax(-1)
        if windows and len(windows.starts) > 1:
            classes = stitched(classes, windows.first_frames(classes.shape[1]))
        return " ".join(written_text(classes.ravel(), self.pieces).split())

    def decode(self, outputs: Tensors, context: Any, **options: Any) -> Prediction:
        return Prediction((), (), (), text=self.transcript(outputs, context))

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
        return self._as_spelled(sample.target.text), self._as_spelled(self.transcript(outputs, sample.context))

    def _as_spelled(self, text: str) -> str:
        """Return a text without the case and the punctuation that the model has no way to write."""
        known = "".join(self.pieces)
        text = unicodedata.normalize("NFC", text if "\u2019" in known else text.replace("\u2019", "'"))
        text = text if known.lower() != known != known.upper() else text.lower()
        marks = {c for c in text if unicodedata.category(c).startswith("P") and c not in known}
        return " ".join(text.translate({ord(c): " " if unicodedata.category(c) == "Pd" else "" for c in marks}).split())
