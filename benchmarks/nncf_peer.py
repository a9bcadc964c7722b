"""nncf.quantize_with_accuracy_control in its fastest setup, as a program: per-item values, data decoded once.

python benchmarks/nncf_peer.py BUNDLE DATA DROP OUTPUT.xml
"""

from __future__ import annotations

import json
import math
import sys
import time
from collections.abc import Iterable
from typing import Any

import ovdeploy
from ovdeploy.calibration.planning import has_attention
from ovdeploy.data.dataset import shuffled
from ovdeploy.data.sources import open_data
from ovdeploy.evaluation.scoring import resolve_metric
from ovdeploy.modalities.base import Encoder
from ovdeploy.tasks.samples import Sample


def main(bundle_path: str, data: str, drop: str, output: str) -> None:
    import nncf
    import openvino

    bundle = ovdeploy.Bundle(bundle_path)
    in_order = list(open_data(data, Encoder.of(bundle), {}))
    samples = [in_order[index] for index in shuffled(len(in_order))]
    metric = resolve_metric(None, bundle.manifest, samples)
    names = [spec.name for spec in bundle.signature.outputs]

    # On all the data, NNCF scores the float model first and its plain INT8 model second.
    values: list[float] = []

    def validate(compiled: Any, items: Iterable[Sample]) -> tuple[float, list[float]]:
        request = compiled.create_infer_request()
        records = [
            metric.record(dict(zip(names, request.infer(item.inputs).to_tuple(), strict=True)), item) for item in items
        ]
        each = [float(record) if isinstance(record, bool) else metric.value([record]) for record in records]
        value = metric.value(records)
        if len(records) == len(samples):
            values.append(value)
        return value, [0.0 if math.isnan(value) else value for value in each]

    model, dataset = bundle.read_model(), nncf.Dataset(samples, lambda sample: sample.inputs)
    started = time.perf_counter()
    quantized = nncf.quantize_with_accuracy_control(
        model,
        dataset,
        dataset,
        validate,
        max_drop=float(drop),
        model_type=nncf.ModelType.TRANSFORMER if has_attention(model) else None,
    )
    seconds = time.perf_counter() - started
    openvino.save_model(quantized, output, compress_to_fp16=False)
    print(json.dumps({"seconds": seconds, "plain_drop": values[0] - values[1]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
