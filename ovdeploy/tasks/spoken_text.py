"""Normalises a transcript before its errors are counted, so that case, punctuation and the spelling of numbers do not
count.
"""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator

from ovdeploy.modalities.text import UNSPACED

_UNITS = "zero one two three four five six seven eight nine".split()  # noqa: SIM905
_TEENS = "ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen".split()  # noqa: SIM905
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()  # noqa: SIM905
_NUMBERS = {word: value for value, word in enumerate([*_UNITS, *_TEENS])}
_NUMBERS |= {word: 10 * tens for tens, word in enumerate(_TENS, 2)}
_NUMBERS |= {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_IRREGULAR_ORDINALS = {
    "one": "first",
    "two": "second",
    "three": "third",
    "five": "fifth",
    "eight": "eighth",
    "nine": "ninth",
    "twelve": "twelfth",
}
# The cardinal of each ordinal.
_ORDINALS = {_IRREGULAR_ORDINALS.get(word) or re.sub("y$", "ie", word) + "th": word for word in _NUMBERS}
_ORDINAL_ENDING = re.compile(r"(?<=\d)(st|nd|rd|th)\b")
_CURRENCIES = {"$": "dollars", "€": "euros", "£": "pounds"}
_AMOUNT = re.compile(r"([$€£])\s?(\d+(?:\.\d+)?(?: (?:thousand|million|billion|trillion)\b)?)")
# Remarks such as [music] and (laughs) are not speech.
_REMARK = re.compile(r"\[[^\[\]]*\]|\([^()]*\)|<[^<>]*>")


def normalised(text: str) -> str:
    """Return a transcript in lower case, without punctuation and remarks, and with English numbers in digits."""
    text = _REMARK.sub(" ", unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'"))
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    text = _AMOUNT.sub(lambda found: f"{found[2]} {_CURRENCIES[found[1]]}", text).replace("%", " percent ")
    text = _ORDINAL_ENDING.sub(" th", re.sub(r"(?<=\d)\.(?=\d)", " point ", text))
    text = "".join(c if c == "'" or unicodedata.category(c)[0] in "LMN" else " " for c in text)
    words = [word.strip("'") for word in UNSPACED.sub(r" \g<0> ", text).split() if word.strip("'")]
    spelled = [part for word in words for part in ((_ORDINALS[word], "th") if word in _ORDINALS else (word,))]
    return re.sub(r"(?<=\d) th\b", "th", " ".join(_with_digits(_as_numerals(spelled))))


def _as_numerals(words: list[str]) -> Iterator[str]:
    """Yield the words without the "a" and "and" of "a hundred and five", and with the "oh" of a number as "zero"."""
    for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False):
        is_inside_number = before in _NUMBERS and after in _NUMBERS
        if word == "oh" and is_inside_number:
            yield "zero"
        elif not (word == "a" and _is_scale(after)) and not (word == "and" and is_inside_number and _is_scale(before)):
            yield word


def _is_scale(word: str) -> bool:
    return _NUMBERS.get(word, 0) >= 100


def _with_digits(words: Iterable[str]) -> Iterator[str]:
    """Yield the words with each run of numbers as one string of digits.

    So "nineteen ninety", "19 90" and "1990" are equal, and so are "two five eight", "2, 5, 8" and "258".
    """
    for is_number, run in itertools.groupby(words, lambda word: word in _NUMBERS or word.isdecimal()):
        if is_number:
            yield "".join(_numbers_in(list(run)))
        else:
            yield from run


def _numbers_in(words: list[str]) -> Iterator[str]:
    """Yield the digits of each number in a run of number words and digits."""
    # The number so far, as terms that each fit into the zeros of the one before: 2000, 300, 20, 5.
    terms: list[int] = []
    for word, after in zip(words, [*words[1:], ""], strict=False):
        value = _NUMBERS.get(word, int(word) if word.isdecimal() and len(word) <= 3 and _is_scale(after) else None)
        if value is not None and _is_scale(word):
            smaller = sum(term for term in terms if term < value)
            terms = [*(term for term in terms if term >= value), max(smaller, 1) * value]
            continue
        if terms and not (value and _fits_after(terms[-1], value)):
            yield str(sum(terms))
            terms = []
        if value is None:
            yield word
        else:
            terms.append(value)
    if terms:
        yield str(sum(terms))


def _fits_after(term: int, value: int) -> bool:
    """Return whether `value` goes on the number that ends in `term`, as five does after twenty but not after ten."""
    return term >= 20 and term % 10 ** len(str(value)) == 0
