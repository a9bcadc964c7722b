"""The protocols' own client libraries against the service, and the requests that other libraries send."""

import base64

import cohere
import httpx
import huggingface_hub
import huggingface_hub.constants
import numpy as np
import openai
import pytest
import tritonclient.http as triton

import graphs
import ovdeploy
import served_models as models
from served_models import TABLE, relevance_of, unit_vector_of, vector_of


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as opened:
        yield opened


def tensor(array, datatype="FP32", binary=True):
    return triton.InferInput("x", array.shape, datatype).set_data_from_numpy(array, binary_data=binary)


def test_tritonclient_reads_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("rows") and client.is_model_ready("rows", "1")
    assert not client.is_model_ready("absent") and not client.is_model_ready("rows", "2")
    assert client.get_server_metadata()["version"] == ovdeploy.__version__
    metadata = client.get_model_metadata("rows")
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 8]}]
    assert [output["name"] for output in metadata["outputs"]] == ["y", "minus"]


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [True, False])
def test_tritonclient_infers(client, binary, compression):
    outputs = [triton.InferRequestedOutput("minus", binary), triton.InferRequestedOutput("y", not binary)]
    options = {"outputs": outputs, "request_id": "né", "request_compression_algorithm": compression}
    result = client.infer("rows", [tensor(graphs.ROWS, binary=binary)], "1", **options)
    np.testing.assert_allclose(result.as_numpy("y"), graphs.answers(graphs.ROWS), atol=1e-5)
    np.testing.assert_array_equal(result.as_numpy("minus"), -result.as_numpy("y"))
    assert result.get_response()["id"] == "né"
    assert ("data" in result.get_output("y"), "data" in result.get_output("minus")) == (binary, not binary)


def test_tritonclient_gets_every_output_by_default_and_our_errors(client):
    ids = np.array([[3, 5]])
    np.testing.assert_array_equal(client.infer("lookup", [tensor(ids, "INT64")]).as_numpy("y"), TABLE[ids])
    with pytest.raises(triton.InferenceServerException, match=r"\[400\] .*wants \[\?, 8\]"):
        client.infer("rows", [tensor(graphs.ROWS[:, :5])])
    with pytest.raises(triton.InferenceServerException, match=r"\[400\] .*classification"):
        client.infer("rows", [tensor(graphs.ROWS)], outputs=[triton.InferRequestedOutput("y", class_count=2)])
    with pytest.raises(triton.InferenceServerException, match=r"\[404\] There is no model 'absent'"):
        client.infer("absent", [tensor(graphs.ROWS)])
    with pytest.raises(triton.InferenceServerException, match=r"\[413\] .*300,000 bytes"):
        client.infer("rows", [tensor(np.zeros((500_000, 8), np.float32))])
    assert client.is_server_ready()


def test_openai_embeds_and_lists_models(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="none", http_client=direct) as client:
        texts = ["cat dog fish bird", "tree", "dog dog"]
        # Its default is base64.
        for options in ({}, {"encoding_format": "float", "dimensions": 4, "user": "someone"}):
            reply = client.embeddings.create(model="embedder", input=texts, **options)
            np.testing.assert_allclose(
                [one.embedding for one in reply.data], list(map(unit_vector_of, texts)), atol=1e-5
            )
            assert ([one.index for one in reply.data], reply.usage.prompt_tokens) == ([0, 1, 2], 10)
        assert len(client.embeddings.create(model="embedder", input="cat").data) == 1
        assert {model.id for model in client.models.list()} == server.models.keys()
        with pytest.raises(openai.NotFoundError) as refusal:
            client.embeddings.create(model="absent", input="cat")
        assert refusal.value.body["message"].startswith("There is no model 'absent'")
        with pytest.raises(openai.BadRequestError, match="Token ids"):
            client.embeddings.create(model="embedder", input=[[3, 4, 5]])


