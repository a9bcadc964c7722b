"""Reads the tags of words, such as B-PER, as entities."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Sequence

from ovdeploy.errors import InputError, first_few

# The letter, the digit, or a special token such as [PAD].
_OUTSIDE = re.compile(r"(?i)[O0]|O[-_]O|<\w+>|\[\w+\]")
_MARK_FIRST = re.compile(r"(?is)(?P<mark>[BIMESLU])(?:[-_:](?P<kind>.+))?")
_MARK_LAST = re.compile(r"(?s)(?P<kind>.+)[-_:](?P<mark>[BIMESLUbi])")
# A mark that is set off from its type in some other way.
_OTHER_MARK = re.compile(r"^[BbIi](?=\W.)|(?<=.\W)[BbIi]$")


def chunks(tags: Iterable[str]) -> list[tuple[str, int, int]]:
    """Return each entity's type, first word and last-plus-one word.

    The tags may be IOB1, IOB2, IOBES, BMES or BILOU, with the mark before or after the type, or bare types.
    """
    found: list[tuple[str, int, int]] = []
    is_open = False
    for place, tag in enumerate(tags):
        mark, kind = _mark_and_type(tag)
        if mark == "O":
            is_open = False
            continue
        mark = mark or "I"
        if is_open and mark in "IMEL" and found[-1][0] == kind:
            found[-1] = kind, found[-1][1], place + 1
        else:
            found.append((kind, place, place + 1))
        is_open = mark in "BIM"
    return found


def require_readable(tags: Sequence[str]) -> None:
    """Raise InputError if a model's tags have marks in an unknown spelling, or an unknown name for other words."""
    marks = [_mark_and_type(tag)[0] for tag in tags]
    bare = [tag for tag, mark in zip(tags, marks, strict=True) if not mark]
    for one, other in itertools.combinations(filter(_OTHER_MARK.search, bare), 2):
        if one != other and _OTHER_MARK.sub("", one) == _OTHER_MARK.sub("", other):
            raise InputError(
                f"The tags {one!r} and {other!r} would be read as two types. Pass the tags with --labels, spelled as "
                "B-PER and I-PER."
            )
    has_outside = any(tag.strip().upper() in ("O", "0", "O-O", "O_O") for tag in tags)
    # Among parts of speech, a tag or two may only look like a mark.
    has_marks = {"B", "I"} <= set(marks) or (bool({"B", "I"} & set(marks)) and 2 * len(bare) <= len(tags))
    if bare and has_marks and not has_outside:
        raise InputError(
            f"The model has no tag O, and {first_few(map(repr, bare))} would be read as entities. Pass the tags with "
            "--labels, with O for the words outside any entity."
        )


@functools.lru_cache(maxsize=1024)
def _mark_and_type(tag: str) -> tuple[str, str]:
    """Return a tag's mark, such as B, and its type. The mark is O outside any entity, and empty for a bare type."""
    tag = tag.strip()
    if _OUTSIDE.fullmatch(tag):
        return "O", ""
    match = _MARK_FIRST.fullmatch(tag) or _MARK_LAST.fullmatch(tag)
    return (match["mark"].upper(), match["kind"] or "entity") if match else ("", tag)
