"""Post-training quantization to QDQ ONNX, evaluated and timed under ONNX Runtime."""

from __future__ import annotations

from ovdeploy.bundle.folder import Bundle
from ovdeploy.bundle.manifest import ONNX_FILE
from ovdeploy.bundle.publishing import write_manifest_like
from ovdeploy.calibration.onnx_backend import OnnxBackend
from ovdeploy.calibration.qdq import QdqGraph
from ovdeploy.compression.session import CompressionSession
from ovdeploy.search.precision.quantized_graph import QuantizedGraph
from ovdeploy.search.ptq import PostTrainingQuantization


class OnnxQuantization(PostTrainingQuantization):
    """The pass that quantizes to QDQ ONNX, with the same search as for IR."""

    def backend(self, session: CompressionSession) -> OnnxBackend:
        """Return the back end that calibrates the ONNX file of the session's float bundle."""
        return OnnxBackend(session.evaluator.source, session.evaluator, session.request.scope)

    def save(self, session: CompressionSession, graph: QuantizedGraph) -> Bundle:
        """Build `graph`, and save it as an ONNX bundle in the session's work folder."""
        assert isinstance(graph.calibrated, QdqGraph)
        folder = session.stage.new_folder()
        modules = graph.calibrated.modules | dict(session.source.manifest.modules)
        (folder / ONNX_FILE).write_bytes(graph.build())
        return write_manifest_like(folder, session.source, precision="int8", modules=modules)
