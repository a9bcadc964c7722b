"""From a PyTorch model to the fastest OpenVINO model that keeps the accuracy you ask for."""

import importlib
import os
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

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
    "compare",
    "doctor",
    "evaluate",
    "export",
    "finetune",
    "inspect",
    "optimize",
    "predict",
    "prune",
    "quantize",
    "report",
    "sensitivity",
]

if TYPE_CHECKING:
    from ovdeploy.bundle.folder import Bundle
    from ovdeploy.errors import BudgetError, ExportError, InputError, OvdeployError, ParityError
    from ovdeploy.runtime import Prediction, Predictor
    from ovdeploy.workflows.benchmark import benchmark
    from ovdeploy.workflows.compare import compare
    from ovdeploy.workflows.doctor import doctor
    from ovdeploy.workflows.evaluate import evaluate
    from ovdeploy.workflows.export import export
    from ovdeploy.workflows.finetune import finetune
    from ovdeploy.workflows.inspect import inspect
    from ovdeploy.workflows.optimize import optimize
    from ovdeploy.workflows.predict import predict
    from ovdeploy.workflows.prune import prune
    from ovdeploy.workflows.quantize import quantize
    from ovdeploy.workflows.report import report
    from ovdeploy.workflows.sensitivity import sensitivity
else:

    def __getattr__(name: str) -> Any:
        # Lazy, so that an app that only predicts never loads torch, and --help loads nothing.
        if name not in __all__:
            raise AttributeError(f"module 'ovdeploy' has no attribute '{name}'")
        if name.endswith("Error"):
            home = "errors"
        else:
            classes = {"Bundle": "bundle.folder", "Prediction": "runtime", "Predictor": "runtime"}
            home = classes.get(name, f"workflows.{name}")
        try:
            return getattr(importlib.import_module(f"ovdeploy.{home}"), name)
        except ModuleNotFoundError as error:
            if error.name != "ovdeploy.workflows":
                raise
            raise AttributeError(
                f"ovdeploy.{name} needs the full ovdeploy package; this is ovdeploy-runtime."
            ) from None

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
