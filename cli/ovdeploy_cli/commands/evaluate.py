from typing import Any

import ovdeploy
from ovdeploy_cli.options import EXPORTING, Data, Device, MetricName, Model, parsed, reading
from ovdeploy_cli.rendering import Report
from ovdeploy_cli.running import command
from ovdeploy_cli.views.evaluate import evaluated


@command(reading, *EXPORTING)
def evaluate(
    model: Model = None, data: Data = None, metric: MetricName = None, device: Device = "CPU", **options: Any
) -> Report:
    """Score a model on labelled data."""
    return evaluated(ovdeploy.evaluate(model, data, metric=metric, device=device, **parsed(options)))
