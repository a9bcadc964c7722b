"""The transform that lets Whisper hear a short clip without filling it up to 30 seconds."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ovdeploy.errors import InputError
from ovdeploy.settings.checks import at_least
from ovdeploy.settings.fields import setting
from ovdeploy.transforms.base import Context
from ovdeploy.transforms.model import Model
from ovdeploy.transforms.self_checking import SelfChecking

# The shares of the whole window that are tried. Below a third, the clips that are heard twice cost what the rest gain.
_SHARES = (1 / 2, 1 / 3)


@dataclass(frozen=True)
class ShortWindow(SelfChecking):
    """Gives the encoder a shorter window for a short clip. The flow falls back on the whole one when in doubt."""

    name = "short-window"
    plural = "a shorter window"

    window_seconds: float = setting(
        0.0, "The seconds that Whisper hears of a short clip, with its padding.", check=at_least(0), searchable=True
    )

    @classmethod
    def applies_to(cls, model: Model, context: Context) -> str | None:
        """Return None for a Whisper model, or else why not."""
        return None if model.manifest.transcription else "it is no Whisper model"

    @classmethod
    def levels(cls, model: Model, context: Context) -> Iterator[Self]:
        """Yield the transform for half of the model's window, and for a third."""
        rules = model.manifest.transcription
        assert rules is not None
        return (cls(round(share * rules.window / rules.frames_per_second, 2)) for share in _SHARES)

    @property
    def title(self) -> str:
        """The window in words, such as "10-second window"."""
        return f"{self.window_seconds:g}-second window"

    def apply(self, model: Model, context: Context) -> Model:
        """Return the model with the window in its rules. The graphs take any length already."""
        rules = model.manifest.transcription
        assert rules is not None
        frames = round(self.window_seconds * rules.frames_per_second)
        if frames >= rules.window:
            raise InputError(f"its whole window is {rules.window / rules.frames_per_second:g} seconds")
        rules = dataclasses.replace(rules, short_window=frames)
        return dataclasses.replace(model, manifest=dataclasses.replace(model.manifest, transcription=rules))
