"""The errors that callers may want to tell apart. Anything else that escapes is a bug."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ovdeploy.parity import Parity

# The attribute in which `note_kept` records a folder, on an exception of any class.
_KEPT_IN = "ovdeploy_kept_in"


class OvdeployError(Exception):
    """A failure that the user can act on: the message says what was seen and what to do."""


class InputError(OvdeployError, ValueError):
    """A file, argument or tensor is missing or is not what was needed."""


class IntegerRangeError(InputError):
    """An input leads to an integer that is too large for OpenVINO to compute exactly."""


class ExportError(OvdeployError):
    """Raised when every way of exporting the torch model to OpenVINO has failed."""


class ParityError(OvdeployError):
    """The converted model's outputs differ from the original's.

    Attributes:
        parity: How far each output was from the original's, and how far it was allowed to be.
    """

    def __init__(self, message: str, parity: Parity) -> None:
        super().__init__(message)
        self.parity = parity

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.parity)


class BudgetError(OvdeployError):
    """Raised when no compressed model kept its accuracy within the budget.

    Attributes:
        result: The best numbers that were reached, in the result class that the verb returns on success.
    """

    def __init__(self, message: str, result: Any) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.result)


def note_kept(error: BaseException, folder: Path) -> None:
    """Record on the exception `error` that the interrupted work saved its progress in `folder`.

    The traceback then names the folder, and `kept_in` returns it.
    """
    setattr(error, _KEPT_IN, str(folder))
    # A traceback shows the note.
    error.add_note(f"The progress so far is in {folder}")


def kept_in(error: BaseException | None) -> str | None:
    """Return the folder of saved progress that `note_kept` recorded on `error`, or on an error that led to it."""
    if error is None:
        return None
    return getattr(error, _KEPT_IN, None) or kept_in(error.__context__)


def first_few(items: Iterable[object], limit: int = 5) -> str:
    """Return the first `limit` items as text for a message, with a count of the rest: "a, b and 3 more"."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def nearest(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the choice that is spelled most like `word`, or "" if none is close."""
    matches = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def choose(what: str, value: str, choices: Iterable[str]) -> str:
    """Return `value` as it is spelled in `choices`, ignoring letter case. Raise InputError if it is not one of them.

    `what` names the kind of value in the error, such as "device".
    """
    spellings = {choice.lower(): choice for choice in choices}
    typed = str(value).strip().lower()
    if typed not in spellings:
        raise InputError(
            f"Unknown {what} '{value}'; choose from {', '.join(spellings.values())}." + nearest(typed, spellings)
        )
    return spellings[typed]


_BOILERPLATE = re.compile(r"^(Exception from |Check '.*' failed at |Traceback|File \")|^\W*$")
_ANSI = re.compile(r"\x1b\[[0-9;]*m")


def gist(error: BaseException, limit: int = 300) -> str:
    """Return the informative lines of another library's exception as one line, without source locations."""
    lines = [line.strip() for line in _ANSI.sub("", str(error)).splitlines()]
    # Some of OpenVINO's checks fail with no message of their own.
    checks = [line.rpartition(" at ")[0] for line in lines if re.match("Check '.*' failed at ", line)]
    informative = [line for line in lines if not _BOILERPLATE.match(line)]
    text = " ".join(informative[:3] or checks[-1:]) or type(error).__name__
    if len(text) > limit:
        text = text[: limit - 1] + "…"
    return text.rstrip(".")


def reject_lfs_pointer(path: str | os.PathLike[str]) -> None:
    """Raise InputError if the file is a Git LFS pointer, which a clone without LFS holds in place of the data."""
    with Path(path).open("rb") as file:
        if file.read(64).lstrip(b"\xef\xbb\xbf").startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the file itself. Fetch it with: git lfs pull")
