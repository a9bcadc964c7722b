"""Turns a function into a command, with its options, settings file, log, errors and exit status."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import shutil
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from ovdeploy.errors import BudgetError, OvdeployError, ParityError, kept_in
from ovdeploy.results import as_json
from ovdeploy_cli import interrupts, settings
from ovdeploy_cli.options import Groups, Option, switch, with_parameters
from ovdeploy_cli.rendering import HtmlReport, Rendered, plain, render_mismatch, render_verdict
from ovdeploy_cli.shared_options import OUTPUT_GROUP

if TYPE_CHECKING:
    from ovdeploy_cli.terminal import Terminal

# The exit statuses, besides 0 for success.
BUG = 1
BAD_INPUT = 2
# The budget, a speed limit or the check of the outputs is missed.
MISSED = 3
# The model is written, but the samples cannot confirm its budget.
UNCONFIRMED = 4

_CHECK_THE_DISK = "Check the path, its permissions and the free disk space."
_HOW_TO_RESUME = {
    "finetune": "Repeat the command with --resume to continue.",
    "optimize": "Repeat the command with --resume to continue.",
    "quantize": "To continue, run finetune with the same model, data, output and training flags, and --resume.",
    "prune": "prune cannot resume, but any command takes a checkpoint from there as its MODEL.",
}
_JSON = switch("--json", "Print the result as one JSON object.")
_VERBOSE = switch("--verbose -v", "Show the log while running.")
_CONFIG = Option(
    name="config",
    flags="--config",
    metavar="FILE",
    help="Read default flags from a TOML or YAML file. Default: ovdeploy.toml.",
)


class BudgetMissed(Exception):
    """A BudgetError with its best result already rendered."""

    def __init__(self, message: str, rendered: Rendered) -> None:
        super().__init__(message)
        self.rendered = rendered


def command(groups: Groups) -> Callable[[Callable[..., Rendered]], Callable[..., None]]:
    """Return a decorator that makes a function into a command with the flags in `groups`.

    The function's positional parameters are the command's arguments. Flags that are set arrive parsed, by keyword. A
    flag that is in several groups goes in the first, so a command can promote one from a shared group.
    """
    options: dict[str, Option] = {}
    parameters = [inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)]
    for group, members in groups.items():
        parameters += [option.parameter(group) for option in members if option.name not in options]
        options = {option.name: option for option in members} | options
    parameters += [_JSON.parameter(OUTPUT_GROUP), _VERBOSE.parameter(OUTPUT_GROUP)]
    parameters.append(_CONFIG.parameter(OUTPUT_GROUP, is_eager=True, callback=_load_settings))

    def is_unset(name: str, value: Any) -> bool:
        return name in options and value in (options[name].unset, [], ())

    def parsed(name: str, value: Any) -> Any:
        return options[name].parsed(value) if name in options else value

    def decorate(function: Callable[..., Rendered]) -> Callable[..., None]:
        def call(context: typer.Context, values: dict[str, Any]) -> Rendered:
            values = {name: value for name, value in values.items() if not is_unset(name, value)}
            if context.default_map:
                values = settings.applicable(context, values)
            return function(**{name: parsed(name, value) for name, value in values.items()})

        @functools.wraps(function)
        def wrapper(context: typer.Context, json: bool, verbose: bool, config: str | None, **values: Any) -> None:
            from ovdeploy_cli.terminal import open_terminal

            with open_terminal(function.__name__, verbose=verbose) as terminal:
                status = _run(lambda: call(context, values), terminal, json, function.__name__)
            raise typer.Exit(status)

        with_parameters(parameters)(wrapper)
        del wrapper.__wrapped__
        return wrapper

    return decorate


def run_with_report(
    verb: Callable[..., Any], model: str | None, options: dict[str, Any], render: Callable[[Any], Rendered]
) -> Rendered:
    """Call `verb(model, **options)`, write its HTML report, and return its result as `render` shows it.

    If the budget is missed, raise BudgetMissed instead. The report is then written only if --report named a file.
    """
    report = HtmlReport.take_from(options, options.get("output"))
    try:
        result = verb(model, **options)
    except BudgetError as miss:
        report = dataclasses.replace(report, wanted=report.file is not None)
        raise BudgetMissed(str(miss), report.write(miss.result, render(miss.result))) from miss
    return report.write(result, render(result))


def _load_settings(context: typer.Context, named: str | None) -> str | None:
    """Take the flags' defaults from the file `named` by --config, or from ovdeploy.toml if there is one.

    This is the callback of --config, so it returns `named` unchanged.
    """
    path = Path(named or "ovdeploy.toml")
    if named is not None or path.is_file():
        settings.load(context, path)
    return named


def _run(work: Callable[[], Rendered], terminal: Terminal, wants_json: bool, verb: str) -> int:
    """Do a command's work, print its result or its error, and return the exit status."""
    from ovdeploy import journal

    status = 0
    message = None
    rendered = None
    try:
        with terminal.showing_progress(), interrupts.allowed():
            rendered = work()
        if rendered.missed:
            status = MISSED
        elif rendered.unconfirmed:
            status = UNCONFIRMED
    except (Exception, KeyboardInterrupt) as error:
        journal.log.info("The command stopped", exc_info=True, extra={"log_only": True})
        status, message, rendered = _explain(error)
        if folder := kept_in(error):
            message += f" The progress so far is in {folder}. {_HOW_TO_RESUME[verb]}"
    _show(rendered, message, terminal, wants_json)
    failure = terminal.out.stream.failure
    if failure and not terminal.out.stream.has_no_reader and not message:
        status = BAD_INPUT
        message = f"The command is done, but its result cannot be printed: {failure.strerror}."
    if message:
        prefix = "" if status == interrupts.INTERRUPTED else "Error: "
        terminal.err.print(plain(prefix + message, "red"), soft_wrap=True)
    terminal.print_log_path()
    return status


