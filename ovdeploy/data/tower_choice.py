"""Chooses the tower of an image and text model that reads the user's data."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.folders import files_below, is_item_file
from ovdeploy.data.options import DataOptions
from ovdeploy.data.sources import is_data_path
from ovdeploy.data.table_text import TABLE_SUFFIXES
from ovdeploy.errors import InputError
from ovdeploy.modalities.text import TextPreprocessing


def tower_for(bundle: Bundle, data: Any, options: DataOptions) -> Bundle:
    """Return the bundle's text tower, as an embedding model, if the data holds only texts. Otherwise the bundle."""
    if not bundle.manifest.towers:
        return bundle
    tower = bundle.for_modality(TextPreprocessing.kind)
    with journal.muted():
        is_for_tower = _holds_only_texts(data, bundle.manifest, tower.manifest, options)
    return tower if is_for_tower else bundle


def _holds_only_texts(data: Any, of_images: Manifest, of_texts: Manifest, options: DataOptions) -> bool:
    """Return whether the data is a list of texts, a table of texts or a folder of such tables, and names no image."""
    if isinstance(data, list | tuple):
        return bool(data) and all(isinstance(item, str) and not is_item_file(item, of_images.modality) for item in data)
    if not is_data_path(data) or not Path(data).exists():
        return False
    files = list(files_below(Path(data))) if Path(data).is_dir() else [Path(data)]
    if any(is_item_file(file.name, of_images.modality) for file in files):
        return False
    tables = [file for file in files if file.suffix.lower() in TABLE_SUFFIXES]
    lists_images = any(_is_table_for(table, of_images, options) for table in tables)
    return not lists_images and any(_is_table_for(table, of_texts, options) for table in tables)


def _is_table_for(path: Path, manifest: Manifest, options: DataOptions) -> bool:
    """Return whether a table has a column of the items that the model takes."""
    from ovdeploy.data.formats.tables import read_items

    try:
        _, rows, (column, *_) = read_items(path, options, manifest)
    except InputError:
        return False
    # A column that the user named is taken as it is, and a text has spaces where a path or an id seldom has.
    cells = [row[column] for _, row in rows]
    return not manifest.modality.suffixes or any(is_item_file(cell) or " " not in cell for cell in cells[:1])