TEXTS = ["cat", "dog dog", "fish", "bird tree"]
SCORES = [relevance_of("cat", text) for text in TEXTS]
ORDER = np.argsort(SCORES)[::-1].tolist()
LONG = "cat " * 11 + "dog " * 11


@pytest.fixture(scope="module")
def cohere_clients(server):
    with httpx.Client(trust_env=False, verify=False) as direct:
        options = {"base_url": f"http://127.0.0.1:{server.port}", "httpx_client": direct}
        yield cohere.Client("none", **options), cohere.ClientV2("none", **options)


def test_both_cohere_clients_rerank_with_scores_from_0_to_1(cohere_clients):
    for client in cohere_clients:
        results = client.rerank(model="reranker", query="cat", documents=TEXTS, top_n=3).results
        assert [one.index for one in results] == ORDER[:3]
        assert [one.relevance_score for one in results] == pytest.approx([SCORES[n] for n in ORDER[:3]], abs=1e-5)
        with pytest.raises(cohere.NotFoundError, match="this server has colours"):
            client.rerank(model="rerank-v3.5", query="cat", documents=TEXTS)


def test_coheres_options_for_documents_are_obeyed(cohere_clients):
    first, second = cohere_clients
    document = {"title": "fish", "text": "dog", "author": "tree"}
    options = {"rank_fields": ["title", "author"], "return_documents": True}
    (one,) = first.rerank(query="cat", documents=[document], **options).results
    assert one.relevance_score == pytest.approx(relevance_of("cat", "fish tree"), abs=1e-5)
    assert one.document.dict() == document
    (one,) = second.rerank(
        model="reranker", query="cat cat cat", documents=["dog fish tree"], max_tokens_per_doc=2
    ).results
    assert (one.relevance_score, one.truncated) == (pytest.approx(relevance_of("cat cat cat", "dog fish"), abs=1e-5), 1)


@pytest.mark.parametrize(
    ("options", "read"),
    [
        ({"input_type": "search_query", "texts": ["cat"]}, "bird cat"),
        ({"truncate": "END"}, "cat " * 11),
        ({"truncate": "START"}, "dog " * 11),
        ({"truncate": "START", "max_tokens": 2}, "dog dog"),
        ({"max_tokens": 3, "output_dimension": 4, "priority": 1}, "cat cat cat"),
    ],
)
def test_coheres_second_client_embeds(cohere_clients, options, read):
    request = {"model": "embedder", "input_type": "search_document", "texts": [LONG], **options}
    found = cohere_clients[1].embed(**request, embedding_types=["float", "base64"]).embeddings
    np.testing.assert_allclose(found.float_, [unit_vector_of(read)], atol=1e-5)
    assert np.frombuffer(base64.b64decode(found.base64[0]), np.float32).tolist() == found.float_[0]


def test_coheres_first_client_embeds_and_may_forbid_cutting(cohere_clients):
    client, wanted = cohere_clients[0], list(map(unit_vector_of, TEXTS))
    np.testing.assert_allclose(client.embed(texts=TEXTS, truncate="NONE").embeddings, wanted, atol=1e-5)
    # As LangChain's CohereEmbeddings calls it.
    reply = client.embed(
        model="embedder", texts=TEXTS, input_type="search_document", truncate=None, embedding_types=["float"]
    )
    np.testing.assert_allclose(reply.dict()["embeddings"]["float"], wanted, atol=1e-5)
    with pytest.raises(cohere.BadRequestError, match=r"11 token.* too long"):
        client.embed(texts=[LONG], truncate="NONE")


