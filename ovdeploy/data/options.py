"""The options of every verb that reads data."""

from __future__ import annotations

from typing import TypedDict


class DataOptions(TypedDict, total=False):
    skip_bad: bool
    input_column: str | None
    label_column: str | None
    group_by: str | None
    split: str | None
