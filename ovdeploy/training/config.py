"""The training settings as a run records them, so that a resumed run can be compared with it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ovdeploy.settings.training import SCHEDULERS, TrainingSettings


@dataclass(frozen=True)
class TrainingConfig(TrainingSettings):
    """The training settings of one run, with a method that turns them into plain data for its checkpoints."""

    def described(self) -> dict[str, Any]:
        """Return the settings that affect the trained weights, as a dict of plain data for a checkpoint to store.

        A path is cut to its last part, and an object is replaced by its name.
        """
        fields = (field.name for field in dataclasses.fields(self) if field.name not in ("checkpoints", "save_initial"))
        # Our own schedules can be stretched when a run is resumed; the user's was made for its length.
        length = {} if self.scheduler in SCHEDULERS else {"epochs_of_the_scheduler": self.epochs}
        return {name: describe(getattr(self, name)) for name in fields} | length


def describe(value: Any) -> Any:
    """Return a setting's value as plain data: objects by their names, and paths by their last part."""
    if isinstance(value, str | os.PathLike):
        return os.fspath(value).replace("\\", "/").rpartition("/")[2]
    if isinstance(value, Mapping):
        return {str(key): describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, int | float | None):
        return value
    return f"<{getattr(value, '__name__', type(value).__name__)}>"
