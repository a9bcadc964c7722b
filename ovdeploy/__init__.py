"""Turns a PyTorch model into the fastest OpenVINO model that keeps the accuracy you ask for."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from ovdeploy.version import __version__ as __version__

# `import openvino` sends analytics unless this is set first. NNCF reads it too.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

__all__ = [
    "BudgetError",
    "Bundle",
    "ExportError",
    "InputError",
    "OvdeployError",
    "ParityError",
    "Prediction",
    "Predictor",
    "benchmark",
    "clean",
    "compare",
    "doctor",
    "evaluate",
    "export",
    "finetune",
    "inspect",
    "optimize",
    "package",
    "predict",
    "prune",
    "quantize",
    "report",
    "sensitivity",
    "serve",
]

# The module that defines each public name. Any other name is a verb, which has a module of its own in `api`.
_MODULES = {
    "BudgetError": "errors",
    "ExportError": "errors",
    "InputError": "errors",
    "OvdeployError": "errors",
    "ParityError": "errors",
    "Bundle": "bundle.folder",
    "Prediction": "runtime",
    "Predictor": "runtime",
    "serve": "serving.verb",
}

if TYPE_CHECKING:
    from ovdeploy.api.benchmark import benchmark
    from ovdeploy.api.clean import clean
    from ovdeploy.api.compare import compare
    from ovdeploy.api.doctor import doctor
    from ovdeploy.api.evaluate import evaluate
    from ovdeploy.api.export import export
    from ovdeploy.api.finetune import finetune
    from ovdeploy.api.inspect import inspect
    from ovdeploy.api.optimize import optimize
    from ovdeploy.api.package import package
    from ovdeploy.api.predict import predict
    from ovdeploy.api.prune import prune
    from ovdeploy.api.quantize import quantize
    from ovdeploy.api.report import report
    from ovdeploy.api.sensitivity import sensitivity
    from ovdeploy.bundle.folder import Bundle
    from ovdeploy.errors import BudgetError, ExportError, InputError, OvdeployError, ParityError
    from ovdeploy.runtime import Prediction, Predictor
    from ovdeploy.serving.verb import serve
else:

    def __getattr__(name: str) -> Any:
        # Lazy, so that an app that only predicts never loads torch, and --help loads nothing.
        if name not in __all__:
            raise AttributeError(f"module 'ovdeploy' has no attribute '{name}'")
        home = _MODULES.get(name, f"api.{name}")
        try:
            return getattr(importlib.import_module(f"ovdeploy.{home}"), name)
        except ModuleNotFoundError as error:
            if error.name != "ovdeploy.api":
                raise
            raise AttributeError(
                f"ovdeploy.{name} needs the full ovdeploy package; this is ovdeploy-runtime."
            ) from None

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
