"""The list of commands, their help and the parsing of arguments. Nothing heavy is imported here, so --help is fast."""

from __future__ import annotations

import importlib
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from inspect import cleandoc
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand

import ovdeploy
from ovdeploy.imports import is_slim_wheel
from ovdeploy.results import as_json
from ovdeploy_cli.interrupts import INTERRUPTED
from ovdeploy_cli.running import BAD_INPUT
from ovdeploy_cli.shared_options import OUTPUT_GROUP

_COMMANDS = (
    "export",
    "quantize",
    "finetune",
    "prune",
    "optimize",
    "evaluate",
    "predict",
    "serve",
    "package",
    "benchmark",
    "inspect",
    "sensitivity",
    "compare",
    "report",
    "clean",
    "init",
    "doctor",
    "demo",
)
_HELP = f"""{ovdeploy.__doc__}

ovdeploy export model.pth
ovdeploy quantize model.ov --data val/ --drop 1%"""
_SLIM_HELP = """This is ovdeploy-runtime, which serves bundles. The other commands need the full ovdeploy package.

ovdeploy serve model.int8.ov"""


class _GroupedCommand(TyperCommand):
    """Lists options under their groups' headings, as plain text: rich's panels are cramped at 80 columns."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[Any]] = defaultdict(list)
        for parameter in self.get_params(ctx):
            if isinstance(parameter, TyperArgument):
                groups["Arguments"].append((parameter.name, parameter.help))
            else:
                # Only --help has no group of its own.
                group = getattr(parameter, "rich_help_panel", None) or OUTPUT_GROUP
                groups[group].append(parameter.get_help_record(ctx))
        for group, records in groups.items():
            with formatter.section(group):
                formatter.write_dl(records, col_max=24)


def _help_texts(docstring: str | None) -> dict[str, Any]:
    """Return a command's long and short help, from a docstring that holds a summary and then examples."""
    summary, _, examples = cleandoc(docstring or "").partition("\n\n")
    # The backspace keeps click from wrapping the examples.
    return {"help": f"{summary}\n\n\b\nExamples:\n{textwrap.indent(examples, '  ')}", "short_help": summary}


app = typer.Typer(
    **_help_texts(_SLIM_HELP if is_slim_wheel() else _HELP),
    epilog="Exit status: 0 done, 2 bad input, 3 budget or parity missed, 130 interrupted.",
    rich_markup_mode=None,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name in ("serve",) if is_slim_wheel() else _COMMANDS:
    command = getattr(importlib.import_module(f"ovdeploy_cli.commands.{name}"), name)
    app.command(cls=_GroupedCommand, **_help_texts(command.__doc__))(command)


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


def _expand_optional_values(arguments: Sequence[str]) -> list[str]:
    """Spell out the flags whose value may be left out, since typer has no such flags.

    `--weights-only int4` becomes `--weights-only --precision int4`, and finetune's bare `--resume` gets a value.
    """
    words: list[str] = []
    for word, following in zip(arguments, [*arguments[1:], "-"], strict=False):
        if word == "--resume" and arguments[0] == "finetune" and following.startswith("-"):
            words.append("--resume=true")
        elif word.startswith("--weights-only="):
            words += ["--weights-only", "--precision", word.partition("=")[2]]
        elif words[-1:] == ["--weights-only"] and word.lower() in ("int8", "int4"):
            words += ["--precision", word]
        else:
            words.append(word)
    return words


def dispatch(arguments: Sequence[str]) -> int:
    """Run the command that the arguments name, and return its exit status."""
    words = _expand_optional_values(arguments) or ["--help"]
    try:
        return int(app(words, prog_name="ovdeploy", standalone_mode=False) or 0)
    except (typer.TyperException, ovdeploy.OvdeployError) as error:
        message = f"{error.format_message()} See --help." if isinstance(error, typer.TyperException) else str(error)
        typer.echo(f"Error: {message}", err=True)
        if "--json" in arguments:
            typer.echo(as_json({"error": message}))
        return BAD_INPUT
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
