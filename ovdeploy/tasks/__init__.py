"""One module for each task. To add one, subclass `Task`, and `register` it or list it in `built_in_tasks`."""

import importlib

from ovdeploy.built_in_tasks import BUILT_IN_TASKS
from ovdeploy.tasks.base import Task, register
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.prediction import Prediction

__all__ = ["Metric", "Prediction", "Task", "register"]

for _module, _class in BUILT_IN_TASKS.values():
    register(getattr(importlib.import_module(f"{__name__}.{_module}"), _class))
