"""Speech to text with CTC: the first output scores each character of the vocabulary, and a blank, in each frame."""

from __future__ import annotations

import functools
import re
import unicodedata
from typing import Any

from ovdeploy.errors import InputError
from ovdeploy.modalities.audio import AudioWindows
from ovdeploy.modalities.base import stitched
from ovdeploy.signature import Tensors
from ovdeploy.tasks.abilities import ExplainsOutputs
from ovdeploy.tasks.ctc import BLANK, BYTES, SILENT, written_text
from ovdeploy.tasks.outputs import first_output
from ovdeploy.tasks.prediction import Prediction
from ovdeploy.tasks.sequence_labelling import SequenceLabelling
from ovdeploy.tasks.speech_to_text import SpeechToText

SPACE = "|"


class Speech(SpeechToText, SequenceLabelling, ExplainsOutputs):
    """Writes down what is said in a recording."""

    name = "speech"
    needs = "a first output with a score for each frame and character"
    output_meaning = (
        "For the text, take each frame's best class, merge repeats, drop blanks and special tokens, and join the "
        "labels, where | and ▁ are spaces."
    )
    reads_in_windows = True

    @functools.cached_property
    def pieces(self) -> list[str]:
        """The text that each class writes, which is empty for the blank and other special tokens."""
        labels = self.manifest.labels
        if not labels:
            raise InputError(f"The model has no vocabulary. Export it with --labels, and {BLANK} for the blank.")
        written = list(map(_written, labels))
        # torchaudio's blank is a hyphen, as the first class.
        return ["", *written[1:]] if all(written) and labels[0] in ("-", "_") else written

    def transcript(self, outputs: Tensors, context: AudioWindows | None) -> str:
        """Return what the model heard, by taking each frame's best class and dropping repeats and blanks."""
        classes = first_output(outputs).argmax(-1)
        if context and len(context.starts) > 1:
            classes = stitched(classes, context.first_frames(classes.shape[1]))
        text = written_text(classes.ravel(), self.pieces)
        return " ".join(text.encode(errors="surrogateescape").decode(errors="replace").split())

    def decode(self, outputs: Tensors, context: Any, **options: Any) -> Prediction:
        return Prediction((), (), (), text=self.transcript(outputs, context))

    def as_compared(self, text: str) -> str:
        """Return a text without the case and the punctuation that the model has no way to write."""
        # Bytes can write anything, also what the model was never taught.
        pairs = zip(self.pieces, self.manifest.labels or (), strict=True)
        known = "".join(piece for piece, token in pairs if not BYTES.fullmatch(token))
        text = unicodedata.normalize("NFC", text if "\u2019" in known else text.replace("\u2019", "'"))
        text = text if known.lower() != known != known.upper() else text.lower()
        marks = {c for c in text if unicodedata.category(c).startswith("P") and c not in known}
        return " ".join(text.translate({ord(c): " " if unicodedata.category(c) == "Pd" else "" for c in marks}).split())


def _written(token: str) -> str:
    """Return the text that a token writes. A byte that is only a part of a character becomes a surrogate."""
    if BYTES.fullmatch(token):
        return bytes.fromhex(re.sub("<0x|>", "", token)).decode(errors="surrogateescape")
    return "" if SILENT.fullmatch(token) else re.sub("[|▁]", " ", token)
