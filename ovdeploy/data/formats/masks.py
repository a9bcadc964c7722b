"""Reads images with a mask file each, in a folder of masks or beside them, and the file that names
the masks' classes.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.dataset import Dataset, Indexed
from ovdeploy.data.file_datasets import Groups, file_dataset
from ovdeploy.data.folders import TARGET_WORDS, children, files_below, images_below, is_item_file, short_name
from ovdeploy.data.formats.base import Evidence, MaskReader, Source
from ovdeploy.data.formats.regions import open_regions
from ovdeploy.data.formats.yolo import yolo_polygons
from ovdeploy.data.label_files import PixelValue, read_labels, read_mask_classes
from ovdeploy.data.labels import has_background, indices_by_name, match_pixel_classes
from ovdeploy.data.options import DataOptions
from ovdeploy.data.sample_folders import descend, tool_exports
from ovdeploy.data.split_names import FOR_CALIBRATING, check_split, choose_split, split_of
from ovdeploy.data.text_files import read_text
from ovdeploy.errors import InputError, first_few
from ovdeploy.modalities.image import Geometry
from ovdeploy.signature import Array
from ovdeploy.tasks.mask_labels import UNSEEN, open_mask, placed_mask
from ovdeploy.tasks.samples import UNLABELLED

Pair = tuple[Path, Path]

_IMAGE_WORDS = re.compile("(jpeg)?images?|imgs?|inputs?|frames?", re.IGNORECASE)
_CLASS_FILE = re.compile(
    r"(_?classes|class_(names|dict)|labelmap|label_colors)\.(txt|csv|json)|labels\.txt|data(set)?\.ya?ml|.*\.names"
)
# Pascal VOC draws the outlines to ignore in this colour.
_VOID_COLOUR = (224, 224, 192)
# How many target images are looked at, to tell masks from pictures.
_MASKS_SEEN = 4
# An image with more different values than this is a picture.
_MOST_CLASSES_IN_A_MASK = 24


def holds_masks(folder: Path, manifest: Manifest, splits: Sequence[str]) -> bool:
    """Tell whether the labels of a folder's images are segmentation masks: files of polygons, or images with so few
    different values that they cannot be pictures.
    """
    with journal.muted(), contextlib.suppress(InputError):
        images = _image_folder(folder, manifest, any_split(splits))
        if masks := _target_folder(images, is_item_file):
            first = (np.atleast_3d(np.asarray(open_mask(file))) for file in images_below(masks)[:_MASKS_SEEN])
            return all(len(np.unique(pixels[..., 0])) <= _MOST_CLASSES_IN_A_MASK for pixels in first)
        return _target_folder(images, _is_text) is not None
    return False


def has_mask_files(images: Path) -> bool:
    """Tell whether a folder's images have mask files, in a folder of masks or beside them."""
    return bool(_target_folder(images, is_item_file) or _masks_beside(images_below(images), images))


def any_split(splits: Sequence[str]) -> Sequence[str]:
    """Return `splits` followed by the names of all splits. With this order of preference, choosing a split never raises
    an error, which suits a mere look at the data's layout.
    """
    return (*splits, *FOR_CALIBRATING)


def may_hold_pairs(source: Source) -> bool:
    """Tell whether the data could be images with a mask or a target image each: it is a folder, and has no labelling
    tool's export.
    """
    return source.is_folder and not tool_exports(children(source.sample_folder)[1], source.task)


@dataclass(frozen=True)
class _MaskFolder:
    """A folder of images, and where their labels are. One of the last three fields is set."""

    encoder: Encoder
    images: Path
    files: list[Path]
    masks: Path | None = None
    masks_beside: dict[Path, Path] | None = None
    polygons: Path | None = None


