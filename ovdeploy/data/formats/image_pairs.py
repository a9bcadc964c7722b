"""Reads pairs of an image and its target image, in two folders side by side."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.dataset import Dataset
from ovdeploy.data.file_datasets import file_dataset
from ovdeploy.data.folders import children, files_below, images_below, is_item_file, short_name
from ovdeploy.data.formats.base import Evidence, Reader, Source
from ovdeploy.data.formats.masks import holds_masks, may_hold_pairs
from ovdeploy.data.sample_folders import descend
from ovdeploy.errors import InputError, first_few
from ovdeploy.tasks.image_to_image import ImageToImage
from ovdeploy.tasks.label_reading import target_from
from ovdeploy.tasks.samples import Mask, TargetImage

_INPUTS = {"lr", "lq", "low", "lowres", "noisy", "noise", "blur", "blurred", "blurry", "hazy", "rainy", "dark"}
_INPUTS |= {"degraded", "input", "source", "src"}
_TARGETS = {"hr", "hq", "high", "highres", "clean", "sharp", "clear", "depth", "reference"}
# These count only in a name without another such word: hr_images holds targets.
_PLAIN_INPUTS = {"image", "img", "rgb", "photo", "x"}
# A segmenter's masks may be in such a folder too.
_PLAIN_TARGETS = {"target", "gt", "groundtruth", "truth", "label", "output", "original", "y"}
_SCALE = re.compile(r"[_-]?x\d+$")


class ImagePairReader(Reader[tuple[Path, Path]]):
    """Reads a folder of inputs beside a folder of target images, such as lr/ and hr/.

    It also serves a model that is only guessed to be a segmenter, unless the targets are evidently masks.
    """

    name = "pairs of images"
    evidence = Evidence.LAYOUT
    label_types = (TargetImage, Mask)

    def detect(self, source: Source) -> tuple[Path, Path] | None:
        manifest = source.manifest
        is_expected = source.task.label_type is TargetImage
        if not is_expected and (manifest.task_known or not ImageToImage.accepts(manifest.signature.outputs)):
            return None
        if not may_hold_pairs(source):
            return None
        if source.mask_encoder and holds_masks(source.sample_folder, manifest, source.splits):
            return None
        return _inputs_and_targets(source.sample_folder, is_expected=is_expected, labelled=source.labelled)

    def read(self, found: tuple[Path, Path], source: Source) -> Dataset:
        inputs, targets = (_inside(folder, source.manifest, source.splits) for folder in found)
        images = images_below(inputs)
        if not images:
            raise InputError(f"{inputs} holds no images.")
        if not source.labelled:
            return file_dataset([(image, None) for image in images], source.encoder, source.options)
        journal.note(f"Using the images in {inputs}, with their targets in {targets}")
        task = ImageToImage(dataclasses.replace(source.manifest, task=ImageToImage.name, task_known=True))
        files = [file for file in files_below(targets) if is_item_file(file.name) or file.suffix.lower() == ".npy"]
        pairs = _matched(images, inputs, files, targets)
        entries = [(image, functools.partial(target_from, task, file)) for image, file in pairs]
        return file_dataset(entries, source.encoder, source.options)


def _inputs_and_targets(folder: Path, *, is_expected: bool, labelled: bool) -> tuple[Path, Path] | None:
    """Return the subfolder of input images and that of target images, going by their names, or None if there are no
    such two. Raise InputError if the names are ambiguous.

    `is_expected` says that the model's task takes target images, so that a name such as gt counts as theirs too.
    """
    folders = children(folder)[0]
    sides = {path: _side(path.name, is_expected=is_expected) for path in folders}
    inputs = [path for path in folders if sides[path] == "input"]
    targets = [path for path in folders if sides[path] == "target"]
    if not (inputs and targets):
        needs_pairs = is_expected and labelled
        if needs_pairs and len(folders) == 2 and _have_the_same_names(*folders) and not _has_masks(folders):
            raise InputError(
                f"{folder} holds pairs, in {folders[0].name} and {folders[1].name}, but those names do not say which "
                "are the inputs. Name the folders input and target; or, for no targets, give just the one with --data."
            )
        return None
    if len(inputs) > 1 or len(targets) > 1:
        raise InputError(
            f"{folder} has several folders of inputs or of targets ({first_few(p.name for p in inputs + targets)}). "
            "Name a folder that holds, or links to, one of each."
        )
    return inputs[0], targets[0]


def _side(name: str, *, is_expected: bool) -> str | None:
    """Return "input" or "target" for a folder whose name says that it holds those images, or else None. General names
    such as gt or label mean targets only if `is_expected`, that is, if the task takes target images.
    """
    words = {form for word in re.findall("[a-z]+", name.lower()) for form in (word, word.removesuffix("s"))}
    plain = _PLAIN_TARGETS if is_expected else set()
    order = [("input", _INPUTS), ("target", _TARGETS | plain), ("input", _PLAIN_INPUTS)]
    return next((side for side, known in order if words & known), None)


def _inside(folder: Path, manifest: Manifest, splits: Sequence[str]) -> Path:
    with journal.muted():
        return descend(folder, manifest, splits)


def _has_masks(folders: Sequence[Path]) -> bool:
    return any("mask" in folder.name.lower() for folder in folders)


def _have_the_same_names(first: Path, second: Path) -> bool:
    names = [{image.stem for image in images_below(folder)} for folder in (first, second)]
    return bool(names[0]) and names[0] == names[1]


def _matched(images: list[Path], source: Path, files: list[Path], wanted: Path) -> list[tuple[Path, Path]]:
    """Pair each of the `images` in the folder `source` with its target among the `files` in the folder `wanted`.

    Names are compared as they are, then without a scale such as x2, then without a start and an end that a folder's
    names all share. Raise InputError if an image has no single target.
    """

    def plain(paths: list[Path], top: Path) -> list[str]:
        return [path.relative_to(top).with_suffix("").as_posix().casefold() for path in paths]

    exact = plain(images, source), plain(files, wanted)
    forms: tuple[Callable[[list[str]], list[str]], ...] = (list, _without_scale, _without_shared_words)
    for form in forms:
        keys, others = map(form, exact)
        by_key = dict(zip(others, files, strict=True))
        counts = Counter(others)
        if all(counts[key] == 1 for key in keys):
            return [(image, by_key[key]) for image, key in zip(images, keys, strict=True)]
    found = Counter(_without_scale(exact[1]))
    lone = [image for image, key in zip(images, _without_scale(exact[0]), strict=True) if found[key] != 1]
    raise InputError(
        f"{len(lone)} image(s) have no single target of the same name in {wanted}: "
        f"{first_few(map(short_name, lone), 3)}. Add or rename their targets, or remove them."
    )


def _without_scale(names: list[str]) -> list[str]:
    """Return the names without a scale at their end, since DIV2K pairs 0801x2 with 0801."""
    return [_SCALE.sub("", name) for name in names]


def _shared_start(names: list[str]) -> str:
    return os.path.commonprefix(names)  # noqa: RUF071


def _without_shared_words(names: list[str]) -> list[str]:
    """Return the names without the start and end that all share, such as noisy_ or _gt. Digits stay."""
    start = re.sub(r"\d.*", "", _shared_start(names))
    end = re.sub(r"\d.*", "", _shared_start([name[::-1] for name in names]))[::-1]
    return [name.removeprefix(start).removesuffix(end) for name in names]
