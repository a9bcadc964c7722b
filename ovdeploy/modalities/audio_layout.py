"""Inspects a sound file's bytes for audio that FFmpeg would skip: files joined end to end, or a wrong length header."""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Iterator
from typing import Literal

from ovdeploy.errors import InputError

# How files begin. Where they are joined, FFmpeg may stop at the end of the first.
_OPENINGS = [
    re.compile(opening, re.DOTALL)
    for opening in (
        rb"RIFF....WAVE",
        rb"FORM....AIF[FC]",
        # Ogg and Matroska hold such a header for a FLAC track, after a count or a field's tag.
        rb"fLaC(?<!\x7fFLAC....fLaC)(?<!\x63\xa2.fLaC)(?<!\x63\xa2..fLaC)(?<!\x63\xa2.{8}fLaC)"
        rb"[\x00\x80]\x00\x00\x22",
        # Pictures begin in this way too, and one may be a cover.
        rb"\x00\x00\x00.ftyp(?!hei|mif|avi)",
        rb"\x1a\x45\xdf\xa3.{1,8}\x42\x86",
        # Each stream of one Ogg file has such a page, and they stand together.
        rb"OggS\x00\x02\x00{8}.{0,300}",
    )
]
# The frame with which an encoder begins an MP3. WAV, MP4 and Matroska may hold one in a track of their own.
_FIRST_MP3_FRAME = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]..\x00{9,32}(Xing|Info)\x00\x00\x00", re.DOTALL)
_TAG = re.compile(rb"ID3[\x02-\x04]\x00.([\x00-\x7f]{4})", re.DOTALL)
_FRAME = re.compile(rb"\xff[\xe2-\xfd]")
_PADDING = re.compile(rb"\x00+(?=\xff|ID3|fLaC)")
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_MOST_JOINED_FILES = 10_000
# Fewer bytes than this after the last chunk are padding or a short tag.
_MOST_STRAY_BYTES = 512


def joined_files(content: bytes, name: str) -> list[bytes]:
    """Split `content` into the files that were written one after the other. Usually there is one."""
    openings = (match.start() for opening in _OPENINGS for match in opening.finditer(content))
    starts = set(itertools.islice(openings, _MOST_JOINED_FILES + 1))
    tags = list(itertools.islice(_tags(content), _MOST_JOINED_FILES + 1))
    if max(len(starts), len(tags)) > _MOST_JOINED_FILES:
        raise InputError(f"{name} is over {_MOST_JOINED_FILES:,} files joined together. Save it as one.")
    ordered = sorted(starts)
    for start, end in tags:
        # A tag before sound begins a file. One that is followed by anything else ends a file, or is a chunk of it.
        begins_a_file = start == 0 or end in starts or _FRAME.match(content, end)
        starts.difference_update(ordered[bisect.bisect_left(ordered, start) : bisect.bisect_right(ordered, end)])
        if begins_a_file:
            starts.add(start)
    for start, end in _spans(starts, len(content)):
        if content.startswith((b"fLaC", b"OggS"), start) and (frame := _FIRST_MP3_FRAME.search(content, start, end)):
            starts.add(frame.start())
    return [content[start:end] for start, end in _spans(starts, len(content))]


def _spans(starts: set[int], size: int) -> list[tuple[int, int]]:
    return list(itertools.pairwise([*sorted(starts | {0}), size]))


def _tags(content: bytes) -> Iterator[tuple[int, int]]:
    """Yield where each run of ID3 tags starts and ends, with the zeros that pad it."""
    end = 0
    while tag := _TAG.search(content, end):
        start = tag.start()
        while tag:
            size = sum(byte << 7 * place for place, byte in enumerate(reversed(tag[1])))
            padding = _PADDING.match(content, tag.end() + size)
            end = padding.end() if padding else tag.end() + size
            tag = _TAG.match(content, end)
        yield start, end


def require_true_length(file: bytes, name: str) -> None:
    """Raise InputError if a WAV or AIFF file holds more sound than its header says, which FFmpeg would drop."""
    orders: dict[bytes, Literal["little", "big"]] = {b"RIFF": "little", b"FORM": "big"}
    order = orders.get(file[:4])
    if order is None:
        return
    place = 12
    has_sound = False
    while _CHUNK_NAME.match(file, place):
        is_sound = file[place : place + 4] in (b"data", b"SSND")
        size = int.from_bytes(file[place + 4 : place + 8], order)
        end = place + 8 + size
        # FFmpeg reads to the end where the size was never written, or the file was cut off.
        if is_sound and (size == 0 or end >= len(file)):
            return
        # Samples can look like a chunk's name, but hardly with a size that fits.
        if end > len(file):
            break
        # Not every program pads a chunk to an even size.
        place = end + 1 if size % 2 and file[end : end + 1] == b"\x00" else end
        has_sound = has_sound or is_sound
    rest = file[place:].strip(b"\x00")
    if has_sound and len(rest) > _MOST_STRAY_BYTES and not rest.startswith((b"ID3", b"APETAGEX", b"LIST", b"id3 ")):
        raise InputError(
            f"{name} goes on for {len(file) - place:,} bytes after the length that its header gives, so part of its "
            "sound would be lost. Save it again; for a WAV file, with: ffmpeg -ignore_length 1 -i OLD.wav NEW.wav"
        )
