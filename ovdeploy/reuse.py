"""Keeps slow results between runs, as arrays that are found by the content that they were made from.

A model's outputs or statistics can amount to a sample, as an embedding or a transcript does. So each entry is encrypted
with its own key, which is stored nowhere. Only someone who has the model and the samples already can work it out.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import io
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from ovdeploy import journal
from ovdeploy.errors import InputError, gist
from ovdeploy.user_cache import cache_folder, entries_in, trim, write_entry
from ovdeploy.version import __version__

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Arrays = dict[str, NDArray[Any]]
Record = TypeVar("Record", bound="DataclassInstance")

# The variable that sets the most gigabytes that all entries together may take. At 0, nothing is kept or reused.
SIZE_VARIABLE = "OVDEPLOY_REUSE_GB"
_DEFAULT_GB = 4
# Every write lists the folder, so small entries are limited by their number too.
_MOST_ENTRIES = 4096
_SUFFIX = ".kept"
# An entry is this line, a random salt, a SHA-256 of its key and of the rest, and an encrypted .npz file.
_HEADER = b"ovdeploy-kept 1\n"
_SALT_BYTES = 16
_PIECE_BYTES = 1 << 22
# An entry passes through memory whole, so files are kept in parts of this size.
_PART_BYTES = 1 << 26
_may_keep = ContextVar("may_keep", default=True)


def size_limit() -> int:
    """Return the most bytes that all entries together may take, which is 0 if reuse is turned off."""
    text = os.environ.get(SIZE_VARIABLE, "").strip()
    with contextlib.suppress(ValueError):
        gigabytes = float(text or _DEFAULT_GB)
        if 0 <= gigabytes < math.inf:
            return int(gigabytes * 1e9)
    raise InputError(f"{SIZE_VARIABLE} is '{text}'. Set it to a number of gigabytes, or to 0 to reuse nothing.")


def content_key(*facts: object) -> bytes:
    """Return the key of a result, from all that it was made of. The versions of ovdeploy, OpenVINO and NumPy are added.

    A fact is an array, bytes, a text, a number or None; or a dataclass, mapping, set, sequence or iterator of facts.
    """
    digest = hashlib.sha256()
    for piece in _pieces((_HEADER, __version__, ov.get_version(), np.__version__, facts)):
        digest.update(len(piece).to_bytes(8))
        digest.update(piece)
    return digest.digest()


def _pieces(fact: object) -> Iterator[bytes | memoryview]:
    """Yield the bytes that stand for a fact. Each kind is marked, so that different facts never give the same."""
    if isinstance(fact, np.ndarray | np.generic):
        yield f"array {fact.dtype.str} {fact.shape}".encode()
        is_plain = fact.dtype.kind in "biufc"
        yield np.ascontiguousarray(fact).reshape(-1).view(np.uint8).data if is_plain else ascii(fact.tolist()).encode()
    elif fact is None or isinstance(fact, str | int | float):
        yield ascii(fact).encode()
    elif isinstance(fact, bytes):
        yield from (b"bytes", fact)
    elif dataclasses.is_dataclass(fact):
        fields = {field.name: getattr(fact, field.name) for field in dataclasses.fields(fact)}
        yield from _pieces((type(fact).__name__, fields))
    elif isinstance(fact, Mapping):
        yield b"mapping"
        yield from _pieces(sorted(fact.items(), key=lambda item: repr(item[0])))
    elif isinstance(fact, set | frozenset):
        yield b"set"
        yield from _pieces(sorted(fact, key=repr))
    elif isinstance(fact, Sequence | Iterator):
        yield b"("
        for part in fact:
            yield from _pieces(part)
        yield b")"
    else:
        raise TypeError(f"The content of a {type(fact).__name__} is not known, so it cannot be part of a key.")


@functools.cache
def code_of(*packages: str) -> bytes:
    """Return a fact that stands for the source of these packages of ovdeploy, which a checkout may have edited."""
    root = Path(__file__).parent
    return content_key(file.read_bytes() for package in packages for file in sorted((root / package).rglob("*.py")))


def load(key: bytes) -> Arrays | None:
    """Return the arrays that were kept under `key`, or None if there are none or their file is damaged."""
    if not size_limit():
        return None
    try:
        path = _file_for(key)
        content = _read(path, key)
    except FileNotFoundError:
        return None
    # RuntimeError: the user has no home folder.
    except (OSError, RuntimeError, ValueError) as error:
        journal.log.info("A kept result is of no use, and is made again: %s", gist(error))
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    with np.load(content) as stored:
        return dict(stored)


def keep(key: bytes, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Keep the arrays under `key`, and remove the entries that were used longest ago if the cache is then too large.

    Arrays that would fill more than half of the cache are not kept. A failure to write is only logged.
    """
    limit = size_limit()
    if not _may_keep.get() or 2 * sum(array.nbytes for array in arrays.values()) >= limit:
        return
    content = io.BytesIO()
    np.savez(content, allow_pickle=False, **arrays)
    salt = os.urandom(_SALT_BYTES)
    body = content.getbuffer()
    _apply_cipher(body, key + salt)
    try:
        path = _file_for(key)
        write_entry(path, _HEADER, salt, _checksum(body, key + salt), body)
        trim(path.parent, _SUFFIX, limit, _MOST_ENTRIES)
    except (OSError, RuntimeError) as error:
        journal.log.info("A result is not kept for later runs: %s", gist(error))


