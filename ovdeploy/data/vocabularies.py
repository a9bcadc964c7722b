"""Reads a CTC model's vocabulary, and spells its blank and its space as bundles do."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from ovdeploy.data.label_files import STRUCTURED_SUFFIXES, names_by_number, read_labels
from ovdeploy.data.text_files import lines_of, read_text
from ovdeploy.errors import InputError, first_few
from ovdeploy.tasks.ctc import BLANK, BYTES, SILENT
from ovdeploy.tasks.speech import SPACE

_SPACE = re.compile(r"(?i)\s+|[<\[](space|spc)[>\]]")
_UNKNOWN = re.compile(r"(?i)[<\[](unk|unknown|oov)[>\]]")
_SENTENCE_MARK = re.compile(r"(?i)[<\[](/?s|[bse]os|sos/eos|cls|sep|mask)[>\]]")
# What torchaudio, DeepSpeech and papers write for a blank that is the first class.
_BLANK_SIGNS = ("-", "_", "ε", "ϵ", "∅")
# GPT-2's vocabulary writes each byte as a character: a printable one as itself, and the others from U+0100 on.
_PRINTABLE = (*range(33, 127), *range(161, 173), *range(174, 256))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)
}
# A line of SentencePiece's .vocab file has a token and its log probability.
_SCORED = re.compile(r"(.+)\t(0|-[0-9.e+-]+)")
_WITH_NUMBER = re.compile(r".+[ \t][0-9]+")


def read_vocabulary(path: Path) -> tuple[str, ...]:
    """Return the tokens in a file, in class order. Unlike a class name, a token may be a space."""
    if path.suffix.lower() in STRUCTURED_SUFFIXES:
        if path.suffix.lower() in (".csv", ".tsv"):
            return _from_table(path)
        return read_labels(path, keeps_spaces=True)
    lines = [line for line in re.split(r"\r\n|\r|\n", read_text(path)) if line]
    if not lines:
        raise InputError(f"{path} holds no tokens. Write one a line, in class order.")
    filled = [line for line in lines if line.strip()]
    if numbered := names_by_number(filled):
        return numbered
    scored = [match[1] for line in filled if (match := _SCORED.fullmatch(line.rstrip()))]
    if scored and len(scored) == len(filled):
        return tuple(scored)
    if 2 * sum(bool(_WITH_NUMBER.fullmatch(line.rstrip())) for line in lines) > len(lines):
        raise InputError(
            f"{path} has a number after its tokens, but the numbers are not the classes 0 to {len(lines) - 1}, once "
            "each. Write one token a line, in class order."
        )
    return tuple(line.strip() or line[0] for line in lines)


def _from_table(path: Path) -> tuple[str, ...]:
    """Return the tokens in a table. Its cells are stripped, so a space there cannot be told from the blank."""
    tokens = read_labels(path)
    if "" in tokens or any(re.fullmatch(r' +|" *"', line) for line in lines_of(read_text(path))):
        raise InputError(
            f"{path} has a token that is empty or a space. Write <space> for the space, and {BLANK} for the blank."
        )
    return tokens


def read_characters(path: Path, class_count: int) -> tuple[str, ...]:
    """Return the characters of a text recogniser with so many classes. A file has one a line, or all in one line."""
    tokens = read_vocabulary(path)
    if path.suffix.lower() in STRUCTURED_SUFFIXES:
        return tokens
    lines = re.split(r"\r\n|\r|\n", read_text(path).strip("\r\n"))
    if len(lines) == 1:
        return tuple(lines[0])
    # The list may lack a class or two anyway, so its length would not show that the later characters have moved.
    if "" in lines and len(lines) <= class_count:
        raise InputError(
            f"{path} has an empty line after '{lines[lines.index('') - 1]}', which may or may not be a class. Write "
            "<space> in it if it is the space, or else remove it."
        )
    return tokens


def usual_spelling(tokens: Sequence[str]) -> tuple[str, ...]:
    """Return a vocabulary in which the blank and the breaks between words are written as the speech task reads them.

    Raise InputError if no token can be told to be the blank.
    """
    spelled = [SPACE if _SPACE.fullmatch(token) else token or BLANK for token in tokens]
    if not _has_blank(spelled):
        if spelled[0] not in _BLANK_SIGNS:
            raise InputError(
                f"None of the tokens ({first_few(spelled)}) is known as the blank of CTC. Write it as {BLANK} in "
                "--labels."
            )
        spelled[0] = BLANK
    return tuple(_with_word_breaks(spelled))


def _has_blank(tokens: Sequence[str]) -> bool:
    """Return whether one of the special tokens is the blank."""
    special = [token for token in tokens if SILENT.fullmatch(token) and not BYTES.fullmatch(token)]
    # fairseq and SpeechBrain use the first token for it, whatever else that stands for.
    is_first = tokens[0] in special and any(_SENTENCE_MARK.fullmatch(token) for token in special)
    return is_first or any(not (_UNKNOWN.fullmatch(token) or _SENTENCE_MARK.fullmatch(token)) for token in special)


def _with_word_breaks(tokens: list[str]) -> list[str]:
    """Return word pieces with a space where a word starts or ends, if they mark that in another way than with ▁."""
    pieces = [token for token in tokens if not SILENT.fullmatch(token)]
    if any(re.fullmatch("##[^#].*", piece) for piece in pieces):
        written = {piece: piece[2:] if piece.startswith("##") else f"▁{piece}" for piece in pieces}
    elif any(re.fullmatch(".*[^@]@@", piece) for piece in pieces):
        written = {piece: piece[:-2] if piece.endswith("@@") else f"{piece}▁" for piece in pieces}
    elif any(re.fullmatch("Ġ.+", piece) for piece in pieces) and set("".join(pieces)) <= _BYTE_OF.keys():
        written = {piece: _from_bytes(bytes(map(_BYTE_OF.__getitem__, piece))) for piece in pieces}
    else:
        written = {piece: piece.replace("</w>", "▁") for piece in pieces}
    return [written.get(token, token) for token in tokens]


def _from_bytes(piece: bytes) -> str:
    """Return a piece as text, or as SentencePiece writes bytes if it holds only a part of a character."""
    try:
        return piece.decode().replace(" ", "▁")
    except UnicodeDecodeError:
        return "".join(f"<0x{byte:02X}>" for byte in piece)
