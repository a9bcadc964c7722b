"""One module for each task. To add one, subclass `Task` and register it here."""

from ovdeploy.tasks.base import Task, register
from ovdeploy.tasks.classification import Classification
from ovdeploy.tasks.detection import Detection
from ovdeploy.tasks.embedding import Embedding
from ovdeploy.tasks.image_to_image import ImageToImage
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.multi_label import MultiLabel
from ovdeploy.tasks.prediction import Prediction
from ovdeploy.tasks.question_answering import QuestionAnswering
from ovdeploy.tasks.regression import Regression
from ovdeploy.tasks.reranking import Reranking
from ovdeploy.tasks.segmentation import Segmentation
from ovdeploy.tasks.speech import Speech
from ovdeploy.tasks.token_classification import TokenClassification

__all__ = ["Metric", "Prediction", "Task", "register"]

# Where several recognise a model's outputs or its labels, the last one wins.
register(Task)
register(Regression)
register(MultiLabel)
register(ImageToImage)
register(Segmentation)
register(Classification)
register(Detection)
register(Embedding)
register(Reranking)
register(TokenClassification)
register(QuestionAnswering)
register(Speech)