class MaskFolderReader(MaskReader[_MaskFolder]):
    """Reads images that each have a mask in a folder of masks, else a mask beside them, else a file of polygons."""

    name = "images with a mask each"
    evidence = Evidence.MATCHING_FILES

    def detect(self, source: Source) -> _MaskFolder | None:
        encoder = source.mask_encoder
        if encoder is None or not may_hold_pairs(source):
            return None
        images = _image_folder(source.sample_folder, encoder.manifest, source.splits)
        files = images_below(images)
        if masks := _target_folder(images, is_item_file):
            return _MaskFolder(encoder, images, files, masks=masks)
        if beside := _masks_beside(files, images):
            return _MaskFolder(encoder, images, files, masks_beside=beside)
        if polygons := _target_folder(images, _is_text):
            return _MaskFolder(encoder, images, files, polygons=polygons)
        _refuse_brush_files(files, source.sample_folder)
        return None

    def read(self, found: _MaskFolder, source: Source) -> Dataset:
        encoder = found.encoder
        images = found.images
        if found.polygons:
            names = next(_class_files(images, found.polygons), None)
            texts = [found.polygons / file.relative_to(images).with_suffix(".txt") for file in found.files]
            annotations = yolo_polygons(found.files, texts, names)
            return open_regions(annotations, found.polygons, encoder, source.options, labelled=source.labelled)
        if found.masks:
            journal.note(f"Reading the images in {images}, and their masks in {_shown(found.masks)}")
            files = _listed(found.files, images, source.splits)
            mask_of = _masks_of(files, images, images_below(found.masks), found.masks, is_apart=True)
            where = f"of the same name in {_shown(found.masks)}"
        else:
            mask_of = found.masks_beside or {}
            masks = set(mask_of.values())
            files = [file for file in found.files if file in mask_of or not (file in masks or _is_named_as_mask(file))]
            where = f"beside it, as {short_name(next(iter(mask_of)))} has"
        if not files:
            raise InputError(f"{images} holds no images. Export the data with its images, or copy them there.")
        if not source.labelled:
            return file_dataset([(file, None) for file in files], encoder, source.options)
        if lacking := [file for file in files if file not in mask_of]:
            raise InputError(f"{lacking[0]} has no mask {where}. Add the mask, or remove the image.")
        pairs = [(file, mask_of[file]) for file in files]
        return open_pairs(pairs, images, found.masks or images, encoder, source.options)


def open_pairs(
    pairs: Sequence[Pair],
    images: Path,
    masks: Path,
    encoder: Encoder,
    options: DataOptions,
    groups: Groups | None = None,
) -> Indexed:
    """Return a dataset of pairs of an image and its mask file. A file that names the classes is sought near the two
    folders.
    """
    class_file = next(_class_files(images, masks), None)
    classes, names = _classes(class_file, encoder.manifest) if class_file else ({}, None)
    read = functools.partial(_mask, classes=classes, class_file=class_file)
    entries = [(image, functools.partial(read, target)) for image, target in pairs]
    dataset = file_dataset(entries, encoder, options, groups)
    dataset.class_names = names
    return dataset


def _image_folder(folder: Path, manifest: Manifest, splits: Sequence[str]) -> Path:
    """Return the subfolder of images that has a folder of masks beside it, or else the folder itself."""
    subfolders = children(folder)[0]
    with_targets = [
        sub.name for sub in subfolders if any(_holds_targets_of(sub.name, other.name) for other in subfolders)
    ]
    name = with_targets[0] if len(with_targets) == 1 else choose_split(with_targets, splits)
    if with_targets and not name:
        raise InputError(f"{folder} holds several sets of images and masks ({first_few(with_targets)}); name one.")
    check_split(name or "", splits, folder)
    return descend(folder / name, manifest, splits) if name else folder


def _holds_targets_of(images: str, targets: str) -> bool:
    """Tell whether, by their names, the folder `targets` holds the labels of the folder `images`, as val_masks does for
    val_images.
    """
    rests = {
        re.sub(r"[\W_]", "", _IMAGE_WORDS.sub("", TARGET_WORDS.sub("", name))).lower() for name in (images, targets)
    }
    return len(rests) == 1 and len(TARGET_WORDS.findall(targets)) > len(TARGET_WORDS.findall(images))


def _target_folder(images: Path, is_target: Callable[[str], bool]) -> Path | None:
    """Return the folder with the label files of a folder of images, such as masks/val for images/val, or None."""
    images = images.absolute()
    for top in (images, *images.parents[:2]):
        # A parent need not be readable.
        with contextlib.suppress(InputError):
            twins = [sibling for sibling in children(top.parent)[0] if _holds_targets_of(top.name, sibling.name)]
            for twin in sorted(twins, key=lambda twin: "mask" not in twin.name.lower()):
                found = twin / images.relative_to(top)
                if found.is_dir() and any(is_target(file.name) for file in files_below(found)):
                    return found
    return None


def _is_text(name: str) -> bool:
    return name.lower().endswith(".txt")


