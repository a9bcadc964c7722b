"""`ovdeploy serve` against the same models in process, and under 10,000 mixed requests. The clients share its cores.

python benchmarks/serving_targets.py DATA rate|soak
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import csv
import functools
import http.client
import itertools
import json
import random
import socket
import statistics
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

import ovdeploy
from ovdeploy.runtime.devices import usable_cpus
from running import COMMAND
from runtime_models import FOLDER, Models

CLIENTS, ITEMS, ROUNDS = 16, 64, 5
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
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


class Inputs:
    def __init__(self, data: Path) -> None:
        models = Models(data)
        self.classifier, self.embedder = models.int8("ResNet-18"), FOLDER / "minilm.ov"
        if not self.embedder.exists():
            ovdeploy.export(f"hf:{EMBEDDER}", output=self.embedder)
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with imagenet-1000.tar.gz and stsb-dev.csv")
    parser.add_argument("what", choices=["rate", "soak"])
    parser.add_argument("--seconds", type=float, default=1.6, help="of each turn")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--no-texts", action="store_true", help="soak with fixed shapes only")
    options = parser.parse_args()
    given = Inputs(options.data)
    if options.what == "rate":
        raise SystemExit(not rate(given, options.seconds))
    raise SystemExit(not soak(given, options.requests, not options.no_texts))
