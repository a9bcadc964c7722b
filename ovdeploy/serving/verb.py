"""`serve`: bundles behind HTTP. It stands here and not in `api/`, because the slim wheel has it too."""

from __future__ import annotations

import ipaddress
import os
import re
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ovdeploy import journal
from ovdeploy.bundle.folder import Bundle, StrPath
from ovdeploy.errors import InputError
from ovdeploy.imports import import_extra
from ovdeploy.results import Result
from ovdeploy.serving.limits import Limits
from ovdeploy.settings.deployment import RequestLimits, ServeSettings
from ovdeploy.settings.runtime import RuntimeSettings


@dataclass(frozen=True)
class Serving(Result):
    """A running server.

    Attributes:
        url: Where it answers.
        models: The names of its models.
    """

    url: str
    models: tuple[str, ...]


def serve(
    bundles: StrPath | Sequence[StrPath],
    *,
    host: str = ServeSettings.host,
    port: int = ServeSettings.port,
    api_key: str | None = None,
    no_api_key: bool = False,
    device: str = RuntimeSettings.device,
    mode: str = ServeSettings.mode,
    threads: int | None = None,
    inference_precision: str | None = None,
    max_body: float = RequestLimits.max_body,
    max_pixels: int = RequestLimits.max_pixels,
    max_seconds: float = RequestLimits.max_seconds,
    max_batch: int | None = None,
    max_characters: int = RequestLimits.max_characters,
    max_queue: int = RequestLimits.max_queue,
    max_memory: float = RequestLimits.max_memory,
    on_ready: Callable[[Serving], object] | None = None,
) -> None:
    """Serve bundles over HTTP until SIGTERM or Ctrl-C, then finish the requests in flight. See docs/serving.md.

    Args:
        bundles: One bundle or several. A model's name is its folder's, without .ov.
        host: The address to listen on. Any other than loopback needs an API key, or `no_api_key`.
        port: The port to listen on; 0 takes any free one.
        api_key: The key that clients must send as a bearer token. By default, OVDEPLOY_API_KEY.
        no_api_key: Serve other machines without a key, on purpose.
        device: The OpenVINO device that runs the models.
        mode: "throughput" or "latency".
        threads: The most CPU threads for each model.
        inference_precision: The float arithmetic. By default, the one that each bundle was judged at.
        max_body: The largest request body, in megabytes.
        max_pixels: The most pixels in an image.
        max_seconds: The longest audio, in seconds.
        max_batch: The most items in a request. By default 2,048 texts, or 256 of any other kind.
        max_characters: The most characters in all the texts of a request.
        max_queue: The most requests that may wait for one model.
        max_memory: The memory that all requests share, in megabytes. They wait for their part of it.
        on_ready: Called with the server's address once it answers requests.
    """
    limits = Limits(max_body, max_pixels, max_seconds, max_batch, max_queue, max_characters, max_memory)
    api_key = _chosen_key(api_key, no_api_key)
    for module in ("fastapi_offline", "httptools", "prometheus_client", "python_multipart", "rapidjson", "uvicorn"):
        import_extra(module, "serve", "Serving")
    from ovdeploy.serving.http_server import loaded_server

    named = _by_name([bundles] if isinstance(bundles, str | os.PathLike) else bundles)
    runtime = {"device": device, "mode": mode, "threads": threads, "inference_precision": inference_precision}
    listener = _listening(host, port, may_be_public=api_key is not None or no_api_key)
    with listener, loaded_server(named, limits, api_key, **runtime) as server:
        address, port = listener.getsockname()[:2]
        serving = Serving(f"http://{f'[{address}]' if ':' in address else address}:{port}", tuple(named))

        def announce() -> None:
            journal.note(f"Serving {', '.join(named)} at {serving.url} (the API's page is {serving.url}/docs)")
            if on_ready:
                on_ready(serving)

        server.on_start = announce
        server.run([listener])


def _chosen_key(api_key: str | None, no_api_key: bool) -> str | None:
    """Return the server's API key: `api_key`, or else the value of OVDEPLOY_API_KEY, or else None.

    Raise InputError if there is a key although `no_api_key` is set, or if it cannot be sent in an HTTP header.
    """
    if api_key is None:
        api_key = os.environ.get("OVDEPLOY_API_KEY") or None
    if api_key is not None and no_api_key:
        raise InputError("--no-api-key was given, but --api-key or OVDEPLOY_API_KEY sets a key. Leave one of them out.")
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise InputError("The API key goes in a header, so it must be printable ASCII, with no spaces and not empty.")
    return api_key


def _by_name(paths: Sequence[StrPath]) -> dict[str, Bundle]:
    if not paths:
        raise InputError("Name at least one bundle to serve.")
    bundles: dict[str, Bundle] = {}
    for path in paths:
        # Links are not followed, so that a name outlasts its link's move to a newer bundle.
        file = Path(os.path.abspath(path))  # noqa: PTH100
        name = file.stem if file.suffix.lower() in (".ov", ".xml", ".onnx") else file.name
        if name in bundles:
            raise InputError(f"{bundles[name]} and {path} would both be named '{name}'. Rename one, or link to it.")
        bundles[name] = Bundle(path)
    return bundles


def _listening(host: str, port: int, *, may_be_public: bool) -> socket.socket:
    """Return a socket that listens on `host` and `port`. Raise InputError if that address cannot be used.

    Unless `may_be_public` is set, also raise it for any address but loopback, since other machines could reach that.
    """
    if not 0 <= port <= 65535:
        raise InputError(f"--port must be from 0 to 65535; got {port}.")
    if not host.strip():
        raise InputError("--host is empty. Give an address, such as 127.0.0.1, or 0.0.0.0 for every one.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        # A name is looked up once, so that the address which is judged is the one that is bound.
        *_, address = socket.getaddrinfo(host.strip("[]"), port, family, socket.SOCK_STREAM)[0]
        if not may_be_public and not ipaddress.ip_address(address[0]).is_loopback:
            raise InputError(
                f"--host {host} lets other machines use the server, and there is no API key. Set OVDEPLOY_API_KEY, or "
                "pass --api-key. If something else guards it, pass --no-api-key (in Python, no_api_key=True)."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, TypeError, UnicodeError) as error:
        problem = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InputError(f"Cannot listen on {host}:{port}: {problem}. Choose another --host or --port.") from error
    # Connections inherit this. Without it, an answer's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
