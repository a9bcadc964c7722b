"""Finds images' captions: in a table, in COCO's JSON, in a text file beside each image, or in pairs in Python."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.data.dataset import Indexed
from ovdeploy.data.file_datasets import file_dataset
from ovdeploy.data.folders import children, images_below, short_name
from ovdeploy.data.formats.base import Source
from ovdeploy.data.formats.coco import coco_entries
from ovdeploy.data.formats.data_file import data_file
from ovdeploy.data.formats.tables import read_items
from ovdeploy.data.items import INPUT_NAMES, as_mapping, make_sample
from ovdeploy.data.listed_files import locate_all
from ovdeploy.data.split_names import choose_file
from ovdeploy.data.table_text import TABLE_SUFFIXES, Row, column_named, group_column, plain_name
from ovdeploy.data.text_files import lines_of, read_text
from ovdeploy.errors import InputError, first_few
from ovdeploy.tasks.samples import Sample

# What a column of captions is usually called, the likeliest first.
CAPTION_NAMES = ("caption", "captions", "text", "sentence", "sentences", "description", "alttext", "comment", "txt")
# Texts are the names of classes, and not captions, if each stands for so many images, on average.
ROWS_OF_A_CLASS = 2


@dataclass(frozen=True)
class Captioned:
    """Images with their captions.

    Attributes:
        images: The samples. The target of each is its place in `texts`.
        texts: Each image's captions.
    """

    images: Indexed
    texts: Sequence[Sequence[str]]


def captioned_images(source: Source) -> Captioned | Source:
    """Return the data's images with their captions, or if it has none, the source from which to read it otherwise."""
    if not source.is_on_disk:
        return _from_python(source)
    if source.is_folder:
        folder = source.sample_folder
        with journal.muted():
            listing = _coco_file_in(folder, source) or data_file(folder, source.task, source.splits)
        found = _from_file(source.at(listing)) if listing else None
        return found or _from_text_files(folder, source) or source.at(folder)
    return _from_file(source) or source


def _from_file(source: Source) -> Captioned | None:
    if source.suffix == ".json" and (annotations := _coco_annotations(source)) is not None:
        return _from_coco(source) if any("caption" in annotation for annotation in annotations) else None
    return _from_table(source) if source.suffix in (*TABLE_SUFFIXES, ".json") else None


def _of_files(captions: Mapping[Path, Sequence[str]], source: Source, groups: Any = None) -> Captioned:
    """Return the image files that have captions, and warn of the others. Raise InputError if none has any."""
    kept = {path: texts for path, texts in captions.items() if texts}
    if not kept:
        raise InputError(f"All the captions in {source.path} are empty.")
    if bare := [short_name(path) for path in captions if path not in kept]:
        journal.warn(f"Left out {len(bare):,} image(s) without a caption: {first_few(bare, 3)}.")
    entries = [(path, place) for place, path in enumerate(kept)]
    return Captioned(file_dataset(entries, source.encoder, source.options, groups), list(kept.values()))


def _coco_annotations(source: Source) -> list[dict[str, Any]] | None:
    """Return the annotations in a JSON file of COCO's form, or None for any other file."""
    with contextlib.suppress(InputError, KeyError, TypeError):
        if all("image_id" in annotation for annotation in source.json["annotations"]):
            return list(source.json["annotations"])
    return None


def _coco_file_in(folder: Path, source: Source) -> Path | None:
    """Return the file with COCO's captions in a folder or in its annotations/, if there is one."""
    folders, files = children(folder)
    files += [file for sub in folders if sub.name.lower() == "annotations" for file in children(sub)[1]]
    found = [file for file in files if file.suffix.lower() == ".json" and "caption" in file.name.lower()]
    return choose_file(found, folder, source.splits) if found else None


def _from_coco(source: Source) -> Captioned:
    entries = coco_entries(source.path, source.manifest, labelled=False)
    files = {str(image["id"]): file for image, (file, _) in zip(source.json["images"], entries, strict=True)}
    captions: dict[Path, list[str]] = {file: [] for file in files.values()}
    for annotation in source.json["annotations"]:
        if file := files.get(str(annotation["image_id"])):
            captions[file] += _texts_in(annotation.get("caption"))
    return _of_files(captions, source)


def _from_text_files(folder: Path, source: Source) -> Captioned | None:
    """Read a caption from each line of the .txt file of each image's name. Return None unless most images have one."""
    files = {image: image.with_suffix(".txt") for image in images_below(folder, source.manifest.modality)}
    captions = {image: _texts_in(lines_of(read_text(file))) if file.is_file() else [] for image, file in files.items()}
    # YOLO's label files may lie there too, and hold only numbers.
    in_words = sum(any(character.isalpha() for character in "".join(texts)) for texts in captions.values())
    if 2 * in_words <= len(files):
        return None
    journal.note(f"Reading the captions in the .txt files of {folder}")
    return _of_files(captions, source)


