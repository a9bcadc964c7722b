"""Saves bundles and publishes outputs, which appear whole or not at all and replace only what ovdeploy wrote."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import errno
import json
import os
import re
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import openvino as ov

from ovdeploy import journal
from ovdeploy.bundle.branch_safety import make_branches_safe
from ovdeploy.bundle.folder import Bundle, StrPath
from ovdeploy.bundle.hashes import file_hash
from ovdeploy.bundle.local_record import LocalRecord
from ovdeploy.bundle.manifest import FORMAT, MANIFEST_FILE, ONLY_GRAPH, Manifest
from ovdeploy.bundle.shareable import local_part, shareable, strip_ir_metadata
from ovdeploy.bundle.stream_safety import make_safe_for_streams
from ovdeploy.bundle.work_folders import PREVIOUS, clear_abandoned, work_folder
from ovdeploy.errors import InputError, first_few
from ovdeploy.graph.names import node_names, renumber_new_nodes

# The place in an IR's notes that says whether OpenVINO may quantize activations as the model runs.
DYNAMIC_QUANTIZATION = ["runtime_options", "DYNAMIC_QUANTIZATION_GROUP_SIZE"]
# File managers leave these in any folder, so they do not count as the user's files.
_DESKTOP_LITTER = frozenset({".DS_Store", "Thumbs.db", "desktop.ini"})
# The seconds to wait before each further try of a rename.
_WAITS_ON_WINDOWS = (0.1, 0.2, 0.5, 1, 2)
_FAILED_WRITES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


class Listing(NamedTuple):
    """Describes the JSON file in which an output folder lists what ovdeploy wrote there, as `hashes`.

    Attributes:
        file: The file's name.
        format: The value of its `format` field.
        keeps_edits: Whether a file that has changed since counts as the user's.
    """

    file: str
    format: str
    keeps_edits: bool = False


_BUNDLE = Listing(MANIFEST_FILE, FORMAT)


class Staging:
    """A hidden work folder in which an output is built, with the methods that move the finished output to
    `destination`.

    The folder, `root`, is beside the destination, so that the move is one rename.
    """

    def __init__(self, destination: Path, root: Path, listing: Listing = _BUNDLE) -> None:
        self.destination = destination
        self.root = root
        self._listing = listing
        self._count = 0
        self._found = _listing_in(destination, listing)

    def new_folder(self) -> Path:
        """Make and return an empty folder inside the work folder."""
        self._count += 1
        folder = self.root / str(self._count)
        folder.mkdir()
        return folder

    def relative(self, path: StrPath) -> str | None:
        """Return `path` relative to the published bundle, or None if it is on another drive."""
        try:
            return Path(os.path.relpath(Path(path).resolve(), self.destination.resolve())).as_posix()
        except ValueError:
            return None

    def publish(self, folder: Path) -> Bundle:
        """Move a finished bundle to the destination, and return it as it is there."""
        self.publish_folder(folder)
        return Bundle(self.destination)

    def publish_folder(self, folder: Path) -> None:
        """Move a finished folder to the destination, in the place of any that ovdeploy wrote there before."""
        for path in filter(Path.is_file, folder.rglob("*")):
            _flush(path)
        target = self.destination.resolve()
        if not target.exists():
            # Another run may publish first; its bundle is then replaced like any other.
            with contextlib.suppress(OSError):
                _move(folder, target)
        if folder.exists():
            check_replaceable(self.destination, self._listing)
            if _listing_in(target, self._listing) not in (None, self._found):
                journal.warn(f"Another command wrote {self.destination} while this one ran. This result replaces it.")
            if not _exchange(folder, target):
                _replace_in_two_steps(folder, target, self.root / PREVIOUS)

    def publish_file(self, file: Path) -> None:
        """Move a finished file to the destination."""
        _flush(file)
        _move(file, self.destination.resolve())


def save_ir(
    model: ov.Model, folder: Path, *, name: str = ONLY_GRAPH, fp16: bool = False, dynamic_quantization: bool = False
) -> Path:
    """Save a graph in `folder` as the IR called `name`, in the form that ships, and return the path of its .xml."""
    path = folder / f"{name}.xml"
    given_names = node_names(model)
    make_safe_for_streams(model)
    make_branches_safe(model)
    renumber_new_nodes(model, given_names)
    strip_ir_metadata(model)
    # Left alone, OpenVINO quantizes the inputs of layers with integer weights on some CPUs and not on others.
    model.set_rt_info("32" if dynamic_quantization else "0", DYNAMIC_QUANTIZATION)
    try:
        ov.save_model(model, path, compress_to_fp16=fp16)
    except RuntimeError as error:
        # OpenVINO does not say why a write failed, and callers must not take it for a fault of the model.
        if not re.search("iostream|basic_ios|ios_base|Can't open", str(error)):
            raise
        raise OSError(errno.EIO, "The model could not be written; the disk may be full") from error
    return path


def save_graphs(
    graphs: Mapping[str, ov.Model], folder: Path, *, fp16: bool = False, dynamic_quantization: bool = False
) -> None:
    """Save each graph in `folder` as an IR of its name."""
    for name, graph in graphs.items():
        save_ir(graph, folder, name=name, fp16=fp16, dynamic_quantization=dynamic_quantization)


def write_manifest(folder: Path, manifest: Manifest) -> Bundle:
    """Write `manifest` to the manifest.json of `folder`, and return the folder as a Bundle.

    Private texts such as paths are left out, and the hash of every other file in the folder is added.
    """
    hashes = {path.name: file_hash(path) for path in sorted(folder.iterdir()) if path.name != MANIFEST_FILE}
    text = dataclasses.replace(shareable(manifest), hashes=hashes).to_text()
    (folder / MANIFEST_FILE).write_text(text, encoding="utf-8")
    return Bundle(folder)


def publish_bundle(stage: Staging, folder: Path, manifest: Manifest, record: LocalRecord) -> Bundle:
    """Write the manifest into `folder` under a new id, move the folder to the stage's destination, and return that
    Bundle.

    `record`, and the private parts of the manifest's steps, are saved in the user's cache and not in the bundle.
    """
    bundle_id = uuid.uuid4().hex
    write_manifest(folder, dataclasses.replace(manifest, id=bundle_id))
    steps = tuple(map(local_part, manifest.steps))
    dataclasses.replace(record, steps=steps).save(bundle_id, stage.destination)
    return stage.publish(folder)


def write_manifest_like(folder: Path, like: Bundle, **changes: Any) -> Bundle:
    """Turn `folder`, which holds saved graphs, into a bundle that is otherwise like the bundle `like`, and return it.

    It copies the preprocessing files of `like`, such as a tokenizer, those of its further towers that the folder
    lacks, and its manifest with the fields in `changes` replaced.
    """
    for name, content in like.modality_files().items():
        (folder / name).write_bytes(content)
    for name in (name for tower in like.manifest.towers for name in tower.files):
        if not (folder / name).exists():
            (folder / name).write_bytes(like.read_file(name))
    changes.setdefault("full_range_weights", None)
    # A verdict on other graphs says nothing of these.
    changes |= {"faster_precision": None, "lengths": ()}
    return write_manifest(folder, dataclasses.replace(like.manifest, **changes))


def write_with_tower(folder: Path, whole: Bundle, name: str, tower: Bundle) -> Bundle:
    """Write the bundle `whole` into an empty folder, with the one-graph bundle `tower` as its tower of this name."""
    for file in whole.model_files():
        (folder / file.name).write_bytes(whole.read_file(file.name))
    for file in tower.model_files():
        (folder / f"{name}{file.suffix}").write_bytes(tower.read_file(file.name))
    own = tower.manifest
    return write_manifest_like(
        folder,
        whole,
        # The verdict is on this tower alone, so the model's own graph keeps its arithmetic.
        towers=whole.manifest.with_compressed_towers([name], own.precision, own.inference_precisions),
        precision=own.precision,
        full_range_weights=own.full_range_weights,
    )


@contextlib.contextmanager
def staging(destination: StrPath, *, single_file: bool = False, listing: Listing = _BUNDLE) -> Iterator[Staging]:
    """Yield a `Staging`, a hidden work folder in which to build the output `destination`, and remove that folder
    afterwards.

    Raise InputError first if the destination may not be written. The output is a folder unless `single_file` is set;
    `listing` says which file in an existing folder lists what ovdeploy wrote there.
    """
    destination = Path(destination)
    target = destination.resolve()
    with contextlib.ExitStack() as scope:
        try:
            clear_abandoned(target.parent, target.name)
            if not single_file:
                check_replaceable(destination, listing)
            elif target.is_dir():
                raise InputError(f"{destination} is a folder; name a file to write.")
            root = scope.enter_context(work_folder(target))
        except OSError as error:
            advice = "Free some space, or choose" if error.errno in _FAILED_WRITES else "Choose"
            raise InputError(f"Cannot write {destination}: {error.strerror}. {advice} another output.") from error
        try:
            yield Staging(destination, root, listing)
        except OSError as error:
            # A failed write names no file, or one in a folder that the user never sees.
            named = str(error.filename2 or error.filename or root)
            if error.errno in _FAILED_WRITES and Path(named).is_relative_to(root):
                error.filename = str(destination)
                del error.filename2
            raise


def write_file(destination: StrPath, content: bytes) -> None:
    """Write a file whole or not at all."""
    with staging(destination, single_file=True) as stage:
        draft = stage.root / "draft"
        draft.write_bytes(content)
        stage.publish_file(draft)


def check_replaceable(destination: Path, listing: Listing = _BUNDLE) -> None:
    """Refuse a destination that is a file, is read-only, or holds files that ovdeploy did not write."""
    if not destination.exists():
        return
    if not destination.is_dir():
        raise InputError(f"{destination} is a file, and the output is a folder. Choose another with -o.")
    if not os.access(destination, os.W_OK):
        raise InputError(f"{destination} is read-only, so it will not be replaced. Choose another output with -o.")
    foreign = _foreign_files(destination, listing)
    # Another run may have published between the listing and the reading of the manifest.
    foreign = foreign and _foreign_files(destination, listing)
    if foreign:
        raise InputError(
            f"{destination} holds files that ovdeploy did not write ({first_few(foreign)}), so it will "
            "not be replaced. Move them, or choose another output with -o."
        )


def _foreign_files(folder: Path, listing: Listing) -> list[str]:
    """Return the names of the files in an output folder that ovdeploy did not write."""
    hashes: dict[str, str | None] = {}
    with contextlib.suppress(ValueError, KeyError, TypeError):
        stored = json.loads(_listing_in(folder, listing) or b"")
        if stored["format"] == listing.format:
            hashes = {**stored["hashes"], listing.file: None}

    def foreign(parent: Path) -> Iterator[str]:
        for path in parent.iterdir():
            name = path.relative_to(folder).as_posix()
            if path.is_dir() and any(listed.startswith(f"{name}/") for listed in hashes):
                yield from foreign(path)
            elif name not in hashes:
                if path.name not in _DESKTOP_LITTER:
                    yield name
            elif listing.keeps_edits and hashes[name] not in (None, file_hash(path)):
                yield f"{name} as it is now"

    return sorted(foreign(folder))


def _listing_in(folder: Path, listing: Listing) -> bytes | None:
    try:
        return (folder / listing.file).read_bytes()
    except OSError:
        return None


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _replace_in_two_steps(new: Path, target: Path, previous: Path) -> None:
    # If this stops in between, the previous bundle is put back when the work folder goes, in this run or the next.
    _move(target, previous)
    _move(new, target)


def _move(source: Path, target: Path) -> None:
    """Rename a file or folder. On Windows it tries for a few seconds, since virus scanners hold new files open."""
    for seconds in _WAITS_ON_WINDOWS if sys.platform == "win32" else ():
        with contextlib.suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(seconds)
    source.replace(target)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, and return whether the system and the file system could do that."""
    if sys.platform not in ("linux", "darwin"):
        return False
    libc = ctypes.CDLL(None)
    # RENAME_EXCHANGE on Linux, and RENAME_SWAP on macOS.
    swap = 2
    # AT_FDCWD.
    current_folder = -100
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(current_folder, bytes(first), current_folder, bytes(second), swap) == 0)
    return hasattr(libc, "renamex_np") and libc.renamex_np(bytes(first), bytes(second), swap) == 0
