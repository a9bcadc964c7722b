"""Reads Pascal VOC's annotations: an XML file for each image, as LabelImg, CVAT and Roboflow write them too."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.file_datasets import Entry, checked_against_size, require_most_labelled
from ovdeploy.data.folders import IMAGE_FOLDERS, children, files_below, images_below, is_item_file, subfolder_named
from ovdeploy.data.formats.base import BoxReader, Evidence, Source
from ovdeploy.data.labels import indices_by_name, match_numbered_classes
from ovdeploy.data.split_names import check_split, file_of_split
from ovdeploy.data.text_files import read_text
from ovdeploy.errors import InputError, first_few, gist
from ovdeploy.tasks.samples import Objects

# What the folders of the XML files are called.
XML_FOLDERS = ("annotations", "labels", "xmls", "xml")
_EDGES = ("xmin", "ymin", "xmax", "ymax")


@dataclass(frozen=True)
class VocObject:
    """An object in a VOC file. Its box is left, top, right and bottom, in pixels from 0."""

    name: str
    box: tuple[float, ...]
    is_difficult: bool


def parse_voc(text: str, file: Path) -> tuple[list[VocObject], tuple[int, int]]:
    """Return the objects in a VOC file's text, and the image's width and height, which are 0 if it
    does not give them.
    """
    if not text.strip():
        return [], (0, 0)
    try:
        root = ElementTree.fromstring(text.strip())
        if root.tag != "annotation":
            raise ValueError(f"it begins with <{root.tag}>, and not <annotation>")
        # The challenge counts pixels from 1, and includes the last. Roboflow adds 1 to every edge.
        source = root.findtext("source/database", "")
        shifts = (1, 1, 1, 1) if "roboflow" in source.lower() else (1, 1, 0, 0) if "VOC" in source else (0, 0, 0, 0)
        sides = (root.findtext(f"size/{side}", "").strip() for side in ("width", "height"))
        width, height = (int(side) if side.isdecimal() else 0 for side in sides)
        return [_object(element, shifts) for element in root.findall("object")], (width, height)
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(f"{file} is not a Pascal VOC annotation: {gist(error)}.") from error


def _object(element: ElementTree.Element, shifts: Sequence[int]) -> VocObject:
    name = element.findtext("name", "").strip()
    texts = [element.findtext(f"bndbox/{edge}", "") for edge in _EDGES]
    if not name or not all(text.strip() for text in texts):
        raise ValueError(f"an object lacks its name, or a bndbox with {', '.join(_EDGES)}")
    left, top, right, bottom = edges = [float(text.replace(",", ".")) for text in texts]
    if not all(map(math.isfinite, edges)):
        raise ValueError(f"the box of a '{name}' is not four numbers")
    # A box that was dragged from its lower right corner is saved that way by some tools.
    box = np.subtract([min(left, right), min(top, bottom), max(left, right), max(top, bottom)], shifts)
    return VocObject(name, tuple(box.tolist()), element.findtext("difficult", "").strip().lower() in ("1", "true"))


def voc_entries(images: Sequence[Path], files: Sequence[Path], manifest: Manifest, where: Path) -> list[Entry]:
    """Return each image with the objects in the one of the XML `files` that has its name. If several have that name,
    the one whose folder is named as the image's is used. An image without a file has no objects.
    """
    by_stem: dict[str, list[Path]] = {}
    for file in files:
        by_stem.setdefault(file.stem, []).append(file)
    paired = [_own_file(image, by_stem.get(image.stem) or by_stem.get(image.name, [])) for image in images]
    if not any(paired):
        raise InputError(f"No .xml file in {where} has the name of an image.")
    require_most_labelled(images, paired, where)
    parsed = [parse_voc(read_text(file), file) if file else ([], (0, 0)) for file in paired]
    classes = _classes({one.name for objects, _ in parsed for one in objects}, manifest, where)
    entries = []
    for image, xml, (objects, size) in zip(images, paired, parsed, strict=True):
        target = Objects(
            np.reshape([one.box for one in objects], (-1, 4)),
            np.array([classes[one.name] for one in objects], np.int64),
            difficult=np.array([one.is_difficult for one in objects], bool),
        )
        entries.append((image, checked_against_size(target, size, f"In {xml}, {image.name}")))
    return entries


def _own_file(image: Path, files: Sequence[Path]) -> Path | None:
    own = files if len(files) < 2 else [file for file in files if file.parent.name == image.parent.name]
    if len(files) > 1 and len(own) != 1:
        raise InputError(f"Several annotations have the name of {image}: {first_few(files, 3)}.")
    return own[0] if own else None


def _classes(names: set[str], manifest: Manifest, where: Path) -> dict[str, int]:
    """Return the model's class for each object name, matched by name or as a number."""
    known = indices_by_name(names, manifest)
    if len(known) == len(names):
        return known
    if all(name.isdecimal() for name in names):
        numbers = match_numbered_classes({int(name) for name in names}, {}, manifest, where)
        return {name: numbers[int(name)] for name in names}
    labels = f" ({first_few(manifest.labels)})" if manifest.labels else ", which has no class names"
    raise InputError(
        f"The classes {first_few(sorted(names - known.keys()))} in {where} match no label of the model{labels}. "
        "Rename them, or export the model with --labels."
    )


def xml_files(folder: Path | None) -> list[Path]:
    """Return the XML files in a folder and its subfolders, or none if there is no folder."""
    return [file for file in files_below(folder) if file.suffix.lower() == ".xml"] if folder else []


def _in_voc_root(root: Path, listing: Path, manifest: Manifest, *, labelled: bool) -> list[Entry]:
    """Return the images that a split's list names, with their objects, from a folder in Pascal VOC's layout."""
    pictures = subfolder_named(root, IMAGE_FOLDERS) or root
    by_id = {image.relative_to(pictures).with_suffix("").as_posix(): image for image in images_below(pictures)}
    ids = [line.strip() for line in read_text(listing).splitlines() if line.strip()]
    ids = [name.rpartition(".")[0] if name not in by_id and is_item_file(name) else name for name in ids]
    if not ids:
        raise InputError(f"{listing} lists no images. Name the list of another split.")
    if missing := [name for name in ids if name not in by_id]:
        raise InputError(f"{listing} lists images that are not in {pictures}: {first_few(missing, 3)}.")
    if not labelled:
        return [(by_id[name], None) for name in ids]
    return voc_entries([by_id[name] for name in ids], xml_files(subfolder_named(root, XML_FOLDERS)), manifest, root)


class VocSplitReader(BoxReader[Path]):
    """Reads the images that a split's list in Pascal VOC's ImageSets/ names, with their XML files."""

    name = "a split of Pascal VOC"
    evidence = Evidence.LAYOUT

    def detect(self, source: Source) -> Path | None:
        if not source.is_folder:
            is_listing = source.suffix == ".txt" and source.path.parent.parent.name == "ImageSets"
            return source.path if is_listing else None
        lists = source.sample_folder / "ImageSets" / "Main"
        return file_of_split(children(lists)[1], source.splits) if lists.is_dir() else None

    def entries(self, found: Path, source: Source) -> list[Entry]:
        if source.is_folder:
            check_split(found.stem, source.splits, found.parent)
            journal.note(f"Using {found}")
        return _in_voc_root(found.parents[2], found, source.manifest, labelled=source.labelled)