def _from_table(source: Source) -> Captioned | None:
    """Read a table with an image's path and a caption or a list of them in each row. Rows may repeat an image."""
    path = source.path
    header, rows, (images,) = read_items(path, source.options, source.manifest, source.splits)
    group = group_column(header, source.options.get("group_by"))
    column = _caption_column(header, rows, (images, group), source)
    if column is None:
        return None
    journal.note(f"Reading {path}: images in '{header[images]}', captions in '{header[column]}'")
    files = locate_all([cells[images] for _, cells in rows], path, source.manifest.modality)
    captions = defaultdict[Path, list[str]](list)
    groups = {}
    for file, (_, cells) in zip(files, rows, strict=True):
        captions[file] += _texts_in(_as_list(cells[column]))
        groups[file] = None if group is None else cells[group] or None
    return _of_files(captions, source, None if group is None else groups)


def _caption_column(header: list[str], rows: list[Row], taken: Sequence[int | None], source: Source) -> int | None:
    """Return the place of a table's column of captions, or None if it has only classes or no texts."""
    wanted = source.options.get("label_column")
    columns = [column_named(header, wanted, source.path)] if wanted else range(len(header))
    columns = [column for column in columns if column not in taken and any(cells[column] for _, cells in rows)]
    by_name = [column for name in CAPTION_NAMES for column in columns if plain_name(header[column]) == name]
    if by_name:
        return by_name[0]
    by_content = [column for column in columns if _are_captions([cells[column] for _, cells in rows])]
    if len(by_content) > 1:
        raise InputError(
            f"Which column of {source.path} holds the captions: {first_few(header[n] for n in by_content)}? Name it "
            "with --label-column."
        )
    return by_content[0] if by_content else None


def _are_captions(texts: Sequence[str]) -> bool:
    """Return whether texts are captions: mostly several words, and unlike the names of classes seldom the same."""
    are_sentences = 2 * sum(" " in text or not text.isascii() for text in texts) > len(texts)
    return are_sentences and ROWS_OF_A_CLASS * len(set(texts)) > len(texts)


def _as_list(cell: str) -> Any:
    """Return the list of texts that a cell spells out, as JSON Lines and pandas store several captions; or the cell."""
    if cell.startswith(("['", '["')) or cell == "[]":
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            listed = ast.literal_eval(cell)
            if _is_text(listed) or listed == []:
                return listed
    return cell


def _is_text(value: Any) -> bool:
    """Return whether a value is a text, or a list of one or more texts."""
    is_list = isinstance(value, list | tuple) and bool(value)
    return isinstance(value, str) or (is_list and all(isinstance(text, str) for text in value))


def _texts_in(value: Any) -> list[str]:
    """Return a text or a list of texts as a list, without the empty ones."""
    texts = [value] if isinstance(value, str) else value if _is_text(value) else []
    return [text.strip() for text in texts if text.strip()]


def _from_python(source: Source) -> Captioned | Source:
    """Read a list, a dataset, a data frame or a generator whose items are an image with a text or a list of texts."""
    items = source.loader
    if hasattr(items, "itertuples"):
        items = items.to_dict("records")
    if isinstance(items, Iterator):
        first = list(itertools.islice(items, 1))
        items = itertools.chain(first, items)
        source = dataclasses.replace(source, loader=items)
    elif hasattr(items, "__getitem__") and hasattr(items, "__len__") and not isinstance(items, Mapping) and len(items):
        # An iterable dataset may have both methods, and refuse an index.
        first = []
        with contextlib.suppress(NotImplementedError, KeyError):
            first = [items[0]]
    else:
        return source
    if not first or _pair_in(first[0]) is None:
        return source
    rows = list(items) if isinstance(items, Iterator) else items
    texts = [_texts_in(text) for _, text in _pairs_in(rows[index] for index in range(len(rows)))]

    def load(index: int) -> Sample:
        ((image, _),) = _pairs_in([rows[index]])
        name = str(image) if isinstance(image, str | Path) else f"sample {index}"
        return make_sample([image], index, source.encoder, name)

    return Captioned(Indexed(len(rows), load), texts)


def _pair_in(item: Any) -> tuple[Any, Any] | None:
    """Return the image and the text or texts of a pair or a dict, or None if the item is not like that."""
    if (fields := as_mapping(item)) is not None:
        named = {plain_name(str(name)): value for name, value in fields.items()}
        text = next((named[name] for name in (*CAPTION_NAMES, "label") if name in named), None)
        names = (*map(plain_name, INPUT_NAMES), "path", "filename", "imagepath", "jpg", "png")
        images = [named[name] for name in names if name in named and name not in CAPTION_NAMES]
        return (images[0], text) if images and _is_text(text) else None
    return (item[0], item[1]) if isinstance(item, tuple | list) and len(item) == 2 and _is_text(item[1]) else None


def _pairs_in(items: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    for index, item in enumerate(items):
        pair = _pair_in(item)
        if pair is None or not _texts_in(pair[1]):
            raise InputError(
                f"Sample {index} of the data has no caption, though the first has. Fill it in or remove it."
            )
        yield pair
