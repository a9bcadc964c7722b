"""An ONNX file under ONNX Runtime, called like an Engine. Nothing imports this file until it is asked for."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ovdeploy.bundle.folder import ONNX_FILE, Bundle, file_hash
from ovdeploy.bundle.signature import Array, Signature
from ovdeploy.errors import InputError, gist
from ovdeploy.imports import import_extra
from ovdeploy.runtime.other_runtime import OtherRuntime


def onnx_file(bundle: Bundle) -> Path | None:
    """The ONNX form of a model, where it has one."""
    graph = bundle.model_files()[0]
    if bundle.is_folder:
        return graph.with_name(ONNX_FILE) if ONNX_FILE in bundle.manifest.hashes else None
    return graph if graph.suffix.lower() == ".onnx" else None


class OnnxSession(OtherRuntime):
    def __init__(self, file: Path, signature: Signature, *, threads: int | None = None) -> None:
        super().__init__(signature)
        onnxruntime = import_extra("onnxruntime", "onnxruntime", "ONNX Runtime")
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = threads or 0
        # Its threads would otherwise go on spinning after a call, at the cost of whatever runs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        # Its errors derive from Exception alone.
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot open {file}: {gist(error)}.") from error
        # Exporters drop the inputs that a model does not use.
        used = {port.name for port in self._session.get_inputs()}
        self._positions = {spec.name: index for index, spec in enumerate(signature.inputs) if spec.name in used}

    @classmethod
    def of(cls, bundle: Bundle, *, threads: int | None = None) -> OnnxSession:
        file = onnx_file(bundle)
        if file is None:
            raise InputError(f"{bundle} has no ONNX form. A float bundle from 'ovdeploy export' usually does.")
        if bundle.is_folder and (not file.is_file() or file_hash(file) != bundle.manifest.hashes[ONNX_FILE]):
            raise InputError(f"{file} is not the file that this bundle was made with. Copy or export it again.")
        return cls(file, bundle.signature, threads=threads)

    def run(self, arrays: Sequence[Array]) -> Sequence[Array]:
        try:
            outputs: list[Array] = self._session.run(None, {name: arrays[at] for name, at in self._positions.items()})
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot run the model: {gist(error)}.") from error
        return outputs