def _shown(path: Path) -> Path:
    """Return a path as messages show it: relative, if it is below the working folder."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _listed(files: list[Path], images: Path, splits: Sequence[str]) -> list[Path]:
    """Return the images that the preferred split's list in ImageSets/Segmentation names, or all if
    there are no lists.
    """
    folder = images.absolute().parent / "ImageSets" / "Segmentation"
    lists = {file.stem: file for file in children(folder)[1] if _is_text(file.name)} if folder.is_dir() else {}
    if not lists:
        return files
    if split := choose_split(lists, splits):
        check_split(split, splits, folder)
        journal.note(f"Using the images that {_shown(lists[split])} lists")
        lists = {split: lists[split]}
    names = {line.strip().replace("\\", "/") for file in lists.values() for line in read_text(file).splitlines()}
    return [file for file in files if file.relative_to(images).with_suffix("").as_posix() in names]


def _masks_beside(files: list[Path], folder: Path) -> dict[Path, Path]:
    """Return each image's mask within the same folder, as 7_mask.png, masks/7.png or 7.png is for 7.jpg."""
    for inner in (sub for sub in children(folder)[0] if TARGET_WORDS.fullmatch(sub.name)):
        own = [file for file in files if not file.is_relative_to(inner)]
        if found := _masks_of(own, folder, images_below(inner), inner, is_apart=True):
            return found
    if found := _masks_of(files, folder, files, folder, is_apart=False):
        return found
    pngs = {file.with_suffix(""): file for file in files if file.suffix.lower() == ".png"}
    photos = {file: pngs.get(file.with_suffix("")) for file in files if file.suffix.lower() != ".png"}
    return {photo: png for photo, png in photos.items() if png} if all(photos.values()) else {}


def _is_named_as_mask(file: Path) -> bool:
    return bool(re.search(f"[-_. ]({TARGET_WORDS.pattern})$", file.stem, re.IGNORECASE))


def _masks_of(files: list[Path], images: Path, targets: list[Path], masks: Path, *, is_apart: bool) -> dict[Path, Path]:
    """Return a dict from each image in `files` to its mask among `targets`, leaving out the images without one.

    They are matched by their paths below the folders `images` and `masks`, apart from words such as _mask. If
    `is_apart`, the masks have their own folder, so a mask may also have its image's name, alone or with any suffix.
    Raise InputError if an image has several masks.
    """
    found: dict[Path, Path] = {}
    affixes = [f"[-_. ]?({TARGET_WORDS.pattern})$", f"^({TARGET_WORDS.pattern})[-_. ]?"]
    image_affix = f"[-_. ]?({_IMAGE_WORDS.pattern})$|^({_IMAGE_WORDS.pattern})[-_. ]?"
    for affix in ["$", *affixes, "[-_.][^-_.]+$"] if is_apart else affixes:
        taken = set(found.values())
        by_name = dict[tuple[Path, str], list[Path]]()
        for mask in targets:
            stem, count = re.subn(affix, "", mask.stem, count=1, flags=re.IGNORECASE)
            if count and mask not in taken and mask not in found:
                by_name.setdefault((mask.parent.relative_to(masks), stem), []).append(mask)
        for file in (file for file in files if by_name and file not in found and file not in taken):
            place = file.parent.relative_to(images)
            stems = file.stem, file.name, re.sub(image_affix, "", file.stem, count=1, flags=re.IGNORECASE)
            own = next((by_name[place, stem] for stem in stems if (place, stem) in by_name), [])
            if len(own) > 1:
                raise InputError(
                    f"{file} has several masks ({first_few(mask.name for mask in own)}). Keep one, which holds a "
                    "class for each pixel."
                )
            if own:
                found[file] = own[0]
    return found


def _refuse_brush_files(files: list[Path], folder: Path) -> None:
    """Refuse a folder of Label Studio's brush masks, whose names do not tell their images."""
    if files and all(re.match(r"task-\d+-annotation-\d+", file.name) for file in files):
        raise InputError(
            f"{folder} holds Label Studio's brush masks, whose names do not tell their images. Export the project as "
            "JSON instead, and put that file beside the images."
        )


