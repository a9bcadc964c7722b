"""Reads the polygons and run-length codes of COCO's JSON as a segmenter's masks."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.data.dataset import Dataset
from ovdeploy.data.formats.base import Evidence, MaskReader, Source
from ovdeploy.data.formats.regions import AnnotatedImage, Annotations, Size, from_runs, open_regions, polygon
from ovdeploy.data.text_files import reading
from ovdeploy.signature import Array


class CocoMaskReader(MaskReader[Encoder]):
    """Reads the polygons and run-length masks in COCO's JSON as a segmenter's masks. It claims any JSON file whose top
    level is not a list.
    """

    name = "COCO's polygons and masks"
    evidence = Evidence.ANNOTATIONS

    def detect(self, source: Source) -> Encoder | None:
        if source.suffix != ".json" or not source.mask_encoder or isinstance(source.json, list):
            return None
        return source.mask_encoder

    def read(self, found: Encoder, source: Source) -> Dataset:
        annotations = coco_regions(source.json, source.path)
        return open_regions(annotations, source.path, found, source.options, labelled=source.labelled)


def coco_regions(stored: Any, path: Path) -> Annotations:
    """Return the images in parsed COCO JSON, each with the outlines and masks of its objects."""
    with reading(path, "COCO annotations with polygons or masks"):
        categories = sorted(stored["categories"], key=lambda category: int(category["id"]))
        names = {str(category["id"]): str(category["name"] or category["id"]).strip() for category in categories}
        images = {
            str(image["id"]): AnnotatedImage(
                str(image["file_name"]), (int(image["height"]), int(image["width"])) if image.get("height") else None
            )
            for image in stored["images"]
        }
        if len(images) < len(stored["images"]):
            raise ValueError("several images have the same id")
        outlined = [one for one in stored["annotations"] if one.get("segmentation")]
        for one in outlined:
            if str(one["image_id"]) not in images or str(one["category_id"]) not in names:
                raise ValueError(
                    f"an annotation's image, {one['image_id']}, or class, {one['category_id']}, is not listed"
                )
            name = names[str(one["category_id"])]
            outline = one["segmentation"]
            shapes = [functools.partial(_coco_runs, outline)] if isinstance(outline, dict) else map(polygon, outline)
            images[str(one["image_id"])].regions.extend((name, shape) for shape in shapes)
        boxed = [one for one in stored["annotations"] if not one.get("segmentation") and one.get("bbox")]
        for one in (one for one in boxed if str(one["image_id"]) in images):
            left, top, width, height = map(float, one["bbox"])
            right = left + width
            bottom = top + height
            images[str(one["image_id"])].unknown.append(polygon([left, top, right, top, right, bottom, left, bottom]))
        if outlined and boxed:
            journal.warn(f"Ignoring the pixels of {len(boxed)} object(s) in {path.name} with a box but no outline.")
        # Roboflow lists the project's name as the parent of the classes.
        unused = names.keys() - {str(one["category_id"]) for one in outlined}
        parents = {one.get("supercategory") for one in categories if one.get("supercategory") != one["name"]}
        is_parent = {
            str(one["id"]) for one in categories if one["name"] in parents or one.get("supercategory") == "none"
        }
        dropped = unused & is_parent & {"0"}
        return Annotations(list(images.values()), [name for number, name in names.items() if number not in dropped])


def _coco_runs(stored: Mapping[str, Any], size: Size) -> Array:
    """Return the pixels inside a mask that COCO stores as run lengths, which go down the columns."""
    if tuple(stored["size"]) != size:
        raise ValueError(f"a mask's height and width are {stored['size']}, and the image's are {list(size)}")
    runs = _unpacked(stored["counts"]) if isinstance(stored["counts"], str) else stored["counts"]
    return from_runs(runs, size[0] * size[1]).reshape(size[::-1]).T


def _unpacked(text: str) -> list[int]:
    """Decode the compressed text of a COCO mask's 'counts' into a list of run lengths.

    Each character holds five bits of a signed number, and a sixth bit that is set if the number goes on. From the
    fourth run on, the number is the difference from the run two places earlier.
    """
    runs = list[int]()
    digits = list[int]()
    for code in (ord(character) - ord("0") for character in text):
        digits.append(code % 32)
        if code < 32:
            number = sum(digit * 32**place for place, digit in enumerate(digits))
            number -= 32 ** len(digits) if digits[-1] >= 16 else 0
            runs.append(number + (runs[-2] if len(runs) > 2 else 0))
            digits = []
    return runs
