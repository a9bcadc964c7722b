"""Speech to text with CTC: the first output scores each character of the vocabulary, and a blank, in each frame."""

from __future__ import annotations

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.modalities.audio import AudioWindows
from ovdeploy.modalities.base import stitched
from ovdeploy.signature import Tensors
from ovdeploy.tasks.abilities import ChecksParts, ExplainsOutputs, PreparesTargets, ReportsChanges
from ovdeploy.tasks.changes import Answer, AnswerPairs, Changes
from ovdeploy.tasks.metrics import Check, Metric
from ovdeploy.tasks.outputs import first_output
from ovdeploy.tasks.prediction import Prediction
from ovdeploy.tasks.reporting import changes_in_words
from ovdeploy.tasks.samples import Sample, Transcript
from ovdeploy.tasks.sequence_labelling import SequenceLabelling

BLANK = "<pad>"
SPACE = "|"
# The blank and the other special tokens write nothing. torchaudio's blank is a hyphen, as the first class.
SILENT = re.compile(r"<.+>|\[.+\]")
_HOPELESS_CER = 0.75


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
        "wer": lambda task: task.error_rate("wer", str.split),
        "cer": lambda task: task.error_rate("cer", list),
    }

    @functools.cached_property
    def pieces(self) -> list[str]:
        """The text that each class writes, which is empty for the blank and other special tokens."""
        labels = self.manifest.labels
        if not labels:
            raise InputError(f"The model has no vocabulary. Export it with --labels, and {BLANK} for the blank.")
        written = ["" if SILENT.fullmatch(token) else re.sub("[|▁]", " ", token) for token in labels]
        return ["", *written[1:]] if all(written) and labels[0] in ("-", "_") else written

    def target_from(self, label: Any, context: Any) -> Any:
        return Transcript(label) if isinstance(label, str) else label

    def transcript(self, outputs: Tensors, windows: AudioWindows | None) -> str:
        """Return what the model heard, by taking each frame's best class and dropping repeats and blanks."""
        classes = first_output(outputs).argmax(-1)
        if windows and len(windows.starts) > 1:
            classes = stitched(classes, windows.first_frames(classes.shape[1]))
        return " ".join("".join(self.pieces[best] for best, _ in itertools.groupby(classes.ravel().tolist())).split())

    def decode(self, outputs: Tensors, context: Any, **options: Any) -> Prediction:
        return Prediction((), (), (), text=self.transcript(outputs, context))

    def default_metric(self, targets: Sequence[Any]) -> str:
        return "wer"

    def error_rate(self, name: str, units: Callable[[str], Sequence[Hashable]]) -> Metric:
        """Return the metric that is all samples' edits over their transcripts' total length, as jiwer has it.

        `units` splits a text into words or characters.
        """
        return Metric(name, functools.partial(self._edits, units), _rate, higher_is_better=False)

    def checks(self, metric: Metric, targets: Sequence[Any]) -> tuple[Check, ...]:
        if not isinstance(targets[0], Transcript):
            return ()

        def record(outputs: Tensors, sample: Sample, _: Any) -> tuple[int, int]:
            return self._edits(list, outputs, sample)

        return (Check.of_baseline(record, _unrelated),)

    def agreement_metric(self) -> Metric:
        """Return the metric that is one less the character error rate against the float model's transcript."""
        return Metric(
            "agreement",
            functools.partial(self._edits, list),
            lambda records: 1 - _rate(records),
            imitate=lambda outputs, sample: Transcript(self.transcript(outputs, sample.context)),
        )

    def answer(self, outputs: Tensors, sample: Sample, metric: Metric) -> Answer:
        said = self.transcript(outputs, sample.context)
        if not isinstance(sample.target, Transcript):
            return Answer(sample.name, np.array([said]))
        return Answer(sample.name, np.array([said, sample.target.text]), -self._edits(str.split, outputs, sample)[0])

    def changes(self, pairs: AnswerPairs) -> Changes:
        return changes_in_words(pairs)

    def _edits(self, units: Callable[[str], Sequence[Hashable]], outputs: Tensors, sample: Sample) -> tuple[int, int]:
        """Return the edit distance between a sample's true transcript and the model's, and the length of the true one.

        `units` splits a text into the words or characters that are counted.
        """
        if not isinstance(sample.target, Transcript):
            raise InputError(f"The label of {sample.name} is no transcript. {self.label_type.advice}")
        wanted, said = (
            units(self._as_spelled(t)) for t in (sample.target.text, self.transcript(outputs, sample.context))
        )
        return _edit_distance(wanted, said), len(wanted)

    def _as_spelled(self, text: str) -> str:
        """Return a text without the case and the punctuation that the model has no way to write."""
        known = "".join(self.pieces)
        text = unicodedata.normalize("NFC", text if "\u2019" in known else text.replace("\u2019", "'"))
        text = text if known.lower() != known != known.upper() else text.lower()
        marks = {c for c in text if unicodedata.category(c).startswith("P") and c not in known}
        return " ".join(text.translate({ord(c): " " if unicodedata.category(c) == "Pd" else "" for c in marks}).split())


def _edit_distance(wanted: Sequence[Hashable], said: Sequence[Hashable]) -> int:
    """Return the fewest insertions, deletions and substitutions that turn one sequence into the other."""
    codes: dict[Hashable, int] = {}
    others = np.array([codes.setdefault(unit, len(codes)) for unit in said], np.int64)
    row = steps = np.arange(len(said) + 1)
    for unit in wanted:
        row = np.concatenate([row[:1] + 1, np.minimum(row[1:] + 1, row[:-1] + (others != codes.get(unit, -1)))])
        # Insertions, which each cost one more than the cell to their left.
        row = np.minimum.accumulate(row - steps) + steps
    return int(row[-1])


def _rate(records: Sequence[tuple[int, int]]) -> float:
    return sum(edits for edits, _ in records) / max(sum(length for _, length in records), 1)


def _unrelated(records: Sequence[tuple[int, int]]) -> str | None:
    """Return a message if so many characters are wrong that the transcripts cannot belong to the recordings."""
    if (rate := _rate(records)) < _HOPELESS_CER:
        return None
    return (
        f"The model gets {rate:.0%} of the characters wrong on {len(records):,} samples, as if it guessed. Likely "
        "causes: the transcripts belong to other files, the language differs, or the sample rate is not the model's."
    )
