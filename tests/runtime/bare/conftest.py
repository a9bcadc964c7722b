"""The tests in this folder also run where only the slim wheel is installed: see `make test-slim`."""

import subprocess
import sys
import textwrap

import pytest

import ovdeploy  # noqa: F401  It must come before openvino, to switch the analytics off.


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OVDEPLOY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def script(tmp_path):
    """Runs a program that may crash or hang, and gives what it printed if it ended well and quietly."""

    def run(program, *arguments):
        (tmp_path / "program.py").write_text(textwrap.dedent(program))
        command = [sys.executable, "-W", "ignore::DeprecationWarning", "program.py", *map(str, arguments)]
        finished = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert (finished.returncode, finished.stderr) == (0, "")
        return finished.stdout.splitlines()

    return run
