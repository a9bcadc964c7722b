"""The installed command, from either wheel. These need the serve extra and no other."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

import graphs
import ovdeploy
from ovdeploy_cli.main import run
from served_models import png, wait_until

COMMAND = shutil.which("ovdeploy", path=Path(sys.executable).parent)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send these signals")
@pytest.mark.parametrize(("stop", "twice"), [(signal.SIGTERM, False), (signal.SIGINT, False), (signal.SIGINT, True)])
def test_it_serves_on_loopback_and_a_signal_lets_a_request_in_flight_finish(stop, twice):
    shutil.copytree(graphs.COLOURS, "colours.int8.ov")
    environment = os.environ | {"OVDEPLOY_API_KEY": "s3cret", "PYTHONPROFILEIMPORTTIME": "1"}
    with contextlib.ExitStack() as scope:
        log = scope.enter_context(Path("log").open("wb"))
        command = [COMMAND, "serve", "colours.int8.ov/", "--port", "0", "--json"]
        process = scope.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment))
        scope.callback(process.kill)
        lines = []
        while lines[-1:] != [b"}\n"]:
            lines.append(process.stdout.readline())
            assert lines[-1], Path("log").read_text(encoding="utf-8")[-2000:]
        serving = json.loads(b"".join(lines))
        url = httpx.URL(serving["url"])
        assert (url.host, serving["models"]) == ("127.0.0.1", ["colours.int8"])
        http = scope.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=60))
        assert http.post("/predict", content=png(0)).status_code == 401
        idle, busy = (scope.enter_context(socket.create_connection((url.host, url.port), 60)) for _ in range(2))
        head = f"POST /predict HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer s3cret\r\nContent-Length: {len(png(2))}"
        busy.sendall(f"{head}\r\nExpect: 100-continue\r\n\r\n".encode())
        assert busy.recv(100).startswith(b"HTTP/1.1 100")
        process.send_signal(stop)
        assert idle.recv(1) == b""
        # Other commands take a signal again and again, until they stop.
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.5)
        process.send_signal(stop) if twice else busy.sendall(png(2))
        reply = b"".join(iter(lambda: busy.recv(4096), b""))
        answer = json.loads(reply.partition(b"\r\n\r\n")[2])
        assert "stopping" in answer["error"] if twice else answer["predictions"][0]["label"] == "blue"
        wait_until(lambda: process.poll() is not None)
        assert process.returncode == 0
    printed = Path("log").read_text(encoding="utf-8").splitlines()
    assert not {line.split()[-1] for line in printed if line.startswith("import time")} & {"torch", "nncf"}
    started, refused, answered = (line for line in printed if not line.startswith("import time"))
    assert f"Serving colours.int8 at {url}" in started
    assert "POST /predict - 401" in refused and f"POST /predict colours.int8 {503 if twice else 200}" in answered


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent.ov"], "absent.ov does not exist"),
        ([graphs.COLOURS], "would both be named 'bundle-v1'"),
        (["--max-queue", "0"], "--max-queue must be a number above zero"),
        (["--max-body", "nan"], "--max-body must be"),
        (["--max-pixels", "200000000"], "at most 120,000,000"),
        (["--port", "70000"], "from 0 to 65535"),
        (["--api-key", ""], "not empty"),
        (["--api-key", "k", "--no-api-key"], "Leave one of them out"),
        (["--mode", "quick"], "Unknown mode"),
    ],
)
def test_it_does_not_start_with_bad_arguments(arguments, words, capsys):
    assert run(["serve", str(graphs.COLOURS), "--port", "0", *map(str, arguments)]) == 2
    assert words in capsys.readouterr().err


def test_the_function_reads_the_key_from_the_environment_too(monkeypatch):
    monkeypatch.setenv("OVDEPLOY_API_KEY", "two words")
    with pytest.raises(ovdeploy.InputError, match="The API key goes in a header"):
        ovdeploy.serve(graphs.COLOURS, port=0)


def test_a_port_in_use_and_a_missing_extra_are_named(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ovdeploy.InputError, match=f"Cannot listen on 127.0.0.1:{port}: .*another --host or --port"):
            ovdeploy.serve(graphs.COLOURS, port=port)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(ovdeploy.InputError, match="needs the serve extra"):
        ovdeploy.serve(graphs.COLOURS, port=0)


@pytest.fixture
def asked_to_bind(monkeypatch):
    """The addresses that `serve` went on to bind. None is really bound."""
    addresses = []

    def decline(address, **_):
        addresses.append(address[0])
        raise OSError(0, "declined by the test")

    monkeypatch.delenv("OVDEPLOY_API_KEY", raising=False)
    monkeypatch.setattr(socket, "create_server", decline)
    return addresses


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "[::]", "192.0.2.1"])
def test_it_does_not_start_beyond_loopback_with_no_key(host, asked_to_bind, monkeypatch, capsys):
    with pytest.raises(ovdeploy.InputError, match=r"no API key.*no_api_key=True"):
        ovdeploy.serve(graphs.COLOURS, host=host)
    monkeypatch.setenv("OVDEPLOY_API_KEY", "")
    assert run(["serve", str(graphs.COLOURS), "--host", host]) == 2
    assert "--no-api-key" in capsys.readouterr().err
    assert asked_to_bind == []


@pytest.mark.parametrize(
    ("arguments", "address"),
    [
        (["--host", "0.0.0.0", "--api-key", "k"], "0.0.0.0"),
        (["--host", "0.0.0.0", "--no-api-key"], "0.0.0.0"),
        (["--host", "localhost"], "127.0.0.1"),
        (["--host", "[::1]"], "::1"),
    ],
)
def test_a_key_or_the_flag_or_loopback_lets_it_start(arguments, address, asked_to_bind):
    run(["serve", str(graphs.COLOURS), *arguments])
    assert asked_to_bind == [address]
