"""Opens whatever a user calls their data."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.data.arrays import open_arrays
from ovdeploy.data.dataset import Dataset
from ovdeploy.data.files import children, images_below, is_image
from ovdeploy.data.folders import FOR_CALIBRATING, FOR_JUDGING, descend
from ovdeploy.data.image_files import image_dataset, open_image_folder
from ovdeploy.data.loaders import open_loader
from ovdeploy.data.options import DataOptions
from ovdeploy.errors import InputError, first_few, reject_lfs_pointer
from ovdeploy.runtime.encoding import Encoder

_ARRAYS = (".npz", ".npy")


def open_data(source: Any, encoder: Encoder, options: DataOptions, *, labelled: bool = True) -> Dataset:
    """`labelled=False` is for calibration and checks: it reads no labels, and prefers a training split."""
    if not isinstance(source, str | os.PathLike):
        return open_loader(source, encoder, labelled=labelled)
    path = Path(source)
    splits = FOR_JUDGING if labelled else FOR_CALIBRATING
    skip_bad = options.get("skip_bad", False)
    if not path.exists():
        raise InputError(f"The data {path} does not exist.")
    if path.is_dir():
        folder = descend(path, encoder.manifest, splits)
        file = _data_file(folder)
        if file is None:
            return open_image_folder(folder, encoder, labelled=labelled, skip_bad=skip_bad)
        journal.note(f"Using {file}")
        path = file
    reject_lfs_pointer(path)
    if path.suffix.lower() in _ARRAYS:
        return open_arrays(path, encoder, splits=splits, labelled=labelled)
    if is_image(path.name):
        return image_dataset([(path, None)], encoder, skip_bad=skip_bad)
    raise InputError(f"{path} is not a kind of data that ovdeploy reads: an image folder, .npz or .npy.")


def _data_file(folder: Path) -> Path | None:
    """The one data file in a folder without images."""
    files = [path for path in children(folder)[1] if path.suffix.lower() in _ARRAYS]
    if not files or images_below(folder):
        return None
    if len(files) > 1:
        raise InputError(f"{folder} holds several data files ({first_few(p.name for p in files)}); name one.")
    return files[0]
