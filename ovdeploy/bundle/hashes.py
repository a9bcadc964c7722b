"""Hashes of files, and reading a model's files so that a damaged or swapped one is noticed."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from ovdeploy.bundle.manifest import MANIFEST_FILE, Manifest
from ovdeploy.errors import InputError


def file_hash(path: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class HashedFiles:
    """Reads a model's files, and checks each against the hash that the manifest lists for it.

    OpenVINO itself loads any .bin of the right size. A plain IR or ONNX file has no manifest, so its hashes are only
    noted as they are read.

    Args:
        folder: The absolute path of the folder that holds the files.
        shown: The model's path as the user gave it, for messages.
        listed: The manifest's hashes, or None where there is no manifest.
    """

    def __init__(self, folder: Path, shown: Path, listed: Mapping[str, str] | None) -> None:
        self._folder = folder
        self._shown = shown
        self._listed = listed
        self._as_read: dict[str, str] = {}

    @property
    def hashes(self) -> Mapping[str, str]:
        """The known hash of each file, by the file's name."""
        return self._as_read if self._listed is None else self._listed

    def read(self, name: str) -> bytes:
        """Return the bytes of the named file. Raise InputError if it is unreadable or its hash differs from the
        manifest's.
        """
        with self._reading(name) as path:
            content = path.read_bytes()
        self._check(name, hashlib.sha256(content).hexdigest())
        return content

    def verify(self, name: str) -> None:
        """Raise InputError if the named file is unreadable or its hash differs from the manifest's. It is read in
        pieces.
        """
        with self._reading(name) as path:
            self._check(name, file_hash(path))

    def forget(self) -> None:
        """Forget the hashes that were computed while reading a model that has no manifest.

        It is for an ONNX file with weights in other files, whose own hash must not be taken to identify the model.
        """
        self._as_read.clear()

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        path = self._folder / name
        try:
            yield path
        except OSError as error:
            self._refuse_if_replaced()
            raise InputError(f"{path} cannot be read: {error.strerror}. Copy or export it again.") from error

    def _check(self, name: str, found: str) -> None:
        if self._listed is None:
            self._as_read[name] = found
        elif found != self._listed.get(name):
            self._refuse_if_replaced()
            raise InputError(
                f"{self._shown / name} is not the file that this bundle was made with: its SHA-256 differs "
                "from the manifest's. It was damaged or swapped; copy or export the bundle again."
            )

    def _refuse_if_replaced(self) -> None:
        manifest = self._folder / MANIFEST_FILE
        if self._listed is not None and manifest.is_file() and Manifest.read(manifest).hashes != self._listed:
            raise InputError(
                f"{self._shown} was replaced by a newer bundle while it was in use. Nothing is damaged: start again to "
                "use the new one."
            )
