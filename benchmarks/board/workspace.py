"""One fold of one row on disk: its data, its peers, and their scores. None of that depends on the command."""

from __future__ import annotations

import functools
import subprocess
import sys
from pathlib import Path
from typing import Any

from board import peers
from board.rows import ROWS
from board.store import kept, key_of, library_versions, stored, write_files
from ovdeploy import Predictor
from running import COMMAND


class Workspace:
    """Builds each part of a fold when it is first asked for, unless the folder has it already."""

    def __init__(self, name: str, fold: int, source: Path, root: Path) -> None:
        self.name = name
        self.row = ROWS[name]
        self.fold = self.row.data(source, fold)
        self.folder = root / name / f"fold{fold + 1}"
        self._source = source
        self._title = f"{name}, fold {fold + 1}"

    def say(self, message: str) -> None:
        print(f"{self._title}: {message}", file=sys.stderr, flush=True)

    @functools.cached_property
    def model(self) -> str | Path:
        """The model as a user would name it to the command."""
        model = self.row.model
        return model if isinstance(model, str) else model(self._source, self.folder.parent)

    @functools.cached_property
    def model_key(self) -> str:
        return key_of(self.model, self.row.model_flags, library_versions())

    @functools.cached_property
    def data_key(self) -> str:
        return key_of(self.fold.files)

    @functools.cached_property
    def third_key(self) -> str:
        return key_of([(example.item, example.truth) for example in self.fold.third])

    def data(self) -> Path:
        """Return the folder with the files that the command is given."""
        folder = self.folder / "data"
        kept(self.folder / "data.json", self.data_key, lambda: write_files(folder, self.fold.files))
        return folder

    def float_bundle(self) -> Path:
        """Return the float IR, which all folds share. `export` only converts, so it has none of our rewrites."""
        bundle = self.folder.parent / "float.ov"

        def export() -> bool:
            self.say("exporting")
            arguments = [COMMAND, "export", self.model, *self.row.model_flags, "--output", bundle]
            subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)
            return True

        kept(bundle.with_suffix(".json"), self.model_key, export)
        return bundle

    def intel_int8(self) -> Path:
        """Return NNCF's default INT8, calibrated on the data that the command calibrates on."""
        bundle = self.folder / "intel-int8.ov"

        def quantize() -> int:
            data, source = self.data() / (self.fold.unlabelled or self.fold.given), self.float_bundle()
            self.say("making Intel's INT8")
            return peers.make_intel_int8(source, data, bundle)

        kept(bundle.with_suffix(".json"), key_of(self.model_key, self.data_key), quantize)
        return bundle

    def float_records(self) -> list[Any]:
        """Return the float model's records on the third set, in FP32, from which every drop counts."""

        def score() -> list[Any]:
            predictor = Predictor(self.float_bundle(), mode="throughput", inference_precision="f32", cache=False)
            return self.records_of(predictor, "the float model")

        return kept(self.folder / "float-records.json", key_of(self.model_key, self.third_key), score)

    def intel_records(self, *, may_build: bool) -> list[Any] | None:
        """Return the records of Intel's INT8 on the third set, or None if they are missing and may not be built."""

        def score() -> list[Any]:
            return self.records_of(peers.with_default_settings(self.intel_int8(), mode="throughput"), "Intel's INT8")

        file, key = self.folder / "intel-records.json", key_of(self.model_key, self.data_key, self.third_key)
        return kept(file, key, score) if may_build else stored(file, key)

    def records_of(self, predictor: Predictor, title: str) -> list[Any]:
        """Run a model on the third set, and return the metric's record of each answer."""
        third = self.fold.third
        self.say(f"scoring {title} on {len(third):,} samples")
        return self.row.job.records(predictor, [one.item for one in third], [one.truth for one in third])
