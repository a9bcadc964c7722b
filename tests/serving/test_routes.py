import base64
import gzip
import io
import json
import logging
import re
import select
import socket
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

import graphs
import served_models as models
from served_models import COLOURS, COLUMNS, png, tensor_json, vector_of
from sound_files import recording


def predict(server, model, **request):
    reply = server.http.post(f"/v2/models/{model}/predict", **request)
    assert reply.status_code == 200, reply.text
    return reply.json()["predictions"]


def as_base64(content):
    return base64.b64encode(content).decode()


def sound(level, seconds=0.5, kind="WAV", rate=16000):
    soundfile.write(file := io.BytesIO(), np.full(int(rate * seconds), float(level)), rate, format=kind)
    return file.getvalue()


def test_an_image_comes_as_the_body_in_a_form_or_in_json(server):
    (one,) = predict(server, "colours", content=png(1, kind="JPEG"), params={"top_k": 2})
    assert (one["input"], one["label"], len(one["labels"])) == ("input 0", "green", 2)
    rows = predict(server, "colours", files=[("file", (f"{name}é.png", png(n))) for n, name in enumerate(COLOURS)])
    assert [(row["input"], row["label"]) for row in rows] == [(f"{name}é.png", name) for name in COLOURS]
    inputs = [as_base64(png(2)), "data:image/png;base64," + as_base64(png(0)), base64.encodebytes(png(1)).decode()]
    assert [row["label"] for row in predict(server, "colours", json={"inputs": inputs})] == ["blue", "red", "green"]


def test_images_are_read_as_predict_reads_them(server):
    def sent(pixels):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        return server.http.post("/v2/models/colours/predict", content=file.getvalue())

    # Blue ink, on a transparent page whose hidden colour is red.
    page = np.full((16, 16, 4), (255, 0, 0, 0), np.uint8)
    page[6:10] = (0, 0, 255, 255)
    assert sent(page).json()["predictions"][0]["label"] == "blue"
    answer = sent(np.arange(0, 4096, 16, np.uint16).reshape(16, 16))
    assert answer.status_code == 400 and "--pixel-range" in answer.json()["error"]


def test_a_text_comes_as_the_body_in_a_form_or_in_json(server):
    requests = [
        {"content": "cat dog"},
        {"content": "cat dog".encode("utf-16"), "headers": {"content-type": "text/plain; charset=utf-16"}},
        {"content": '{"inputs": "cat dog"}', "headers": {"content-type": "application/x-www-form-urlencoded"}},
        {"content": '{"inputs": ["cat dog"]}'.encode("utf-8-sig")},
        {"files": {"text": (None, "cat dog")}},
    ]
    for request in requests:
        (row,) = predict(server, "embedder", **request)
        assert (row["input"], row["values"]) == ("cat dog", pytest.approx(vector_of("cat dog"), abs=1e-5))
    assert predict(server, "embedder", content="{cat}", headers={"content-type": "text/plain"})[0]["input"] == "{cat}"
    (pair,) = predict(server, "reranker", json={"inputs": [["cat", "tree"]]})
    assert pair["score"] == pytest.approx(vector_of("cat tree")[0], abs=1e-5)


def test_audio_and_rows(server):
    clips = [("file", sound(0.9)), ("file", sound(0.01, 1, "FLAC"))]
    assert [row["label"] for row in predict(server, "loudness", files=clips)] == ["loud", "quiet"]
    rows = [dict(reversed(list(zip(COLUMNS, row, strict=True)))) for row in graphs.ROWS.tolist()]
    for inputs, count in ((rows, 12), (rows[0], 1), (graphs.ROWS[0].tolist(), 1), (graphs.ROWS[:2].tolist(), 2)):
        values = [row["values"] for row in predict(server, "rows", json={"inputs": inputs})]
        np.testing.assert_allclose(values, graphs.answers(graphs.ROWS[:count]), atol=1e-5)


