"""The entry point. It imports almost nothing, so that Ctrl-C is handled from the first moment."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence

from ovdeploy_cli import interrupts
from ovdeploy_cli.collector import sparing_imports
from ovdeploy_cli.spelling import SPELL_OUT


def run(arguments: Sequence[str]) -> int:
    from ovdeploy_cli.app import dispatch

    return dispatch(arguments)


def main() -> None:
    # The next file to be opened would take the place of a stream that was closed, as by `>&-`.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: PTH123, SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The help has characters that some code pages lack.
        sys.stdout.reconfigure(errors=SPELL_OUT)
    interrupts.watch()
    with sparing_imports():
        status = run(sys.argv[1:])
    interrupts.leave(status)