@contextlib.contextmanager
def keeping_nothing() -> Iterator[None]:
    """Keep no result that is made inside the block. What was kept before is still reused."""
    token = _may_keep.set(False)
    try:
        yield
    finally:
        _may_keep.reset(token)


def reused(key: bytes, make: Callable[[], Arrays]) -> Arrays:
    """Return the arrays that were kept under `key`; or else make them, keep them and return them."""
    arrays = load(key)
    if arrays is None:
        arrays = make()
        keep(key, arrays)
    return arrays


def reused_records(key: bytes, kind: type[Record], make: Callable[[], list[Record]]) -> list[Record]:
    """Do as `reused` does, for a list of dataclasses whose fields are arrays, numbers, texts or None."""
    names = [field.name for field in dataclasses.fields(kind)]
    arrays = load(key)
    if arrays is None:
        records = make()
        values = {f"{place} {name}": getattr(record, name) for place, record in enumerate(records) for name in names}
        values["count"] = len(records)
        keep(key, {name: np.asarray(value) for name, value in values.items() if value is not None})
        return records
    values = {name: array if array.ndim else array.item() for name, array in arrays.items()}
    return [kind(**{name: values.get(f"{place} {name}") for name in names}) for place in range(values["count"])]


def keep_files(key: bytes, files: Sequence[Path], text: str) -> None:
    """Keep some files, and a text that goes with them, unless they would fill more than half of the cache."""
    sizes = [file.stat().st_size for file in files]
    if 2 * sum(sizes) >= size_limit():
        return
    for file, size in zip(files, sizes, strict=True):
        for start in range(0, size, _PART_BYTES):
            part = np.fromfile(file, np.uint8, min(_PART_BYTES, size - start), offset=start)
            keep(content_key(key, file.name, start), {"part": part})
    keep(key, {"names": np.array([file.name for file in files]), "sizes": np.array(sizes), "text": np.array(text)})


def restore_files(key: bytes, folder: Path) -> str | None:
    """Write the files that `keep_files` kept into `folder`, and return their text. If any is gone, leave none there."""
    listed = load(key)
    if listed is None:
        return None
    paths = [folder / name for name in listed["names"].tolist()]
    if all(_restore(key, path, size) for path, size in zip(paths, listed["sizes"].tolist(), strict=True)):
        return str(listed["text"])
    for path in paths:
        path.unlink(missing_ok=True)
    return None


def _restore(key: bytes, path: Path, size: int) -> bool:
    """Write one kept file, and return whether all of its parts were there."""
    with path.open("wb") as file:
        for start in range(0, size, _PART_BYTES):
            arrays = load(content_key(key, path.name, start))
            if arrays is None:
                return False
            file.write(arrays["part"].data)
    return True


def kept_bytes() -> int:
    """Return the size of all entries together."""
    return sum(size for _, size in entries_in(_folder(), _SUFFIX))


def _folder() -> Path:
    return cache_folder() / "reuse"


def _file_for(key: bytes) -> Path:
    # The name is a hash of the key, since the key itself opens the entry.
    return _folder() / (hashlib.sha256(b"name" + key).hexdigest()[:40] + _SUFFIX)


def _read(path: Path, key: bytes) -> io.BytesIO:
    """Return the .npz file that an entry holds. Raise ValueError if the entry is damaged or is another key's."""
    content = io.BytesIO()
    with path.open("rb") as file:
        header = file.read(len(_HEADER))
        salt = file.read(_SALT_BYTES)
        checksum = file.read(hashlib.sha256().digest_size)
        shutil.copyfileobj(file, content, _PIECE_BYTES)
    with content.getbuffer() as body:
        if header != _HEADER or checksum != _checksum(body, key + salt):
            raise ValueError(f"{path} is damaged")
        _apply_cipher(body, key + salt)
    content.seek(0)
    return content


def _checksum(body: memoryview, secret: bytes) -> bytes:
    digest = hashlib.sha256(body)
    digest.update(secret)
    return digest.digest()


def _apply_cipher(body: memoryview, secret: bytes) -> None:
    """Encrypt or decrypt `body` in place, by XOR with the stream of bytes that SHAKE128 makes from `secret`."""
    values = np.frombuffer(body, np.uint8)
    for start in range(0, len(values), _PIECE_BYTES):
        piece = values[start : start + _PIECE_BYTES]
        piece ^= np.frombuffer(hashlib.shake_128(secret + start.to_bytes(8)).digest(len(piece)), np.uint8)
