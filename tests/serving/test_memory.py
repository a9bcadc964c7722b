"""The memory that all requests share: they wait for their part, small ones pass, and all of it comes back."""

import asyncio
import gzip
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from openvino import opset13

import graphs
import served_models as models
from ovdeploy.serving.long_answers import LongAnswer
from ovdeploy.serving.memory import Lease, Room
from served_models import png, tensor_json, wait_until
from sound_files import recording


def is_all_free(server):
    return all(room.free == room.size for room in vars(server.memory).values())


@pytest.mark.parametrize("seed", range(5))
def test_holders_that_grow_in_steps_all_finish_and_never_overfill_the_room(seed):
    draw, room = random.Random(seed), Room(1000)

    async def upload(size):
        with Lease(room) as lease:
            for held in [*range(1, size, draw.randint(20, 200)), size]:
                await lease.wait_for(size)
                lease.resize(held)
                assert room.free >= 0
                await asyncio.sleep(0)

    async def all_at_once():
        await asyncio.wait_for(asyncio.gather(*(upload(draw.randint(1, 1500)) for _ in range(40))), 60)

    asyncio.run(all_at_once())
    assert room.free == 1000


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
def test_bodies_wait_for_room_while_small_requests_pass(encoding):
    body = png(1) + bytes(900_000)
    options = {
        "content": gzip.compress(body) if encoding == "gzip" else body,
        "headers": {"content-encoding": encoding},
    }
    bundles = {"held": graphs.COLOURS, "free": graphs.COLOURS}
    with models.running(bundles, max_body=1, max_memory=10) as server, ThreadPoolExecutor(4) as pool:
        with server.paused("held"):
            replies = [pool.submit(server.http.post, "/v2/models/held/predict", **options) for _ in range(4)]
            wait_until(lambda: (server.memory.bodies.waiting, server.metric("queued_requests")) == (3, 1))
            assert server.http.post("/v2/models/free/predict", content=png(0)).status_code == 200
        assert [reply.result().json()["predictions"][0]["label"] for reply in replies] == ["green"] * 4
        wait_until(lambda: is_all_free(server))


def test_stalled_uploads_hold_only_what_they_sent_and_time_out(monkeypatch):
    with models.running({"colours": graphs.COLOURS}, max_queue=1, max_body=0.1, max_memory=1) as server:
        stalled = [server.send("/predict", b"x", length=100_000) for _ in range(3)]
        assert server.http.post("/predict", content=png(0)).status_code == 200
        # One gets room, one waits for it, and the third is one too many.
        for connection in stalled:
            connection.sendall(bytes(90_000))
        wait_until(lambda: server.metric("requests_total", status="503") == 1)
        for connection in stalled:
            connection.close()
        wait_until(lambda: server.metric("requests_total", status="499") == 2 and is_all_free(server))
        monkeypatch.setattr("ovdeploy.serving.limits.STALL_SECONDS", 0.05)
        with server.send("/predict", bytes(900), length=100_000) as connection:
            assert connection.recv(12) == b"HTTP/1.1 408"


def test_an_answer_that_is_not_read_counts_until_it_times_out(monkeypatch):
    wide = graphs.save_bundle(graphs.graph(lambda x: opset13.tile(x, [1, 100_000])))
    body = json.dumps(tensor_json(graphs.ROWS, parameters={"binary_data_output": True})).encode()
    with models.running({"wide": wide}) as server:
        for leaves in (True, False):
            monkeypatch.setattr("ovdeploy.serving.limits.STALL_SECONDS", 60 if leaves else 0.2)
            with server.send("/v2/models/wide/infer", body) as connection:
                assert connection.recv(12) == b"HTTP/1.1 200"
                if leaves:
                    assert server.memory.work.size - server.memory.work.free > 38_000_000
                    connection.shutdown(socket.SHUT_RD)
                    connection.close()
                wait_until(lambda: is_all_free(server))


def test_a_clip_that_proves_long_is_read_again_with_more_memory(server, monkeypatch):
    clip = recording("wav", 440, 1.5)
    wanted = server.http.post("/v2/models/loudness/predict", content=clip).json()
    monkeypatch.setattr("ovdeploy.serving.models._SHORT_SECONDS", 0.2)
    assert server.http.post("/v2/models/loudness/predict", content=clip).json() == wanted
    assert wanted["predictions"] and is_all_free(server)


def test_an_answer_counts_before_it_is_sent_and_not_after_it_is_dropped():
    room = Room(1000)
    answer = LongAnswer([b"a"], 300, room, {})
    assert room.free == 700
    del answer
    assert room.free == 1000
