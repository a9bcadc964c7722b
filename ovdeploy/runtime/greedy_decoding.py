"""Writes the tokens for one window of sound, by always taking the likeliest one that Whisper's rules allow."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ovdeploy.modalities.recording import DETECT
from ovdeploy.runtime.token_decoders import Decoder
from ovdeploy.signature import Array
from ovdeploy.tasks.transcription_rules import TranscriptionRules

# Given the tokens so far, it says whether to give the text up.
GivesUp = Callable[[Sequence[int]], bool]


@dataclass(frozen=True)
class WindowText:
    """What the decoder wrote for one window.

    Attributes:
        tokens: The tokens, without those that begin and end the text.
        probabilities: The probability of each.
        has_ended: Whether the model ended the text itself.
        log_probability: The mean log-probability of the tokens, with the one that ends the text.
        silence: The probability that nobody speaks.
        language: The index of the language that it was written in.
        language_odds: How many times as likely that language was as the next, or infinity if the model was told.
    """

    tokens: list[int]
    probabilities: list[float]
    has_ended: bool
    log_probability: float
    silence: float
    language: int
    language_odds: float


def write_window(
    decoder: Decoder, rules: TranscriptionRules, language: int, *, with_times: bool, gives_up: GivesUp | None = None
) -> WindowText:
    """Run the decoder on one window until it ends its text, runs out of room, or `gives_up` says so.

    `language` is an index into the rules' languages, or `DETECT`. `with_times` asks for a time around each segment.
    """
    decoder.read(rules.start)
    (scores,) = decoder.scores()
    silence = _probability(scores, rules.no_timestamps - 1)
    language, language_odds = _language(scores, rules, language)
    prompt = [rules.language_tokens[language]] if rules.language_tokens else []
    prompt += [] if rules.task is None else [rules.task]
    prompt += [] if with_times else [rules.no_timestamps]
    for token in prompt:
        decoder.read(token)

    room = min(rules.most_tokens, rules.positions - len(prompt) - 1)
    tokens: list[int] = []
    probabilities: list[float] = []
    for token, probability in _likeliest_tokens(decoder, rules, room, with_times=with_times):
        probabilities.append(probability)
        if token == rules.end:
            break
        tokens.append(token)
        if len(tokens) >= room or (gives_up and gives_up(tokens)):
            break
    return WindowText(
        tokens,
        probabilities[: len(tokens)],
        has_ended=token == rules.end,
        log_probability=float(np.log(probabilities).mean()),
        silence=silence,
        language=language,
        language_odds=language_odds,
    )


def _likeliest_tokens(
    decoder: Decoder, rules: TranscriptionRules, room: int, *, with_times: bool
) -> Iterator[tuple[int, float]]:
    """Yield one token after another with its probability. The caller stops at the end, or after `room` tokens.

    A decoder with a draft reads a few guessed tokens ahead. Each counts only if the whole output layer chooses it too.
    """
    suppressed = np.array(rules.suppressed, np.intp)

    def choose(scores: Array, before: list[int]) -> int:
        scores[suppressed] = -np.inf
        if not before:
            scores[list(rules.suppressed_at_start)] = -np.inf
        if with_times:
            _keep_times_in_order(scores, before, rules)
        return int(scores.argmax())

    tokens: list[int] = []
    while True:
        guesses: list[int] = []
        while len(guesses) < min(decoder.most_guesses, room - len(tokens) - 1):
            guess = choose(decoder.draft(), tokens + guesses)
            if guess == rules.end:
                break
            guesses.append(guess)
            decoder.read(guess)
        for at, scores in enumerate(decoder.scores(len(guesses) + 1)):
            token = choose(scores, tokens)
            yield token, _probability(scores, token)
            tokens.append(token)
            if at < len(guesses) and token != guesses[at]:
                decoder.take_back(len(guesses) - at)
                break
        decoder.read(tokens[-1])


def _language(scores: Array, rules: TranscriptionRules, asked: int) -> tuple[int, float]:
    """Return the index of the language to write in and its odds, given the scores that follow the start."""
    if asked != DETECT or len(rules.language_tokens) < 2:
        return max(asked, 0), math.inf
    own = scores[list(rules.language_tokens)]
    second, best = np.sort(own)[-2:].tolist()
    return int(own.argmax()), math.exp(min(best - second, 100))


def _keep_times_in_order(scores: Array, tokens: Sequence[int], rules: TranscriptionRules) -> None:
    """Rule out, in `scores`, each token after which the text would not be segments between rising times."""
    first_time = rules.first_time
    scores[rules.no_timestamps] = -np.inf
    if not tokens:
        scores[:first_time] = -np.inf
        if rules.latest_first_time is not None:
            scores[first_time + rules.latest_first_time + 1 :] = -np.inf
        return
    latest = max(tokens)
    if tokens[-1] < first_time:
        scores[first_time : latest + 1] = -np.inf
    elif len(tokens) == 1 or tokens[-2] >= first_time:
        # A segment has begun, and needs a text.
        scores[first_time:] = -np.inf
    else:
        # A segment has ended, and the next may begin at the same time.
        scores[: rules.end] = -np.inf
        scores[first_time:latest] = -np.inf
    # The probability that the segment ends here is spread over many times, so they count together.
    if np.exp(scores[first_time:] - scores.max()).sum() > math.exp(scores[:first_time].max() - scores.max()):
        scores[:first_time] = -np.inf


def _probability(scores: Array, index: int) -> float:
    """Return one entry of the softmax of `scores`."""
    best = scores.max()
    return float(np.exp(scores[index] - best) / np.exp(scores - best).sum())
