"""Runs bundles in an application. It needs OpenVINO, NumPy and Pillow, and never imports torch or NNCF."""

from ovdeploy.runtime.predictor import Predictor
from ovdeploy.tasks import Prediction

__all__ = ["Prediction", "Predictor"]
