"""Tiny bundles for the service's tests, made without torch, and a real server around them on loopback."""

import contextlib
import dataclasses
import functools
import inspect
import io
import socket
import threading
import time
from pathlib import Path

import httpx
import numpy as np
import openvino as ov
from openvino import opset13
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import graphs
import ovdeploy
from ovdeploy.bundle.describing import describe_graph
from ovdeploy.bundle.publishing import write_manifest
from ovdeploy.modalities.audio import AudioPreprocessing
from ovdeploy.modalities.table import TablePreprocessing
from ovdeploy.modalities.text import TextPreprocessing
from ovdeploy.serving.http_server import loaded_server
from ovdeploy.serving.limits import Limits

COLOURS = ["red", "green", "blue"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "cat", "dog", "fish", "bird", "tree"]
COLUMNS = tuple("abcdefgh")
TABLE = np.random.default_rng(3).standard_normal((len(WORDS), 4), np.float32)
MAX_TOKENS = 12


def png(index, size=(20, 30), kind="PNG"):
    Image.fromarray(graphs.plain_colour(index, size)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def tensor_json(rows, name="x", datatype="FP32", **more):
    return {"inputs": [{"name": name, "datatype": datatype, "shape": rows.shape, "data": rows.tolist()}], **more}


def named(node, name):
    node.output(0).set_names({name})
    return node


def rows_bundle(folder):
    """`graphs.answers` and its negative, of tensors or of a table's rows."""
    model = graphs.graph(lambda x: [named(y := graphs.product(x), "y"), named(opset13.negative(y), "minus")])
    return graphs.save_bundle(model, folder, task="regression", preprocessing=TablePreprocessing(COLUMNS))


def lookup_bundle(folder):
    """Rows of TABLE by id. An id outside it fails only once the model runs."""
    return graphs.save_bundle(
        graphs.graph(lambda x: named(opset13.gather(TABLE, x, 0), "y"), (-1, 2), np.int64), folder
    )


def loudness_bundle(folder):
    def scores(x):
        level = opset13.reduce_mean(opset13.abs(x), [1], True)
        return opset13.concat([opset13.subtract(np.float32(0.5), level), level], 1)

    options = {"task": "classification", "labels": ("quiet", "loud"), "preprocessing": AudioPreprocessing(8000)}
    return graphs.save_bundle(graphs.graph(scores, (-1, -1)), folder, **options)


def text_bundle(folder, task, width, **facts):
    """The sum of the tokens' rows of TABLE, `width` numbers wide. A tagger gives the rows themselves."""
    import tokenizers

    ids, mask = (named(opset13.parameter([-1, -1], np.int64), name) for name in ("input_ids", "attention_mask"))
    weights = opset13.unsqueeze(opset13.convert(mask, np.float32), 2)
    rows = opset13.multiply(opset13.gather(TABLE[:, :width].copy(), ids, 0), weights)
    total = rows if task == "token-classification" else opset13.reduce_sum(rows, [1])
    model = ov.Model([named(total, "embedding")], [ids, mask])
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("[CLS] $A", "[CLS] $A $B", [("[CLS]", 2)])
    Path(folder).mkdir()
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    graphs.save_ir(model, Path(folder, "model.xml"))
    manifest = describe_graph(model)
    signature = dataclasses.replace(manifest.signature, padding=(0, 0))
    text = TextPreprocessing(MAX_TOKENS, prompts={"query": "bird "})
    return write_manifest(
        Path(folder), dataclasses.replace(manifest, signature=signature, task=task, preprocessing=text, **facts)
    ).path


def vector_of(text):
    return TABLE[[WORDS.index(word) for word in ["[CLS]", *text.split()]]].sum(0)


def unit_vector_of(text):
    return vector_of(text) / np.linalg.norm(vector_of(text))


def relevance_of(query, text):
    return 1 / (1 + np.exp(-vector_of(f"{query} {text}")[0]))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@dataclasses.dataclass
class Running:
    port: int
    http: httpx.Client
    models: dict
    memory: object

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == f"ovdeploy_{name}" and labels.items() <= s.labels.items())

    def send(self, path, body, length=None):
        """A connection that has sent a request, or with `length` only the start of one."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {length or len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        return connection

    @contextlib.contextmanager
    def paused(self, name):
        """Holds the model's calls until the block ends. Gives the list of the calls that have begun."""
        predictor, go, calls = self.models[name].predictor, threading.Event(), []

        def held(run, inputs):
            calls.append(inputs)
            assert go.wait(60)
            return run(inputs)

        predictor.run = functools.partial(held, predictor.run)
        predictor.run_for_answers = functools.partial(held, predictor.run_for_answers)
        try:
            yield calls
        finally:
            go.set()
            del predictor.run, predictor.run_for_answers


@contextlib.contextmanager
def running(bundles, api_key=None, threads=None, **limits):
    """With one stream, so that a paused call makes all others wait."""
    defaults = inspect.signature(ovdeploy.serve).parameters
    limits = Limits(**{field.name: defaults[field.name].default for field in dataclasses.fields(Limits)} | limits)
    bundles = {name: ovdeploy.Bundle(path) for name, path in bundles.items()}
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        loaded_server(bundles, limits, api_key, threads=threads, streams=1, cache=False) as server,
    ):
        port, thread = listener.getsockname()[1], threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started or not thread.is_alive())
            assert server.started
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60, verify=False) as http:
                yield Running(port, http, server.service.models, server.service.memory)
        finally:
            server.should_exit = True
            thread.join()
