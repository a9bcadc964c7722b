"""The one command that the slim wheel has too. It runs for months, so it logs to stderr and keeps no log file."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import ovdeploy
from ovdeploy.results import as_json
from ovdeploy_cli import interrupts
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.options import Groups, Option, switch, with_parameters
from ovdeploy_cli.rendering import plain

_OPTIONS: Groups = {
    shared.COMMON: [
        Option(
            "--host", "ADDRESS", "The address to listen on; 0.0.0.0 for every one, with a key.", default="127.0.0.1"
        ),
        Option("--port", "N", "The port; 0 for any free one.", int, 8000),
        Option("--api-key", "KEY", "Require this bearer token. Default: OVDEPLOY_API_KEY."),
        switch("--no-api-key", "Let anyone who can reach --host use the server, with no key."),
    ],
    "Runtime": [
        shared.DEVICE,
        shared.MODE.with_help("throughput, or latency for one client at a time.", default="throughput"),
        shared.THREADS.with_help("The number of CPU threads for each model."),
        shared.INFERENCE_PRECISION,
    ],
    "Limits": [
        Option("--max-body", "MB", "The largest request body.", float, 32),
        Option("--max-pixels", "N", "The most pixels in an image.", int, 50_000_000),
        Option("--max-seconds", "S", "The longest audio clip.", float, 600),
        Option("--max-batch", "N", "The most items in a request or a batch.", int, 256),
        Option("--max-queue", "N", "The most requests that a model holds, waiting or running.", int, 128),
    ],
    shared.OUTPUT_GROUP: [switch("--json", "When ready, print the address and the models as one JSON object.")],
}


@with_parameters([option.parameter(group) for group, options in _OPTIONS.items() for option in options])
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
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        text = record.message.strip()
        return f"{self.formatTime(record)} {level}{text if text.isprintable() else plain(text)}"


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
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
