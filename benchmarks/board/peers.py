"""Makes and runs the two models that a user gets without ovdeploy: the float IR, and NNCF's default INT8 of it.

Both are bundles, so that they have the same preprocessing and decoding as our result.
"""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
from pathlib import Path

import openvino as ov

from ovdeploy import Bundle, Predictor
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.hashes import file_hash
from ovdeploy.bundle.manifest import BIN_FILE, MANIFEST_FILE, XML_FILE
from ovdeploy.data.dataset import shuffled
from ovdeploy.data.related import one_call
from ovdeploy.data.sources import open_data
from ovdeploy.graph.attention import has_attention

# As many as ovdeploy takes. NNCF's default is 300, which gives a graph of the same speed.
CALIBRATION_SAMPLES = 128
# OpenVINO's default, which ovdeploy lowers to save memory.
_KERNEL_CACHE = {"CPU_RUNTIME_CACHE_CAPACITY": "5000"}


def make_intel_int8(float_bundle: Path, data: Path, output: Path) -> int:
    """Write a copy of the float bundle whose graph is what `nncf.quantize` makes of it. Return the samples used."""
    import nncf

    bundle = Bundle(float_bundle)
    graph = bundle.read_model()
    with contextlib.ExitStack() as scope:
        samples = open_data(data, Encoder.of(bundle), {}, labelled=False).stored(scope)
        feeds = [one_call(samples[index]).inputs for index in shuffled(len(samples))[:CALIBRATION_SAMPLES]]
        # Intel's documentation asks for this on any transformer.
        model_type = nncf.ModelType.TRANSFORMER if has_attention(graph) else None
        graph = nncf.quantize(graph, nncf.Dataset(feeds), subset_size=len(feeds), model_type=model_type)
    shutil.rmtree(output, ignore_errors=True)
    shutil.copytree(float_bundle, output, ignore=shutil.ignore_patterns(XML_FILE, BIN_FILE))
    ov.save_model(graph, output / XML_FILE, compress_to_fp16=False)
    manifest = dataclasses.replace(
        bundle.manifest,
        precision="int8",
        # NNCF's weights do use all eight bits. But told so, a Predictor would avoid the INT8 kernels on a CPU without
        # VNNI, where plain OpenVINO runs them and lets their sums saturate.
        full_range_weights=False,
        hashes={name: file_hash(output / name) for name in bundle.manifest.hashes},
    )
    (output / MANIFEST_FILE).write_text(manifest.to_text(), encoding="utf-8")
    return len(feeds)


def with_default_settings(bundle: Path, **options: object) -> Predictor:
    """Return a Predictor that leaves the arithmetic to OpenVINO, which takes BF16 where the CPU has it."""
    return Predictor(bundle, inference_precision="auto", properties=_KERNEL_CACHE, cache=False, **options)
