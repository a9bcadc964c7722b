"""Requests that meet: in a batch, in a full queue, or with clients that leave."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from openvino import opset13

import graphs
import ovdeploy
import served_models as models
from ovdeploy.serving.batching import Batcher, Job
from served_models import COLOURS, TABLE, WORDS, png, tensor_json, unit_vector_of, wait_until


def infer(server, model, rows, datatype="FP32"):
    return server.http.post(f"/v2/models/{model}/infer", json=tensor_json(rows, datatype=datatype))


def first_output(reply):
    output = reply.json()["outputs"][0]
    return np.reshape(output["data"], output["shape"])


def together(server, model, requests):
    """The replies where the first request runs while the others arrive, and the number of calls that they took."""
    before, waiting = server.metric("batch_size_count", model=model), server.models[model]._runner._batcher
    with ThreadPoolExecutor(len(requests)) as pool, server.paused(model) as calls:
        replies = [pool.submit(requests[0])]
        # The lone request has gone to the model by itself.
        wait_until(lambda: calls)
        replies += [pool.submit(request) for request in requests[1:]]
        wait_until(lambda: len(waiting._waiting) == len(requests) - 1)
    return [reply.result() for reply in replies], server.metric("batch_size_count", model=model) - before


@pytest.mark.parametrize(("model", "calls"), [("rows", 2), ("plain", 5)])
def test_waiting_tensors_share_a_batch_where_export_showed_that_rows_are_independent(server, model, calls):
    parts = np.split(graphs.ROWS, [1, 2, 5, 7])
    replies, count = together(server, model, [lambda rows=rows: infer(server, model, rows) for rows in parts])
    assert count == calls
    for rows, reply in zip(parts, replies, strict=True):
        np.testing.assert_allclose(first_output(reply), graphs.answers(rows), atol=1e-5)


def test_a_batch_stays_within_the_limit(server):
    assert together(server, "rows", [lambda: infer(server, "rows", graphs.ROWS[:8])] * 5)[1] == 3


def test_images_in_a_batch_keep_their_own_options(server):
    def request(n):
        return lambda: server.http.post(f"/v2/models/colours/predict?top_k={n % 2 + 1}", content=png(n % 3))

    replies, count = together(server, "colours", list(map(request, range(7))))
    rows = [reply.json()["predictions"][0] for reply in replies]
    assert [(row["label"], len(row["labels"])) for row in rows] == [(COLOURS[n % 3], n % 2 + 1) for n in range(7)]
    assert count == 2


def test_texts_of_different_lengths_share_a_batch(server):
    texts = ["cat", "dog " * 10, "fish " * 9, "tree " * 11]

    def request(text):
        return lambda: server.http.post("/v1/embeddings", json={"model": "embedder", "input": text})

    replies, count = together(server, "embedder", list(map(request, texts)))
    vectors = [reply.json()["data"][0]["embedding"] for reply in replies]
    np.testing.assert_allclose(vectors, list(map(unit_vector_of, texts)), atol=1e-4)
    assert count == 2


def test_values_that_fail_a_batch_fail_only_their_own_request(server):
    ids = [np.array([pair]) for pair in ([0, 1], [2, 3], [4, 99], [5, 6])]
    replies, _ = together(server, "lookup", [lambda one=one: infer(server, "lookup", one, "INT64") for one in ids])
    assert [reply.status_code for reply in replies] == [200, 200, 400, 200]
    for index in (0, 1, 3):
        np.testing.assert_allclose(first_output(replies[index]), TABLE[ids[index]])


def test_a_model_that_answers_differently_in_a_batch_is_never_batched(caplog):
    centred = graphs.graph(lambda x: opset13.subtract(x, opset13.reduce_mean(x, [0], True)))
    with models.running({"centred": graphs.save_bundle(centred)}) as server:
        requests = [lambda row=row: infer(server, "centred", row[None]) for row in graphs.ROWS[:4]]
        replies, count = together(server, "centred", requests)
    assert count == 4 and not any(first_output(reply).any() for reply in replies)
    assert "'centred' answers differently in a batch" in caplog.text


def test_idle_workers_share_the_jobs():
    both, batches = threading.Barrier(2, timeout=60), []

    def run(numbers):
        batches.append(numbers)
        both.wait()
        return numbers

    batcher, jobs = Batcher(run, workers=2), [Job(number, None, 0.1) for number in range(6)]
    batcher.submit(jobs)
    assert [job.future.result() for job in jobs] == list(range(6))
    assert sorted(batches) == [[0, 1, 2], [3, 4, 5]]
    batcher.close()


def test_a_full_queue_refuses_at_once_and_clients_that_leave_free_it(server):
    path, body = "/v2/models/rows/infer", json.dumps(tensor_json(graphs.ROWS[:1])).encode()
    rows, left = server.metric("batch_size_sum", model="rows"), server.metric("requests_total", status="499")
    with server.paused("rows") as calls:
        stays = server.send(path, body)
        wait_until(lambda: calls)
        leavers = [server.send(path, body) for _ in range(11)]
        wait_until(lambda: server.metric("queued_requests", model="rows") == 12)
        reply = infer(server, "rows", graphs.ROWS)
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1") and "full" in reply.json()["error"]
        assert infer(server, "plain", graphs.ROWS).status_code == 200
        for connection in leavers:
            connection.close()
        wait_until(lambda: server.metric("requests_total", status="499") == left + 11)
        assert server.metric("queued_requests", model="rows") == 1
    with stays:
        assert stays.recv(12) == b"HTTP/1.1 200"
    assert infer(server, "rows", graphs.ROWS[:1]).status_code == 200
    assert server.metric("batch_size_sum", model="rows") == rows + 2


def test_decoding_waits_while_inference_has_all_the_threads_allowed(served, monkeypatch):
    monkeypatch.setattr("ovdeploy.runtime.devices.usable_cpus", lambda: 4)
    with models.running({"colours": served["colours"]}, threads=1) as server, ThreadPoolExecutor(2) as pool:
        with server.paused("colours") as calls:
            first = pool.submit(server.http.post, "/predict", content=png(0))
            wait_until(lambda: calls)
            # Only decoding can find that this is no image.
            second = pool.submit(server.http.post, "/predict", content=b"text")
            wait_until(lambda: server.metric("queued_requests") == 2)
            with pytest.raises(TimeoutError):
                second.result(0.2)
        assert (first.result().status_code, second.result().status_code) == (200, 400)


def test_full_queues_refuse_before_the_body_that_names_the_model_is_read(served):
    with (
        models.running({"embedder": served["embedder"]}, max_queue=1) as server,
        server.paused("embedder") as calls,
        server.send("/v1/embeddings", b'{"input": "cat"}'),
    ):
        wait_until(lambda: calls)
        with server.send("/v1/embeddings", b"", length=99) as refused:
            assert refused.recv(12) == b"HTTP/1.1 503"


def test_a_short_request_passes_a_long_one_whose_work_stops_when_its_client_leaves(served):
    long = json.dumps({"input": ["dog " * 11] * 2000}).encode()
    with models.running({"embedder": served["embedder"]}) as server, ThreadPoolExecutor(1) as pool:
        queue = server.models["embedder"]._runner._batcher
        for stays in (True, False):
            with server.paused("embedder") as calls:
                connection = server.send("/v1/embeddings", long)
                wait_until(lambda: calls and sum(len(c["input_ids"]) for c in calls) + len(queue._waiting) > 1900)
                short = pool.submit(server.http.post, "/v1/embeddings", json={"input": "cat"})
                wait_until(lambda: any(job.lane == 0 for job in queue._waiting))
                if not stays:
                    connection.close()
                    wait_until(lambda: server.metric("queued_requests") == 1)
                    before = server.metric("batch_size_sum")
                    continue
                # The calls after the pause are recorded too.
                order = []
                queue._run = lambda works, run=queue._run, order=order: order.append(len(works)) or run(works)
            with connection:
                assert short.result().status_code == 200 and connection.recv(12) == b"HTTP/1.1 200"
            assert order[0] == 1 and sum(order) > 1900
        assert short.result().status_code == 200
    assert server.models["embedder"]._runner._batch_sizes._sum.get() - before <= 65


def test_a_long_text_runs_window_by_window_and_gets_the_answer_of_predict(tmp_path):
    tagger = models.text_bundle(tmp_path / "tagger.ov", "token-classification", 3, labels=("O", "B-PET", "B-PLANT"))
    texts = [" ".join(random.Random(0).choices(WORDS[3:], k=count)) for count in (2000, 3)]
    with models.running({"tagger": tagger}) as server, ThreadPoolExecutor(1) as pool:
        with server.paused("tagger") as calls:
            reply = pool.submit(server.http.post, "/predict", json={"inputs": texts})
            wait_until(lambda: calls and len(server.models["tagger"]._runner._batcher._waiting) > 200)
        found = reply.result().json()["predictions"]
    wanted = [{"input": text, **ovdeploy.Predictor(tagger).predict(text).to_dict()} for text in texts]
    assert found == json.loads(json.dumps(wanted)) and len(str(wanted[0])) > 2 * len(texts[0])


def test_lanes_take_turns():
    go, order = threading.Event(), []

    def run(names):
        assert go.wait(60)
        order.extend(names)
        return names

    batcher = Batcher(run, workers=1)
    first = Job("first", None, 1, lane=2)
    batcher.submit([first])
    wait_until(first.future.running)
    batcher.submit([Job(f"{name} {n}", None, 1, lane) for name, lane in (("long", 2), ("short", 0)) for n in range(3)])
    go.set()
    batcher.close()
    assert order == ["first", "short 0", "long 0", "short 1", "long 1", "short 2", "long 2"]


def test_many_rows_of_tokens_run_in_parts_and_a_long_answer_arrives_whole(served):
    ids = np.random.default_rng(0).integers(0, len(WORDS), (9, 400))
    tensors = [
        *tensor_json(ids, "input_ids", "INT64")["inputs"],
        *tensor_json(ids * 0 + 1, "attention_mask", "INT64")["inputs"],
    ]
    wide = graphs.save_bundle(graphs.graph(lambda x: opset13.tile(x, [1, 1000])))
    with models.running({"embedder": served["embedder"], "wide": wide}) as server:
        reply = server.http.post("/v2/models/embedder/infer", json={"inputs": tensors})
        np.testing.assert_allclose(first_output(reply), TABLE[ids].sum(1), atol=1e-3)
        assert server.metric("batch_size_count", model="embedder") == 5
        rows = np.tile(graphs.ROWS, (2, 1))
        np.testing.assert_array_equal(first_output(infer(server, "wide", rows)), np.tile(rows, (1, 1000)))
        request = tensor_json(rows, parameters={"binary_data_output": True})
        reply = server.http.post("/v2/models/wide/infer", json=request)
        assert (
            reply.content[int(reply.headers["inference-header-content-length"]) :] == np.tile(rows, (1, 1000)).tobytes()
        )


def test_mixed_requests_among_bad_and_abandoned_ones_each_get_their_own_answer(served):
    def one_request(seed):
        draw = random.Random(seed)
        if (kind := seed % 10) == 0:
            body, fault = png(seed % 3), draw.randrange(3)
            if fault == 0:
                assert server.http.post("/v2/models/colours/predict", content=body[:50]).status_code == 400
            else:
                server.send("/v2/models/colours/predict", body, len(body) * fault).close()
        elif kind < 4:
            reply = server.http.post("/v2/models/colours/predict", content=png(seed % 3))
            assert reply.json()["predictions"][0]["label"] == COLOURS[seed % 3]
        elif kind < 7:
            rows = np.random.default_rng(seed).standard_normal((draw.randint(1, 4), 8), np.float32)
            np.testing.assert_allclose(first_output(infer(server, "rows", rows)), graphs.answers(rows), atol=1e-4)
        else:
            texts = [" ".join(draw.choices(WORDS[3:], k=draw.randint(1, 11))) for _ in range(draw.randint(1, 4))]
            data = server.http.post("/v1/embeddings", json={"model": "embedder", "input": texts}).json()["data"]
            np.testing.assert_allclose([one["embedding"] for one in data], list(map(unit_vector_of, texts)), atol=1e-4)

    with models.running({name: served[name] for name in ("colours", "rows", "embedder")}) as server:
        with ThreadPoolExecutor(12) as pool:
            list(pool.map(one_request, range(300)))
        wait_until(lambda: server.metric("queued_requests") == 0)
        assert server.metric("requests_total", status="500") == 0
