"""nncf.quantize_with_accuracy_control at its defaults, as a program, with the data decoded once.

python benchmarks/nncf_peer.py BUNDLE DATA OUTPUT.xml [DROP]

Its validation function gives a value for each item, which spares NNCF a call for each. Without DROP it
makes NNCF's default INT8.
"""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Iterable
from typing import Any

import ovdeploy
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.data.dataset import shuffled
from ovdeploy.data.sources import open_data
from ovdeploy.evaluation.metric_choice import resolve_metric
from ovdeploy.graph.attention import has_attention
from ovdeploy.runtime.devices import Settings
from ovdeploy.runtime.engine import Engine
from ovdeploy.tasks.samples import Sample


def main(bundle_path: str, data: str, output: str, drop: str | None = None) -> None:
    import nncf
    import openvino

    bundle = ovdeploy.Bundle(bundle_path)
    in_order = list(open_data(data, Encoder.of(bundle), {}))
    samples = [in_order[index] for index in shuffled(len(in_order))]
    metric = resolve_metric(None, bundle.manifest, samples)
    names = [spec.name for spec in bundle.signature.outputs]

    sign = 1 if metric.higher_is_better else -1
    if metric.imitate and drop:
        reference = Engine(bundle.read_model(), bundle.signature, Settings())
        samples = [dataclasses.replace(one, target=metric.imitate(reference(one.inputs), one)) for one in samples]

    def validate(compiled: Any, items: Iterable[Sample]) -> tuple[float, list[float]]:
        request = compiled.create_infer_request()
        records = [
            metric.record(dict(zip(names, request.infer(item.inputs).to_tuple(), strict=True)), item) for item in items
        ]
        each = [float(record) if isinstance(record, bool) else metric.value([record]) for record in records]
        return sign * metric.value(records), [0.0 if math.isnan(value) else sign * value for value in each]

    model, dataset = bundle.read_model(), nncf.Dataset(samples, lambda sample: sample.inputs)
    kind = nncf.ModelType.TRANSFORMER if has_attention(model) else None
    if drop is None:
        quantized = nncf.quantize(model, dataset, model_type=kind)
    else:
        quantized = nncf.quantize_with_accuracy_control(
            model, dataset, dataset, validate, max_drop=float(drop), model_type=kind
        )
    openvino.save_model(quantized, output, compress_to_fp16=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
