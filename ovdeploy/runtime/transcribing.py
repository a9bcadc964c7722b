"""The flow of a Whisper model: it hears a recording a window at a time, and writes its text token by token."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.errors import InputError
from ovdeploy.modalities.recording import DETECT, LANGUAGE, TIMESTAMPS, WAVEFORM
from ovdeploy.runtime.greedy_decoding import GivesUp, WindowText, write_window
from ovdeploy.runtime.spectrogram import Spectrogram
from ovdeploy.runtime.token_decoders import Decoder, DraftingDecoder
from ovdeploy.signature import Array, Tensors
from ovdeploy.tasks.transcription_rules import (
    HEARD_LANGUAGE,
    PROBABILITIES,
    SEGMENT_ENDS,
    SEGMENT_TIMES,
    TOKENS,
    TranscriptionRules,
)

if TYPE_CHECKING:
    from ovdeploy.runtime.flows import RunnableGraph

# The graphs. The last two are the output layer and its draft, where those are not part of the decoder.
ENCODER = "encoder"
DECODER = "decoder"
OUTPUT = "output"
DRAFT = "draft"
# The encoder's input, and its output, which the decoder reads.
FEATURES = "features"
ENCODED = "encoded"

# From one time token to the next.
_FRAMES_PER_TIME = 2
# No louder than the last bit of 16-bit sound. Whisper would write "you" or "Thank you." for it.
_DIGITAL_SILENCE = 1.5 / 32768
# A short window is at least so many times as long as its clip. The model repeats itself if it hears no silence follow.
_ROOM = 1.5
# Short windows grow in so many steps to the whole, so that few lengths recur.
_WINDOW_STEPS = 15
# A short window's text is doubted if so many tokens in a row come twice...
_REPEATED_TOKENS = 3
# ...or if the language that was detected is not so many times as likely as the next.
_LEAST_LANGUAGE_ODDS = 1.5
# Calibration hears so many clips alone, and then the clips joined into a recording of at most so many windows.
_CALIBRATION_CLIPS = 16
_CALIBRATION_WINDOWS = 8


@dataclass(frozen=True)
class _Segment:
    """Some tokens, and the frames of the recording between which they are spoken."""

    tokens: list[int]
    probabilities: list[float]
    start: int
    end: int


class Transcribing:
    """The flow that transcribes a recording of any length, as transformers' `generate` does without sampling.

    A clip that fits one window is one segment, unless its `timestamps` input is set. A longer recording is cut into
    segments by the model, and each window begins where the last whole segment ended.

    Args:
        manifest: The model's manifest.
        doubts_short_windows: If False, a short window's text is always kept, so that every call is the usual case.
    """

    def __init__(self, manifest: Manifest, *, doubts_short_windows: bool = True) -> None:
        rules = manifest.transcription
        wanted = {ENCODER, DECODER, OUTPUT, DRAFT} if rules and rules.draft_tokens else {ENCODER, DECODER}
        if rules is None or set(manifest.signatures) != wanted:
            raise InputError("A model that transcribes needs an encoder, a decoder and their rules. Export it again.")
        self._rules = rules
        self._spectrogram = Spectrogram(self._rules)
        self._doubts_short_windows = doubts_short_windows

    def run(self, graphs: Mapping[str, RunnableGraph], inputs: Tensors) -> Tensors:
        rules = self._rules
        wave = inputs[WAVEFORM][0]
        language = int(inputs[LANGUAGE][0])
        if not DETECT <= language < len(rules.languages):
            raise InputError(f"'{LANGUAGE}' is {language}; give {DETECT} to detect it, or a language's index.")
        if not np.isfinite(wave).all():
            raise InputError(f"'{WAVEFORM}' holds NaN or infinity.")
        features = self._spectrogram(wave)
        frames = max(len(wave) // rules.hop, 1)
        with_times = bool(inputs[TIMESTAMPS][0]) or frames > rules.window
        segments: list[_Segment] = []
        start = 0
        while start < frames:
            length = min(frames - start, rules.window)
            sound = wave[start * rules.hop : (start + rules.window) * rules.hop]
            text = None
            if np.abs(sound).max() > _DIGITAL_SILENCE:
                text = None if with_times else self._from_short_window(graphs, features, frames, language)
                text = text or self._hear(graphs, _window(features, start, rules.window), language, with_times)
            if text is None or _is_silent(text, rules):
                start += length
                continue
            language = text.language
            found, start = _segments_in(text, rules, start, length)
            segments += found
        return _outputs(segments, language, frames, rules)

    def map(self, graphs: Mapping[str, RunnableGraph], stream: Iterable[Tensors]) -> Iterator[Tensors]:
        return (self.run(graphs, inputs) for inputs in stream)

    def calibration_inputs(self, feeds: Iterable[Tensors]) -> list[Tensors]:
        """Return the calls to calibrate on: some of the recordings' starts alone, and all of them joined into one.

        Clips alone would show the encoder mostly silence, and the decoder neither times nor a long text.
        """
        window = self._rules.window * self._rules.hop
        clips = [feed | {WAVEFORM: feed[WAVEFORM][:, :window]} for feed in feeds]
        if not clips:
            return []
        joined = np.concatenate([clip[WAVEFORM] for clip in reversed(clips)], 1)[:, : _CALIBRATION_WINDOWS * window]
        with_times = clips[0] | {WAVEFORM: joined, TIMESTAMPS: np.ones(1, np.int32)}
        return [*clips[:_CALIBRATION_CLIPS], with_times]

    def _from_short_window(
        self, graphs: Mapping[str, RunnableGraph], features: Array, frames: int, language: int
    ) -> WindowText | None:
        """Return the text of a clip that is heard without most of its padding, or None if it needs the whole window."""
        rules = self._rules
        step = math.ceil(rules.window / _WINDOW_STEPS / _FRAMES_PER_TIME) * _FRAMES_PER_TIME
        window = max(rules.short_window, math.ceil(_ROOM * frames / step) * step)
        if not rules.short_window or window > rules.window - 2 * step:
            return None
        text = self._hear(graphs, _window(features, 0, window), language, False, _repeats_itself)
        is_sure = (
            text.has_ended
            and text.log_probability >= rules.least_log_probability
            and text.language_odds >= _LEAST_LANGUAGE_ODDS
            # Times were not asked for, and would begin another window.
            and all(token < rules.end for token in text.tokens)
        )
        return text if is_sure or not self._doubts_short_windows else None

    def _hear(
        self,
        graphs: Mapping[str, RunnableGraph],
        window: Array,
        language: int,
        with_times: bool,
        gives_up: GivesUp | None = None,
    ) -> WindowText:
        """Run the encoder on one window of the spectrogram, and return what the decoder writes for it."""
        rules = self._rules
        with graphs[DECODER].sequence(graphs[ENCODER]({FEATURES: window})) as steps:
            decoder = (
                DraftingDecoder(steps, graphs[OUTPUT], graphs[DRAFT], rules) if rules.draft_tokens else Decoder(steps)
            )
            return write_window(decoder, rules, language, with_times=with_times, gives_up=gives_up)


def _window(features: Array, start: int, length: int) -> Array:
    """Return so many frames of a spectrogram as a batch of one. Zeros fill up the last window, as in transformers."""
    part = features[:, start : start + length]
    return np.pad(part, ((0, 0), (0, length - part.shape[1])))[None]


def _repeats_itself(tokens: Sequence[int]) -> bool:
    """Return whether the last few tokens have come before, in the same order."""
    last = tokens[-_REPEATED_TOKENS:]
    return any(tokens[at : at + _REPEATED_TOKENS] == last for at in range(len(tokens) - _REPEATED_TOKENS))


def _is_silent(text: WindowText, rules: TranscriptionRules) -> bool:
    return text.silence > rules.silence_probability and text.log_probability < rules.least_log_probability


def _segments_in(text: WindowText, rules: TranscriptionRules, start: int, length: int) -> tuple[list[_Segment], int]:
    """Return the whole segments of a window that has `length` frames from `start` on, and where the next one starts.

    Two times in a row end one segment and begin the next. The text after the last such pair was cut off by the window's
    end, and is heard again, unless a time closes it.
    """
    tokens = text.tokens
    is_time = [token >= rules.first_time for token in tokens]

    def frame_of(token: int) -> int:
        return start + max(token - rules.first_time, 0) * _FRAMES_PER_TIME

    def segment(first: int, stop: int, begins: int, ends: int) -> _Segment:
        return _Segment(tokens[first:stop], text.probabilities[first:stop], begins, ends)

    cuts = [at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at]]
    if not cuts:
        latest = frame_of(max(tokens, default=0))
        return [segment(0, len(tokens), start, latest if latest > start else start + length)], start + length
    is_closed = is_time[-2:] == [False, True]
    bounds = itertools.pairwise([0, *cuts, len(tokens)] if is_closed else [0, *cuts])
    segments = [segment(first, stop, frame_of(tokens[first]), frame_of(tokens[stop - 1])) for first, stop in bounds]
    if is_closed:
        return segments, start + length
    last = segments.pop()
    # The time that begins the unfinished segment is kept too, as transformers keeps it.
    segments.append(segment(cuts[-1] - len(last.tokens), cuts[-1] + 1, last.start, last.end))
    return segments, last.end if last.end > start else start + length


def _outputs(segments: Sequence[_Segment], language: int, frames: int, rules: TranscriptionRules) -> Tensors:
    """Return the model's outputs for the segments of a recording of so many frames."""
    times = np.array([(one.start, max(one.start, one.end)) for one in segments], np.float32).reshape(-1, 2)
    return {
        TOKENS: np.array([token for one in segments for token in one.tokens], np.int32),
        PROBABILITIES: np.array([share for one in segments for share in one.probabilities], np.float32),
        SEGMENT_ENDS: np.cumsum([len(one.tokens) for one in segments], dtype=np.int32),
        SEGMENT_TIMES: times.clip(max=frames) / np.float32(rules.frames_per_second),
        HEARD_LANGUAGE: np.array([language], np.int32),
    }
