"""Stores the settings that tuning found for one model, mode, precision and batch on one kind of hardware."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.errors import InputError, gist
from ovdeploy.runtime import devices
from ovdeploy.runtime.devices import Settings
from ovdeploy.user_cache import cache_folder, entry_name, write_entry

FORMAT = "ovdeploy-tuning"
FORMAT_VERSION = 1
TUNABLE = ("streams", "threads", "pinning")


@dataclass(frozen=True)
class TuningFile:
    """The file in the cache folder that stores the fastest streams, threads and pinning that were found for a model.

    Attributes:
        scope: The model, hardware, mode, precision and batch size that they were found for. It decides the file's name.
    """

    scope: dict[str, Any]

    @classmethod
    def of(cls, fingerprint: str, device: str, settings: Settings, batch: int) -> TuningFile:
        """Return the tuning file for the model with this fingerprint, run in this way on this device."""
        how = {"mode": settings.mode, "inference_precision": settings.inference_precision, "batch": batch}
        return cls({"model": fingerprint, "hardware": devices.hardware_of(device), **how})

    @property
    def path(self) -> Path:
        return cache_folder() / "tuning" / f"{entry_name(self.scope)}.json"

    def save(self, settings: Settings) -> None:
        """Store the streams, threads and pinning of `settings`."""
        chosen = {name: getattr(settings, name) for name in TUNABLE}
        stored = {"format": FORMAT, "format_version": FORMAT_VERSION, "scope": self.scope, "settings": chosen}
        try:
            write_entry(self.path, json.dumps(stored, indent=1).encode(), b"\n")
        except OSError as error:
            raise InputError(
                f"The tuning cannot be saved in {self.path.parent}: {error.strerror}. "
                "Set OVDEPLOY_CACHE_DIR to a folder that you can write."
            ) from error

    def applied_to(self, settings: Settings) -> Settings:
        """Return `settings` with the stored streams, threads and pinning, or unchanged if nothing usable is stored."""
        try:
            stored = json.loads(self.path.read_bytes())
            if (stored["format"], stored["format_version"], stored["scope"]) != (FORMAT, FORMAT_VERSION, self.scope):
                raise ValueError("it is from another version of ovdeploy, or for other hardware")
            return dataclasses.replace(settings, **{name: stored["settings"][name] for name in TUNABLE})
        # RuntimeError: the user has no home folder.
        except (FileNotFoundError, NotADirectoryError, RuntimeError):
            return settings
        except (OSError, ValueError, KeyError, TypeError) as error:
            journal.warn(f"Not using the tuning in {self.path}: {gist(error)}. Run benchmark --tune again.")
            return settings
