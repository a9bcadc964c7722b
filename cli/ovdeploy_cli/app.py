"""The commands, and the parsing of a line. Nothing heavy is imported here, so that --help answers at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import typer

import ovdeploy
from ovdeploy.results import as_json
from ovdeploy_cli.commands import (
    benchmark,
    compare,
    demo,
    doctor,
    evaluate,
    export,
    finetune,
    init,
    inspect,
    optimize,
    predict,
    prune,
    quantize,
    report,
    sensitivity,
)
from ovdeploy_cli.interrupts import INTERRUPTED
from ovdeploy_cli.running import BAD_INPUT

app = typer.Typer(
    help=f"{ovdeploy.__doc__}\n\nExit status: 0 done, 2 bad input, 3 budget or parity missed, 130 interrupted.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    export.export,
    quantize.quantize,
    finetune.finetune,
    prune.prune,
    optimize.optimize,
    evaluate.evaluate,
    predict.predict,
    benchmark.benchmark,
    inspect.inspect,
    sensitivity.sensitivity,
    compare.compare,
    report.report,
    init.init,
    doctor.doctor,
    demo.demo,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"ovdeploy {ovdeploy.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def _respelled(arguments: Sequence[str]) -> list[str]:
    """`--weights-only int4` is short for `--weights-only --precision int4`, and finetune's `--resume` may go
    without a path; typer has no optional values."""
    words: list[str] = []
    for word, following in zip(arguments, [*arguments[1:], "-"], strict=False):
        if word == "--resume" and arguments[0] == "finetune" and following.startswith("-"):
            words.append("--resume=true")
        elif word.startswith("--weights-only="):
            words += ["--weights-only", "--precision", word.partition("=")[2]]
        else:
            words += (
                ["--precision", word]
                if words[-1:] == ["--weights-only"] and word.lower() in ("int8", "int4")
                else [word]
            )
    return words


def dispatch(arguments: Sequence[str]) -> int:
    try:
        return int(app(_respelled(arguments) or ["--help"], prog_name="ovdeploy", standalone_mode=False) or 0)
    except (typer.TyperException, ovdeploy.OvdeployError) as error:
        message = f"{error.format_message()} See --help." if isinstance(error, typer.TyperException) else str(error)
        typer.echo(f"Error: {message}", err=True)
        if "--json" in arguments:
            typer.echo(as_json({"error": message}))
        return BAD_INPUT
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
