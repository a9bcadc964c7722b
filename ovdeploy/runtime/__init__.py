"""What runs in an application. It needs OpenVINO, NumPy and Pillow, and never imports torch or NNCF."""

from ovdeploy.runtime.predictions import Prediction
from ovdeploy.runtime.predictor import Predictor

__all__ = ["Prediction", "Predictor"]
