"""Keeps what only the machine that made a bundle may know: where its checkpoint and data are, and its messages.

The record is in the user's cache folder, under the random `id` in the manifest, so it does not ship with the bundle.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ovdeploy import journal
from ovdeploy.bundle.migration import stored_paths
from ovdeploy.errors import gist
from ovdeploy.results import jsonable
from ovdeploy.user_cache import cache_folder, entry_name, write_entry

if TYPE_CHECKING:
    from ovdeploy.bundle.folder import Bundle

_PATHS = ("data", "checkpoint", "made_from")


@dataclass(frozen=True)
class LocalRecord:
    """What this machine knows of a bundle. Paths are absolute. A bundle from another machine has an empty record.

    Attributes:
        data: The data that the bundle was made with.
        checkpoint: The file or folder that holds the bundle's weights.
        made_from: The checkpoint that its verb started from. After training, that is not `checkpoint`.
        hub_name: The hub model that its verb started from.
        made_from_hashes: After training, the hashes that `made_from` had.
        steps: For each of the manifest's steps, its messages and its whole recipe.
    """

    data: Path | None = None
    checkpoint: Path | None = None
    made_from: Path | None = None
    hub_name: str | None = None
    made_from_hashes: Mapping[str, Any] = field(default_factory=dict)
    steps: tuple[Mapping[str, Any], ...] = ()

    @classmethod
    def of(cls, bundle: Bundle) -> LocalRecord:
        """Return this machine's record of a bundle."""
        here = Path(bundle)
        if bundle.manifest.id is None:
            return cls(**stored_paths(bundle.manifest, here.resolve()))
        return cls.stored_under(bundle.manifest.id, here)

    @classmethod
    def stored_under(cls, key: str, here: Path) -> LocalRecord:
        """Return the record that the user's cache holds under the id `key`, or an empty record if none can be read.

        `here` is where its bundle or checkpoint is now. Recorded paths that have moved along with it are updated.
        """
        try:
            stored = json.loads(_file_for(key).read_bytes())
            then = Path(stored["place"])
            paths = {name: _followed(Path(stored[name]), then, here.resolve()) for name in _PATHS if stored[name]}
            hub_name = stored["hub_name"]
            hashes = stored["made_from_hashes"]
            return cls(hub_name=hub_name, made_from_hashes=hashes, steps=tuple(stored["steps"]), **paths)
        # RuntimeError: the user has no home folder.
        except (OSError, RuntimeError, ValueError, KeyError, TypeError) as error:
            journal.log.info("There is no local record of %s: %s", here, gist(error))
            return cls()

    def save(self, key: str, place: Path) -> None:
        """Write this record to the user's cache under the id `key`, noting `place` as where its bundle or checkpoint
        is.

        If the cache cannot be written, tell the user that later commands will need the paths named again, and do not
        raise.
        """
        stored = {"place": str(place.resolve()), **jsonable(self)}
        try:
            write_entry(_file_for(key), json.dumps(stored).encode())
        except (OSError, RuntimeError) as error:
            journal.note(
                f"Later commands will need the data and the checkpoint of {place} named again, since the cache folder "
                f"cannot be written ({gist(error)}). OVDEPLOY_CACHE_DIR chooses another."
            )


def _file_for(key: str) -> Path:
    return cache_folder() / "records" / f"{entry_name(key)}.json"


def _followed(path: Path, then: Path, now: Path) -> Path:
    """Return where the recorded `path` is, now that its bundle has moved from `then` to `now`.

    If something exists at the same position relative to `now`, return that path. Otherwise return `path` unchanged.
    """
    if then == now or path.anchor != then.anchor:
        return path
    moved = Path(os.path.normpath(now / os.path.relpath(path, then)))
    return moved if moved.exists() else path
