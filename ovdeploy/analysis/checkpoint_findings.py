"""Makes a checkpoint's table by module, from its weights alone or from the model where that can be built."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdeploy import journal
from ovdeploy.analysis.findings import Findings, ModuleRow, Totals
from ovdeploy.analysis.torch_table import module_rows, weight_rows
from ovdeploy.checkpoints.loading import load_model
from ovdeploy.checkpoints.summary import CheckpointSummary, summarise
from ovdeploy.errors import InputError
from ovdeploy.exporting.examples import make_example
from ovdeploy.exporting.options import ExportOptions

_ASKS_FOR_THE_MODEL = ("arch", "arch_args", "trust_pickle", "input_shape", "resize", "crop")


@dataclass(frozen=True)
class CheckpointFindings(Findings, CheckpointSummary):
    """What `inspect` finds in a checkpoint: the fields of a `CheckpointSummary`, and those of `Findings`."""


def checkpoint_findings(path: Path, example: Any, options: ExportOptions) -> CheckpointFindings:
    """Describe a checkpoint and its modules. The model is built only if an example or an option asks for it."""
    summary, weights = summarise(path, options.get("key"))
    builds = example is not None or any(options.get(name) for name in _ASKS_FOR_THE_MODEL)
    rows = _built_rows(path, example, options) if builds and not is_program(summary) else weight_rows(weights)
    return CheckpointFindings(**vars(summary), modules=tuple(rows), totals=Totals.of(rows))


def is_program(summary: CheckpointSummary) -> bool:
    """Return whether a checkpoint holds a traced or exported program, and not only weights."""
    return summary.format in ("torchscript", "pt2")


def _built_rows(path: Path, given: Any, options: ExportOptions) -> list[ModuleRow]:
    """Build the checkpoint's model and return its rows, with shapes and multiply-adds if an input can be made."""
    model = load_model(path, options)
    try:
        example = make_example(model, given, options)
    except InputError as error:
        if given is not None or options.get("input_shape"):
            raise
        journal.warn(f"Shapes and multiply-adds are left out. {error}")
        example = None
    return module_rows(model, example)
