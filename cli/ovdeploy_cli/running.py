"""Turns a function that returns a report into a command: shared options, the log, errors and exit status."""

from __future__ import annotations

import functools
import inspect
import shutil
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ovdeploy.errors import BudgetError, OvdeployError, ParityError, kept_in
from ovdeploy.results import as_json
from ovdeploy_cli import interrupts, settings

if TYPE_CHECKING:
    from ovdeploy_cli.rendering import Report
    from ovdeploy_cli.session import Session

BUG, BAD_INPUT, MISSED = 1, 2, 3
OUTPUT_PANEL = "Output and settings"
_CHECK_THE_DISK = "Check the path, its permissions and the free disk space."
_GOING_ON = {
    "finetune": "Repeat the command with --resume to go on from there.",
    "optimize": "Repeat the command with --resume to go on from there.",
    "quantize": "To go on from there, run finetune with this model, data, output and training flags, and --resume.",
    "prune": "prune cannot resume, but any verb takes a checkpoint from there as its MODEL.",
}


class Missed(Exception):
    """A budget that was missed, with the best result as it is to be shown."""

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report


def _every_command(
    context: typer.Context,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object.", rich_help_panel=OUTPUT_PANEL)
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Show the log live.", rich_help_panel=OUTPUT_PANEL)
    ] = False,
    config: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="Flags in a TOML or YAML file; by default ovdeploy.toml.",
            rich_help_panel=OUTPUT_PANEL,
            is_eager=True,
            callback=settings.load,
        ),
    ] = None,
) -> None: ...


def command(*groups: Callable[..., None]) -> Callable[[Callable[..., Report]], Callable[..., None]]:
    """Each group is a function whose parameters are shared options. Those that were set reach `**options`."""

    def decorate(function: Callable[..., Report]) -> Callable[..., None]:
        own = [p for p in _parameters(function) if p.kind != p.VAR_KEYWORD]
        shared = [parameter for group in groups for parameter in _parameters(group)]

        @functools.wraps(function)
        def wrapper(context: typer.Context, as_json: bool, verbose: bool, config: str | None, **values: Any) -> None:
            from ovdeploy_cli.session import open_session

            for parameter in shared:
                if values[parameter.name] in (parameter.default, [], ()):
                    del values[parameter.name]
            _let_the_typed_flag_win(context, values, "report", "no_report")
            with open_session(function.__name__, verbose=verbose) as session:
                status = _run(
                    lambda: function(**settings.applicable(context, values)), session, as_json, function.__name__
                )
            raise typer.Exit(status)

        everything = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *shared, *_parameters(_every_command))]
        wrapper.__signature__ = inspect.Signature(everything)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in everything}
        del wrapper.__wrapped__
        return wrapper

    return decorate


def _let_the_typed_flag_win(context: typer.Context, values: dict[str, Any], *opposites: str) -> None:
    if all(name in values for name in opposites):
        for name in opposites:
            if (source := context.get_parameter_source(name)) and source.name == "DEFAULT_MAP":
                del values[name]
                return


def _parameters(function: Callable[..., object]) -> list[inspect.Parameter]:
    return list(inspect.signature(function, eval_str=True).parameters.values())


def _run(work: Callable[[], Report], session: Session, wants_json: bool, verb: str) -> int:
    from ovdeploy import journal
    from ovdeploy_cli.rendering import plain

    status, message, report = 0, None, None
    try:
        with session.showing_progress(), interrupts.allowed():
            report = work()
        status = MISSED if report.missed else 0
    except (Exception, KeyboardInterrupt) as error:
        journal.log.info("The command stopped", exc_info=True, extra={"log_only": True})
        status, message, report = _explain(error)
        if folder := kept_in(error):
            message += f" The progress so far is in {folder}. {_GOING_ON[verb]}"
    _show(report, message, session, wants_json)
    if (failure := session.out.stream.failure) and not session.out.stream.has_no_reader and not message:
        status, message = BAD_INPUT, f"The command is done, but its result cannot be printed: {failure.strerror}."
    if message:
        prefix = "" if status == interrupts.INTERRUPTED else "Error: "
        session.err.print(plain(prefix + message, "red"), soft_wrap=True)
    session.name_the_log()
    return status


def _show(report: Report | None, message: str | None, session: Session, wants_json: bool) -> None:
    if wants_json:
        data = (report.data if report else {}) | ({"error": message} if message else {})
        session.out.out(as_json(data | {"log": session.log and str(session.log)}))
    elif report:
        with session.out.capture() as captured:
            session.out.print(report.view)
        # Tables pad every cell, the last one too.
        session.out.stream.write("".join(line.rstrip() + "\n" for line in captured.get().splitlines()))


def _explain(error: BaseException) -> tuple[int, str, Report | None]:
    # Before any import, as the interrupt may have left a library half loaded.
    if isinstance(error, KeyboardInterrupt):
        return interrupts.INTERRUPTED, interrupts.MESSAGE, None
    from ovdeploy_cli.views.export import mismatch
    from ovdeploy_cli.views.quantize import quantized

    if isinstance(error, Missed):
        return MISSED, str(error), error.report
    if isinstance(error, BudgetError):
        return MISSED, str(error), quantized(error.result)
    if isinstance(error, ParityError):
        return MISSED, str(error), mismatch(error)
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