def test_tei_reranks_and_embeds_with_the_only_model_that_can(server):
    # The first request to each route is LlamaIndex's.
    results = server.http.post("/rerank", json={"query": "cat", "texts": TEXTS}).json()
    assert results == [{"index": n, "score": pytest.approx(SCORES[n], abs=1e-5)} for n in ORDER]
    request = {"query": "cat", "texts": [LONG], "raw_scores": True, "return_text": True, "truncation_direction": "Left"}
    score = pytest.approx(vector_of("cat " + "dog " * 10)[0], abs=1e-4)
    assert server.http.post("/rerank", json=request).json() == [
        {"index": 0, "score": score, "text": LONG, "truncated": 12}
    ]
    vectors = server.http.post("/embed", json={"inputs": TEXTS, "truncate": True}).json()
    np.testing.assert_allclose(vectors, list(map(unit_vector_of, TEXTS)), atol=1e-5)
    vectors = server.http.post("/embed", json={"inputs": "cat", "normalize": False, "prompt_name": "query"}).json()
    np.testing.assert_allclose(vectors, [vector_of("bird cat")], atol=1e-5)


def test_hugging_faces_client_embeds_at_the_servers_bare_address(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    client = huggingface_hub.InferenceClient(f"http://127.0.0.1:{server.port}", provider="hf-inference", token="none")
    np.testing.assert_allclose(client.feature_extraction(TEXTS), list(map(unit_vector_of, TEXTS)), atol=1e-5)
    found = client.feature_extraction("cat", normalize=False, prompt_name="query")
    np.testing.assert_allclose(found, [vector_of("bird cat")], atol=1e-5)
    assert server.http.get("/health").status_code == 200


def test_langchains_requests_under_the_default_limits(served):
    with models.running({name: served[name] for name in ("embedder", "reranker")}) as server:
        request = {"input": [[9906, 1917]] * 1000, "model": "embedder", "encoding_format": "base64"}
        reply = server.http.post("/v1/embeddings", json=request)
        assert reply.status_code == 400 and "check_embedding_ctx_length=False" in reply.json()["error"]["message"]
        data = server.http.post("/v1/embeddings", json=request | {"input": TEXTS * 250}).json()["data"]
        vectors = [np.frombuffer(base64.b64decode(one["embedding"]), np.float32) for one in data]
        np.testing.assert_allclose(vectors, list(map(unit_vector_of, TEXTS)) * 250, atol=1e-5)
        request = {"model": "reranker", "query": "cat", "documents": TEXTS, "top_n": 3, "max_tokens_per_doc": None}
        assert [one["index"] for one in server.http.post("/v2/rerank", json=request).json()["results"]] == ORDER[:3]


def test_probabilities_and_vectors_whose_length_counts_stay_as_they_are(tmp_path):
    bundles = {
        "dot": models.text_bundle(tmp_path / "dot.ov", "embedding", 4, similarity="dot"),
        "chances": models.text_bundle(tmp_path / "chances.ov", "reranking", 1, probabilities=True),
    }
    with models.running(bundles) as server:
        for options, wanted in (({}, vector_of("cat")), ({"normalize": True}, unit_vector_of("cat"))):
            (one,) = server.http.post("/v1/embeddings", json={"input": "cat", **options}).json()["data"]
            np.testing.assert_allclose(one["embedding"], wanted, atol=1e-5)
        (one,) = server.http.post("/rerank", json={"query": "cat", "texts": ["dog"]}).json()
        assert one["score"] == pytest.approx(vector_of("cat dog")[0], abs=1e-5)


def test_mlservers_codecs(server):
    def sent(name, request_codec):
        tensor = {"name": name, "shape": [12, 8], "datatype": "FP32", "data": graphs.ROWS.ravel().tolist()}
        tensor["parameters"] = {"content_type": "np", "headers": None}
        request = {"id": None, "parameters": {"content_type": request_codec}, "inputs": [tensor], "outputs": None}
        return server.http.post("/v2/models/rows/infer", json=request).json()

    for reply in (sent("x", None), sent("input-0", "np")):
        np.testing.assert_allclose(reply["outputs"][0]["data"], graphs.answers(graphs.ROWS).ravel(), atol=1e-5)
    assert "'x' is missing" in sent("input-0", None)["error"] and "NumpyCodec" in sent("a", "pd")["error"]
