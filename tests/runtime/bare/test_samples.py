import io
import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import uvicorn
from PIL import Image

import graphs
import http_service
from ovdeploy import Predictor

NAMES = ["red", "green", "blue"]


def png(index):
    encoded = io.BytesIO()
    Image.fromarray(graphs.plain_colour(index)).save(encoded, "PNG")
    return encoded.getvalue()


@pytest.fixture
def client():
    app = http_service.create_app(Predictor(graphs.COLOURS, mode="throughput"))
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            address = f"http://127.0.0.1:{listener.getsockname()[1]}"
            with httpx.Client(base_url=address, trust_env=False, timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def test_the_service_gives_each_of_many_clients_its_own_answer(client):
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda n: client.post("/predict?top_k=1", content=png(n % 3)).json(), range(60)))
    assert [reply["labels"] for reply in replies] == [[name] for name in NAMES] * 20
    assert client.get("/health").json()["device"] == "CPU"


def test_the_service_refuses_what_is_no_image_or_too_large(client, monkeypatch):
    Image.fromarray(graphs.plain_colour(0)).save("private.png")
    reply = client.post("/predict", content="private.png")
    assert (reply.status_code, reply.json()["detail"]) == (400, "The data is not an image that Pillow can read.")
    monkeypatch.setattr(http_service, "MAX_BODY_BYTES", 10)
    assert client.post("/predict", content=png(0)).status_code == 413


@pytest.mark.parametrize(("tail", "status", "closing"), [(b"", 0, "30 frames on CPU"), (b"cut", 2, "Check --size")])
def test_the_frame_stream_labels_bgr_frames_in_order(tail, status, closing):
    video = b"".join(graphs.plain_colour(number % 3)[..., ::-1].tobytes() for number in range(30))
    sample = graphs.FIXTURES.parents[1] / "samples" / "frame_stream.py"
    command = [sys.executable, sample, graphs.COLOURS, "--size", "30x20"]
    finished = subprocess.run(command, input=video + tail, capture_output=True, timeout=120)
    lines = [json.loads(line) for line in finished.stdout.splitlines()]
    assert [(line["frame"], line["label"]) for line in lines] == list(enumerate(NAMES * 10))
    assert (finished.returncode, closing in finished.stderr.decode()) == (status, True)
