"""The entry point, which sets up the process. It imports almost nothing, so that Ctrl-C works from the start."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import sys
from collections.abc import Iterator, Sequence

from ovdeploy_cli import interrupts


def run(arguments: Sequence[str]) -> int:
    """Run a command line in this process, and return its exit status."""
    from ovdeploy.errors import InputError
    from ovdeploy.imports import import_extra

    try:
        # The slim wheel has this command, but typer only with its extra.
        import_extra("typer", "serve", "The command line")
    except InputError as error:
        sys.stderr.write(f"Error: {error}\n")
        return 2
    from ovdeploy_cli.app import dispatch

    return dispatch(arguments)


def main() -> None:
    """Set up the standard streams and the signals, run the command line, and exit."""
    # The next file to be opened would take the place of a stream that was closed, as by `>&-`.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: PTH123, SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The help has characters that some code pages lack.
        sys.stdout.reconfigure(errors="backslashreplace")
    interrupts.watch()
    with fast_gc():
        status = run(sys.argv[1:])
    interrupts.exit_with(status)


@contextlib.contextmanager
def fast_gc() -> Iterator[None]:
    """Keep the garbage collector from rescanning the million objects that torch and NNCF create on import.

    The scans take a fifth of a short command. What is alive at the end is never collected, so only `main` uses this.
    """
    modules = len(sys.modules)

    def promote_after_import(phase: str, _: dict[str, int]) -> None:
        nonlocal modules
        if phase == "stop" and len(sys.modules) != modules:
            modules = len(sys.modules)
            # Together these move everything to the oldest generation without a scan. It can still be collected.
            gc.freeze()
            gc.unfreeze()

    gc.callbacks.append(promote_after_import)
    try:
        yield
    finally:
        gc.callbacks.remove(promote_after_import)
        gc.freeze()
