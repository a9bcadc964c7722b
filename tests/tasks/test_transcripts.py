"""Transcripts are normalised before their errors are counted, and written as subtitles."""

import random

import numpy as np
import pytest

from graphs import FIXTURES
from ovdeploy import Bundle
from ovdeploy.tasks import Task
from ovdeploy.tasks.prediction import Segment
from ovdeploy.tasks.spoken_text import normalised
from ovdeploy.tasks.subtitles import as_srt, as_vtt

SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen"
)
SMALL = [*SMALL.split(), "eighteen", "nineteen"]
TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
SCALES = {10**9: "billion", 10**6: "million", 1000: "thousand", 100: "hundred"}


def in_words(number):
    if number < 20:
        return SMALL[number]
    if number < 100:
        return TENS[number // 10 - 2] + (f"-{SMALL[number % 10]}" if number % 10 else "")
    scale = next(scale for scale in SCALES if scale <= number)
    rest = number % scale
    joint = " and " if rest < 100 else ", "
    return f"{in_words(number // scale)} {SCALES[scale]}" + (joint + in_words(rest) if rest else "")


def test_any_number_is_the_same_in_words_and_in_digits():
    draws = random.Random(0)
    for _ in range(500):
        number = draws.randrange(10 ** draws.randint(1, 8)) * 10 ** draws.randint(0, 3)
        assert (
            normalised(f"Just {in_words(number)} cats") == normalised(f"just {number:,} cats") == f"just {number} cats"
        )


@pytest.mark.parametrize(
    ("spellings", "wanted"),
    [
        (["IT'S GOOD FOR ME", "It\u2019s good, for me!", "[Music] 'it's' good (laughs) for me"], "it's good for me"),
        (["TWO FIVE EIGHT", "2, 5, 8", "2-5-8", "258"], "258"),
        (["in nineteen oh five", "In 1905."], "in 1905"),
        (["a hundred and five percent", "105%"], "105 percent"),
        (["three million dollars", "$3 million"], "3000000 dollars"),
        (["the twenty-first day", "the 21st day"], "the 21th day"),
        (["two point five", "2.5"], "2 point 5"),
        (["one and two"], "1 and 2"),
        (["你好。世界"], "你 好 世 界"),
        (["नमस्ते, दुनिया"], "नमस्ते दुनिया"),
    ],
)
def test_spellings_of_the_same_words_are_equal(spellings, wanted):
    assert {normalised(text) for text in spellings} == {wanted}


def test_no_text_fails_or_keeps_its_punctuation():
    draws = random.Random(0)
    pieces = [*SMALL[:3], *SCALES.values(), "a", "and", "oh", "first", "th", "٣", "²", "9" * 30, *"0$%.,'([)] "]
    for _ in range(500):
        text = normalised(draws.choice(["", " "]).join(draws.choices(pieces, k=draws.randrange(9))))
        assert text == " ".join(text.split()) and not set(text) & set("$%.,([)]")


def test_subtitles_keep_a_text_inside_its_cue():
    segments = [Segment(0, 1.5, "a <b> --> c\n\nd & e", 1), Segment(3599.9996, 3661.02, "f", 1)]
    assert as_srt(segments) == (
        "1\n00:00:00,000 --> 00:00:01,500\na <b> -> c d & e\n\n2\n01:00:00,000 --> 01:01:01,020\nf\n\n"
    )
    assert as_vtt(segments[:1]) == "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\na &lt;b&gt; --&gt; c d &amp; e\n\n"


def outputs_of(text, probabilities=None):
    """The stored model has a token for each byte, of which the first is the exclamation mark."""
    tokens = np.array([ord(character) - ord("!") for character in text])
    return {"tokens": tokens, "probabilities": np.array(probabilities), "segment_ends": np.array([len(tokens)])}


@pytest.fixture(scope="module")
def task():
    return Task.of(Bundle(FIXTURES / "bundle-v3-whisper.ov").manifest)


def test_a_loop_is_written_once(task):
    assert task.transcript(outputs_of("so" + "ha!" * 60 + "h"), None) == "soha!"
    assert task.transcript(outputs_of("so" + "ha!" * 20), None) == "so" + "ha!" * 20


@pytest.mark.parametrize(
    ("written", "wanted"),
    [
        ("so" + "ha!" * 60 + "then", "soha!then"),
        ("so" + "ha!" * 60 + "ho!", "soha!ho!"),
        (("ha!" * 20 + "ho!") * 2, "ha!ho!ha!ho!"),
        ("ha!" * 60 + "no" * 60, "ha!no"),
        ("nonon" * 10 + "ab" * 60, "nononab"),
        ("nonono," + "ab" * 60, "nonono,ab"),
    ],
    ids=["ends", "slips at the end", "slips often", "two loops", "a short loop first", "a short repeat stays"],
)
def test_so_is_a_loop_that_is_not_perfect(task, written, wanted):
    assert task.transcript(outputs_of(written), None) == wanted


def test_the_distance_weighs_a_changed_token_by_how_sure_it_was(task):
    before = [outputs_of("abc", [1, 0.2, 1])]
    assert task.distance(before, before) == pytest.approx(0)
    assert task.distance(before, [outputs_of("axc", [0.7, 0.1, 1])]) == pytest.approx((0.09 + 0.04 + 0.01) / 3)
