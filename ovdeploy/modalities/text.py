"""Encodes texts and pairs of texts with the bundle's tokenizer.json."""

from __future__ import annotations

import dataclasses
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ovdeploy import journal
from ovdeploy.errors import InputError, choose
from ovdeploy.imports import import_extra
from ovdeploy.modalities.base import Encoded, ItemEncoder, Modality, pad_and_stack, window_starts
from ovdeploy.results import added_field
from ovdeploy.signature import Array, Tensors

TOKENIZER_FILE = "tokenizer.json"
TOKEN_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
# The tokens that neighbouring windows share at least.
_OVERLAP = 128
# The characters that take a tokenizer a few milliseconds.
_LONG_TEXT = 8000
_FIRST_ACCENT = "\u0300"
# Scripts without spaces, in which a token is the only unit that there is: Thai, Lao, Tibetan, Myanmar, Khmer, kana
# and Han.
UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]"
)

# A chat template: fixed texts, and numbers that stand for an item's first or second text.
Template = Sequence[str | int]


@dataclass(frozen=True)
class TextPreprocessing(Modality):
    """The modality of a model that takes a text or a pair of texts, of at most `max_length` tokens."""

    max_length: int
    pad_id: int = 0
    pad_side: str = "right"
    kind: str = "text"
    # What may go before a text, by name, such as "query: ".
    prompts: Mapping[str, str] | None = added_field(None)
    default_prompt: str | None = added_field(None)
    # Where a text past the limit is cut.
    cut_side: str = added_field("right")
    # The model's chat template with each prompt in it, by the prompt's name. That for no prompt is under "".
    templates: Mapping[str, Template] | None = added_field(None)
    # Whether the template takes the white space off the ends of each text.
    strips_texts: bool = added_field(False)

    columns = ("text", "sentence", "review", "content", "comment", "tweet", "message", "body")
    column_pairs = (
        ("sentence1", "sentence2"),
        ("premise", "hypothesis"),
        ("question1", "question2"),
        ("question", "sentence"),
        ("question", "context"),
        ("query", "passage"),
        ("query", "document"),
        ("text1", "text2"),
        ("texta", "textb"),
        ("sentencea", "sentenceb"),
    )
    files = (TOKENIZER_FILE,)
    # About nine in ten of the tokens and their pairs are the same.
    copy_distance = 0.3
    is_sequence = True
    is_listed_in_tables = True

    def __str__(self) -> str:
        chat = "the chat template in 'templates', then " if self.templates else ""
        return f"{chat}the bundle's tokenizer, at most {self.max_length} tokens"

    def encode(
        self,
        item: Any,
        encoder: ItemEncoder,
        *,
        prompt: str | None = None,
        cut_side: str | None = None,
        max_tokens: int | None = None,
        **options: Any,
    ) -> Encoded:
        """Tokenize a text or a pair of texts into the model's tensors, with the prompt named `prompt` in front.

        Tokens past the model's limit are cut. For a task that reads in windows, they go into further windows instead.
        `cut_side` replaces the model's own, and `max_tokens` is a limit for the last text by itself.
        """
        texts = _texts_in(item)
        cut_side = cut_side or self.cut_side
        if max_tokens:
            last, cut = _shortened(texts[-1], max_tokens, cut_side, encoder)
            encoded = self.encode((texts[0], last) if texts[1:] else last, encoder, prompt=prompt, cut_side=cut_side)
            return dataclasses.replace(encoded, truncated=encoded.truncated + cut)
        if len(texts) == 1 and encoder.model.takes_pairs:
            raise InputError("This model takes a pair of texts: (question, context), or (query, passage).")
        if prefix := self.prompt_named(prompt):
            texts = (prefix + texts[0], *texts[1:])
        template = self._template_for(prompt, len(texts))
        if template:
            texts = (filled_in(template, texts, strips=self.strips_texts),)
        tokens = _tokenized(texts, encoder)
        limit = encoder.inputs[0].shape[1] or self.max_length
        if unknown := [spec.name for spec in encoder.inputs if spec.name not in TOKEN_FIELDS]:
            raise InputError(f"The tokenizer does not make the model's input '{unknown[0]}'. Pass tensors instead.")
        fields = {
            spec.name: np.array([getattr(tokens, TOKEN_FIELDS[spec.name])], spec.dtype) for spec in encoder.inputs
        }
        in_windows = encoder.model.reads_in_windows
        if not len(tokens):
            raise InputError("The text is empty, and this model's tokenizer adds no token of its own to run on.")
        if len(tokens) <= limit:
            window = self._only_window(tokens, texts, encoder) if in_windows else None
            return Encoded(self._filled(fields, encoder), window)
        if template and cut_side == "right":
            # The end of the template stays, since such models answer at their last token.
            ending = _ending_of(template, encoder)[-limit:]
            fields = {name: row[:, :limit] for name, row in fields.items()}
            fields["input_ids"][0, limit - len(ending) :] = ending
            return Encoded(fields, truncated=len(tokens) - limit)
        owners = np.array([-1 if owner is None else owner for owner in tokens.sequence_ids])
        special, *places = (np.flatnonzero(owners == owner) for owner in range(-1, len(texts)))
        room = limit - len(special)
        if room < 2 * len(texts):
            raise InputError(f"The model takes {limit} tokens, which leaves no room for this item. Export it longer.")

        def call(kept: Sequence[Array]) -> Tensors:
            columns = np.sort(np.concatenate([special, *kept]))
            return self._filled({name: row[:, columns] for name, row in fields.items()}, encoder)

        counts = _longest_first([len(own) for own in places], room)
        if not in_windows:
            step = -1 if cut_side == "left" else 1
            kept = [own[::step][:count] for own, count in zip(places, counts, strict=True)]
            return Encoded(call(kept), truncated=len(tokens) - limit)
        # A question stands in every window, and leaves the context at least half of the room.
        leading = [own[: counts[0]] for own in places[:-1]]
        body = places[-1]
        size = counts[-1]
        starts = window_starts(len(body), size, min(_OVERLAP, size // 2))
        first, *more = (call([*leading, body[start : start + size]]) for start in starts)
        at = int(np.count_nonzero(special < body[0])) + sum(map(len, leading)) if len(body) else 0
        padding = room - sum(counts) if self.pad_side == "left" and encoder.inputs[0].shape[1] else 0
        offsets = _as_table(tokens.offsets)[body]
        windows = TokenWindows(
            text=texts[-1], offsets=offsets, starts=tuple(starts), size=size, at=at + padding, padding=padding
        )
        return Encoded(first, windows, tuple(more), sum(map(len, places[:-1])) - sum(map(len, leading)))

    def _only_window(self, tokens: Any, texts: Sequence[str], encoder: ItemEncoder) -> TokenWindows:
        """Return where the last text's tokens are, for an item that the model reads whole."""
        owners = tokens.sequence_ids
        size = owners.count(len(texts) - 1)
        at = owners.index(len(texts) - 1) if size else 0
        offsets = _as_table(tokens.offsets[at : at + size])
        length = encoder.inputs[0].shape[1]
        padding = length - len(tokens) if self.pad_side == "left" and length else 0
        return TokenWindows(text=texts[-1], offsets=offsets, starts=(0,), size=size, at=at + padding, padding=padding)

    def prompt_named(self, name: str | None) -> str:
        prompts = self.prompts or {}
        if name is not None and not prompts:
            return super().prompt_named(name)
        prompt = prompts.get(self._prompt_name(name), "")
        # A template has the prompt in it already.
        return "" if self.templates else prompt

    def _prompt_name(self, name: str | None) -> str:
        """Return the model's own name for a prompt, or for None that of its default prompt, which may be empty."""
        return (self.default_prompt or "") if name is None else choose("prompt", name, self.prompts or {})

    def _template_for(self, prompt: str | None, count: int) -> Template | None:
        """Return the chat template for an item of `count` texts with this prompt, or None if the model has none."""
        if not self.templates:
            return None
        template = self.templates.get(self._prompt_name(prompt), self.templates[""])
        if (1 in template) != (count == 2):
            raise InputError(f"This model's chat template takes {'a pair of texts' if count == 1 else 'one text'}.")
        return template

    def _filled(self, fields: Tensors, encoder: ItemEncoder) -> Tensors:
        """Return the tokens' tensors padded to the model's length, or unchanged if it takes any length."""
        if not (length := encoder.inputs[0].shape[1]):
            return fields
        filled = {}
        for name, row in fields.items():
            filled[name] = np.full((1, length), self.fill_for(name), row.dtype)
            start = length - row.size if self.pad_side == "left" else 0
            filled[name][:, start : start + row.size] = row
        return filled

    def collate(self, items: Sequence[Tensors]) -> Tensors:
        before = self.pad_side == "left"
        return {n: pad_and_stack([item[n] for item in items], self.fill_for(n), before=before) for n in items[0]}

    def count_tokens(self, inputs: Tensors) -> int:
        mask = inputs.get("attention_mask")
        return int(next(iter(inputs.values())).size if mask is None else mask.sum())

    def fill_for(self, name: str) -> int:
        return self.pad_id if name == "input_ids" else 0

    def pieces_in(self, inputs: Tensors, encoder: ItemEncoder) -> list[str]:
        return _pieces(inputs.get("input_ids", np.zeros(0, int)), encoder)

    def some_pieces(self, count: int, encoder: ItemEncoder) -> list[str]:
        size = encoder.resources.get_vocab_size()
        return _pieces(np.arange(0, size, max(size // count, 1)), encoder)

    def features(self, inputs: Tensors) -> Array:
        """Return the set of the item's tokens and neighbouring pairs of tokens, hashed to a vector of length one."""
        ids = next(iter(inputs.values())).ravel().astype(np.uint64)
        hashes = np.unique(np.concatenate([ids, (ids[:-1] + 1 << 32) + ids[1:]])) * np.uint64(0x9E3779B97F4A7C15)
        hashes = (hashes ^ hashes >> 32) * np.uint64(0x9E3779B97F4A7C15)
        vector = np.bincount((hashes >> 54).astype(np.int64), (hashes >> 53 & 1) * 2.0 - 1, 1024)
        return np.asarray(vector / max(float(np.linalg.norm(vector)), 1), np.float32)

    def files_for_others(self, encoder: ItemEncoder) -> Mapping[str, bytes]:
        tokenizer = self.load_resources(encoder)
        fixed = encoder.inputs[0].shape[1]
        if not encoder.model.reads_in_windows:
            tokenizer.enable_truncation(fixed or self.max_length, direction=self.cut_side)
        token = tokenizer.id_to_token(self.pad_id) or ""
        tokenizer.enable_padding(direction=self.pad_side, pad_id=self.pad_id, pad_token=token, length=fixed)
        return {TOKENIZER_FILE: tokenizer.to_str().encode()}

    def load_resources(self, encoder: ItemEncoder) -> Any:
        stored = encoder.files[TOKENIZER_FILE].decode()
        tokenizer = import_extra("tokenizers", "text", "A text model").Tokenizer.from_str(stored)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer


@dataclass(frozen=True)
class TokenWindows:
    """Says how a text was cut into windows of tokens, and which characters each token covers, for decoding answers.

    For a pair, such as a question and its context, it describes the second text.
    """

    text: str
    # For each token, its first and last-plus-one character.
    offsets: Array
    # Each window holds `size` tokens from its start on, at the input's position `at`.
    starts: tuple[int, ...]
    size: int
    at: int
    # The positions that padding takes before a window's first token.
    padding: int = 0

    def own(self, outputs: Array) -> Array:
        """Cut special tokens, padding and any question out of an output of shape [windows, positions, ...]."""
        return outputs[:, self.at : self.at + self.size]

    def span(self, first: int, last: int) -> tuple[int, int]:
        """Return where the tokens from `first` to `last` start and end in the text, without spaces and with the accents
        that follow.
        """
        return _trimmed(self.text, int(self.offsets[first, 0]), int(self.offsets[last, 1]))

    def spans(self) -> list[tuple[int, int]]:
        """Return the `span` of each token by itself."""
        return [_trimmed(self.text, start, end) for start, end in self.offsets.tolist()]


def filled_in(template: Template, texts: Sequence[str], *, strips: bool = False) -> str:
    """Return a chat template's text with an item's texts in their places."""
    texts = [text.strip() for text in texts] if strips else texts
    return "".join(texts[part] if isinstance(part, int) else part for part in template)


def _tokenized(texts: Sequence[str], encoder: ItemEncoder, **options: bool) -> Any:
    """Return the tokenizer's encoding of one text or a pair."""
    if sum(map(len, texts)) < _LONG_TEXT:
        return encoder.resources.encode(*texts, **options)
    # Unlike encode, this lets other threads run meanwhile.
    return encoder.resources.encode_batch([tuple(texts) if texts[1:] else texts[0]], **options)[0]


def _shortened(text: str, most: int, side: str, encoder: ItemEncoder) -> tuple[str, int]:
    """Return a text cut on one side to at most so many tokens, and the number of tokens that were cut."""
    tokens = _tokenized([text], encoder, add_special_tokens=False)
    if (cut := len(tokens) - most) <= 0:
        return text, 0
    if side == "left":
        return text[tokens.token_to_chars(cut)[0] :], cut
    return text[: tokens.token_to_chars(most - 1)[1]], cut


def _ending_of(template: Template, encoder: ItemEncoder) -> list[int]:
    """Return the ids of the tokens that end a chat template, whatever texts are in it."""
    short, long = (encoder.resources.encode(filled_in(template, (text, text))).ids for text in ("0", "1 2 3 4"))
    count = sum(1 for _ in itertools.takewhile(bool, map(int.__eq__, reversed(short), reversed(long))))
    return list(short[len(short) - count :]) if count < len(short) else []


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """Return a span of the text without the spaces at its ends, and with the accents that follow it."""
    while end < len(text) and text[end] >= _FIRST_ACCENT and unicodedata.category(text[end]).startswith("M"):
        end += 1
    part = text[start:end].lstrip()
    start = max(min(end, len(text)) - len(part), start)
    return start, start + len(part.rstrip())


def _as_table(offsets: Sequence[tuple[int, int]]) -> Array:
    """Return tokens' offsets as an array of two columns. `np.array` takes several times as long over tuples."""
    return np.fromiter(itertools.chain.from_iterable(offsets), np.int64, 2 * len(offsets)).reshape(-1, 2)


def warn_of_truncation(counts: Iterable[int], what: str = "text(s)") -> None:
    """Warn if any items were too long for the model. `counts` gives how many tokens were cut from each."""
    tallied = Counter(counts)
    if tokens := sum(count * items for count, items in tallied.items()):
        journal.warn_aloud(
            f"{tallied.total() - tallied[0]:,} of {tallied.total():,} {what} were past the model's limit, so "
            f"{tokens:,} token(s) were cut. Split long texts if their ends matter."
        )


def _pieces(ids: Array, encoder: ItemEncoder) -> list[str]:
    """Return the text of each token by itself."""
    return [encoder.resources.decode([one]) for one in ids.ravel().tolist()]


def _texts_in(item: Any) -> tuple[str, ...]:
    """Return an item's one or two texts, refusing anything else and invalid Unicode."""
    texts = tuple(item) if isinstance(item, tuple | list) and len(item) == 2 else (item,)
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"This model takes a text or a pair of texts, not {type(item).__name__}.")
    try:
        "".join(texts).encode()
    except UnicodeEncodeError as error:
        around = error.object[max(error.start - 20, 0) : error.end + 20]
        raise InputError(
            f"The text {around!a} is not valid Unicode: a character is cut in half, or in another encoding."
        ) from None
    return texts


def _longest_first(lengths: Sequence[int], room: int) -> list[int]:
    """Return how many tokens each text keeps, so that all fit in `room`. As in transformers, the longer gives way
    first.
    """
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    return [longer, shorter] if lengths[0] > lengths[1] else [shorter, longer]
