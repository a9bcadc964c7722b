"""One module for each task. To add one, subclass `Task` and register it here."""

from ovdeploy.tasks.base import Prediction, Task, register
from ovdeploy.tasks.classification import Classification
from ovdeploy.tasks.detection import Detection
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.segmentation import Segmentation

__all__ = ["Metric", "Prediction", "Task", "register"]

# Where several recognise a model's outputs, the last one wins.
register(Task)
register(Segmentation)
register(Classification)
register(Detection)
