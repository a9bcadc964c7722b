"""Signals, closed pipes and full disks, met by real processes that run a small command through the real entry point."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs POSIX signals, /dev/full and a pseudo-terminal")

PROGRAM = """
import os, resource, signal, time
from pathlib import Path
from ovdeploy import journal
from ovdeploy.bundle.publishing import work_folder
from ovdeploy_cli import interrupts
from ovdeploy_cli.app import app
from ovdeploy_cli.main import main
from ovdeploy_cli.rendering import Rendered, plain
from ovdeploy_cli.running import command

def stop(number=signal.SIGINT):
    signal.raise_signal(number)
    time.sleep(30)

@app.command()
@command({{}})
def job() -> Rendered:
    with work_folder(Path("out").absolute()):
{body}
    return Rendered(dict(done=True), plain("done"))

# A shell that starts the tests in the background makes them ignore these.
for number in (signal.SIGINT, signal.SIGHUP):
    signal.signal(number, signal.SIG_DFL)
{before}
main()
"""
INTERRUPTED = "Interrupted; nothing is left half-written."


def line(body, *flags, before=""):
    program = PROGRAM.format(body=textwrap.indent(body, " " * 8), before=before)
    return [sys.executable, "-B", "-c", program, "job", *flags]


def run(body, *flags, before="", **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run(line(body, *flags, before=before), text=True, timeout=25, **streams)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("stop(signal.SIGTERM)", -15),
        ("stop(signal.SIGHUP)", -1),
        # As libraries do while they load.
        ("try: stop()\nexcept BaseException: pass\ntime.sleep(30)", 130),
        ("try: stop()\nexcept BaseException: raise ImportError('initialization failed') from None", 130),
    ],
    ids=["terminated", "hung up", "swallowed", "disguised"],
)
def test_a_signal_gives_one_line_and_leaves_nothing(body, status):
    process = run(body, "--json")
    assert (process.returncode, process.stderr.splitlines()[:-1]) == (status, [INTERRUPTED])
    assert json.loads(process.stdout)["error"] == INTERRUPTED
    assert not list(Path().iterdir())


def test_a_second_ctrl_c_does_not_cut_the_clearing_up_short():
    body = "try: stop()\nfinally: signal.raise_signal(signal.SIGINT); Path('cleared').touch()"
    assert run(body).returncode == 130
    assert Path("cleared").exists()


def test_a_package_that_is_starting_is_not_interrupted():
    Path("native").mkdir()
    Path("native/__init__.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\nopen('loaded', 'w')")
    assert run("import native; time.sleep(30)").returncode == 130
    assert Path("loaded").exists()


def test_work_that_cannot_be_interrupted_is_left_by_force():
    body = "try: stop()\nfinally: time.sleep(30)"
    process = run(body, before="interrupts._GRACE_SECONDS = 0.2")
    assert (process.returncode, INTERRUPTED in process.stderr) == (130, True)


@pytest.mark.parametrize(
    ("body", "before"),
    [
        ("signal.raise_signal(signal.SIGHUP)", "signal.signal(signal.SIGHUP, signal.SIG_IGN)"),
        ("child = os.fork() or stop(signal.SIGTERM)\nassert os.waitpid(child, 0)[1] == 15\ntime.sleep(0.2)", ""),
    ],
    ids=["under nohup", "to a forked worker"],
)
def test_a_signal_that_is_not_for_the_command_leaves_it_running(body, before):
    process = run(body, before=before)
    assert (process.returncode, process.stdout) == (0, "done\n")


@pytest.mark.parametrize(("encoding", "shown"), [("ascii", r"2\xd7 \xb11 caf\xe9"), ("cp437", r"2\xd7 ±1 café")])
def test_signs_that_a_code_page_lacks_are_escaped(encoding, shown):
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    process = run('return Rendered({}, plain("2× ±1 café"))', encoding=encoding, env=environment)
    assert process.stdout == f"{shown}\n"


def test_the_entry_point_listens_before_it_loads_the_commands():
    program = "import sys, ovdeploy_cli.main; print(sorted({'typer', 'rich'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_a_closed_pipe_does_not_stop_the_work():
    reader, writer = os.pipe()
    os.close(reader)
    process = run("journal.note('working'); Path('finished').touch()", stdout=writer, stderr=writer)
    os.close(writer)
    assert (process.returncode, Path("finished").exists()) == (0, True)


def test_a_result_that_cannot_be_printed_is_an_error():
    with Path("/dev/full").open("w") as full:
        process = run("pass", "--json", stdout=full)
    assert process.returncode == 2
    assert process.stderr.startswith("Error: The command is done, but its result cannot be printed: No space left")


@pytest.mark.parametrize(("room", "told"), [(2000, "(cut short: File too large)"), (10, "No log could be written")])
def test_a_log_without_room_does_not_stop_the_work(room, told):
    limit = f"resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))"
    # The work folder's marker needs room too.
    process = run("print('chatter' * 9000)", before=f"import platform; platform.node = str; {limit}")
    assert (process.returncode, process.stdout) == (0, "done\n")
    assert told in process.stderr


@pytest.mark.parametrize("width", [40, 80])
def test_a_bar_leaves_room_for_the_echo_of_ctrl_c_and_keeps_the_cursor(width, monkeypatch):
    import termios

    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, width))
    run("steps = journal.track(range(9), 'Long title ' * 9)\nfor _ in steps: stop()", stderr=terminal)
    os.close(terminal)
    shown = b""
    while b"Log: " not in shown:
        shown += os.read(screen, 1 << 16)
    os.close(screen)
    assert b"\x1b[?25l" not in shown
    bars, after = re.sub(r"\x1b\[[0-9;]*\w", "", shown.decode()).split(INTERRUPTED)
    (bar,) = {row[1:] for row in bars.splitlines() if row}
    assert re.fullmatch(r" Long title .*… +(━+ +)?0% 0:00:00", bar)
    assert len(bar) + 1 == width - len("^C ")
    assert "Long title" not in after
