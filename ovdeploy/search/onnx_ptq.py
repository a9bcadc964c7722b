"""Post-training quantization to QDQ ONNX, evaluated and timed under ONNX Runtime."""

from __future__ import annotations

from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.manifest import ONNX_FILE
from ovdeploy.bundle.publishing import write_manifest_like
from ovdeploy.calibration.groups import QuantizedGraph
from ovdeploy.calibration.qdq import QdqGraph
from ovdeploy.compression.session import CompressionSession
from ovdeploy.search.precision.onnx_search import OnnxSearch
from ovdeploy.search.precision.search import Search
from ovdeploy.search.ptq import PostTrainingQuantization


class OnnxQuantization(PostTrainingQuantization):
    def search(self, session: CompressionSession) -> Search:
        return OnnxSearch(session.evaluator, session.request.scope, session.request.limits, session.settings)

    def save(self, session: CompressionSession, graph: QuantizedGraph) -> Bundle:
        assert isinstance(graph.calibrated, QdqGraph)
        folder, modules = session.stage.new_folder(), graph.calibrated.modules | dict(session.source.manifest.modules)
        (folder / ONNX_FILE).write_bytes(graph.build())
        return write_manifest_like(folder, session.source, precision="int8", modules=modules)
