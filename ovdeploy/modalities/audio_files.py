"""Decodes the bytes of a sound file with FFmpeg. A header's length is never used, since it is often wrong."""

from __future__ import annotations

import functools
import io
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ovdeploy.errors import InputError
from ovdeploy.imports import import_extra
from ovdeploy.modalities.audio_layout import joined_files, require_true_length
from ovdeploy.signature import Array

if TYPE_CHECKING:
    from av import AudioFrame, Packet
    from av.container import InputContainer

# Each of these holds its own sound. FFmpeg also knows playlists and scripts, which open other files and addresses.
_CONTAINERS = "wav,w64,aiff,au,caf,nistsphere,voc,ircam,flac,ogg,mp3,aac,amr,mov,matroska"
# Bare runs of frames. FFmpeg hands on whatever lies between two frames, such as a tag, as part of one.
_BARE_STREAMS = ("mp3", "aac")
# Players pass over a glitch, and so do we: a stretch of no more bytes, or no more seconds, than these.
_GLITCH_BYTES = 2048
_GLITCH_SECONDS = 0.25
_FRAMES_IN_A_BLOCK = 64


def sound_blocks(content: bytes, name: str) -> Iterator[tuple[Array, int]]:
    """Decode a sound file's bytes, and yield blocks of mono samples, each with its sample rate.

    Raise InputError, calling the file `name`, if it is damaged or is no sound file.
    """
    av = import_extra("av", "audio", "Reading audio")
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none", "codec_whitelist": _audio_decoders()}
    try:
        for file in joined_files(content, name):
            require_true_length(file, name)
            with av.open(io.BytesIO(file), container_options=options) as container:
                for rate, frames in itertools.groupby(_frames(container, name), lambda frame: frame.sample_rate):
                    stored = map(_samples_of, frames)
                    while block := list(itertools.islice(stored, _FRAMES_IN_A_BLOCK)):
                        yield _wave_of(block), rate
    except av.FFmpegError as error:
        raise InputError(
            f"{name} cannot be read as WAV, FLAC, Ogg, MP3, M4A or WebM: it is damaged, or is another kind of file "
            f"({error.strerror})."
        ) from error


@functools.cache
def _audio_decoders() -> str:
    """Return the names of FFmpeg's audio decoders, joined by commas, so that only those are allowed to run."""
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


def _frames(container: InputContainer, name: str) -> Iterator[AudioFrame]:
    """Yield the decoded frames of the file's main sound track.

    Raise InputError if it has none, or if sound is lost before its end. A file that was merely cut off is accepted.
    """
    import av

    track = container.streams.best("audio")
    if not isinstance(track, av.AudioStream) or not track.codec_context:
        raise InputError(f"{name} has no sound track that can be decoded.")
    damaged = InputError(f"{name} is damaged before its end, so part of its sound is lost. Use a whole copy.")
    losses = _Losses(container, track.cctx.bit_rate or 0)
    for packet in container.demux(track):
        try:
            frames = track.decode(packet)
        except av.FFmpegError:
            frames = None
        if frames and packet.size and losses.come_before(packet):
            raise damaged
        losses.add(packet, frames)
        yield from frames or ()
    if losses.ended_early():
        raise damaged


class _Losses:
    """Watches an audio track's packets as they are decoded, to detect sound that FFmpeg skipped without an error."""

    def __init__(self, container: InputContainer, bit_rate: int) -> None:
        self._kind = container.format.name
        self._is_sound_only = len(container.streams) == 1
        self._file_size = container.size or 0
        self._byte_rate = bit_rate / 8
        self._undecoded_bytes = 0
        # Where the last packet ended, in the file and in time. The packets of an Ogg page all have the page's place.
        self._place = self._end_place = 0
        self._end_time: float | None = None

    def add(self, packet: Packet[Any], frames: list[AudioFrame] | None) -> None:
        """Note a packet with its frames, which are None if it could not be decoded."""
        if not packet.size:
            return
        if packet.pos is not None and packet.pos != self._place:
            self._place = self._end_place = packet.pos
        self._end_place += packet.size
        if frames is None:
            self._undecoded_bytes += packet.size
        elif frames:
            seconds = sum(frame.samples / frame.sample_rate for frame in frames)
            start = frames[0].time
            self._end_time = ((self._end_time or 0) if start is None else start) + seconds
            is_padded = self._kind in _BARE_STREAMS and packet.size > 2 * _GLITCH_BYTES
            self._undecoded_bytes = packet.size if is_padded else 0

    def come_before(self, packet: Packet[Any]) -> bool:
        """Say whether sound was lost between the last packet that was decoded and this one."""
        if self._kind in _BARE_STREAMS:
            # Bytes before the first frame are not part of the recording.
            lost = self._undecoded_bytes if self._end_time is not None else 0
            return lost > max(_GLITCH_BYTES, _GLITCH_SECONDS * self._byte_rate)
        if self._undecoded_bytes:
            return True
        if self._end_time is None or packet.pts is None or packet.time_base is None:
            return False
        has_skipped_time = packet.pts * float(packet.time_base) - self._end_time > _GLITCH_SECONDS
        has_skipped_bytes = self._is_sound_only and (packet.pos or 0) - self._end_place > _GLITCH_BYTES
        if self._kind == "flac":
            return has_skipped_time
        # FFmpeg counts an Ogg file's time on across a lost page.
        if self._kind == "ogg":
            return has_skipped_bytes
        # A call's recording may leave out its pauses, but then no bytes are passed over.
        return has_skipped_time and has_skipped_bytes

    def ended_early(self) -> bool:
        """Say whether the packets of a WebM or AAC file fall far short of its size. FFmpeg gives no error there."""
        unread = self._file_size - self._end_place
        is_far = unread > max(4 * _GLITCH_BYTES, self._file_size / 10)
        return self._kind in ("matroska,webm", "aac") and self._is_sound_only and is_far


def _samples_of(frame: AudioFrame) -> Array:
    """Return a frame's samples as they are stored, with a column for each channel."""
    stored: Array = frame.to_ndarray()
    return stored.T if frame.format.is_planar else stored.reshape(frame.samples, -1)


def _wave_of(frames: list[Array]) -> Array:
    """Join frames' samples and average their channels, on a scale of -1 to 1."""
    waves = []
    for (dtype, channels), alike in itertools.groupby(frames, lambda stored: (stored.dtype, stored.shape[1])):
        samples: Array = np.concatenate(list(alike), dtype=np.float32)
        if dtype == np.uint8:
            samples = (samples - 128) / 128
        elif dtype.kind == "i":
            samples /= -np.iinfo(dtype).min
        waves.append(samples[:, 0] if channels == 1 else samples.mean(1))
    return np.concatenate(waves)
