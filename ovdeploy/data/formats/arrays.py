"""Reads .npz and .npy files a row at a time, so that their size does not matter."""

from __future__ import annotations

import math
import shutil
import struct
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np

from ovdeploy import journal
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.data.dataset import Dataset, Indexed
from ovdeploy.data.formats.base import Evidence, Reader, Source
from ovdeploy.data.items import find_keys, make_sample, sample_axis
from ovdeploy.data.labels import match_classes
from ovdeploy.data.options import DataOptions
from ovdeploy.data.split_column import places_of_split
from ovdeploy.data.split_names import check_split, choose_split
from ovdeploy.errors import InputError, gist
from ovdeploy.signature import Signature
from ovdeploy.tasks.samples import Label, Sample

ARRAY_SUFFIXES = (".npz", ".npy")


class ArrayReader(Reader[Path]):
    """Reads NumPy's files, which have a row for each sample."""

    name = "NumPy's arrays"
    evidence = Evidence.FILE_TYPE
    label_types = (Label,)

    def detect(self, source: Source) -> Path | None:
        return source.path if source.suffix in ARRAY_SUFFIXES else None

    def read(self, found: Path, source: Source) -> Dataset:
        return _open_arrays(found, source.encoder, source.options, splits=source.splits, labelled=source.labelled)


class _Rows:
    """Reads single rows of the .npy array that starts at an open file's position."""

    def __init__(self, file: IO[bytes]) -> None:
        weakref.finalize(self, file.close)
        version = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        self.shape, fortran_order, self.dtype = read_header(file)
        if self.dtype.hasobject:
            raise ValueError("it holds pickled Python objects, which are never loaded; save plain arrays")
        self._file = file
        self._order: Literal["C", "F"] = "F" if fortran_order else "C"
        self._start = file.tell()
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        if file.seek(0, 2) < self._start + math.prod(self.shape) * self.dtype.itemsize:
            raise ValueError("it is shorter than its header says")
        self._mapped = self._map() if fortran_order else None

    def _map(self) -> Any:
        return np.memmap(self._file, self.dtype, "r", self._start, self.shape or (1,), self._order).reshape(self.shape)

    def along(self, axis: int | None, count: int) -> Any:
        """Return the rows along `axis`; or for None, the whole array `count` times."""
        if axis == 0:
            return self
        if axis is None:
            return np.broadcast_to(np.array(self._map()), (count, *self.shape))
        return np.moveaxis(self._map(), axis, 0)

    def __len__(self) -> int:
        if not self.shape:
            raise ValueError("it holds a single number, not a row for each sample")
        return int(self.shape[0])

    def __getitem__(self, index: int) -> Any:
        if self._mapped is not None:
            return np.array(self._mapped[index])[()]
        self._file.seek(self._start + index * self._row_bytes)
        return np.frombuffer(self._file.read(self._row_bytes), self.dtype).reshape(self.shape[1:])[()]


def _open_arrays(
    path: Path, encoder: Encoder, options: DataOptions, *, splits: Sequence[str], labelled: bool
) -> Indexed:
    """Return a sample for each row of the file's arrays that is in the preferred split."""
    try:
        inputs, targets, groups, marks = _columns(path, encoder, splits, options.get("group_by"))
        columns = _by_sample(inputs, targets, encoder.manifest.signature)
        lengths = [len(rows) for rows in (*columns, targets if labelled else None, groups, marks) if rows is not None]
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, struct.error) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{path} cannot be read as NumPy arrays: {gist(error)}.") from error
    targets = targets if labelled else None
    if len(set(lengths)) > 1 or not lengths[0]:
        raise InputError(f"The arrays in {path} have {lengths} rows; each needs one row for every sample.")
    match = None
    if targets is not None and targets.dtype.kind in "SU":
        match = match_classes((_text(targets[row]) for row in range(lengths[0])), encoder.manifest, str(path))

    def load(index: int) -> Sample:
        target = None if targets is None else targets[index]
        target = match.indices[_text(target)] if match else target
        return make_sample(
            [rows[index] for rows in columns],
            target,
            encoder,
            f"{path}, row {index}",
            None if groups is None else groups[index],
        )

    dataset = Indexed(lengths[0], load, match.learned_names if match else None)
    if marks is None:
        return dataset
    places = places_of_split("split", [_text(marks[row]) for row in range(len(marks))], splits, path)
    return dataset if places is None else dataset.subset(places)


def _by_sample(inputs: Sequence[_Rows], targets: _Rows | None, signature: Signature) -> list[Any]:
    """Return each input's array with a row for each sample, also where its samples lie on another axis or share it."""
    first, *others = inputs
    specs = signature.inputs
    count = len(first)
    if specs[0].batch_axis and len(first.shape) == len(specs[0].shape):
        own_count = first.shape[specs[0].batch_axis]
        # A row for each sample is the rule. The labels, or the sizes that the model takes, may show otherwise.
        row_shape = np.insert(first.shape[1:], specs[0].batch_axis, 1).tolist()
        is_in_rows = count == len(targets) if targets is not None and targets.shape else specs[0].fits(row_shape)
        if not is_in_rows:
            first, count = first.along(specs[0].batch_axis, own_count), own_count
        elif targets is None:
            journal.assume(f"the {count} rows of '{specs[0].name}' are the samples (labels would tell)")
    axes = (sample_axis(spec, rows.shape, count) for spec, rows in zip(specs[1:], others, strict=False))
    return [first, *(rows.along(axis, count) for rows, axis in zip(others, axes, strict=True))]


def _text(label: Any) -> str:
    return label.decode() if isinstance(label, bytes) else str(label)


def _columns(
    path: Path, encoder: Encoder, splits: Sequence[str], group_by: str | None
) -> tuple[list[_Rows], _Rows | None, _Rows | None, _Rows | None]:
    """Open a NumPy file, and return the list of its input arrays, then its arrays of labels, of group names and of each
    row's split. Each of the last three is None if the file lacks it.
    """
    if not zipfile.is_zipfile(path):
        if len(encoder.manifest.signature.inputs) > 1:
            raise InputError(f"{path} is one array, and the model has several inputs. Use an .npz with their names.")
        return [_Rows(path.open("rb"))], None, None, None
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        # np.savez(path, x, y) numbers its arrays, and Keras names them x_test and y_test.
        if members.keys() == {"arr_0", "arr_1"}:
            members = {"x": members["arr_0"], "y": members["arr_1"]}
        split = choose_split([part for name in members for part in name.split("_") if part != name], splits)
        if split:
            check_split(split, splits, path)
            journal.note(f"Using the '{split}' arrays of {path}")
            members = {
                "_".join(part for part in name.split("_") if part != split): member
                for name, member in members.items()
                if split in name.split("_")
            }
        groups = _member_rows(path, archive, members.pop(group_by)) if group_by in members else None
        marks = _member_rows(path, archive, members.pop("split")) if "split" in members else None
        inputs, target = find_keys(list(members), encoder.manifest, str(path))
        columns = [_member_rows(path, archive, members[name]) for name in inputs]
        return columns, _member_rows(path, archive, members[target]) if target else None, groups, marks


def _member_rows(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> _Rows:
    """Open one array of an .npz file: in place if it is stored plainly, and else unpacked into a temporary file."""
    file: IO[bytes]
    if member.compress_type == zipfile.ZIP_STORED:
        # The array follows the member's 30-byte header, its name and its extra field.
        file = path.open("rb")
        file.seek(member.header_offset + 26)
        file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
    else:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        with archive.open(member) as packed:
            shutil.copyfileobj(packed, file)
        file.seek(0)
    return _Rows(file)
