"""Keeps compiled models on disk, where they are found by content and checked before use.

OpenVINO's own cache goes by a file's path and trusts what it reads, so it can give stale answers or garbage.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import openvino as ov

from ovdeploy import journal, user_cache
from ovdeploy.errors import gist
from ovdeploy.runtime import devices, lifecycle
from ovdeploy.runtime.builds import Build
from ovdeploy.runtime.devices import Settings
from ovdeploy.user_cache import cache_folder, entry_name, write_entry

# An entry is this line, the SHA-256 of the rest, and the model as OpenVINO exports it.
HEADER = b"ovdeploy-compiled 3\n"
# The most that all entries together may take.
MAX_BYTES = 4 << 30
_SUFFIX = ".compiled"


def chosen_folder(cache: Path | bool = True) -> Path | None:
    """Return the folder in which to cache compiled models, or None if they are not to be cached.

    A path is returned as it is, and False gives None. True gives the default folder, or None if the user has no home.
    """
    if isinstance(cache, Path):
        return cache
    try:
        return cache_folder() / "compiled" if cache else None
    except RuntimeError:
        # A service's user may have no home folder.
        return None


@dataclass(frozen=True)
class CacheEntry:
    """The cache file for one graph, compiled for one device with one set of settings."""

    path: Path
    device: str
    settings: Settings

    @classmethod
    def of(cls, folder: Path, graph: object, device: str, settings: Settings) -> CacheEntry:
        """Return the cache entry in `folder` for a graph compiled for `device` with `settings`. Its file may not exist
        yet.

        `graph` is any value that identifies the graph, such as its hashes. The file's name also depends on the hardware
        and on OpenVINO's version.
        """
        facts = (HEADER, graph, ov.get_version(), device, devices.hardware_of(device), settings.properties(device))
        return cls(folder / f"{entry_name(*facts)}{_SUFFIX}", device, settings)

    def load(self) -> Build | None:
        """Load the compiled model. Return None if the entry is absent, damaged, or refused by a newer driver."""
        properties = self.settings.properties(self.device)
        try:
            imported = functools.partial(devices.core().import_model, self._read(), self.device, properties)
            with lifecycle.in_openvino():
                compiled = imported()
        except (OSError, ValueError, RuntimeError) as error:
            journal.log.info("Compiling again, as %s is of no use: %s", self.path, gist(error))
            return None
        with contextlib.suppress(OSError):
            os.utime(self.path)
        return Build(lifecycle.kept_after_fork(compiled), self.device, imported, cached=True)

    def store(self, build: Build) -> None:
        """Write a compiled model to the cache, removing old entries if it is full. A failure is only logged."""
        try:
            with lifecycle.in_openvino():
                blob = build.compiled.export_model().getbuffer()
            write_entry(self.path, HEADER, hashlib.sha256(blob).digest(), blob)
            user_cache.trim(self.path.parent, _SUFFIX, MAX_BYTES)
        except (OSError, RuntimeError) as error:
            journal.log.info("The compiled model is not cached in %s: %s", self.path.parent, gist(error))

    def _read(self) -> ov.Tensor:
        with self.path.open("rb") as file:
            header = file.read(len(HEADER))
            digest = file.read(32)
            if header != HEADER:
                raise ValueError("it has another format")
            # Read, not mapped: the model goes on using these bytes, whatever becomes of the file.
            blob = ov.Tensor(ov.Type.u8, [os.fstat(file.fileno()).st_size - file.tell()])
            file.readinto(blob.data)
        if hashlib.sha256(blob.data).digest() != digest:
            raise ValueError("it is damaged")
        return blob


def entries_in(folder: Path) -> list[tuple[Path, int]]:
    """Return the path and size of each cache entry in `folder`, the most recently used first."""
    return user_cache.entries_in(folder, _SUFFIX)
