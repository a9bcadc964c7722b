"""A command's results on nine public models, against the float IR and Intel's INT8 under OpenVINO's default settings.

python benchmarks/scoreboard.py DATA_FOLDER
python benchmarks/scoreboard.py DATA_FOLDER --command "optimize --drop 0.01 --confidence 0.5 --timeout 900"

The phases can be run apart. Each builds what it lacks of the peers, and the folder keeps everything.
  peers        exports the float IR, and makes NNCF's default INT8 of it
  run          runs the command with an empty cache, unless this source of ovdeploy has done so already
  score        takes our drop on the third set, which no search saw
  score-intel  takes the drop of Intel's INT8 there
  time         times all three on each fold's third set; this needs an idle machine, as the seconds of `run` do
With no phase after --phases, it only prints what the folder holds. board/targets.py has each command's targets.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import shlex
from pathlib import Path

from board import chart, markdown, summary, targets
from board.attempts import Attempt
from board.rows import ROWS
from board.store import library_versions
from board.workspace import Workspace
from cases import ROOT

PHASES = ("peers", "run", "score", "score-intel", "time")


def parsed_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of data that docs/performance.md describes")
    parser.add_argument("--command", type=shlex.split, default="quantize", help="quantize or optimize, with any flags")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--phases", nargs="*", choices=PHASES, default=PHASES)
    parser.add_argument("--first-fold", action="store_true", help="half the work, and half the third set")
    parser.add_argument("--again", action="store_true", help="run the command even if nothing has changed")
    parser.add_argument("--warm", action="store_true", help="leave the command the cache of the row's last command")
    parser.add_argument("--seconds", type=float, default=40, help="of timing for a fold; less leaves text models cold")
    parser.add_argument("--folder", type=Path, default=ROOT / ".cache" / "scoreboard", help="for all that is built")
    parser.add_argument("--json", type=Path, help="the file for the figures; by default it is in the folder")
    parser.add_argument("--chart", type=Path, help="a PNG file for the chart of the timed rows")
    arguments = parser.parse_args()
    if arguments.command[:1] not in (["quantize"], ["optimize"]):
        parser.error("--command must start with quantize or optimize")
    return arguments


def run_phases(attempts: list[Attempt], arguments: argparse.Namespace) -> None:
    """Take one row's folds through the phases that were asked for."""
    for attempt in attempts:
        if "peers" in arguments.phases:
            attempt.workspace.intel_int8()
        if "run" in arguments.phases:
            attempt.run(again=arguments.again)
        if "score" in arguments.phases:
            attempt.score()
        if "score-intel" in arguments.phases:
            attempt.workspace.float_records()
            attempt.workspace.intel_records(may_build=True)
    if "time" in arguments.phases:
        for attempt in attempts:
            attempt.time(arguments.seconds)


def main() -> None:
    arguments = parsed_arguments()
    source, folder = arguments.data.resolve(), arguments.folder.resolve()
    # No side is to be timed with settings that were tuned on this machine.
    os.environ["OVDEPLOY_CACHE_DIR"] = str(folder / "cache")
    rows = {}
    for name in arguments.rows:
        folds = range(1 if arguments.first_fold else ROWS[name].folds)
        workspaces = [Workspace(name, fold, source, folder) for fold in folds]
        attempts = [Attempt(workspace, arguments.command, is_warm=arguments.warm) for workspace in workspaces]
        run_phases(attempts, arguments)
        rows[name] = summary.figures_of(attempts)

    checks = targets.checks_for(arguments.command, rows)
    figures = {
        "command": arguments.command,
        "versions": library_versions(),
        "geometric_mean": summary.geometric_mean(rows)[0],
        "rows": rows,
        "targets": [dataclasses.asdict(check) for check in checks],
    }
    file = arguments.json or folder / f"{attempts[0].folder.name}.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(figures, indent=1) + "\n", encoding="utf-8")
    if arguments.chart:
        chart.draw(rows, arguments.chart)
    print(markdown.report(arguments.command, rows, checks))
    print(f"\nThe figures are in {file}")


if __name__ == "__main__":
    main()