def _class_files(images: Path, masks: Path) -> Iterator[Path]:
    """Yield the files that may name the masks' classes, from the masks' folder up to the data set's root."""
    images = images.absolute()
    masks = masks.absolute()
    root = next(folder for folder in (images, *images.parents) if masks.is_relative_to(folder))
    root = root.parent if split_of(root.name) else root
    for folder in dict.fromkeys([masks, *masks.parents, images, *images.parents]):
        if folder.is_relative_to(root):
            named = (file for file in children(folder)[1] if _CLASS_FILE.fullmatch(file.name.lower()))
            yield from (_shown(file) for file in named if not file.suffix.endswith("ml") or "names" in read_text(file))


def _classes(file: Path, manifest: Manifest) -> tuple[dict[PixelValue, int], tuple[str, ...] | None]:
    """Read a file of class names. Return the model's class index for each value or colour in the masks, and the names
    if the model had none. The dict is empty if the masks hold the model's own indices.
    """
    stated = read_mask_classes(file)
    count = manifest.class_count
    names: Mapping[PixelValue, str] = stated or dict(enumerate(read_labels(file)))
    known = indices_by_name(names.values(), manifest)
    fit_as_they_are = all(isinstance(value, int) and value < (count or UNLABELLED) for value in names)
    # A plain list that leaves out the background does not tell each name's value.
    if count != len(names) and fit_as_they_are and not (known and (stated or has_background(names.values()))):
        if list(known.values()) != sorted(known.values()):
            raise InputError(
                f"{file} lists {first_few(known)} in another order than the model's labels, and does not say which "
                "value each has in the masks. List every class in the order of its value, the background too."
            )
        journal.assume(f"the masks hold the model's own class numbers, whatever {file.name} calls them")
        return {}, None
    match = match_pixel_classes(list(names.values()), manifest, str(file))
    classes = {value: match.indices.get(name, UNSEEN) for value, name in names.items()}
    # Grey masks number the colours in their order, and a list of values may leave out 0, the background.
    by_number: dict[PixelValue, int] = dict(enumerate(classes.values()))
    is_by_colour = any(isinstance(value, tuple) for value in names)
    return (by_number if is_by_colour else {0: match.indices.get("", UNSEEN)}) | classes, match.learned_names


def _mask(path: Path, geometry: Geometry, classes: Mapping[PixelValue, int], class_file: Path | None) -> Array:
    """Read a mask file as the model's class indices, cropped as its image is."""
    image = open_mask(path)
    if image.size[::-1] != geometry.original:
        raise InputError(
            f"{path} is {image.width}×{image.height}, and its image is {geometry.original[1]}×{geometry.original[0]}. "
            "A mask must have its image's size."
        )
    numbers, values = _values_in(image, classes)
    if not classes and any(isinstance(value, tuple) for value in values):
        raise InputError(
            f"{path} must hold one class index for each pixel, not colours. Or put a labelmap.txt beside the masks' "
            "folder, with a line such as road:128,64,128 for each class. For pictures, pass --task image-to-image."
        )
    table: dict[PixelValue, Any] = {value: value for value in ((UNLABELLED,) if classes else values)}
    table |= {_VOID_COLOUR: UNSEEN, **classes}
    if unknown := [value for value in values if value not in table]:
        raise InputError(
            f"{path} has pixels of {first_few(unknown, 3)}, which {class_file} does not list. Add the class there; "
            "or if the mask was smoothed or saved as JPEG, export it again as PNG."
        )
    return placed_mask(np.array([table[value] for value in values])[numbers], geometry)


def _values_in(image: Image.Image, classes: Mapping[PixelValue, int]) -> tuple[Array, list[PixelValue]]:
    """Return for each pixel its place among the mask's different values or colours, and the list of those."""
    if image.mode == "P" and any(isinstance(value, tuple) for value in classes):
        numbers, colours = _values_in(image.convert("RGBA"), classes)
        if all(colour in classes or colour == _VOID_COLOUR for colour in colours):
            return numbers, colours
    pixels = np.atleast_3d(np.asarray(image)).astype(np.int32)
    if pixels.shape[2] < 3:
        values, numbers = np.unique(pixels[..., 0], return_inverse=True)
        return numbers.reshape(pixels.shape[:2]), values.tolist()
    codes, numbers = np.unique(pixels[..., 0] << 16 | pixels[..., 1] << 8 | pixels[..., 2], return_inverse=True)
    triples = [(code >> 16, code >> 8 & 255, code & 255) for code in codes.tolist()]
    is_grey = all(len(set(colour)) == 1 for colour in triples) and not all(colour in classes for colour in triples)
    return numbers.reshape(pixels.shape[:2]), [colour[0] if is_grey else colour for colour in triples]
