from typing import Any

import ovdeploy
from ovdeploy_cli import reports
from ovdeploy_cli.options import EXPORTING, Data, Device, MetricName, Model, parsed, reading
from ovdeploy_cli.rendering import Report
from ovdeploy_cli.running import command


@command(reading, *EXPORTING)
def evaluate(
    model: Model = None, data: Data = None, metric: MetricName = None, device: Device = "CPU", **options: Any
) -> Report:
    """Score a model on labelled data."""
    return reports.evaluated(ovdeploy.evaluate(model, data, metric=metric, device=device, **parsed(options)))
