"""Reads the class names that Hugging Face's datasets library stores in a Parquet file beside the class numbers."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.data.labels import indices_by_name
from ovdeploy.data.table_text import Record, records_in
from ovdeploy.errors import InputError, first_few, gist
from ovdeploy.imports import import_extra
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.samples import Entities


def records_for(path: Path, manifest: Manifest) -> list[Record]:
    """Return a file's records, with names in place of any class numbers that the file shows not to be the model's.

    Numbers stay where the file's names say nothing against them, as with "neg" and "pos" for "negative" and "positive".
    """
    records = records_in(path)
    if path.suffix.lower() != ".parquet" or not manifest.labels:
        return records
    are_tags = Task.of(manifest).label_type is Entities
    for column, names in _class_names(path).items():
        known = indices_by_name(names, manifest)
        # Tags are compared by their types, so the file may have some that the model lacks.
        if any(are_tags or names.index(name) != index for name, index in known.items()):
            journal.note(f"Reading '{column}' by the class names in {path.name}: {first_few(names, 4)}")
            for _, record in records:
                if column in record:
                    record[column] = _named(record[column], names)
    return records


def _class_names(path: Path) -> dict[str, list[str]]:
    """Return the names of the classes for each column that holds a class, or a list of classes."""
    parquet = import_extra("pyarrow.parquet", "parquet", "Reading Parquet")
    stored = (parquet.read_schema(path).metadata or {}).get(b"huggingface", b"{}")
    try:
        features = json.loads(stored).get("info", {}).get("features") or {}
        return {column: names for column, feature in features.items() if (names := _names_in(feature))}
    except (ValueError, AttributeError, TypeError, LookupError) as error:
        raise InputError(
            f"The description of the columns in {path} is damaged ({gist(error)}). Save it again."
        ) from error


def _names_in(feature: Any) -> list[str]:
    if isinstance(feature, list):
        return _names_in(feature[0])
    if feature.get("_type") == "ClassLabel":
        return [str(name) for name in feature.get("names") or ()]
    return _names_in(feature["feature"]) if feature.get("_type") in ("Sequence", "List", "LargeList") else []


def _named(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    # A column that was cast to floats or to text keeps its description.
    if value in names or not re.fullmatch(r"-?[0-9]+(\.0)?", str(value)):
        return value
    index = int(float(value))
    # The library writes -1 for a row without a label.
    return names[index] if 0 <= index < len(names) else None
