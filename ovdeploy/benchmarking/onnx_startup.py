"""What starting a model costs under ONNX Runtime, with the session's own settings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovdeploy.bundle.folder import Bundle
from ovdeploy.runtime.onnx_session import OnnxSession, OnnxSettings, onnxruntime
from ovdeploy.runtime.startup import StartupJob


@dataclass(frozen=True)
class OnnxStartupJob(StartupJob):
    backend: str = "onnxruntime"
    session: OnnxSettings | None = None

    def _loading(self) -> Callable[[Path | None], Any]:
        onnxruntime()
        bundle = Bundle(self.model)
        return lambda _: OnnxSession.of(bundle, threads=self.settings.threads, settings=self.session)
