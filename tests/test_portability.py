"""Holds the source to what Windows has too, since the tests seldom run there."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
POSIX_MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"}
POSIX_NAMES = {
    *(f"os.{name}" for name in ("fork", "getuid", "killpg", "mkfifo", "O_DIRECTORY", "setsid", "statvfs", "uname")),
    *(f"signal.{name}" for name in ("alarm", "setitimer", "SIGALRM", "SIGHUP", "SIGKILL", "SIGPIPE", "SIGUSR1")),
}
# It reads text only from Linux's /sys.
LINUX_ONLY = ROOT / "ovdeploy/diagnosis/machine.py"


def uses_the_locale(call):
    """Whether it reads or writes text in the locale's encoding, which on Windows is not UTF-8."""
    name, keywords = ast.unparse(call.func), {keyword.arg: keyword.value for keyword in call.keywords}
    if "encoding" in keywords:
        return False
    if name.startswith("subprocess."):
        return bool(keywords.keys() & {"text", "universal_newlines"})
    if name in ("open", "os.fdopen") or name.endswith(".open"):
        modes = [*(call.args[:1] if name.endswith(".open") else call.args[1:2]), *filter(None, [keywords.get("mode")])]
        return all(isinstance(mode, ast.Constant) and "b" not in str(mode.value) for mode in modes)
    return name.endswith((".read_text", ".write_text"))


def faults(source):
    tree = ast.parse(source)
    for node in tree.body:
        if isinstance(node, ast.Import) and POSIX_MODULES & {alias.name for alias in node.names}:
            yield node.lineno
        if isinstance(node, ast.ImportFrom) and node.module in POSIX_MODULES:
            yield node.lineno
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and uses_the_locale(node):
            yield node.lineno
        if isinstance(node, ast.Attribute) and f"{getattr(node.value, 'id', '')}.{node.attr}" in POSIX_NAMES:
            yield node.lineno


def test_the_check_finds_each_kind():
    lines = ["import fcntl", "os.fork()", "open(p)", "p.open('w')", "p.read_text()", "subprocess.run(c, text=True)"]
    assert sorted(faults("\n".join(lines))) == [1, 2, 3, 4, 5, 6]


def test_no_source_needs_posix_or_a_utf_8_locale():
    files = {file for folder in ("ovdeploy", "cli", "samples") for file in (ROOT / folder).rglob("*.py")}
    assert [f"{file}:{line}" for file in files - {LINUX_ONLY} for line in faults(file.read_bytes())] == []
