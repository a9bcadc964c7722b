"""Encodes sound files and waveforms as one channel at the model's sample rate."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from ovdeploy.errors import InputError, reject_lfs_pointer
from ovdeploy.imports import import_extra
from ovdeploy.modalities.audio_files import sound_blocks
from ovdeploy.modalities.base import Encoded, ItemEncoder, Modality, is_open_file, is_raw, read_stream, window_starts
from ovdeploy.signature import Array, Tensors, TensorSpec, format_shape, to_array

# The seconds in a window. Attention's memory grows with the square of what a model hears at once.
_WINDOW = 30
# The seconds that neighbouring windows share.
_OVERLAP = 6
# The most seconds that a model may hear in one call.
LONGEST_WHOLE = 120
# The most seconds of a clip that is read.
_LONGEST = 3600
# A shorter clip is filled with silence, as a model's convolutions need a few hundred samples.
_SHORTEST = 0.1
# Windows start on this grid, which the usual frames of 10, 20, 40 and 80 ms divide, so that their frames line up.
_GRID = 0.08
# An array with more than this along both axes is no waveform.
_MOST_CHANNELS = 64
# An array is converted so many samples at a time.
_BLOCK = 1 << 18
# The sample rates that are accepted, in Hz.
_RATES = range(1000, 768_001)
# In seconds. MP3 and AAC lengthen a clip by about this much, to fill their last frames.
_CODEC_PADDING = 0.1

# Given the seconds read so far and their highest sample rate, it raises an InputError if they are too many.
LengthCheck = Callable[[float, int], None]


@dataclass(frozen=True)
class AudioWindows:
    """Records how a clip was cut into windows: the sample at which each starts, and their size."""

    starts: tuple[int, ...]
    size: int

    def first_frames(self, frames: int) -> list[int]:
        """Return the index, among the whole clip's output frames, at which each window starts.

        `frames` is the number of frames that the model gives for one window.
        """
        most = self.size / frames
        grid = math.gcd(*self.starts)
        hop = next((hop for hop in range(int(most), int(0.9 * most), -1) if grid % hop == 0), most)
        return [round(start / hop) for start in self.starts]


@dataclass(frozen=True)
class AudioPreprocessing(Modality):
    """The modality of a model that takes a waveform."""

    sample_rate: int
    # To a mean of 0 and a variance of 1.
    normalize: bool = False
    kind: str = "audio"

    suffixes = frozenset({".wav", ".flac", ".ogg", ".opus", ".mp3", ".m4a", ".aac", ".webm"})
    columns = (*Modality.columns, "audio", "audiopath", "audiofilepath", "wav", "wavfilename")
    is_image_like = False
    is_sequence = True
    refuses_non_finite = True

    @classmethod
    def at(cls, rate: int, inputs: Sequence[TensorSpec], known: Modality | None) -> AudioPreprocessing:
        """Return the audio preprocessing for a sample rate of `rate` Hz, keeping `normalize` from the `known` settings.

        Raise InputError if the rate is out of range, or if the model's `inputs` are not one waveform.
        """
        if rate not in _RATES:
            raise InputError(f"--sample-rate is {rate}; it must be from {_RATES[0]:,} to {_RATES[-1]:,} Hz.")
        sound = inputs[0]
        if len(inputs) > 1 or sound.shape[1:-1] not in ((), (1,)) or not sound.dtype.startswith("float"):
            raise InputError(
                "--sample-rate is for a model that takes a waveform, as [batch, samples] or [batch, 1, samples]; this "
                f"one takes {', '.join(map(str, inputs))}."
            )
        return cls(int(rate), getattr(known, "normalize", False))

    def __str__(self) -> str:
        steps = f"one channel at {self.sample_rate:,} Hz"
        return f"{steps}, normalized" if self.normalize else steps

    @property
    def plural(self) -> str:
        return "audio files"

    def encode(
        self, item: Any, encoder: ItemEncoder, *, check_length: LengthCheck | None = None, **options: Any
    ) -> Encoded:
        in_windows = encoder.model.reads_in_windows
        fixed = encoder.inputs[0].shape[-1]
        wave = self._waveform(item, _LONGEST if in_windows or fixed else LONGEST_WHOLE, check_length)
        if in_windows:
            size = min(len(wave), fixed or _WINDOW * self.sample_rate)
            step = max(min(round(_GRID * self.sample_rate), size // 8), 1)
            steps = window_starts(
                size // step + -(-(len(wave) - size) // step), size // step, size // step * _OVERLAP // _WINDOW
            )
            starts = [start * step for start in steps]
        else:
            size = fixed or len(wave)
            starts = [0]
            if len(wave) > size + min(_CODEC_PADDING * self.sample_rate, size / 10):
                raise InputError(
                    f"{_name_of(item)} lasts {len(wave) / self.sample_rate:,.2f} s, and the model hears only "
                    f"{size / self.sample_rate:g} s. Cut it into parts, or export the model for any length, with a ? "
                    "in --input-shape."
                )
        # Whole windows share one mask.
        mask_of = functools.cache(_mask)
        least = size if in_windows else 0
        first, *more = (self._call(wave[start : start + size], encoder, least, mask_of) for start in starts)
        return Encoded(first, AudioWindows(tuple(starts), size), tuple(more))

    def seconds_in(self, tensor: Array) -> float:
        return float(tensor.shape[-1] / self.sample_rate)

    def import_decoders(self) -> None:
        import_extra("av", "audio", "Reading audio")

    def made_up_sample(self, encoder: ItemEncoder) -> tuple[str, Tensors]:
        noise = np.random.default_rng(0).uniform(-0.5, 0.5, encoder.inputs[0].shape[-1] or self.sample_rate)
        return "a made-up clip", encoder(noise).inputs

    def item_in(self, value: Any) -> Any:
        return value if self.is_one_item(value) else None

    def is_one_item(self, value: Any) -> bool:
        return is_raw(value) or _has_rate(value) or _is_record(value) or getattr(value, "ndim", None) == 1

    def _call(
        self, wave: Array, encoder: ItemEncoder, least: int, mask_of: Callable[[int, int, str], Array]
    ) -> Tensors:
        """Return the model's input tensors for one window of sound, normalised if the settings say so.

        Silence pads it to the model's fixed length, or else to at least `least` samples. A window that needs
        no change is not copied.
        """
        if self.normalize:
            wave = (wave - wave.mean()) / np.sqrt(wave.var() + 1e-7)
        sound, *masks = encoder.inputs
        length = sound.shape[-1] or max(len(wave), least, int(_SHORTEST * self.sample_rate))
        padded = wave if length == len(wave) else np.pad(wave, (0, length - len(wave)))
        rows = [padded.astype(sound.dtype, copy=False), *(mask_of(len(wave), length, mask.dtype) for mask in masks)]
        specs_and_rows = zip(encoder.inputs, rows, strict=True)
        return {spec.name: row.reshape(*[1] * (len(spec.shape) - 1), -1) for spec, row in specs_and_rows}

    def _waveform(self, item: Any, longest: float, check_length: LengthCheck | None) -> Array:
        """Return a sound file or an array as one channel at the model's sample rate.

        Raise InputError if it is empty, is not finite or lasts over `longest` seconds. `check_length` is called with
        the seconds read so far and their highest rate, and may raise too.
        """
        name = _name_of(item)
        # It grows in place, so that a long recording is never held twice, nor at its file's rate.
        samples = bytearray()
        blocks = self._checked_blocks(item, name, longest, check_length)
        for rate, stretch in itertools.groupby(blocks, lambda pair: pair[1]):
            for block in self._resampled((block for block, _ in stretch), rate):
                samples += block.tobytes()
        if not samples:
            raise InputError(f"{name} holds no sound: it has no samples.")
        return np.frombuffer(samples, np.float32)

    def _checked_blocks(
        self, item: Any, name: str, longest: float, check_length: LengthCheck | None
    ) -> Iterator[tuple[Array, int]]:
        """Yield an item's blocks with their sample rates, and make the checks of `_waveform` on the way."""
        seconds = Fraction(0)
        highest_rate = 0
        for block, rate in self._blocks(item, name):
            if rate not in _RATES:
                raise InputError(
                    f"{name} has a sample rate of {rate} Hz; it must be from {_RATES[0]:,} to {_RATES[-1]:,}."
                )
            seconds += Fraction(len(block), int(rate))
            highest_rate = max(highest_rate, int(rate))
            if check_length:
                check_length(float(seconds), highest_rate)
            if seconds > longest:
                raise InputError(
                    f"{name} lasts at least {float(seconds):,.1f} s, and the limit is {longest:,} s. Cut it into parts."
                )
            if not np.isfinite(block).all():
                raise InputError(f"{name} holds NaN or infinity.")
            yield block, rate

    def _blocks(self, item: Any, name: str) -> Iterable[tuple[Array, int]]:
        """Return a file's or a waveform's sound as blocks of one channel, each with its sample rate."""
        if _is_record(item):
            item = item["array"], item["sampling_rate"]
        if is_raw(item):
            return sound_blocks(_content_of(item), name)
        samples, rate = item if _has_rate(item) else (item, self.sample_rate)
        return ((block, rate) for block in _one_channel(to_array(samples)))

    def _resampled(self, blocks: Iterable[Array], rate: int) -> Iterator[Array]:
        """Yield a stretch of sound, which comes in blocks at this rate, as blocks at the model's."""
        if rate == self.sample_rate:
            yield from blocks
            return
        stream = import_extra("soxr", "audio", "Resampling").ResampleStream(rate, self.sample_rate, 1, "float32")
        yield from map(stream.resample_chunk, blocks)
        yield stream.resample_chunk(np.zeros(0, np.float32), last=True)


