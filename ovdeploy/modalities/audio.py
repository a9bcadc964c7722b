"""Sound files and waveforms, as one channel at the model's sample rate."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.errors import InputError, gist, reject_lfs_pointer
from ovdeploy.imports import import_extra
from ovdeploy.modalities.base import Encoded, Encoder, Modality, is_open_file, is_raw, read_stream, window_starts
from ovdeploy.signature import Array, Tensors, TensorSpec, format_shape, to_array

# In seconds. Attention's memory grows with the square of what a model hears at once.
_WINDOW, _OVERLAP, LONGEST_WHOLE, _LONGEST = 30, 6, 120, 3600
# A shorter clip is filled with silence, as a model's convolutions need a few hundred samples.
_SHORTEST = 0.1
# Windows start on this grid, which the usual frames of 10, 20, 40 and 80 ms divide, so that their frames line up.
_GRID = 0.08
_MOST_CHANNELS, _BLOCK, _RATES = 64, 1 << 16, range(1000, 768_001)


@dataclass(frozen=True)
class AudioWindows:
    """The samples at which a clip's windows start, and their size."""

    starts: tuple[int, ...]
    size: int

    def first_frames(self, frames: int) -> list[int]:
        """Where each window starts, for a model that makes so many frames of one. It loses a few at the edges."""
        most, grid = self.size / frames, math.gcd(*self.starts)
        hop = next((hop for hop in range(int(most), int(0.9 * most), -1) if grid % hop == 0), most)
        return [round(start / hop) for start in self.starts]


@dataclass(frozen=True)
class AudioPreprocessing(Modality):
    sample_rate: int
    # To a mean of 0 and a variance of 1.
    normalize: bool = False
    kind: str = "audio"

    suffixes = frozenset({".wav", ".flac", ".ogg", ".opus", ".mp3"})
    columns = (*Modality.columns, "audio", "audiopath", "audiofilepath", "wav", "wavfilename")
    is_image_like = False
    is_sequence = True

    @classmethod
    def at(cls, rate: int, inputs: Sequence[TensorSpec], known: Modality | None) -> AudioPreprocessing:
        """For --sample-rate."""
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
        return f"one channel at {self.sample_rate:,} Hz" + ", normalized" * self.normalize

    @property
    def plural(self) -> str:
        return "audio files"

    @property
    def suits_version_1(self) -> bool:
        return False

    def encode(self, item: Any, encoder: Encoder, **options: Any) -> Encoded:
        in_windows, fixed = encoder.manifest.reads_in_windows, encoder.inputs[0].shape[-1]
        wave = self._waveform(item, _LONGEST if in_windows or fixed else LONGEST_WHOLE)
        if in_windows:
            size = min(len(wave), fixed or _WINDOW * self.sample_rate)
            step = max(min(round(_GRID * self.sample_rate), size // 8), 1)
            steps = window_starts(
                size // step + -(-(len(wave) - size) // step), size // step, size // step * _OVERLAP // _WINDOW
            )
            starts = [start * step for start in steps]
        else:
            size, starts = fixed or len(wave), [0]
            if len(wave) > size and "cut" not in encoder.warned:
                encoder.warned.add("cut")
                journal.warn_aloud(f"The model hears {size / self.sample_rate:g} s, so longer clips are cut to that.")
        first, *more = (self._call(wave[start : start + size], encoder, size if in_windows else 0) for start in starts)
        return Encoded(first, AudioWindows(tuple(starts), size), tuple(more))

    def item_in(self, value: Any) -> Any:
        return value if self.is_one_item(value) else None

    def is_one_item(self, value: Any) -> bool:
        return is_raw(value) or _has_rate(value) or _is_record(value) or getattr(value, "ndim", None) == 1

    def _call(self, wave: Array, encoder: Encoder, least: int) -> Tensors:
        if self.normalize:
            wave = (wave - wave.mean()) / np.sqrt(wave.var() + 1e-7)
        sound, *masks = encoder.inputs
        gap = (0, (sound.shape[-1] or max(len(wave), least, int(_SHORTEST * self.sample_rate))) - len(wave))
        rows = [(sound, wave), *((mask, np.ones(len(wave))) for mask in masks)]
        return {
            spec.name: np.pad(row, gap).astype(spec.dtype).reshape(*[1] * (len(spec.shape) - 1), -1)
            for spec, row in rows
        }

    def _waveform(self, item: Any, longest: float) -> Array:
        if _is_record(item):
            item = item["array"], item["sampling_rate"]
        name = os.fspath(item) if isinstance(item, str | os.PathLike) else "The audio"
        if is_raw(item):
            wave, rate = _decoded(item, name, longest)
        else:
            samples, rate = item if _has_rate(item) else (item, self.sample_rate)
            wave = _one_channel(to_array(samples))
            _check_length(name, len(wave), rate, longest)
        if not np.isfinite(wave).all():
            raise InputError(f"{name} holds NaN or infinity.")
        if rate != self.sample_rate:
            wave = import_extra("soxr", "audio", "Resampling").resample(wave, rate, self.sample_rate)
        if not len(wave):
            raise InputError(f"{name} holds no sound: it has no samples.")
        return wave


def _is_record(value: Any) -> bool:
    """As Hugging Face's datasets hold a clip."""
    return isinstance(value, Mapping) and {"array", "sampling_rate"} <= value.keys()


def _has_rate(value: Any) -> bool:
    """Whether it is `(samples, rate)`, as audio libraries give."""
    return isinstance(value, tuple) and len(value) == 2 and hasattr(value[0], "shape") and np.ndim(value[1]) == 0


def _decoded(item: Any, name: str, longest: float) -> tuple[Array, int]:
    soundfile = import_extra("soundfile", "audio", "Reading audio")
    try:
        if isinstance(item, str | os.PathLike):
            reject_lfs_pointer(item)
            item = Path(item).read_bytes()
        with soundfile.SoundFile(io.BytesIO(read_stream(item) if is_open_file(item) else item)) as file:
            _check_length(name, file.frames, file.samplerate, longest)
            blocks = [block.mean(1) for block in file.blocks(_BLOCK, dtype="float32", always_2d=True)]
            return np.concatenate([np.zeros(0, np.float32), *blocks]), file.samplerate
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from error
    except (soundfile.SoundFileError, TypeError) as error:
        problem = getattr(error, "error_string", None) or gist(error)
        raise InputError(f"{name} cannot be read as WAV, FLAC, Ogg or MP3: {problem.rstrip('.')}.") from error


def _check_length(name: str, samples: int, rate: float, longest: float) -> None:
    if rate not in _RATES:
        raise InputError(f"{name} has a sample rate of {rate} Hz; it must be from {_RATES[0]:,} to {_RATES[-1]:,}.")
    if samples > longest * rate:
        raise InputError(f"{name} lasts {samples / rate:,.0f} s, and the limit is {longest:,} s. Cut it into parts.")


def _one_channel(samples: Array) -> Array:
    """Channels may come first or last. Integers have the full range of their type."""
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
    wave = samples.mean(int(np.argmin(samples.shape))) if samples.ndim == 2 and samples.size else samples.ravel()
    return (wave / scale).astype(np.float32)
