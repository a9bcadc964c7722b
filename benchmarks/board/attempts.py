"""Runs the command on one fold as a user would, and scores and times what it wrote."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from board.store import kept, key_of, product_key, stored
from board.timing import time_row
from board.workspace import Workspace
from ovdeploy import Predictor
from ovdeploy.runtime.devices import this_machine
from running import COMMAND

VERDICTS = {0: "met", 3: "missed", 4: "not confirmed"}
# A child's peak memory starts from its parent's, so the command is started by a process that holds next to nothing.
_LAUNCHER = """
import json, resource, subprocess, sys
status = subprocess.call(sys.argv[2:])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
with open(sys.argv[1], "w") as file:
    json.dump({"status": status, "peak_gb": peak / 1e9, "cpu_seconds": usage.ru_utime + usage.ru_stime}, file)
"""


class Attempt:
    """One command on one fold. Each of its records names the version of ovdeploy's source that it is from."""

    def __init__(self, workspace: Workspace, command: Sequence[str], *, is_warm: bool) -> None:
        """With `is_warm`, the command finds ovdeploy's cache as the fold's last command left it."""
        self.workspace = workspace
        self._command = command
        self._is_warm = is_warm
        name = re.sub(r"[^\w.]+", "-", " ".join([*command, *["warm"] * is_warm]))
        self.folder = workspace.folder / name
        self._bundle = self.folder / "model.ov"

    def run(self, *, again: bool) -> None:
        """Run the command, unless it has run to a verdict with this model, data and source."""
        earlier = self.outcome
        is_good = earlier and earlier["status"] in VERDICTS and earlier["source"] == product_key()
        kept(self.folder / "outcome.json", self._key, self._run, again=again or not is_good)

    def score(self) -> None:
        """Score the result on the third set, unless that was done with this source."""

        def records() -> dict[str, Any]:
            predictor = Predictor(self._bundle, mode="throughput", cache=False)
            return {"source": product_key(), "records": self.workspace.records_of(predictor, "our result")}

        if self._has_model:
            self.workspace.float_records()
            is_stale = self.scores is not None and self.scores["source"] != product_key()
            kept(self.folder / "scores.json", self._result_key, records, again=is_stale)

    def time(self, seconds: float) -> None:
        """Time the result and the peers, in place of any earlier timing."""

        def figures() -> dict[str, Any]:
            workspace = self.workspace
            bundles = {"ours": self._bundle, "intel": workspace.intel_int8(), "float": workspace.float_bundle()}
            workspace.say("timing")
            items = [example.item for example in workspace.fold.third]
            facts = {"source": product_key(), "machine": this_machine()}
            return facts | time_row(workspace.row, items, bundles, seconds)

        if self._has_model:
            kept(self.folder / "timing.json", self._result_key, figures, again=True)

    @property
    def outcome(self) -> dict[str, Any] | None:
        """What the command did, or None if it has not run on this model and data."""
        return stored(self.folder / "outcome.json", self._key)

    @property
    def scores(self) -> dict[str, Any] | None:
        return stored(self.folder / "scores.json", self._result_key) if self._has_model else None

    @property
    def timing(self) -> dict[str, Any] | None:
        return stored(self.folder / "timing.json", self._result_key) if self._has_model else None

    @property
    def _key(self) -> str:
        return key_of(
            self._command, self.workspace.row.optimize_flags, self.workspace.model_key, self.workspace.data_key
        )

    @property
    def _result_key(self) -> str:
        return key_of(self.outcome["id"], self.workspace.third_key)

    @property
    def _has_model(self) -> bool:
        return self.outcome is not None and self._bundle.exists()

    def _arguments(self) -> list[str]:
        workspace, (verb, *flags) = self.workspace, self._command
        data = workspace.data()
        arguments = [verb, workspace.model, *workspace.row.model_flags, "--data", data / workspace.fold.given]
        if workspace.fold.unlabelled:
            arguments += ["--calibration-data", data / workspace.fold.unlabelled]
        if verb == "optimize":
            arguments += workspace.row.optimize_flags
        return [*map(str, arguments), *flags, "--output", self._bundle.name, "--json"]

    def _run(self) -> dict[str, Any]:
        cache = self.workspace.folder / "cache"
        cold_run = cache.with_suffix(".json")
        if self._is_warm and not cold_run.exists():
            raise SystemExit(f"--warm needs an earlier command's cache in {cache}. Run one without --warm first.")
        if not self._is_warm:
            cold_run.unlink(missing_ok=True)
            shutil.rmtree(cache, ignore_errors=True)
        # An earlier study would be resumed.
        shutil.rmtree(self.folder)
        self.folder.mkdir()

        arguments, source = self._arguments(), product_key()
        self.workspace.say(f"ovdeploy {' '.join(self._command)}; its messages go to {self.folder / 'messages.txt'}")
        outcome = measured([COMMAND, *arguments], self.folder, cache)
        outcome |= {"id": uuid.uuid4().hex, "source": source, "arguments": arguments}
        if outcome["status"] in VERDICTS:
            result = json.loads((self.folder / "result.json").read_bytes())
            names = ("method", "drop", "drop_interval", "samples", "speedup", "not_faster")
            outcome["printed"] = {name: result.get(name) for name in names}
        if self._is_warm:
            outcome["cold_run"] = json.loads(cold_run.read_bytes())
        else:
            cold_run.write_text(json.dumps({"verb": arguments[0], "seconds": outcome["seconds"]}), encoding="utf-8")
        return outcome


def measured(arguments: Sequence[str], folder: Path, cache: Path) -> dict[str, Any]:
    """Run a program in `folder`, and return its exit status, its time, and the peak memory of its largest process."""
    usage = folder / "usage.json"
    started = time.perf_counter()
    with (folder / "result.json").open("wb") as output, (folder / "messages.txt").open("wb") as messages:
        subprocess.run(
            [sys.executable, "-c", _LAUNCHER, usage, *arguments],
            cwd=folder,
            env=os.environ | {"OVDEPLOY_CACHE_DIR": str(cache)},
            stdout=output,
            stderr=messages,
            check=True,
        )
    return {"seconds": time.perf_counter() - started, **json.loads(usage.read_bytes())}
