"""Finds a detector's annotations in a file or a folder: COCO's JSON, YOLO's text files or Pascal VOC's XML."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ovdeploy import journal
from ovdeploy.bundle.folder import Manifest
from ovdeploy.data.annotations import coco_entries
from ovdeploy.data.file_datasets import Entry
from ovdeploy.data.folders import (
    check_split,
    children,
    choose_file,
    descend,
    file_of_split,
    files_below,
    images_below,
    is_item_file,
)
from ovdeploy.data.text_files import read_text
from ovdeploy.data.voc_xml import voc_entries
from ovdeploy.data.yolo_labels import (
    YAML_SUFFIXES,
    class_names,
    config_entries,
    label_files,
    listed_images,
    yolo_entries,
)
from ovdeploy.errors import InputError, first_few

_IMAGE_FOLDERS, _XML_FOLDERS = ("images", "jpegimages"), ("annotations", "labels", "xmls", "xml")


def box_entries(path: Path, manifest: Manifest, splits: Sequence[str], *, labelled: bool = True) -> list[Entry] | None:
    """None for a file of another kind. Images without any annotation come without labels."""
    if path.is_dir():
        return _in_folder(path, manifest, splits, labelled=labelled)
    suffix = path.suffix.lower()
    if suffix in YAML_SUFFIXES:
        return config_entries(path, manifest, splits, required=True, labelled=labelled)
    if suffix == ".txt" and path.parent.parent.name == "ImageSets":
        return _in_voc_root(path.parents[2], path, manifest, labelled=labelled)
    if suffix == ".txt" and (images := listed_images(path)):
        return _with_labels(images, path.parent, manifest, labelled=labelled)
    return coco_entries(path, manifest, labelled=labelled) if suffix == ".json" else None


def _in_folder(start: Path, manifest: Manifest, splits: Sequence[str], *, labelled: bool) -> list[Entry] | None:
    for config in (file for file in children(start)[1] if file.suffix.lower() in YAML_SUFFIXES):
        if found := config_entries(config, manifest, splits, required=False, labelled=labelled):
            return found
    folder, files = start, _coco_files(start)
    if not files and (folder := descend(start, manifest, splits)) != start:
        files = _coco_files(folder)
    if files:
        file = choose_file(files, folder, splits)
        journal.note(f"Using {file}")
        return coco_entries(file, manifest, labelled=labelled)
    if (lists := folder / "ImageSets" / "Main").is_dir() and (listing := file_of_split(children(lists)[1], splits)):
        check_split(listing.stem, splits, lists)
        journal.note(f"Using {listing}")
        return _in_voc_root(folder, listing, manifest, labelled=labelled)
    inside = _named(folder, _IMAGE_FOLDERS)
    images = images_below(descend(inside, manifest, splits) if inside else folder)
    return _with_labels(images, folder, manifest, labelled=labelled) if images else None


def _named(folder: Path, names: Sequence[str]) -> Path | None:
    return next((sub for sub in children(folder)[0] if sub.name.lower() in names), None)


def _coco_files(folder: Path) -> list[Path]:
    nested = _named(folder, ("annotations",))
    files = [*children(folder)[1], *(children(nested)[1] if nested else ())]
    found = [file for file in files if file.suffix.lower() == ".json"]
    # Labelling tools leave other JSON beside YOLO's and VOC's files.
    if any(file.suffix.lower() == ".xml" for file in files) or _named(folder, ("labels",)):
        found = [file for file in found if '"annotations"' in read_text(file)]
    return [file for file in found if file.name.startswith("instances")] or found


def _xml_files(folder: Path | None) -> list[Path]:
    return [file for file in files_below(folder) if file.suffix.lower() == ".xml"] if folder else []


def _in_voc_root(root: Path, listing: Path, manifest: Manifest, *, labelled: bool) -> list[Entry]:
    pictures = _named(root, _IMAGE_FOLDERS) or root
    by_id = {image.relative_to(pictures).with_suffix("").as_posix(): image for image in images_below(pictures)}
    ids = [line.strip() for line in read_text(listing).splitlines() if line.strip()]
    ids = [name.rpartition(".")[0] if name not in by_id and is_item_file(name) else name for name in ids]
    if missing := [name for name in ids if name not in by_id]:
        raise InputError(f"{listing} lists images that are not in {pictures}: {first_few(missing, 3)}.")
    if not labelled:
        return [(by_id[name], None) for name in ids]
    return voc_entries([by_id[name] for name in ids], _xml_files(_named(root, _XML_FOLDERS)), manifest, root)


def _with_labels(images: Sequence[Path], folder: Path, manifest: Manifest, *, labelled: bool) -> list[Entry]:
    """The folder named may be the one that holds images/, or lie inside images/."""
    if not labelled:
        return [(image, None) for image in images]
    lineage = [folder.absolute(), *folder.absolute().parents[:2]]
    root = next((top.parent for top in lineage if top.name.lower() in _IMAGE_FOLDERS), folder)
    labels, stems = label_files(images), {name for image in images for name in (image.stem, image.name)}
    if first := next(filter(None, labels), None):
        # Roboflow keeps its data.yaml above each split's folder.
        places = (root, root / "labels", first.parent, root.absolute().parent)
        return yolo_entries(images, class_names(places), manifest, folder)
    files = _xml_files(folder) or _xml_files(_named(root, _XML_FOLDERS))
    if any(file.stem in stems for file in files):
        return voc_entries(images, files, manifest, folder)
    if place := _named(root, _XML_FOLDERS):
        raise InputError(f"{place} holds no .txt file or .xml file with the name of an image in {folder}.")
    return [(image, None) for image in images]
