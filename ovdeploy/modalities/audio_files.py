"""Decodes the bytes of a sound file with FFmpeg. A header's length is never used, since it is often wrong."""

from __future__ import annotations

import functools
import io
import itertools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.imports import import_extra
from ovdeploy.signature import Array

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

# Each of these holds its own sound. FFmpeg also knows playlists and scripts, which open other files and addresses.
_CONTAINERS = "wav,w64,aiff,au,caf,nistsphere,voc,ircam,flac,ogg,mp3,aac,amr,mov,matroska"
# Bare runs of frames, with tags between them where files were joined. FFmpeg hands a tag on as a damaged frame.
_BARE_STREAMS = ("mp3", "aac")
# How the other kinds of file begin. Where these are joined, FFmpeg may stop at the end of the first.
_OPENINGS = [
    re.compile(opening, re.DOTALL)
    for opening in (
        rb"RIFF....WAVE",
        rb"FORM....AIF[FC]",
        rb"fLaC[\x00\x80]\x00\x00\x22",
        rb"\x00\x00\x00.ftyp",
        rb"\x1a\x45\xdf\xa3.{1,8}\x42\x86",
        # Each stream of one Ogg file has such a page, and they stand together.
        rb"OggS\x00\x02\x00{8}.{0,300}",
    )
]
_MOST_JOINED_FILES = 10_000
_FRAMES_IN_A_BLOCK = 64


def sound_blocks(content: bytes, name: str) -> Iterator[tuple[Array, int]]:
    """Yield the file's sound in blocks of one channel, each with its sample rate, which may change on the way."""
    av = import_extra("av", "audio", "Reading audio")
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none", "codec_whitelist": _audio_decoders()}
    try:
        for file in _joined_files(content, name):
            with av.open(io.BytesIO(file), container_options=options, metadata_errors="ignore") as container:
                for rate, frames in itertools.groupby(_frames(container, name), lambda frame: frame.sample_rate):
                    waves = map(_wave_of, frames)
                    while block := list(itertools.islice(waves, _FRAMES_IN_A_BLOCK)):
                        yield np.concatenate(block), rate
    except av.FFmpegError as error:
        raise InputError(
            f"{name} cannot be read as WAV, FLAC, Ogg, MP3, M4A or WebM: it is damaged, or is another kind of file "
            f"({error.strerror})."
        ) from error


@functools.cache
def _audio_decoders() -> str:
    """List the decoders of sound. FFmpeg would otherwise decode a picture of any size, as it looks at a file."""
    import av

    names = []
    for name in av.codecs_available:
        try:
            codec = av.Codec(name, "r")
        except ValueError:
            # It only encodes.
            continue
        if codec.type == "audio":
            names.append(codec.name)
    return ",".join(names)


def _joined_files(content: bytes, name: str) -> list[bytes]:
    """Split `content` into the files that were written one after the other. Usually there is one."""
    opening = next((opening for opening in _OPENINGS if opening.match(content)), None)
    if opening is None:
        return [content]
    starts = [match.start() for match in itertools.islice(opening.finditer(content), _MOST_JOINED_FILES + 1)]
    if len(starts) > _MOST_JOINED_FILES:
        raise InputError(f"{name} is over {_MOST_JOINED_FILES:,} files joined together. Save it as one.")
    return [content[start:end] for start, end in itertools.pairwise([*starts, len(content)])]


def _frames(container: InputContainer, name: str) -> Iterator[AudioFrame]:
    """Decode the main sound track. Only its end may be damaged, as that of a file which was cut off is."""
    import av

    track = container.streams.best("audio")
    if not isinstance(track, av.AudioStream):
        raise InputError(f"{name} has no sound track that can be decoded.")
    has_gap = False
    for packet in container.demux(track):
        try:
            frames = track.decode(packet)
        except av.FFmpegError:
            has_gap = container.format.name not in _BARE_STREAMS
            continue
        if has_gap and packet.size:
            raise InputError(f"{name} is damaged before its end, so part of its sound is lost. Use a whole copy.")
        yield from frames


def _wave_of(frame: AudioFrame) -> Array:
    """Average a frame's channels, on a scale of -1 to 1."""
    stored: Array = frame.to_ndarray()
    stored = stored.T if frame.format.is_planar else stored.reshape(frame.samples, -1)
    samples: Array = stored.astype(np.float32)
    if stored.dtype == np.uint8:
        samples = (samples - 128) / 128
    elif stored.dtype.kind == "i":
        samples /= -np.iinfo(stored.dtype).min
    wave: Array = samples.mean(1)
    return wave
