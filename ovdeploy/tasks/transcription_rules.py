"""The settings by which a Whisper model hears a recording and chooses its tokens. A manifest stores them."""

from __future__ import annotations

from dataclasses import dataclass, field

# The outputs of a model that transcribes. A segment's tokens are those before its entry in `SEGMENT_ENDS`.
TOKENS = "tokens"
PROBABILITIES = "probabilities"
SEGMENT_ENDS = "segment_ends"
SEGMENT_TIMES = "segment_times"
HEARD_LANGUAGE = "heard_language"


@dataclass(frozen=True)
class TranscriptionRules:
    """How a model's spectrogram is made, and how its tokens are chosen.

    Attributes:
        sample_rate: The samples in a second of sound.
        mel_bins: The bands of the spectrogram.
        fft_size: The samples that one frame of the spectrogram is made from.
        hop: The samples from one frame to the next.
        window: The frames that the encoder was trained to hear at once.
        start: The token that begins every window's text.
        end: The token that ends it. Only the tokens before this one are text.
        no_timestamps: The token that asks for no times. The one before it means silence, and those after it are times.
        languages: The code of each language, such as "en".
        language_tokens: The token of each language. It is empty for a model that knows only one.
        task: The token that asks for a transcript or for a translation, if the model has such tokens.
        suppressed: The tokens that are never written.
        suppressed_at_start: The tokens that are never written first.
        most_tokens: The most tokens that are written for one window.
        positions: The most tokens that the decoder takes, with those that begin the text.
        latest_first_time: The latest time at which a window's first segment may start, in time tokens.
        silence_probability: A window is silent if the silence token is likelier than this, and its text is unsure.
        least_log_probability: A text is unsure if its tokens' mean log-probability is below this.
        short_window: The fewest frames that a short clip is filled up to, or 0 for the whole window.
        draft_tokens: How many of the vocabulary's first tokens the draft's output layer knows, or 0 if there is none.
        vocabulary: The text tokens in their order, joined by spaces. Each byte is one character, as GPT-2 spells them.
    """

    sample_rate: int
    mel_bins: int
    fft_size: int
    hop: int
    window: int
    start: int
    end: int
    no_timestamps: int
    languages: tuple[str, ...]
    language_tokens: tuple[int, ...]
    task: int | None
    suppressed: tuple[int, ...]
    suppressed_at_start: tuple[int, ...]
    most_tokens: int
    positions: int
    latest_first_time: int | None
    silence_probability: float
    least_log_probability: float
    short_window: int = 0
    draft_tokens: int = 0
    vocabulary: str = field(default="", repr=False)

    @property
    def first_time(self) -> int:
        """The token for the start of a window. Each later token is two frames later."""
        return self.no_timestamps + 1

    @property
    def frames_per_second(self) -> float:
        """The frames of the spectrogram in a second of sound."""
        return self.sample_rate / self.hop
