"""What is written for a character that a stream's code page lacks."""

from __future__ import annotations

import codecs

SPELL_OUT = "ovdeploy-spell-out"
_PLAIN = {"×": "x", "–": "-", "±": "+-", "…": "...", "→": "->"}


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    letter = error.object[error.start]
    return _PLAIN.get(letter) or letter.encode("ascii", "backslashreplace").decode(), error.start + 1


codecs.register_error(SPELL_OUT, _spell_out)
