"""Finds what a model knows and the data lacks. A model that is fitted to the data could lose that unseen."""

from __future__ import annotations

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.errors import first_few
from ovdeploy.modalities.abilities import Tokenizing
from ovdeploy.signature import Array
from ovdeploy.transforms.base import Context, Recipe, Rewrite

# The data is too narrow if more than this share of the classes would be missing from any amount of it.
_MOST_MISSING_CLASSES = 0.05
# The same, for the share of a vocabulary that is in scripts which the data lacks.
_MOST_MISSING_TOKENS = 0.15
# So many of a vocabulary's tokens show its scripts.
_VOCABULARY_DRAWS = 4000
# The data has a script if it has so many tokens in it.
_TOKENS_OF_A_SCRIPT = 20
_TEXTS = 2000


def may_try(reductions: str, context: Context) -> bool:
    """Return whether a search may try these reductions, which are chosen on the data. If not, tell the user why."""
    gap = None if context.may_specialize else context.once(gap_in_the_data)
    if gap:
        journal.note(
            f"Skipping {reductions}: {gap}, so it cannot show what they would cost there. Add such samples, or pass "
            "--specialize if the model will never meet them"
        )
    return gap is None


def warn_of_gap(recipe: Recipe, context: Context) -> None:
    """Warn of each reduction in the recipe that `may_try` would refuse. The user's own --search asked for it."""
    for step in recipe:
        if not isinstance(step, Rewrite) or not step.specializes or context.may_specialize:
            continue
        if gap := context.once(gap_in_the_data):
            journal.warn(f"The verdict cannot show all that {step.plural} cost: {gap}.")


def gap_in_the_data(context: Context) -> str | None:
    """Say which of the model's classes, scripts or languages the scored samples lack; None if too few matter."""
    return _missing_classes(context) or _missing_scripts(context) or _missing_languages(context)


def classes_within_reach(counts: Array) -> float:
    """Return the most classes that endless data of this kind would show, given how often each has been seen.

    Many classes that were seen once mean that more are to come. This is Chao's estimate plus two standard errors.
    """
    once = np.count_nonzero(counts == 1)
    twice = np.count_nonzero(counts == 2)
    unseen = once * (once - 1) / (2 * (twice + 1))
    variance = unseen + once * (2 * once - 1) ** 2 / (4 * (twice + 1) ** 2) + unseen**2 * twice / (twice + 1) ** 2
    return float(np.count_nonzero(counts) + unseen + 2 * math.sqrt(variance))


def _missing_classes(context: Context) -> str | None:
    for check, parts in context.session.evaluator.float_parts():
        if not check.class_count:
            continue
        seen = np.unique(np.stack([parts.sample, parts.part])[:, parts.denominator > 0], axis=1)
        counts = np.bincount(seen[1], minlength=check.class_count)[: check.class_count]
        if classes_within_reach(counts) < (1 - _MOST_MISSING_CLASSES) * check.class_count:
            missing = np.flatnonzero(counts == 0).tolist()
            return f"the data has no sample of {first_few([check.part_name(one) for one in missing], 3)}"
    return None


def _missing_scripts(context: Context) -> str | None:
    source = context.session.source
    modality = source.manifest.modality
    if not isinstance(modality, Tokenizing):
        return None
    encoder = Encoder.of(source)
    samples = context.session.evaluator.scored_samples
    calls = [call for one in samples.subset(range(min(len(samples), _TEXTS))) for call in (one.inputs, *one.more[:3])]
    in_data = _scripts_of(piece for call in calls for piece in modality.pieces_in(call, encoder))
    in_vocabulary = _scripts_of(modality.some_pieces(_VOCABULARY_DRAWS, encoder))
    missing = Counter({name: count for name, count in in_vocabulary.items() if in_data[name] < _TOKENS_OF_A_SCRIPT})
    if missing.total() <= _MOST_MISSING_TOKENS * in_vocabulary.total():
        return None
    return f"the model reads several scripts, and the data has no {first_few([n for n, _ in missing.most_common()], 3)}"


def _missing_languages(context: Context) -> str | None:
    # No user's recordings cover the hundred languages of a multilingual Whisper, so they are not even looked at.
    rules = context.session.source.manifest.transcription
    if rules is None or len(rules.languages) == 1:
        return None
    return f"the model hears {len(rules.languages)} languages, and the data is not known to have them all"


def _scripts_of(pieces: Iterable[str]) -> Counter[str]:
    """Count the pieces of text by the script of their first letter, such as "Cyrillic"."""
    letters = (next(filter(str.isalpha, piece), None) for piece in pieces)
    return Counter(script_of(letter) for letter in letters if letter)


def script_of(letter: str) -> str:
    """Return the name of a letter's script, such as "Latin"."""
    return unicodedata.name(letter, "other").split()[0].title()
