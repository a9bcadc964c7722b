"""Reads the split that YOLO's data.yaml names, for a detector or for a segmenter."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.data.dataset import Dataset
from ovdeploy.data.file_datasets import Entry, file_dataset
from ovdeploy.data.folders import images_below
from ovdeploy.data.formats.base import BoxReader, Evidence, MaskReader, Source
from ovdeploy.data.formats.masks import any_split, has_mask_files
from ovdeploy.data.formats.regions import open_regions
from ovdeploy.data.formats.yolo import (
    YAML_SUFFIXES,
    class_names_in,
    label_files,
    listed_images,
    path_tails,
    read_config,
    yolo_entries,
    yolo_polygons,
)
from ovdeploy.data.split_names import FOR_CALIBRATING, check_split, choose_split, split_of
from ovdeploy.errors import InputError


class DataYaml:
    """A data.yaml file. It is parsed once, and each split's images are looked for once."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.settings = read_config(file)
        self._images: dict[str, list[Path] | None] = {}

    def split_among(self, splits: Sequence[str]) -> str | None:
        """Return the file's key for the most preferred of these splits, or None if it names none of them."""
        return choose_split((key for key in self.settings if str(key).lower() == split_of(str(key))), splits)

    def images_of(self, split: str | None) -> list[Path] | None:
        """Return the images of a split, or None if a place that the file names for it does not exist."""
        if split is None:
            return None
        if split not in self._images:
            self._images[split] = self._find_images(split)
        return self._images[split]

    def use(self, splits: Sequence[str]) -> list[Path]:
        """Return the images of the most preferred split, and tell the user which split that is. Raise InputError if the
        file names no split that may be used, or if its images are missing.
        """
        split = self.split_among(splits)
        images = self.images_of(split)
        if split is None or images is None:
            problem = "it names no 'val', 'test' or 'train'"
            if split:
                problem = f"its '{split}' is {self.settings[split]}, which is not there"
            raise InputError(
                f"The images of {self.file} cannot be found: {problem}. Paths start at its 'path', or beside it."
            )
        check_split(split, splits, self.file)
        journal.note(f"Using the split '{split}' of {self.file}")
        if not images:
            raise InputError(f"The split '{split}' of {self.file} holds no images.")
        return images

    def _find_images(self, split: str) -> list[Path] | None:
        written = self.settings[split]
        names = written if isinstance(written, list) else [written]
        places = [place for name in names if (place := self._locate(str(name)))]
        if not places or len(places) < len(names):
            return None
        return [image for at in places for image in (images_below(at) if at.is_dir() else listed_images(at))]

    def _locate(self, written: str) -> Path | None:
        """Return the existing folder or list that a split's path stands for, or None if there is none.

        'path' often names a folder on another machine, and Roboflow's splits begin with a ../ that leads nowhere.
        """
        root = str(self.settings.get("path", "")).replace("\\", "/")
        beside = self.file.parent
        roots = (beside / root, beside, beside / Path(root).name, Path(root))
        places = (top / tail for tail in path_tails(written.replace("\\", "/")) for top in roots)
        return next((place for place in places if place.exists()), None)


def _yaml_files(source: Source) -> list[Path]:
    return [file for file in source.files if file.suffix.lower() in YAML_SUFFIXES]


class YoloBoxReader(BoxReader[DataYaml]):
    """Reads a detector's images and boxes from the split that YOLO's data.yaml names. If the user named a folder, a
    YAML file in it is used only if that split's images exist.
    """

    name = "YOLO's boxes"
    evidence = Evidence.DESCRIPTION

    def detect(self, source: Source) -> DataYaml | None:
        for config in map(DataYaml, _yaml_files(source)):
            if source.is_file or config.images_of(config.split_among(source.splits)) is not None:
                return config
        return None

    def entries(self, found: DataYaml, source: Source) -> list[Entry]:
        images = found.use(source.splits)
        if not source.labelled:
            return [(image, None) for image in images]
        names = class_names_in(found.settings, found.file)
        return yolo_entries(images, names, source.manifest, found.file, has_keypoints="kpt_shape" in found.settings)


@dataclass(frozen=True)
class _SegmenterYaml:
    config: DataYaml
    encoder: Encoder
    # Each image's file of polygons. The list is empty where the labels are not polygons.
    polygon_files: list[Path | None]


class YoloMaskReader(MaskReader[_SegmenterYaml]):
    """Reads a segmenter's images and polygons from the split that YOLO's data.yaml names.

    If the images have no polygons and the user named the YAML file itself, their folder is passed on to another reader.
    A YAML file without polygons that merely lies in the named folder is ignored.
    """

    name = "YOLO's polygons"
    evidence = Evidence.DESCRIPTION

    def detect(self, source: Source) -> _SegmenterYaml | None:
        if source.mask_encoder is None:
            return None
        for file in _yaml_files(source):
            try:
                config = DataYaml(file)
            except InputError:
                if source.is_file:
                    raise
                # Training leaves other settings beside the data, and those may not even be readable.
                continue
            polygon_files = _polygon_files(config, source.splits)
            if polygon_files or source.is_file:
                return _SegmenterYaml(config, source.mask_encoder, polygon_files)
        return None

    def read(self, found: _SegmenterYaml, source: Source) -> Dataset | Source:
        config = found.config
        if not found.polygon_files:
            return source.at(_image_folder(config, source.splits))
        images = config.use(source.splits)
        if not source.labelled:
            return file_dataset([(image, None) for image in images], found.encoder, source.options)
        annotations = yolo_polygons(images, found.polygon_files, config.file)
        return open_regions(annotations, config.file, found.encoder, source.options, labelled=True)


def _polygon_files(config: DataYaml, splits: Sequence[str]) -> list[Path | None]:
    """Return the label file of each image in the preferred split, or an empty list if the labels are no polygons.

    Mask files win over label files, where the images have both.
    """
    if "names" not in config.settings:
        return []
    with contextlib.suppress(InputError):
        images = config.images_of(config.split_among(any_split(splits)))
        if images and not has_mask_files(images[0].parent):
            files = label_files(images)
            return files if any(files) else []
    return []


def _image_folder(config: DataYaml, splits: Sequence[str]) -> Path:
    """Return the folder of images that a data.yaml without polygons stands for: its split's, or else its own."""
    if not any(key in FOR_CALIBRATING for key in config.settings):
        journal.note(f"Using the folder of {config.file}, which names no split")
        return config.file.parent
    images = config.use(splits)
    folder = Path(os.path.commonpath([image.absolute().parent for image in images]))
    if {image.absolute() for image in images} != set(images_below(folder)):
        raise InputError(
            f"The images that {config.file} lists have no polygons, and masks are read only for a whole folder of "
            "images. Name that folder, or a table of the images and their masks."
        )
    return folder
