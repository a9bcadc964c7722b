"""`ovdeploy serve` against the same models in process, under 10,000 mixed requests, and under the worst ones at once.

python benchmarks/serving_targets.py DATA rate|soak|load

The clients share the server's cores.
"""

from __future__ import annotations

import argparse
import base64
import collections
import contextlib
import csv
import dataclasses
import functools
import gzip
import http.client
import io
import itertools
import json
import random
import select
import socket
import statistics
import struct
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tritonclient.http as triton
from PIL import Image

import ovdeploy
from ovdeploy.runtime.devices import usable_cpus
from running import COMMAND
from runtime_models import FOLDER, Models

CLIENTS, ITEMS, ROUNDS = 16, 64, 5
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
# The default limits.
BODY_BYTES, QUEUE = 32_000_000, 128
JSON = {"Content-Type": "application/json"}


class Server:
    """The command on a free port of the loopback address, with one connection for each client's thread."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        lines = list(itertools.takewhile(lambda line: line != b"}\n", process.stdout))
        if not lines or "url" not in (serving := json.loads(b"".join(lines) + b"}")):
            raise SystemExit(f"The server did not start: {b''.join(lines).decode()}")
        self.port, self.process = int(serving["url"].rpartition(":")[2]), psutil.Process(process.pid)
        self._own = threading.local()

    def post(self, path: str, body: bytes, headers: dict[str, str] | None = None) -> tuple[int, Any]:
        if not hasattr(self._own, "http"):
            self._own.http = http.client.HTTPConnection("127.0.0.1", self.port)
        self._own.http.request("POST", path, body, headers or {})
        reply = self._own.http.getresponse()
        return reply.status, json.loads(reply.read())

    def seconds_for(self, path: str, body: bytes | None = None) -> float:
        """The time of one request on a new connection; infinite unless it succeeds."""
        started = time.perf_counter()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET" if body is None else "POST", path, body)
            reply = connection.getresponse()
            reply.read()
        return time.perf_counter() - started if reply.status == 200 else float("inf")

    def infer(self, model: str, pixels: np.ndarray) -> np.ndarray:
        if not hasattr(self._own, "triton"):
            self._own.triton = triton.InferenceServerClient(f"127.0.0.1:{self.port}")
        tensor = triton.InferInput("x", pixels.shape, "FP32").set_data_from_numpy(pixels)
        return self._own.triton.infer(model, [tensor]).as_numpy("output")

    def predict(self, model: str, file: bytes) -> dict[str, Any]:
        return self.post(f"/v2/models/{model}/predict", file)[1]["predictions"][0]

    def embed(self, model: str, texts: list[str]) -> np.ndarray:
        _, reply = self.post("/v1/embeddings", json.dumps({"model": model, "input": texts}).encode(), JSON)
        return np.array([one["embedding"] for one in reply["data"]])

    def abandon(self, path: str, body: bytes, share: float, wait: float) -> None:
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
            connection.sendall(head.encode() + body[: int(len(body) * share)])
            time.sleep(wait)


@contextlib.contextmanager
def serving(*arguments: Any) -> Iterator[Server]:
    command = [COMMAND, "serve", *map(str, arguments), "--port", "0", "--json"]
    with (FOLDER / "serve.log").open("ab") as log, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as run:
        try:
            yield Server(run)
        finally:
            run.terminate()


def exported(model: str, name: str) -> Path:
    if not (FOLDER / name).exists():
        ovdeploy.export(f"hf:{model}", output=FOLDER / name)
    return FOLDER / name


class Inputs:
    def __init__(self, data: Path) -> None:
        models = Models(data)
        self.classifier, self.embedder = models.int8("ResNet-18"), exported(EMBEDDER, "minilm.ov")
        self.files = [path.read_bytes() for path in models.images[::15][:ITEMS]]
        self.predictor = ovdeploy.Predictor(self.classifier, mode="throughput")
        self.tensors = [self.predictor.encode(file)["x"] for file in self.files]
        with (data / "stsb-dev.csv").open(encoding="utf-8", newline="") as table:
            self.texts = sorted({row[0] for row in csv.reader(table)})[::5]


def until(seconds: float, items: list[Any]) -> Iterator[Any]:
    end = time.perf_counter() + seconds
    return itertools.takewhile(lambda _: time.perf_counter() < end, itertools.cycle(items))


def rate_of(results: Callable[[], Iterator[Any]]) -> float:
    started = time.perf_counter()
    return sum(1 for _ in results()) / (time.perf_counter() - started)


def under_load(
    pool: ThreadPoolExecutor, send: Callable[[Any], Any], items: list[Any], seconds: float
) -> tuple[float, float]:
    """Answers a second, and the share of the cores that the clients took."""

    def client(number: int) -> int:
        return sum(send(item) is not None for item in until(seconds, items[number:] + items[:number]))

    started, used = time.perf_counter(), time.process_time()
    answers = sum(pool.map(client, range(CLIENTS)))
    elapsed = time.perf_counter() - started
    return answers / elapsed, (time.process_time() - used) / elapsed / usable_cpus()


def rate(inputs: Inputs, seconds: float) -> bool:
    """The service batches, so the peer is the faster of batch 1 and batch 8. They take turns."""
    name, one = inputs.classifier.stem, inputs.predictor
    eight = ovdeploy.Predictor(inputs.classifier, mode="throughput", batch=8)
    batches = np.split(np.concatenate(inputs.tensors), ITEMS // 8)
    peers = {
        "infer": (
            lambda: one.map(until(seconds / 2, inputs.tensors)),
            lambda: itertools.chain.from_iterable(eight.map(until(seconds / 2, batches))),
        ),
        "predict": tuple(lambda own=own: own.predict_many(until(seconds / 2, inputs.files)) for own in (one, eight)),
    }
    passed = True
    with serving(inputs.classifier, inputs.embedder) as server, ThreadPoolExecutor(CLIENTS) as pool:
        for route, items in (("infer", inputs.tensors), ("predict", inputs.files)):
            send = functools.partial(getattr(server, route), name)
            turns = [(*under_load(pool, send, items, seconds), *map(rate_of, peers[route])) for _ in range(ROUNDS + 1)]
            served, clients, *in_process = np.median(turns[1:], 0)
            ratio = served / max(in_process)
            passed &= ratio / (1 - clients) >= 0.8
            print(
                f"ResNet-18 INT8, {route}: {served:.0f}/s served, {max(in_process):.0f}/s in process ({ratio:.2f}); "
                f"the clients took {clients:.0%} of the cores, so {ratio / (1 - clients):.2f} of the rest (target 0.80)"
            )
        alone = [1000 / rate_of(lambda f=f: map(f, until(seconds, inputs.files))) for f in (send, one.predict)]
        print(f"One client, predict: {alone[0]:.1f} ms served, {alone[1]:.1f} ms in process")
        with serving(inputs.embedder, "--max-batch", 1) as unbatched:
            senders = [lambda text, own=own: own.embed(inputs.embedder.stem, [text]) for own in (server, unbatched)]
            turns = [[under_load(pool, send, inputs.texts, seconds)[0] for send in senders] for _ in range(ROUNDS)]
            batched, single = np.median(turns, 0)
        print(f"MiniLM, one text a request: {batched:.0f}/s, and {single:.0f}/s with --max-batch 1")
    return passed


def soak(inputs: Inputs, count: int, with_texts: bool) -> bool:
    """An answer is right if it is within a hundredth of its own in process, which no other item's is."""
    classifier, embedder = inputs.classifier.stem, inputs.embedder.stem
    logits = np.concatenate(list(inputs.predictor.map(inputs.tensors)))
    predictions = list(inputs.predictor.predict_many(inputs.files))
    vectors = ovdeploy.Predictor(inputs.embedder).embed(inputs.texts)
    predict, infer = (f"/v2/models/{classifier}/{route}" for route in ("predict", "infer"))
    flat = {"name": "x", "datatype": "FP32", "shape": [1, 3, 224, 224], "data": [0.5] * 99}
    bad = [
        (predict, inputs.files[0][:2000], 400),
        (predict, b'{"inputs": "cat.jpg"}', 400),
        (predict, bytes(2_100_000), 413),
        (infer, json.dumps({"inputs": [flat]}).encode(), 400),
        (infer, b'{"inputs": [', 400),
        ("/v2/models/absent/predict", inputs.files[0], 404),
        ("/v1/embeddings", json.dumps({"model": embedder, "input": ["a"] * 300}).encode(), 400),
    ]

    def is_close(found: np.ndarray, wanted: np.ndarray) -> bool:
        return bool((np.linalg.norm(found - wanted, axis=-1) <= 0.01 * np.linalg.norm(wanted, axis=-1)).all())

    def request(seed: int) -> str:
        draw = random.Random(seed)
        kind, item = seed % 20, draw.randrange(ITEMS)
        if kind == 0:
            server.abandon(predict, inputs.files[item], draw.choice([0.5, 1, 1]), draw.uniform(0, 0.03))
            return "abandoned"
        if kind == 1:
            path, body, wanted = draw.choice(bad)
            status, reply = server.post(path, body)
            return "refused" if status == wanted and reply["error"] else "wrong"
        if kind < 8:
            is_right = is_close(server.infer(classifier, inputs.tensors[item]), logits[item])
        elif kind < 14 or not with_texts:
            found, own = server.predict(classifier, inputs.files[item]), predictions[item]
            is_right = found["label"] == own.label and is_close(np.array(found["scores"]), np.array(own.scores))
        else:
            chosen = draw.sample(range(len(inputs.texts)), draw.randint(1, 3))
            is_right = is_close(server.embed(embedder, [inputs.texts[n] for n in chosen]), vectors[chosen])
        return "right" if is_right else "wrong"

    outcomes, sizes = collections.Counter[str](), []
    with serving(inputs.classifier, inputs.embedder, "--max-body", 2) as server, ThreadPoolExecutor(CLIENTS) as pool:
        for outcome in pool.map(request, range(count)):
            outcomes[outcome] += 1
            if outcomes.total() % (count // 100) == 0:
                sizes.append(server.process.memory_info().rss / 1e6)
    tenths = [statistics.median(sizes[start : start + 10]) for start in range(0, 100, 10)]
    growth = tenths[-1] / tenths[4] - 1
    print(f"{count:,} requests: {dict(outcomes)}; {outcomes['wrong']} wrong")
    print(f"Resident MB in each tenth: {', '.join(f'{size:.0f}' for size in tenths)}; {growth:+.1%} in the second half")
    return not outcomes["wrong"] and growth < 0.03


def image_file(side: int, kind: str = "PNG") -> bytes:
    Image.new("RGBA", (side, side), (9, 99, 199, 200)).save(file := io.BytesIO(), kind, method=0)
    return file.getvalue()


def as_json(**fields: Any) -> bytes:
    return json.dumps(fields).encode()


@dataclasses.dataclass(frozen=True)
class Flood:
    """A request that a full queue of clients send at once. With `small`, one of them keeps sending that body."""

    name: str
    model: str
    path: str
    body: bytes
    headers: str = ""
    small: bytes | None = None

    def is_withstood(self, server: Server, seconds: float) -> bool:
        probes = [functools.partial(server.seconds_for, "/v2/health/ready")]
        if self.small:
            probes.append(functools.partial(server.seconds_for, self.path, self.small))
        count = QUEUE - bool(self.small)
        head = f"POST {self.path} HTTP/1.1\r\nHost: localhost\r\n{self.headers}Content-Length: {len(self.body)}\r\n\r\n"
        peak, idle, refused, health, *small = flood(server, count, head.encode() + self.body, probes, seconds)
        waited = f"small {small[0]:.2f} s, " if small else ""
        print(
            f"  {count} × {self.name}: {peak:.0f} MB, health {health:.2f} s, {waited}"
            f"{refused:.0f} refused, idle {idle:.1f} s after the clients left",
            flush=True,
        )
        # Heavy requests that were refused would show nothing.
        return peak < 1500 and health < 1 and (not small or (small[0] < 2 and not refused))


def worst_bodies(classifier: str, embedder: str) -> Iterator[Flood]:
    """Bodies within the limits that take the most memory to read."""

    def filled(start: str, part: str, end: str) -> bytes:
        return (start + part * ((BODY_BYTES - 200) // len(part)) + end).encode()

    numbers = filled('{"input": [', "0.1,", "0.1]}")
    count = (BODY_BYTES - 200) // 2 + 1
    tensor = f'{{"inputs": [{{"name": "input_ids", "datatype": "INT64", "shape": [1, {count}], "data": ['
    predict = f"/v2/models/{classifier}/predict"
    yield Flood("numbers", embedder, "/v1/embeddings", numbers)
    yield Flood("numbers in gzip", embedder, "/v1/embeddings", gzip.compress(numbers), "Content-Encoding: gzip\r\n")
    yield Flood("a tensor", embedder, f"/v2/models/{embedder}/infer", filled(tensor, "0,", "0]}]}"))
    yield Flood("nested lists", embedder, "/v1/embeddings", filled('{"input": [', "[[[]]],", "0]}"))
    yield Flood("one wide text", embedder, "/v1/embeddings", filled('{"input": "\U0001f600', "a", '"}'))
    form = filled('--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n', "\r\n--a", "\r\n--b--\r\n")
    yield Flood("a form", classifier, predict, form, "Content-Type: multipart/form-data; boundary=b\r\n")
    # Pillow ignores what follows the image.
    webp = image_file(7070, "WEBP")
    yield Flood("50 megapixels of WebP", classifier, predict, webp)
    yield Flood("the same in a full body", classifier, predict, webp.ljust(BODY_BYTES, b"\0"))


def heaviest_requests(classifier: str, embedder: str, reranker: str) -> Iterator[Flood]:
    """Requests within the limits that take the most work."""
    small = as_json(query="the capital of Peru", documents=["Oslo is in Norway.", "Lima is in Peru."] * 5)
    yield Flood("a long query", reranker, "/v2/rerank", as_json(query=": " * 49_000, documents=["a"] * 50), small=small)
    yield Flood(
        "2,048 documents", reranker, "/v2/rerank", as_json(query=":" * 600, documents=["a"] * 2048), small=small
    )
    yield Flood(
        "texts of colons",
        embedder,
        "/v1/embeddings",
        as_json(input=[":" * 100_000] * 50),
        small=as_json(input="a short text"),
    )
    rows = [{"name": name, "datatype": "INT64", "shape": [256, 256], "data": [1] * 65_536} for name in TOKEN_INPUTS]
    row = [{**tensor, "shape": [1, 8], "data": [1] * 8} for tensor in rows]
    yield Flood(
        "256 rows of tokens", embedder, f"/v2/models/{embedder}/infer", as_json(inputs=rows), small=as_json(inputs=row)
    )
    images = as_json(inputs=[base64.b64encode(image_file(7000)).decode()] * 100)
    yield Flood("100 large images", classifier, f"/v2/models/{classifier}/predict", images, small=image_file(500))


def flood(server: Server, count: int, request: bytes, probes: list[Callable[[], float]], seconds: float) -> list[float]:
    """Sends a request `count` times at once, and leaves after `seconds`.

    Gives the peak of resident MB, the time until the server is idle, the number refused, and each probe's longest time.
    """
    connections = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(count)]
    end = time.perf_counter() + seconds

    def send(connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            connection.sendall(request)

    def most(measure: Callable[[], float], pause: float) -> float:
        found = []
        while time.perf_counter() < end:
            found.append(measure())
            time.sleep(pause)
        return max(found)

    with ThreadPoolExecutor(count + len(probes) + 1) as pool:
        memory = pool.submit(most, lambda: server.process.memory_info().rss / 1e6, 0.01)
        waits = [pool.submit(most, probe, 0.1) for probe in probes]
        for connection in connections:
            pool.submit(send, connection)
        peak, *longest = (future.result() for future in (memory, *waits))
        answered = select.select(connections, [], [], 0)[0]
        refused = sum(connection.recv(12) != b"HTTP/1.1 200" for connection in answered)
        for connection in connections:
            with connection, contextlib.suppress(OSError):
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                connection.shutdown(socket.SHUT_RDWR)
    left = time.perf_counter()
    while server.process.cpu_percent(0.25) > 10:
        pass
    return [peak, time.perf_counter() - left - 0.25, refused, *longest]


def load(classifier: Path, embedder: Path, reranker: Path, seconds: float) -> bool:
    """Each model has a server with the default limits, which takes its floods in turn, so what it keeps adds up."""
    names = classifier.stem, embedder.stem, reranker.stem
    floods = [*worst_bodies(*names[:2]), *heaviest_requests(*names)]
    print("Targets: 1,500 MB, a health check in 1 s, a small request in 2 s.")
    passed = True
    for bundle in (embedder, reranker, classifier):
        with serving(bundle) as server:
            print(f"{bundle.stem}, idle: {server.process.memory_info().rss / 1e6:.0f} MB")
            for one in (one for one in floods if one.model == bundle.stem):
                passed &= one.is_withstood(server, seconds)
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with imagenet-1000.tar.gz and stsb-dev.csv")
    parser.add_argument("what", choices=["rate", "soak", "load"])
    parser.add_argument("--seconds", type=float, default=1.6, help="of each turn")
    parser.add_argument("--flood", type=float, default=10, help="the seconds of each flood of `load`")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--no-texts", action="store_true", help="soak with fixed shapes only")
    options = parser.parse_args()
    if options.what == "load":
        bundles = (
            Models(options.data).fp32("ResNet-50"),
            exported(EMBEDDER, "minilm.ov"),
            exported(RERANKER, "reranker.ov"),
        )
        raise SystemExit(not load(*bundles, options.flood))
    given = Inputs(options.data)
    if options.what == "rate":
        raise SystemExit(not rate(given, options.seconds))
    raise SystemExit(not soak(given, options.requests, not options.no_texts))
