"""Finds the files that a table or an annotation names, even where their paths have changed."""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
import re
import urllib.parse
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from ovdeploy import journal
from ovdeploy.data.folders import images_below, is_item_file, short_name
from ovdeploy.data.split_names import split_of
from ovdeploy.errors import InputError
from ovdeploy.modalities.base import Modality


def locate(written: str, folder: Path, modality: Modality | None = None) -> Path:
    """Return the path of the file that a table or an annotation in `folder` names as `written`.

    The name may have Windows separators or lack its ending. If no such file exists, return where it was expected.
    """
    name = written.replace("\\", "/")
    places = [folder / written, folder / name, folder / "images" / name, Path(name)]
    if not is_item_file(name, modality):
        usual = sorted(modality.suffixes) if modality and not modality.is_image_like else (".jpg", ".png", ".jpeg")
        places += [Path(f"{place}{suffix}") for place in places[1:3] for suffix in usual]
    return next((path for path in places if os.path.isfile(path)), folder / name)  # noqa: PTH113


def locate_all(written: Sequence[str], listing: Path, modality: Modality | None = None) -> list[Path]:
    """Return a path for each of the file names `written` in the file `listing`. A path need not exist.

    If none of the files is where the listing says, they are sought by name in the folders near it, since labelling
    tools write the paths on their own server. Raise InputError if they are URLs and are not found that way.
    """
    files = [locate(name, listing.parent, modality) for name in written]
    if any(map(os.path.isfile, files)):
        return files
    is_inside = listing.absolute().parent.name.lower() == "annotations"
    root = Path(os.path.normpath(listing.parent / (".." if is_inside else ".")))
    split = split_of(listing.stem)
    by_name = defaultdict(list)
    with contextlib.suppress(InputError):
        for file in images_below(root, modality):
            own = {split_of(part) for part in file.parent.relative_to(root).parts} - {None}
            if not split or not own or split in own:
                by_name[file.name].append(file)
    found = {name: _likeliest(name, by_name, split, root) for name in written}
    matches = [file for file in found.values() if file]
    if matches and len(set(matches)) == len(matches):
        journal.assume(
            f"the files that {listing.name} lists are those of the same names, such as {short_name(matches[0])}"
        )
        return [found[name] or file for name, file in zip(written, files, strict=True)]
    if written and re.match(r"\w+://|/data/(upload|local-files)/", written[0]):
        raise InputError(
            f"{listing} names its images by their place on a server, such as {written[0]}, and nothing is downloaded. "
            f"Copy them into {root}, or a folder in it, each under its own name."
        )
    return files


def _likeliest(written: str, by_name: Mapping[str, list[Path]], split: str | None, root: Path) -> Path | None:
    """Return the file whose path ends most like `written`, or None if there is no single such file."""
    # Label Studio names a local file in the query, and puts eight hexadecimal digits before an upload's name.
    path = re.sub(r"^.*[?&]d=|[?&]\w[\w-]*=.*$", "", written).replace("\\", "/")
    for parts in (path.split("/"), urllib.parse.unquote(path).split("/")):
        scores = {
            file: (
                sum(itertools.takewhile(bool, map(operator.eq, parts[::-1][1:], file.parts[::-1][1:]))),
                split is not None and split in map(split_of, file.parts[:-1]),
            )
            for file in by_name.get(parts[-1]) or by_name.get(re.sub("^[0-9a-f]{8}-", "", parts[-1]), [])
            if not _contradicts(parts[:-1], file.parent.relative_to(root).parts)
        }
        best = [file for file in scores if scores[file] == max(scores.values())]
        if best:
            return best[0] if len(best) == 1 else None
    return None


def _contradicts(written: Sequence[str], found: Sequence[str]) -> bool:
    """Say whether a file in the folders `found` cannot be the one that was listed in the folders `written`, because it
    belongs to another split or lies in a folder of masks.
    """
    splits = [{split_of(folder) for folder in folders} - {None} for folders in (written, found)]
    has_masks = [any(re.fullmatch("(?i)masks?|gt", folder) for folder in folders) for folders in (written, found)]
    return bool(all(splits) and not splits[0] & splits[1]) or (has_masks[1] and not has_masks[0] and bool(written))
