"""The protocols' own client libraries against the service."""

import numpy as np
import openai
import pytest
import tritonclient.http as triton

import graphs
import ovdeploy
from served_models import TABLE, vector_of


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
            np.testing.assert_allclose([one.embedding for one in reply.data], list(map(vector_of, texts)), atol=1e-5)
            assert ([one.index for one in reply.data], reply.usage.prompt_tokens) == ([0, 1, 2], 10)
        assert len(client.embeddings.create(model="embedder", input="cat").data) == 1
        assert {model.id for model in client.models.list()} == server.models.keys()
        with pytest.raises(openai.NotFoundError) as refusal:
            client.embeddings.create(model="absent", input="cat")
        assert refusal.value.body["message"].startswith("There is no model 'absent'")
        with pytest.raises(openai.BadRequestError, match="Token ids"):
            client.embeddings.create(model="embedder", input=[[3, 4, 5]])
