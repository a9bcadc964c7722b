"""Declares the options of every verb that reads data."""

from __future__ import annotations

from typing import TypedDict


class DataOptions(TypedDict, total=False):
    """The user's choices of how data is read.

    Attributes:
        skip_bad: Whether files that cannot be read are left out, and not refused.
        input_column: The table's column of items, or several names with commas between them.
        label_column: The table's column of labels, or several names with commas between them.
        group_by: The column, array or key that names each sample's group; or "folder".
        split: The split to read, such as "test".
    """

    skip_bad: bool
    input_column: str | None
    label_column: str | None
    group_by: str | None
    split: str | None