def _show(rendered: Rendered | None, message: str | None, terminal: Terminal, wants_json: bool) -> None:
    """Print a result on stdout, as JSON or as text. The JSON also holds the error `message`."""
    if wants_json:
        data = (rendered.data if rendered else {}) | ({"error": message} if message else {})
        terminal.out.out(as_json(data | {"log": terminal.log and str(terminal.log)}))
    elif rendered:
        with terminal.out.capture() as captured:
            terminal.out.print(rendered.view)
        # Tables pad every cell, the last one too.
        terminal.out.stream.write("".join(line.rstrip() + "\n" for line in captured.get().splitlines()))


def _explain(error: BaseException) -> tuple[int, str, Rendered | None]:
    """Return the exit status and the message for an error, and any result that it carries."""
    if isinstance(error, KeyboardInterrupt):
        return interrupts.INTERRUPTED, interrupts.MESSAGE, None
    if isinstance(error, BudgetMissed):
        return MISSED, str(error), error.rendered
    if isinstance(error, BudgetError):
        return MISSED, str(error), render_verdict(error.result)
    if isinstance(error, ParityError):
        return MISSED, str(error), render_mismatch(error)
    if isinstance(error, OvdeployError):
        return BAD_INPUT, str(error), None
    if isinstance(error, shutil.Error) and isinstance(error.args[0], list):
        # copytree gathers each file's failure as (source, destination, reason).
        return BAD_INPUT, f"{error.args[0][0][2]}. {_CHECK_THE_DISK}", None
    if isinstance(error, OSError) and error.strerror:
        where = f" ({error.filename2 or error.filename})" if error.filename else ""
        return BAD_INPUT, f"{error.strerror}{where}. {_CHECK_THE_DISK}", None
    trace = "".join(traceback.format_exception(error))
    return BUG, f"This is a bug in ovdeploy; please report it with the log.\n{trace}", None
