"""One module for each task. To add one, subclass `Task` and register it here."""

from ovdeploy.tasks.base import Prediction, Task, register
from ovdeploy.tasks.classification import Classification
from ovdeploy.tasks.detection import Detection
from ovdeploy.tasks.image_to_image import ImageToImage
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.multi_label import MultiLabel
from ovdeploy.tasks.regression import Regression
from ovdeploy.tasks.segmentation import Segmentation

__all__ = ["Metric", "Prediction", "Task", "register"]

# Where several recognise a model's outputs or its labels, the last one wins.
register(Task)
register(Regression)
register(MultiLabel)
register(ImageToImage)
register(Segmentation)
register(Classification)
register(Detection)
