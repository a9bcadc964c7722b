"""The settings that name the data, and say how to read it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ovdeploy.settings.fields import Holds, setting


@dataclass(frozen=True)
class DataSources:
    """The data as the user named it: each is a path, or samples in memory."""

    data: Any = setting(
        None,
        "Labelled validation data. Default: the path recorded in the bundle, or ./data.",
        metavar="PATH",
        holds=Holds.SAMPLES,
    )
    train_data: Any = setting(None, "Training data; labels are optional.", metavar="PATH", holds=Holds.SAMPLES)
    calibration_data: Any = setting(
        None, "Calibrate on this data, and keep all of --data for validation.", metavar="PATH", holds=Holds.SAMPLES
    )


@dataclass(frozen=True)
class ReadingSettings:
    """Which files, columns and split of the data are read."""

    skip_bad: bool = setting(False, "Skip unreadable files instead of stopping.")
    input_column: str | None = setting(
        None, "The column of paths or texts; a pair, or features, as A,B.", metavar="NAME"
    )
    label_column: str | None = setting(None, "The table column with the labels; several as A,B.", metavar="NAME")
    group_by: str | None = setting(
        None, "Keep related samples in one split: a column, such as patient, or 'folder'.", metavar="NAME"
    )
    split: str | None = setting(
        None, "The split of --data to use: val, test or train. Default: val, then test.", metavar="NAME"
    )