def test_the_limit_on_audio_holds_on_the_sound_and_not_on_its_header(server):
    for kind in ("wav", "mp3", "webm"):
        joined = recording(kind, 440, 0.5) * 5
        answer = server.http.post("/v2/models/loudness/predict", content=joined)
        assert answer.status_code == 400 and "the limit is 2 s" in answer.json()["error"]
    long = recording("mp3", 440, 20)
    assert predict(server, "loudness", content=long[: len(long) // 20])[0]["label"] == "quiet"


def test_a_cut_off_mp3_holds_nothing_of_the_request_before_it(server):
    silence = sound(0, 1.9, "MP3")
    cut_off = silence[: len(silence) // 2]
    wanted = predict(server, "loudness", content=sound(0))[0]["scores"]
    for _ in range(4):
        assert predict(server, "loudness", content=sound(0.9, 1.9))[0]["label"] == "loud"
        assert predict(server, "loudness", content=cut_off)[0]["scores"] == pytest.approx(wanted, abs=1e-4)


def test_rerank_orders_the_documents(server):
    texts = ["cat", "dog dog", "fish", "bird tree"]
    scores = [models.relevance_of("cat", text) for text in texts]
    order = np.argsort(scores)[::-1].tolist()
    request = {"model": "reranker", "query": "cat", "documents": [*texts[:3], {"text": texts[3]}]}
    results = server.http.post("/v1/rerank", json=request).json()["results"]
    assert results == [{"index": n, "relevance_score": pytest.approx(scores[n], abs=1e-5)} for n in order]
    results = server.http.post("/v1/rerank", json=request | {"top_n": 2, "return_documents": True}).json()["results"]
    assert [one["document"]["text"] for one in results] == [texts[n] for n in order[:2]]
    assert server.http.post("/v1/rerank", json=request | {"documents": []}).json()["results"] == []


def test_embeddings_take_a_prompt_and_count_what_was_cut(server):
    request = {"model": "embedder", "input": ["cat", "dog " * 20], "prompt": "query"}
    short, long = server.http.post("/v1/embeddings", json=request).json()["data"]
    assert short["embedding"] == pytest.approx(models.unit_vector_of("bird cat"), abs=1e-5)
    assert "truncated" not in short
    assert long["truncated"] == 22 - models.MAX_TOKENS
    assert predict(server, "embedder", content="dog " * 20)[0]["truncated"] == 21 - models.MAX_TOKENS


def test_no_request_can_name_a_file_or_a_url(server):
    Path("abcd").write_bytes(png(0))
    Path("clip.wav").write_bytes(sound(0.9))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/cat.png"
        for model, file in (("colours", Path("abcd")), ("loudness", Path("clip.wav"))):
            for name in (str(file), str(file.absolute()), file.absolute().as_uri(), url):
                forms = ({"content": name}, {"files": {"file": (None, name)}}, {"files": {"file": (name, b"")}})
                for request in (*forms, *({"json": {"inputs": v}} for v in (name, [name], [[name]], {"url": name}))):
                    assert server.http.post(f"/v2/models/{model}/predict", **request).status_code == 400
        assert select.select([listener], [], [], 0)[0] == []


EMBED, RERANK = {"model": "embedder", "input": "cat"}, {"model": "reranker", "query": "cat", "documents": ["dog"]}
GZIP = {"content-encoding": "gzip"}
FORM = {"content-type": "multipart/form-data; boundary=b"}
CUT_FORM = (b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n' + png(0) + b"\r\n") * 2
REFUSALS = [
    ("colours/predict", {}, 400, "body is empty"),
    ("colours/predict", {"content": png(0)[:60]}, 400, "cannot be read as an image"),
    ("colours/predict", {"content": png(0, kind="ICO")}, 400, "not an image in"),
    ("colours/predict", {"content": png(0, (100, 101))}, 400, "101×100, and the limit is 10,000 pixels"),
    ("colours/predict", {"files": [("a", png(0)), ("a", b"no")]}, 400, "Input 1: The data is not an image"),
    ("colours/predict", {"files": [("a", png(0))] * 17}, 400, "16"),
    ("colours/predict", {"content": b"x", "headers": {"content-type": "multipart/form-data"}}, 400, "boundary"),
    ("colours/predict?top_k=0", {"content": png(0)}, 400, "top_k"),
    ("colours/predict?topk=1", {"content": png(0)}, 400, "topk"),
    ("colours/predict", {"content": bytes(300_001)}, 413, "300,000 bytes"),
    ("colours/predict", {"content": [bytes(100_000)] * 4}, 413, "300,000 bytes"),
    ("colours/predict", {"content": gzip.compress(bytes(10**6)), "headers": GZIP}, 413, "300,000 bytes"),
    ("colours/predict", {"content": gzip.compress(png(0))[:-9], "headers": GZIP}, 400, "not one whole gzip"),
    ("colours/predict", {"content": png(0), "headers": GZIP}, 400, "not valid gzip"),
    ("colours/predict", {"content": png(0), "headers": {"content-encoding": "br"}}, 400, "'br'"),
    ("loudness/predict", {"content": sound(0, 2.5, "FLAC")}, 400, "2.5 s, and the limit is 2 s"),
    ("loudness/predict", {"content": sound(0, 1, "FLAC", 192_000)}, 400, "limit is 0.5 s at 192,000 Hz"),
    ("loudness/infer", {"json": tensor_json(np.zeros((1, 20_000)))}, 400, "2.5 s, and the limit is 2 s"),
    ("colours/predict", {"content": CUT_FORM, "headers": FORM}, 400, "closing boundary"),
    (
        "embedder/predict",
        {"content": b"\xff", "headers": {"content-type": "a; charset*=a; charset*0=b"}},
        400,
        "in utf-8",
    ),
    ("loudness/predict", {"content": png(0)}, 400, "cannot be read as WAV"),
    ("embedder/predict", {"content": png(0)}, 400, "not text in utf-8"),
    ("embedder/predict", {"content": "a" * 100_001}, 400, "100,001 characters"),
    ("embedder/predict", {"json": {"text": "cat"}}, 400, "'text' is not supported"),
    ("embedder/predict", {"json": {"inputs": []}}, 400, "no items"),
    ("embedder/predict", {"content": '{"inputs": "\\ud800"}'}, 400, "Invalid JSON"),
    ("rows/predict", {"json": {"inputs": {"a": 1}}}, 400, "lacks 'b'"),
    ("rows/predict", {"json": {"inputs": dict.fromkeys(COLUMNS, "1")}}, 400, "'1' in 'a'"),
    ("plain/predict", {"content": png(0)}, 400, "/v2/models/plain/infer"),
    ("rows/infer", {"json": tensor_json(np.zeros((17, 8)))}, 400, "17 items, and the limit is 16"),
    ("rows/infer", {"json": tensor_json(graphs.ROWS, "z" * 5000)}, 400, "'x' is missing"),
    ("rows/infer", {"json": tensor_json(graphs.ROWS, datatype="FP64")}, 400, "wants float32"),
    ("rows/infer", {"json": tensor_json(graphs.ROWS, outputs=[{"name": "z"}])}, 400, "outputs are y, minus"),
    ("rows/infer", {"content": "[" * 100_000}, 400, "Invalid JSON"),
    ("absent/infer", {}, 404, "no model 'absent'; this server has colours, rows"),
    ("rows/versions/7/infer", {}, 404, "no version '7'"),
    ("rows/explain", {}, 404, "no route POST"),
    ("/predict", {"content": png(0)}, 400, "Name a model"),
    ("/v1/embeddings", {"json": EMBED | {"input": ["cat"] * 17}}, 400, "--max-batch"),
    ("/v1/embeddings", {"json": EMBED | {"dimensions": 2}}, 400, "gives 4 dimensions"),
    ("/v1/embeddings", {"json": EMBED | {"prompt": "other"}}, 400, "Unknown prompt"),
    ("/v1/embeddings", {"json": EMBED | {"model": "colours"}}, 400, "gives no embeddings"),
    ("/v1/rerank", {"json": RERANK | {"model": "colours"}}, 400, "takes no text"),
    ("/v1/rerank", {"json": RERANK | {"model": "embedder"}}, 400, "one score for each pair"),
    ("/v1/rerank", {"json": RERANK | {"documents": ["dog", {"title": "a"}]}}, 400, "Document 1"),
    ("/v1/embeddings", {"json": EMBED | {"task": "retrieval"}}, 400, "'task' is not supported"),
    ("/v1/embeddings", {"json": EMBED | {"input_type": "question"}}, 400, "must be one of search_query"),
    ("/v1/embeddings", {"json": EMBED | {"input_type": "query", "prompt": "query"}}, 400, "Leave one of them out"),
    ("/v1/rerank", {"json": RERANK | {"max_chunks_per_doc": 4}}, 400, "at max_chunks_per_doc"),
    ("/v1/rerank", {"json": RERANK | {"documents": [{"text": "dog"}], "rank_fields": ["title"]}}, 400, "in 'title'"),
    ("/v2/rerank", {"json": RERANK | {"relevant_spans": {}}}, 400, "'relevant_spans' is not supported"),
    ("/v2/rerank", {"json": RERANK | {"query": "a" * 99_999, "documents": ["dog"] * 6}}, 400, "600,012 characters"),
    ("/v2/embed", {"json": {"texts": ["cat"], "embedding_types": ["int8"]}}, 400, "'float' or 'base64'"),
    ("/v2/embed", {"json": {"images": [as_base64(png(0))]}}, 400, "takes no images"),
    ("/rerank", {"json": {"query": "cat", "texts": ["dog", "dog " * 12], "truncate": False}}, 400, "1: The text is 2"),
    ("/embed", {"json": ["cat"]}, 400, "must be a JSON object"),
    ("/v1/rerank", {"json": RERANK | {"model": "absent"}}, 404, "no model"),
]


@pytest.mark.parametrize(("path", "options", "status", "words"), REFUSALS, ids=[f"{r[0]}-{r[3]}" for r in REFUSALS])
def test_a_bad_request_is_told_why(server, path, options, status, words):
    reply = server.http.post(path if path[0] == "/" else f"/v2/models/{path}", **options)
    message = reply.json()["error"]["message"] if path.startswith("/v1/") else reply.json()["error"]
    assert (reply.status_code, words in message, len(message) <= 600) == (status, True, True), message


def test_too_large_a_body_is_refused_before_it_is_sent(server):
    with server.send("/v2/models/rows/infer", b"", length=10**12) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_an_offer_to_upgrade_is_passed_over_and_probes_may_use_head(server):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": ""}
    for n in range(2):
        assert predict(server, "colours", content=png(n), headers=offer)[0]["label"] == COLOURS[n]
    assert server.http.head("/v2/health/ready").status_code == 200


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"GET / HTTP/1.1\r\nA: " + b"a" * 999_990, 431),
        (b"GET / HTTP/1.1\r\n" + b"A: a\r\n" * 1001 + b"\r\n", 431),
        (b"GET / HTTP/1.1\r\nA: a", 408),
        (b"hello\r\n", 400),
    ],
    ids=["long", "many", "unfinished", "no HTTP"],
)
def test_bad_headers_are_refused_in_json(server, monkeypatch, sent, status):
    monkeypatch.setattr("ovdeploy.serving.limits.STALL_SECONDS", 0.05 if status == 408 else 60)
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        connection.sendall(sent)
        head, _, body = connection.recv(4096).partition(b"\r\n\r\n")
    assert int(head.split()[1]) == status and json.loads(body)["error"]


def test_a_bug_gives_500_in_json_and_frees_its_place(server, monkeypatch):
    monkeypatch.setattr(server.models["rows"].predictor, "run", None)
    reply = server.http.post("/v2/models/rows/infer", json=tensor_json(graphs.ROWS))
    assert (reply.status_code, "a bug in ovdeploy" in reply.json()["error"]) == (500, True)
    assert server.metric("queued_requests") == 0


def test_each_request_is_counted_and_has_one_line_in_the_log(server, caplog):
    labels = {"model": "colours", "route": "/v2/models/{model}/predict"}
    before = server.metric("requests_total", **labels, status="200"), server.metric("request_seconds_count", **labels)
    with caplog.at_level(logging.INFO, "ovdeploy.requests"):
        predict(server, "colours", content=png(0))
        server.http.get("/v2/models/two%0Alines%1B?key=secret")
        after = (
            server.metric("requests_total", **labels, status="200"),
            server.metric("request_seconds_count", **labels),
        )
    assert after == (before[0] + 1, before[1] + 1)
    first, second = (line for line in caplog.messages if "/metrics" not in line)
    assert re.fullmatch(r"127.0.0.1 POST /v2/models/colours/predict colours 200 [\d.]+ ms", first)
    assert second.startswith("127.0.0.1 GET /v2/models/two%0Alines%1B - 404 ")
    assert "lines" not in server.http.get("/metrics").text


def test_the_openapi_page_loads_everything_from_the_server(server):
    page = server.http.get("/docs").text
    links = re.findall(r"""(?:src=|href=|url: )["']([^"']+)""", page)
    assert len(links) >= 3 and "://" not in page
    assert all(link.startswith("/") and server.http.head(link).status_code == 200 for link in links)
    schema = server.http.get("/openapi.json").json()
    assert {"/v2/models/{model}/infer", "/predict", "/v1/embeddings", "/v1/rerank"} <= schema["paths"].keys()
    referred = set(re.findall(r"#/components/schemas/(\w+)", json.dumps(schema)))
    assert {"InputTensor", "RerankRequest"} <= referred <= schema["components"]["schemas"].keys()


def test_a_key_guards_all_but_health_and_the_page():
    with models.running({"colours": graphs.COLOURS}, api_key="s3cret") as server:
        for header in (b"Basic s3cret", b"Bearer s3cre", b"Bearer \xe9", b"s3cret"):
            assert server.http.post("/predict", content=png(0), headers={b"authorization": header}).status_code == 401
        closed = ("/metrics", "/v2", "/v2/models/colours", "/v1/models", "/absent")
        assert {server.http.get(path).status_code for path in closed} == {401}
        assert {server.http.get(path).status_code for path in ("/v2/health/ready", "/docs", "/openapi.json")} == {200}
        reply = server.http.post("/predict", content=png(2), headers={"authorization": "Bearer s3cret"})
        assert reply.json()["predictions"][0]["label"] == "blue"
