"""What `predict`, `predict_many` and `serve` cost around the model, for every task, on small and large inputs.

python benchmarks/task_overheads.py DATA_FOLDER [--tasks detection,embedding] [--seconds 0.4] [--bundle PATH]

The figures are microseconds of CPU time for an item, with one inference thread, so a busy machine moves them little.
"Bare" is OpenVINO's own `compiled(inputs)` on ready tensors, one item at a time. The other columns are whole times,
from the file or the text to the answer; the client's time is left out of `serve`.

The models stand in for real ones: they have a real tokenizer or preprocessing, outputs of the real shapes, and almost
no layers, so what is left is ovdeploy's own work. Only the detector is real. --bundle times a bundle of your own on the
inputs of its task.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import http.client
import inspect
import io
import json
import socket
import statistics
import threading
import time
import wave
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import ovdeploy
from cases import unpacked
from ovdeploy.runtime.devices import core, device_name
from ovdeploy.runtime.loading import Loader
from ovdeploy.serving.http_server import loaded_server
from ovdeploy.serving.limits import Limits
from stand_ins import STAND_INS, stand_in

ONE_THREAD = {"INFERENCE_NUM_THREADS": 1}
ROUNDS = 3
# So many items go in each request of the last column.
REQUEST_ITEMS = 16


def texts(data: Path, *, pairs: bool) -> dict[str, list[Any]]:
    articles = json.loads((data / "xquad-en.json").read_bytes())["data"]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]][:64]
    sentences = [line.split("\t")[0] for line in (data / "sst2-validation.tsv").read_text("utf-8").splitlines()[1:129]]
    sizes = {"a sentence": sentences, "a paragraph": [paragraph["context"] for paragraph in paragraphs]}
    questions = [paragraph["qas"][0]["question"] for paragraph in paragraphs] * 2
    return {size: list(zip(questions, own, strict=False)) if pairs else own for size, own in sizes.items()}


def photos(data: Path) -> dict[str, list[Any]]:
    small = sorted((unpacked(data, "imagenet-1000") / "imagenet-1000").glob("*/*.JPEG"))
    large = sorted((unpacked(data, "coco-128") / "coco-128" / "images").iterdir())
    sizes = {"a 256-pixel JPEG": small, "a 640-pixel JPEG": large}
    return {size: [path.read_bytes() for path in paths[:REQUEST_ITEMS]] for size, paths in sizes.items()}


def clip(seconds: int) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(np.random.default_rng(0).integers(-9000, 9000, 16000 * seconds, np.int16).tobytes())
    return file.getvalue()


def items_for(bundle: ovdeploy.Bundle, data: Path) -> dict[str, list[Any]]:
    """Return small and large items that the model takes, by a description of their size."""
    kind = bundle.manifest.modality.kind
    if kind == "text":
        return texts(data, pairs=bundle.manifest.takes_pairs)
    if kind == "audio":
        return {f"a WAV of {seconds} s": [clip(seconds)] * REQUEST_ITEMS for seconds in (2, 25)}
    if kind == "table":
        columns = bundle.signature.inputs[0].shape[1]
        return {f"{columns} numbers": np.random.default_rng(0).standard_normal((128, columns)).tolist()}
    return photos(data)


@contextlib.contextmanager
def connected(bundle: ovdeploy.Bundle) -> Iterator[http.client.HTTPConnection]:
    """Serve the bundle from a thread of this process, and yield a connection to it."""
    defaults = inspect.signature(ovdeploy.serve).parameters
    limits = Limits(*(defaults[field.name].default for field in dataclasses.fields(Limits)))
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        loaded_server({"model": bundle}, limits, None, properties=ONE_THREAD) as server,
        contextlib.closing(http.client.HTTPConnection(*listener.getsockname())) as connection,
    ):
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield connection
        finally:
            server.should_exit = True
            thread.join()


def request_for(task: str, items: list[Any]) -> tuple[str, bytes, str]:
    """Return the route, the body and the content type with which a client usually sends these items."""
    if isinstance(items[0], bytes) and len(items) == 1:
        return "/predict", items[0], "application/octet-stream"
    if isinstance(items[0], bytes):
        head = b'--cut-here\r\nContent-Disposition: form-data; name="file"; filename="item"\r\n\r\n'
        form = b"".join(head + item + b"\r\n" for item in items) + b"--cut-here--\r\n"
        return "/predict", form, "multipart/form-data; boundary=cut-here"
    route, body = "/predict", {"inputs": items}
    if task == "embedding":
        route, body = "/v1/embeddings", {"input": items}
    elif task == "reranking":
        route, body = "/v1/rerank", {"query": items[0][0], "documents": [passage for _, passage in items]}
    return route, json.dumps(body).encode(), "application/json"


def send(connection: http.client.HTTPConnection, requests: list[tuple[str, bytes, str]]) -> None:
    for route, body, kind in requests:
        connection.request("POST", route, body, {"Content-Type": kind})
        reply = connection.getresponse()
        answer = reply.read()
        if reply.status != 200:
            raise SystemExit(f"{route} answered {reply.status}: {answer.decode()}")


def server_time() -> float:
    """Return the CPU time of this process, less that of this thread, which is the client."""
    return time.process_time() - time.thread_time()


def cpu_seconds(work: Callable[[], object], clock: Callable[[], float], least: float) -> float:
    """Return the CPU time that `work` takes, as the mean of as many calls as fill `least` seconds."""
    started, calls = clock(), 0
    while not calls or clock() - started < least:
        work()
        calls += 1
    return (clock() - started) / calls


def rows(bundle: ovdeploy.Bundle, data: Path, seconds: float) -> Iterator[tuple[str, list[float]]]:
    """Yield each size of input, with the microseconds that an item takes in each column."""
    task = bundle.manifest.task
    predictor = ovdeploy.Predictor(bundle, properties=ONE_THREAD)
    precision = {"INFERENCE_PRECISION_HINT": predictor.settings["inference_precision"]}
    compiled = core().compile_model(Loader(bundle).graph(), "CPU", ONE_THREAD | precision)
    with connected(bundle) as connection:
        for size, items in items_for(bundle, data).items():
            feeds = [list(predictor.encode(item).values()) for item in items]
            requests = [
                [request_for(task, items[start : start + count]) for start in range(0, len(items), count)]
                for count in (1, REQUEST_ITEMS)
            ]
            sides = [
                (lambda feeds=feeds: all(map(compiled, feeds)), time.process_time),
                (lambda items=items: all(map(predictor.predict, items)), time.process_time),
                (lambda items=items: all(predictor.predict_many(items)), time.process_time),
                *((functools.partial(send, connection, own), server_time) for own in requests),
            ]
            rounds = [[cpu_seconds(*side, seconds / ROUNDS) for side in sides] for _ in range(ROUNDS)]
            yield size, [statistics.median(taken) / len(items) * 1e6 for taken in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tasks", default=",".join(STAND_INS), help=f"some of {','.join(STAND_INS)}")
    parser.add_argument("--seconds", type=float, default=0.4, help="of CPU time for each figure, at least")
    parser.add_argument("--bundle", type=Path)
    arguments = parser.parse_args()
    tasks = arguments.tasks.split(",")
    if unknown := set(tasks) - STAND_INS.keys():
        parser.error(f"there is no task {', '.join(sorted(unknown))}")
    paths = [arguments.bundle] if arguments.bundle else (stand_in(task, arguments.data) for task in tasks)
    print(f"{device_name('CPU')}. Microseconds of CPU time for an item.\n")
    print(f"| Task | Input | Bare | `predict` | `predict_many` | `serve` | `serve`, {REQUEST_ITEMS} a request |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for bundle in map(ovdeploy.Bundle, paths):
        for size, figures in rows(bundle, arguments.data, arguments.seconds):
            print(f"| {bundle.manifest.task} | {size} | {' | '.join(f'{n:,.0f}' for n in figures)} |", flush=True)


if __name__ == "__main__":
    main()
