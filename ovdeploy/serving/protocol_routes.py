"""The Open Inference Protocol (KServe v2) over HTTP."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from ovdeploy.serving.body import Body
from ovdeploy.serving.messages import documented_body, documented_parameters, json_response
from ovdeploy.serving.models import ServedModel
from ovdeploy.serving.service import Service
from ovdeploy.serving.tensors import (
    JSON_LENGTH,
    InferRequest,
    described,
    inference_response,
    json_length,
    read_inference,
)
from ovdeploy.version import __version__

# A bundle has no versions, but the protocol's clients may name one.
_VERSION = "1"
_INFER = documented_body(InferRequest) | documented_parameters(["model"])
_TAG = "Open Inference Protocol"


def add_protocol_routes(app: FastAPI, service: Service) -> None:
    def find(request: Request, name: str) -> ServedModel:
        model = service.model(request, name)
        if (version := request.path_params.get("version", _VERSION)) != _VERSION:
            raise HTTPException(404, f"'{name}' has no version '{version}'; its only one is {_VERSION}.")
        return model

    @app.post("/v2/models/{model}/versions/{version}/infer", include_in_schema=False)
    @app.post("/v2/models/{model}/infer", tags=[_TAG], openapi_extra=_INFER)
    async def infer(request: Request) -> Response:
        """Run the model on tensors. With `Inference-Header-Content-Length`, raw tensors follow that much JSON."""
        served = find(request, request.path_params["model"])

        async def respond(body: Body) -> Response:
            with served.admitted():
                length = json_length(body.content, request.headers.get(JSON_LENGTH))
                asked = await body.read_json(
                    lambda reader: read_inference(reader, body.content, length, served.signature), length
                )
                outputs = await served.infer(asked.inputs, asked.outputs)
                return inference_response(served.name, _VERSION, asked, outputs, service.memory.work)

        return await service.answer(request, respond, served)

    @app.get("/v2", tags=[_TAG])
    async def server_metadata() -> Response:
        return json_response({"name": "ovdeploy", "version": __version__, "extensions": ["binary_tensor_data"]})

    @app.head("/v2/health/live", include_in_schema=False)
    @app.get("/v2/health/live", tags=[_TAG])
    async def server_live() -> Response:
        return json_response({"live": True})

    # As Text Embeddings Inference and vLLM call it.
    @app.get("/health", include_in_schema=False)
    @app.head("/v2/health/ready", include_in_schema=False)
    @app.get("/v2/health/ready", tags=[_TAG])
    async def server_ready() -> Response:
        """Say that the server is ready. It answers only once every model has loaded."""
        return json_response({"ready": True})

    @app.get("/v2/models/{model}/versions/{version}", include_in_schema=False)
    @app.get("/v2/models/{model}", tags=[_TAG])
    async def model_metadata(request: Request, model: str) -> Response:
        signature = find(request, model).signature
        inputs, outputs = (list(map(described, specs)) for specs in (signature.inputs, signature.outputs))
        return json_response(
            {"name": model, "versions": [_VERSION], "platform": "openvino", "inputs": inputs, "outputs": outputs}
        )

    @app.get("/v2/models/{model}/versions/{version}/ready", include_in_schema=False)
    @app.get("/v2/models/{model}/ready", tags=[_TAG])
    async def model_ready(request: Request, model: str) -> Response:
        return json_response({"name": find(request, model).name, "ready": True})
