"""Reads a detector's images that each have a label file of their own name: YOLO's text, or Pascal VOC's XML."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.file_datasets import Entry
from ovdeploy.data.folders import IMAGE_FOLDERS, images_below, subfolder_named
from ovdeploy.data.formats.base import BoxReader, Evidence, Source
from ovdeploy.data.formats.voc import XML_FOLDERS, voc_entries, xml_files
from ovdeploy.data.formats.yolo import class_names, label_files, listed_images, yolo_entries
from ovdeploy.data.sample_folders import descend
from ovdeploy.errors import InputError


class BoxFilesReader(BoxReader[list[Path]]):
    """Reads the images in a folder with their label files. Where there are no such files, the images have no labels."""

    name = "images with a label file each"
    evidence = Evidence.MATCHING_FILES

    def detect(self, source: Source) -> list[Path] | None:
        if not source.is_folder:
            return None
        folder = source.sample_folder
        if inside := subfolder_named(folder, IMAGE_FOLDERS):
            folder = descend(inside, source.manifest, source.splits)
        return images_below(folder) or None

    def entries(self, found: list[Path], source: Source) -> list[Entry]:
        return _with_labels(found, source.sample_folder, source.manifest, labelled=source.labelled)


class ImageListReader(BoxReader[list[Path]]):
    """Reads the images that a text file lists, one on each line, with their label files."""

    name = "a list of images with a label file each"
    evidence = Evidence.MATCHING_FILES

    def detect(self, source: Source) -> list[Path] | None:
        if source.suffix != ".txt":
            return None
        return listed_images(source.path) or None

    def entries(self, found: list[Path], source: Source) -> list[Entry]:
        return _with_labels(found, source.path.parent, source.manifest, labelled=source.labelled)


def _with_labels(images: Sequence[Path], folder: Path, manifest: Manifest, *, labelled: bool) -> list[Entry]:
    """Return each image with the objects in its YOLO text file, or else in its VOC XML file, or else without labels.

    `folder` may be the one that holds images/, or lie inside images/.
    """
    if not labelled:
        return [(image, None) for image in images]
    lineage = [folder.absolute(), *folder.absolute().parents[:2]]
    root = next((top.parent for top in lineage if top.name.lower() in IMAGE_FOLDERS), folder)
    labels = label_files(images)
    stems = {name for image in images for name in (image.stem, image.name)}
    if first := next(filter(None, labels), None):
        # Roboflow keeps its data.yaml above each split's folder.
        places = (root, root / "labels", first.parent, root.absolute().parent)
        return yolo_entries(images, class_names(places), manifest, folder)
    files = xml_files(folder) or xml_files(subfolder_named(root, XML_FOLDERS))
    if any(file.stem in stems for file in files):
        return voc_entries(images, files, manifest, folder)
    if place := subfolder_named(root, XML_FOLDERS):
        raise InputError(f"{place} holds no .txt file or .xml file with the name of an image in {folder}.")
    return [(image, None) for image in images]
