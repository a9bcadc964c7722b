"""Computes the log-mel spectrogram that Whisper hears."""

from __future__ import annotations

import numpy as np

from ovdeploy.signature import Array
from ovdeploy.tasks.transcription_rules import TranscriptionRules

# Slaney's mel scale is linear up to this frequency, and logarithmic above it.
_KNEE_HZ = 1000.0
_KNEE_MELS = 15.0
_LOG_STEP = np.log(6.4) / 27
_HIGHEST_HZ = 8000.0
_LEAST_POWER = 1e-10
# Nothing is quieter than the loudest value by more than so many powers of ten.
_DYNAMIC_RANGE = 8.0
# So many frames are computed at once, which bounds the memory for a long recording.
_FRAMES_AT_ONCE = 3000


class Spectrogram:
    """A callable that turns a waveform into its log-mel spectrogram, of shape [bands, frames]."""

    def __init__(self, rules: TranscriptionRules) -> None:
        self._rules = rules
        self._taper = np.hanning(rules.fft_size + 1)[:-1].astype(np.float32)
        # Each band's first frequency bin and its few weights. A dense product would start BLAS's threads, which then
        # spin beside OpenVINO's.
        self._bands = [(int(np.argmax(row > 0)), row[row > 0]) for row in _mel_filters(rules)]

    def __call__(self, wave: Array) -> Array:
        """Return the spectrogram of a waveform. One that is shorter than a window is filled up with silence first."""
        rules = self._rules
        count = max(len(wave) // rules.hop, rules.window)
        audible = min((len(wave) + rules.fft_size) // rules.hop + 1, count)
        power = np.zeros((rules.mel_bins, count), np.float32)
        for first in range(0, audible, _FRAMES_AT_ONCE):
            last = min(first + _FRAMES_AT_ONCE, audible)
            spectrum = np.fft.rfft(self._frames(wave, first, last) * self._taper)
            by_bin = np.ascontiguousarray((np.square(spectrum.real) + np.square(spectrum.imag)).T)
            for band, (low, weights) in enumerate(self._bands):
                power[band, first:last] = np.einsum("b,bf->f", weights, by_bin[low : low + len(weights)])
        logs = np.log10(np.maximum(power, _LEAST_POWER, out=power), out=power)
        np.maximum(logs, logs.max() - _DYNAMIC_RANGE, out=logs)
        logs += 4
        logs /= 4
        return np.asarray(logs)

    def _frames(self, wave: Array, first: int, last: int) -> Array:
        """Return the samples around each of these frames. The sound is mirrored at its ends, once it fills a window."""
        rules = self._rules
        half = rules.fft_size // 2
        length = max(len(wave), rules.window * rules.hop)
        start = first * rules.hop - half
        stop = (last - 1) * rules.hop - half + rules.fft_size
        inside = wave[max(start, 0) : stop]
        filled = np.pad(inside, (0, min(stop, length) - max(start, 0) - len(inside)))
        mirrored = np.pad(filled, (max(-start, 0), max(stop - length, 0)), mode="reflect")
        return np.lib.stride_tricks.sliding_window_view(mirrored, rules.fft_size)[:: rules.hop]


def _mel_filters(rules: TranscriptionRules) -> Array:
    """Return a triangular filter of equal area for each band, as an array of shape [bands, frequency bins]."""
    mels = np.linspace(0, _KNEE_MELS + np.log(_HIGHEST_HZ / _KNEE_HZ) / _LOG_STEP, rules.mel_bins + 2)
    edges = np.where(
        mels < _KNEE_MELS, mels * _KNEE_HZ / _KNEE_MELS, _KNEE_HZ * np.exp(_LOG_STEP * (mels - _KNEE_MELS))
    )
    low, middle, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    bins = np.linspace(0, rules.sample_rate // 2, rules.fft_size // 2 + 1)
    triangles = np.minimum((bins - low) / (middle - low), (high - bins) / (high - middle)).clip(min=0)
    return np.asarray(triangles * 2 / (high - low), np.float32)
