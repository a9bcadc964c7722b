"""An HTTP service that shares one Predictor between its threads. It needs only the slim wheel, FastAPI and uvicorn.

pip install ./slim fastapi uvicorn
python samples/http_service.py model.int8.ov --port 8000
curl --data-binary @cat.jpg "http://127.0.0.1:8000/predict?top_k=3"
"""

from __future__ import annotations

import argparse
from typing import Annotated, Any

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Query, Request

import ovdeploy

MAX_BODY_BYTES = 20 << 20


async def limited_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The image is larger than {MAX_BODY_BYTES:,} bytes.")
    return bytes(body)


def create_app(predictor: ovdeploy.Predictor) -> FastAPI:
    app = FastAPI(title="ovdeploy sample")

    @app.get("/health")
    def health() -> dict[str, Any]:
        return predictor.settings

    # FastAPI runs a plain def in its pool of threads. The Predictor needs no lock around it.
    @app.post("/predict")
    def predict(
        image: Annotated[bytes, Depends(limited_body)],
        top_k: Annotated[int, Query(ge=1)] = 5,
        threshold: Annotated[float, Query(ge=0, le=1)] = 0.5,
    ) -> dict[str, Any]:
        try:
            # Always bytes: given a client's text, predict would take it for the name of a file on this machine.
            return predictor.predict(image, top_k=top_k, threshold=threshold).to_dict()
        except ovdeploy.InputError as error:
            raise HTTPException(400, str(error)) from error

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a bundle that takes images")
    parser.add_argument("--device", default="CPU")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    try:
        predictor = ovdeploy.Predictor(arguments.model, device=arguments.device, mode="throughput")
    except ovdeploy.OvdeployError as error:
        parser.error(str(error))
    with predictor:
        uvicorn.run(create_app(predictor), host=arguments.host, port=arguments.port)


if __name__ == "__main__":
    main()
