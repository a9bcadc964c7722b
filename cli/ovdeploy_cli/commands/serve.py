"""The `serve` command, which the slim wheel has too. It runs for months, so it logs to stderr and not to a file."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import ovdeploy
from ovdeploy.results import as_json
from ovdeploy.settings.deployment import RequestLimits, ServeSettings
from ovdeploy_cli import interrupts
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.options import Groups, option, options_of, switch, with_parameters
from ovdeploy_cli.rendering import plain

_OPTIONS: Groups = {
    shared.COMMON: options_of(ServeSettings, "host", "port", "api_key", "no_api_key"),
    "Runtime": [
        shared.DEVICE,
        option(ServeSettings, "mode"),
        shared.THREADS.with_help("The number of CPU threads for each model."),
        shared.INFERENCE_PRECISION,
    ],
    "Limits": options_of(RequestLimits),
    shared.OUTPUT_GROUP: [switch("--json", "When ready, print the address and the models as one JSON object.")],
}


@with_parameters([one.parameter(group) for group, options in _OPTIONS.items() for one in options])
def serve(
    bundles: Annotated[list[str], typer.Argument(help="Bundles, or IR or ONNX files. model.ov is served as 'model'.")],
    **options: Any,
) -> None:
    """Serve bundles over HTTP: predict, KServe v2, embeddings and rerank.

    ovdeploy serve model.int8.ov
    ovdeploy serve embedder.ov reranker.ov --host 0.0.0.0 --api-key KEY
    """
    interrupts.release()
    announce = (lambda serving: typer.echo(as_json(serving.to_dict()))) if options.pop("json") else None
    with _logging_to_stderr():
        ovdeploy.serve(bundles, on_ready=announce, **options)


class _Formatter(logging.Formatter):
    """Formats a log record as one line with its time, and with control characters made visible."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        text = record.message.strip()
        return f"{self.formatTime(record)} {level}{text if text.isprintable() else plain(text)}"


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    """Send ovdeploy's notices, the log of requests and uvicorn's warnings to stderr, within this block."""
    from ovdeploy import journal

    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    levels = {"ovdeploy": journal.NOTICE, "ovdeploy.requests": logging.INFO, "uvicorn": logging.WARNING}
    with contextlib.ExitStack() as scope:
        for name, level in levels.items():
            logger = logging.getLogger(name)
            scope.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        logging.root.addHandler(handler)
        scope.callback(logging.root.removeHandler, handler)
        yield
