"""Writes the scoreboard as Markdown."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from board.summary import Figures, geometric_mean
from board.targets import Check

_NOTHING = "–"
# With more of the machine in other hands than this, a timing means little.
_MOST_OTHER_LOAD = 0.1
_RESULT_COLUMNS = (
    "Model",
    "Verdict",
    "Chosen",
    "Seconds",
    "Peak GB",
    "Float",
    "Drop on the third set",
    "Samples",
    "Intel's drop",
)
_SPEED_COLUMNS = (
    "Model",
    "ms: ours / Intel's INT8 / float",
    "Against Intel's INT8",
    "By fold",
    "Bare model",
    "In batches",
    "Against float: single / batches",
    "Slowest item against Intel's",
    "Bare model against float: measured / printed",
    "Items",
)


def report(command: Sequence[str], rows: Mapping[str, Figures], checks: Sequence[Check]) -> str:
    """Return the table of results, the table of speeds, and how the targets fared."""
    timed = [figures for figures in rows.values() if figures["timing"]]
    sections = [
        f"`ovdeploy {' '.join(command)}`. Drops are in points, and ± is a standard error.",
        _table(_RESULT_COLUMNS, [_result_cells(figures) for figures in rows.values()]),
    ]
    if timed:
        mean, count = geometric_mean(rows)
        sections.append(_table(_SPEED_COLUMNS, [_speed_cells(figures) for figures in timed]))
        sections.append(f"The geometric mean against Intel's INT8 is {mean:.2f}×, over {count} row(s).")
        sections += sorted({_machine(figures["timing"]) for figures in timed})
    sections += _cautions(rows)
    sections.append(_targets(checks))
    return "\n\n".join(sections)


def _result_cells(figures: Figures) -> list[str]:
    outcome, third = figures["outcome"], figures["third_set"]
    cells = [_title(figures), ", ".join(figures["verdicts"]) or "not run"]
    if outcome:
        chosen = outcome.get("printed", {}).get("method", _NOTHING)
        cells += [chosen, f"{outcome['seconds']:.0f}", f"{outcome['peak_gb']:.1f}"]
    else:
        cells += [_NOTHING] * 3
    if third:
        samples = f"{third['samples']:,} in {third['folds']} of {third['all_folds']} fold(s)"
        cells += [f"{third['float_value']:.1f} {figures['metric']}", _drop(third), samples]
    else:
        cells += [_NOTHING] * 3
    return [*cells, _drop(figures["intel_third_set"])]


def _speed_cells(figures: Figures) -> list[str]:
    timing, speedups, first = figures["timing"], figures["speedups"], figures["speedups_by_fold"][0]
    return [
        _title(figures),
        " / ".join(map(_milliseconds, timing["single_ms"].values())),
        f"{_times(speedups['single'])} ± {timing['ratio_error']:.2f}",
        " / ".join(_times(fold["single"]) for fold in figures["speedups_by_fold"]),
        _times(speedups["bare"]),
        _times(speedups["batches"]),
        f"{_times(speedups['single_against_float'])} / {_times(speedups['batches_against_float'])}",
        f"{1 / speedups['worst']:.2f}",
        f"{_times(first['bare_against_float'])} / {_times(figures['outcome']['printed']['speedup'])}",
        str(timing["items"]),
    ]


def _machine(timing: Figures) -> str:
    facts = "; ".join(f"{name}: {fact}" for name, fact in timing["machine"].items())
    return f"Timed on {facts}. OpenVINO's default arithmetic there is {timing['arithmetic']['float']}."


def _cautions(rows: Mapping[str, Figures]) -> Iterator[str]:
    if stale := [name for name, figures in rows.items() if figures["is_stale"]]:
        yield f"**Stale:** some figures of {', '.join(stale)} are from another source of ovdeploy. Run all phases."
    loads = {name: figures["timing"]["other_load"] for name, figures in rows.items() if figures["timing"]}
    if busy := [f"{name} ({load:.0%})" for name, load in loads.items() if load > _MOST_OTHER_LOAD]:
        yield f"**Busy:** other processes used the machine during the timing of {', '.join(busy)}. Time those again."


def _targets(checks: Sequence[Check]) -> str:
    met = sum(check.is_met is True for check in checks)
    lines = [f"Targets: {met} of {len(checks)} met."]
    lines += [f"- **Missed:** {one.row}, {one.target}: {one.figure:.3g}" for one in checks if one.is_met is False]
    if unknown := dict.fromkeys(check.row for check in checks if check.is_met is None):
        lines.append(f"- Some are not measured, for: {', '.join(unknown)}")
    return "\n".join(lines)


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = (columns, ["---"] * len(columns), *rows)
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |" for cells in lines)


def _title(figures: Figures) -> str:
    return figures["title"] + " (stale)" * figures["is_stale"]


def _drop(third: Figures | None) -> str:
    return f"{third['drop']:.2f} ± {third['standard_error']:.2f}" if third else _NOTHING


def _times(speedup: float | None) -> str:
    return f"{speedup:.2f}×" if speedup else _NOTHING


def _milliseconds(time: float) -> str:
    return f"{time:,.0f}" if time >= 100 else f"{time:.3g}"
