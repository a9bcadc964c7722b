"""Turns a tokenizer's chat template into fixed texts with places for the user's, so that bundles run no Jinja."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ovdeploy.errors import InputError, gist
from ovdeploy.modalities.text import Template, TextPreprocessing, filled_in

# Characters of Unicode's private use area, which no template has, mark where each text goes.
_MARKS = ("\ue000", "\ue001")
# Texts that show whether a template changes what it is given, or depends on it.
_PROBES = (
    ('A <b> & "c"?\nIt\'s 9.', "d" * 5000),
    ("é 北京 " * 1000, "E"),
    (" \tF ", "\ng\n"),
    ("", ""),
)


@dataclass(frozen=True)
class Chat:
    """How sentence-transformers hands a model's texts to its chat template."""

    tokenizer: Any
    # One for each text of an item.
    roles: tuple[str, ...]
    # Whether a message's content is a list of typed parts, and not a string.
    is_structured: bool
    arguments: Mapping[str, Any]

    def applied_to(self, text: TextPreprocessing) -> TextPreprocessing:
        """Return the preprocessing with a template for each of its prompts, and one for no prompt.

        Raise InputError if the chat template does more than put fixed texts around the user's, or strip those.
        """
        if "strftime_now" in str(self.tokenizer.chat_template):
            raise _refusal("it writes today's date")
        prompts = {"": "", **(text.prompts or {})}
        templates = {name: self._template(prompt) for name, prompt in prompts.items()}
        for strips in (False, True):
            if all(self._agrees(templates[name], prompt, strips=strips) for name, prompt in prompts.items()):
                return dataclasses.replace(text, templates=templates, strips_texts=strips)
        raise _refusal("it changes the texts, or what it writes depends on them or on a task")

    def _template(self, prompt: str) -> Template:
        marks = _MARKS[: len(self.roles)]
        parts = re.split(f"([{''.join(marks)}])", self._rendered(marks, prompt))
        for role, mark in zip(self.roles, marks, strict=True):
            if mark not in parts:
                raise _refusal(f"it leaves out the message of the role '{role}'")
        return tuple(marks.index(part) if part in marks else part for part in parts if part)

    def _agrees(self, template: Template, prompt: str, *, strips: bool) -> bool:
        """Return whether filling in `template` gives what the chat template does, for each of the probing texts."""
        for probe in _PROBES:
            texts = probe[: len(self.roles)]
            render = functools.partial(self._rendered, texts, prompt)
            # The library's encode_query and encode_document tell the template which of them was called.
            if {render(), render(task="query"), render(task="document")} != {filled_in(template, texts, strips=strips)}:
                return False
        return True

    def _rendered(self, texts: Sequence[str], prompt: str, **more: str) -> str:
        said = [*([("system", prompt)] if prompt else []), *zip(self.roles, texts, strict=True)]
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self.is_structured else text}
            for role, text in said
        ]
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **self.arguments, **more))
        # A template may raise anything.
        except Exception as error:
            raise _refusal(f"it fails ({gist(error)})") from error


def _refusal(reason: str) -> InputError:
    return InputError(
        f"A bundle cannot follow the model's chat template, since {reason}. Export with --task other for the raw "
        "outputs, and apply the template yourself."
    )
