"""Finds the original model: the float model that a chain of commands began with, and that budgets count from.

Bundles and checkpoints know it only by its fingerprint. The user's cache folder knows where it is, and holds a copy of
one that a verb exported for itself.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle, is_bundle
from ovdeploy.bundle.manifest import MANIFEST_FILE, ONNX_FILE
from ovdeploy.bundle.migration import UNKNOWN_ORIGINAL
from ovdeploy.bundle.shareable import shareable_step
from ovdeploy.bundle.work_folders import is_work_folder, scratch_folder
from ovdeploy.errors import InputError, gist
from ovdeploy.user_cache import cache_folder, entry_name, write_entry

# The oldest copies are removed from the cache when all together take more than this.
_MOST_BYTES_OF_COPIES = 4 * 2**30


def original_mark(bundle: Bundle) -> str | None:
    """Return the fingerprint of the original float model that `bundle` was made from, or None if it is an original
    itself.

    It is "unknown" if the bundle was made from another model, but did not record which.
    """
    folder = Path(bundle).parent
    if not bundle.is_folder and is_bundle(folder):
        return original_mark(Bundle(folder))
    return bundle.manifest.original


def original_of(bundle: Bundle) -> Bundle:
    """Find and return the original float model that `bundle` was made from, or `bundle` itself if it is an original.

    Raise InputError if the original cannot be found on this machine.
    """
    mark = original_mark(bundle)
    if mark is None:
        return bundle
    for place in _places_to_look(bundle, mark):
        with contextlib.suppress(InputError, OSError):
            found = Bundle(place)
            if found.fingerprint == mark or (mark == UNKNOWN_ORIGINAL and _is_first_step_of(bundle, found)):
                return found
    raise InputError(
        "This model was pruned, trained or quantized before, and its accuracy counts from the original model, which "
        "is no longer where it was, or is on another machine. Name that model with --original."
    )


def remember_original(bundle: Bundle) -> str:
    """Note in the user's cache where this original model is, and return the fingerprint by which later bundles name it.

    A bundle in a temporary work folder is copied into the cache instead. One without a fingerprint gives "unknown".
    """
    if bundle.fingerprint is None:
        return UNKNOWN_ORIGINAL
    place = Path(bundle).resolve()
    try:
        entry = _entry_for(bundle.fingerprint)
        if any(map(is_work_folder, place.parents)):
            _keep_copy(bundle, entry.with_suffix(".ov"))
        elif place != entry.with_suffix(".ov").resolve():
            write_entry(entry, os.fsencode(place))
    # RuntimeError: the user has no home folder.
    except (OSError, RuntimeError) as error:
        journal.log.info("The original model is not noted in the cache: %s", gist(error))
    return bundle.fingerprint


def _entry_for(mark: str) -> Path:
    return cache_folder() / "originals" / f"{entry_name(mark)}.path"


def _places_to_look(bundle: Bundle, mark: str) -> Iterator[Path]:
    """Yield the paths at which the original of `bundle` may be, the likeliest first."""
    with contextlib.suppress(OSError, RuntimeError):
        yield Path(os.fsdecode(_entry_for(mark).read_bytes()))
    steps = bundle.manifest.steps
    named = steps[-1].get("recipe", {}).get("model") if steps else None
    if isinstance(named, str):
        yield Path(os.path.normpath(Path(bundle).resolve() / named))
    for folder in (Path(bundle).resolve().parent, Path()):
        with contextlib.suppress(OSError):
            yield from filter(is_bundle, sorted(folder.iterdir()))
    with contextlib.suppress(RuntimeError):
        yield _entry_for(mark).with_suffix(".ov")


def _is_first_step_of(bundle: Bundle, other: Bundle) -> bool:
    """Return whether `other` is the original float model that `bundle` was made from.

    It compares the first step in their manifests, the export, since no two exports have the same timings and errors.
    """
    if original_mark(other) is not None or not other.manifest.steps or not bundle.manifest.steps:
        return False
    return shareable_step(other.manifest.steps[0]) == shareable_step(bundle.manifest.steps[0])


def _keep_copy(bundle: Bundle, copy: Path) -> None:
    """Copy the IR and the tokenizer of a bundle that is about to be deleted into the cache, at `copy`."""
    if not copy.exists():
        copy.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        hashes = {name: value for name, value in bundle.manifest.hashes.items() if not name.startswith(ONNX_FILE)}
        with scratch_folder(copy.parent) as draft:
            for name in hashes:
                shutil.copyfile(Path(bundle) / name, draft / name)
            manifest = dataclasses.replace(bundle.manifest, hashes=hashes)
            (draft / MANIFEST_FILE).write_text(manifest.to_text(), encoding="utf-8")
            draft.rename(copy)
    os.utime(copy)
    _remove_oldest_copies(copy.parent)


def _remove_oldest_copies(folder: Path) -> None:
    newest_first = sorted(folder.glob("*.ov"), key=lambda copy: -copy.stat().st_mtime_ns)
    total = 0
    for position, copy in enumerate(newest_first):
        total += sum(file.stat().st_size for file in copy.iterdir())
        if position > 0 and total > _MOST_BYTES_OF_COPIES:
            shutil.rmtree(copy, ignore_errors=True)