def _mask(heard: int, length: int, dtype: str) -> Array:
    """Return the attention mask of a window of `length` samples, of which the first `heard` are no padding."""
    return (np.arange(length) < heard).astype(dtype)


def _is_record(value: Any) -> bool:
    """Tell whether a value is a dict with 'array' and 'sampling_rate', as Hugging Face's datasets hold a clip."""
    return isinstance(value, Mapping) and {"array", "sampling_rate"} <= value.keys()


def _has_rate(value: Any) -> bool:
    """Tell whether a value is a pair `(samples, rate)`, as audio libraries give."""
    return isinstance(value, tuple) and len(value) == 2 and hasattr(value[0], "shape") and np.ndim(value[1]) == 0


def _name_of(item: Any) -> str:
    return os.fspath(item) if isinstance(item, str | os.PathLike) else "The audio"


def _content_of(file: Any) -> bytes:
    """Return the bytes of a path or an open file. FFmpeg is never given a name, which it might take for an address."""
    if is_open_file(file):
        return read_stream(file)
    if isinstance(file, bytes | bytearray | memoryview):
        return bytes(file)
    if not isinstance(file, str | os.PathLike):
        raise InputError(f"This model takes a sound file, its bytes or a waveform, and not {type(file).__name__}.")
    try:
        reject_lfs_pointer(file)
        return Path(file).read_bytes()
    except OSError as error:
        raise InputError(f"{os.fspath(file)} cannot be read: {error.strerror}.") from error


def _one_channel(samples: Array) -> Iterator[Array]:
    """Yield a waveform in blocks of float32, with its channels averaged and with integers scaled to run from -1 to 1.

    Channels may come first or last. Raise InputError if the array cannot be a waveform.
    """
    if (
        samples.dtype.kind not in "if"
        or samples.ndim not in (1, 2)
        or min(np.atleast_2d(samples).shape) > _MOST_CHANNELS
    ):
        raise InputError(
            "This model takes a sound file, its bytes, a waveform or (waveform, sample rate), and not "
            f"{format_shape(samples.shape)} {samples.dtype}."
        )
    scale = -float(np.iinfo(samples.dtype).min) if samples.dtype.kind == "i" else 1.0
    if samples.ndim == 2 and samples.size:
        frames = samples.T if np.argmin(samples.shape) == 0 else samples
    else:
        frames = samples.reshape(samples.size, 1)
    for start in range(0, len(frames), _BLOCK):
        block = frames[start : start + _BLOCK]
        yield ((block[:, 0] if block.shape[1] == 1 else block.mean(1)) / scale).astype(np.float32)
