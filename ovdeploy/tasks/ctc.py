"""Greedy decoding of CTC, in which a model scores each token of its vocabulary, and a blank, in each frame."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from ovdeploy.signature import Array

BLANK = "<pad>"
# The blank and the other special tokens write nothing.
SILENT = re.compile(r"<.+>|\[.+\]")
# A token that is a part of a character in UTF-8.
BYTES = re.compile(r"(<0x[0-9A-F]{2}>)+")


def writing_frames(classes: Array, pieces: Sequence[str]) -> list[int]:
    """Return the frames that write something: the first of each run of one class, unless that class is silent.

    `classes` has each frame's best class, and `pieces` the text that each class writes.
    """
    starts = np.flatnonzero(np.diff(classes, prepend=-1))
    return [frame for frame in starts.tolist() if pieces[classes[frame]]]


def written_text(classes: Array, pieces: Sequence[str]) -> str:
    """Return the text of each frame's best class, once repeats are merged and blanks are dropped."""
    return "".join(pieces[classes[frame]] for frame in writing_frames(classes, pieces))
