import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import ovdeploy
import tiny
from ovdeploy import journal
from ovdeploy.calibration.planning import QuantizationScope
from ovdeploy.compression.request import Request
from ovdeploy.compression.session import CompressionSession
from ovdeploy.evaluation.budget import Budget
from ovdeploy.evaluation.limits import Limits
from ovdeploy.runtime.onnx_session import OnnxSession, OnnxSettings
from ovdeploy.search.onnx_ptq import OnnxQuantization
from ovdeploy.settings.budget import Scoring
from ovdeploy.settings.data import DataSources

onnxruntime = pytest.importorskip("onnxruntime")
ORT = ("--backend", "onnxruntime")
NAMES = ["stem", "blocks.0.conv1", "blocks.0.conv2", "blocks.1.conv1", "blocks.1.conv2", "head"]


@pytest.fixture(scope="module")
def qdq(store, bundle, images):
    return ovdeploy.quantize(bundle, images, format="onnx", confidence=0.5, output=store / "tiny.qdq.ov")


def operators(bundle, **settings):
    session = OnnxSession.of(bundle, settings=OnnxSettings(**settings))
    return [operator for _, operator, _ in session.profile(np.zeros(tiny.SHAPE, np.float32))]


def test_the_result_is_standard_qdq_that_runs_in_int8(qdq, quantized):
    assert sorted(path.name for path in qdq.bundle.path.iterdir()) == ["manifest.json", "model.onnx"]
    model = onnx.load(qdq.bundle.path / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert [(layer.name, layer.precision) for layer in qdq.layers] == [(name, "int8") for name in NAMES]
    assert operators(qdq.bundle).count("QLinearConv") == 5
    assert (qdq.met, qdq.backend, qdq.samples) == (True, "onnxruntime", quantized.samples)
    with journal.recording() as messages:
        assert ovdeploy.Predictor(shutil.copytree(qdq.bundle, "q.ov")).predict(tiny.pictures(3, 5)[0][2]).label == "red"
    assert "under ONNX Runtime, and it runs on" in messages.warnings[0]


def test_the_figures_are_those_of_the_file_under_plain_onnx_runtime(bundle, model):
    inputs = tiny.tensors(tiny.pictures(60, seed=3)[0])
    wanted = tiny.run_torch(model, inputs)
    job = {"calibration_data": tiny.pictures(30, seed=9)[0], "metric": "mse", "drop": 5}
    result = ovdeploy.quantize(bundle, (inputs, wanted), format="onnx", output="out.ov", **job)
    (got,) = onnxruntime.InferenceSession("out.ov/model.onnx").run(None, {bundle.signature.inputs[0].name: inputs})
    assert 0 < result.achieved == pytest.approx(np.mean(np.square(got - wanted)), rel=1e-3)


def test_the_search_puts_the_planted_layers_back_to_float(outlier_bundle, images):
    result = ovdeploy.quantize(outlier_bundle, images, format="onnx", output="out.ov")
    assert result.trials[0].drop > 0.2
    assert set(result.float_layers) == {row.module for row in result.float_costs} == set(NAMES[3:5])
    assert result.samples == 108


def test_a_miss_is_exit_3_with_the_same_keys(cli, outlier_bundle, images, quantized):
    job = ("quantize", outlier_bundle, "--data", images, "--format", "onnx", "-o", "out.ov", "--json")
    outcome = cli(*job, "--max-trials", 1)
    assert (outcome.status, outcome.json["bundle"], list(Path().iterdir())) == (3, None, [])
    assert outcome.json.keys() >= quantized.to_dict().keys()
    assert "No layer of the model runs in INT8" in cli(*job, "--ignore", "*").err


def test_an_ignored_layer_stays_in_float_between_quantized_ones(model, images):
    source = ovdeploy.export(model, input_shape=tiny.SHAPE, route="dynamo")
    result = ovdeploy.quantize(source, images, format="onnx", ignore=["blocks.0.conv2", "MatMul"])
    assert (str(result.bundle), result.float_layers) == ("model.int8-onnx.ov", ("blocks.0.conv2", "head"))
    assert operators(result.bundle).count("QLinearConv") == 4


def test_a_candidate_for_optimize_takes_no_held_out_test(bundle, images):
    request = Request(
        verb="optimize",
        model=bundle,
        sources=DataSources(),
        budget=Budget(),
        scoring=Scoring(),
        limits=Limits(),
        scope=QuantizationScope(),
        device="CPU",
        options={},
        training={},
        original=None,
        arguments={},
    )
    with CompressionSession(request, Path("out.ov")) as session:
        session.open_source()
        session.open_data(images, None)
        quantization = OnnxQuantization()
        model = session.load(quantization.save(session, quantization.search(session).first()))
        assert isinstance(model.engine, OnnxSession)
        assert session.evaluator.validate(model.engine).is_safe and session.evaluator.tests_used == 0
        assert session.timings([model.bundle], 0.05, "throughput")[0].calls_per_second > 0


def test_evaluate_benchmark_and_compare_run_under_it(cli, bundle, qdq, images):
    options = (*ORT, "--providers", "cpu", "--threads", 1, "--backend-option", "session.disable_prepacking=1", "--json")
    score = cli("evaluate", qdq.bundle, "--data", images, *options).json
    assert (score["backend"], score["samples"]) == ("onnxruntime", 240) and score["value"] > 0.98
    timing = ("benchmark", qdq.bundle, "--seconds", 0.05, "--profile", *options)
    for level, fused in (("all", True), ("none", False)):
        outcome = cli(*timing, "--graph-optimization", level, "--max-latency", 1e-6)
        (row,) = outcome.json["results"]
        assert (outcome.status, row["backend"], row["threads"]) == (3, "onnxruntime", 1) and row["load_cold_ms"] > 0
        assert any(part["module"] == "stem" and part["precision"] == "int8" for part in row["profile"]) == fused
    compared = cli("compare", bundle.path / "model.xml", bundle, *options)
    assert compared.json["match"] and compared.err.count("under ONNX Runtime") == 1


def test_refusals(cli, bundle, quantized, model, images):
    embedded = ovdeploy.export(model, input_shape=tiny.SHAPE, embed_preprocessing=True)
    evaluate, quantize = (("evaluate", bundle), ("quantize", "--format", "onnx", "-o", "out.ov"))
    refusals = {
        "add --backend onnxruntime": (*evaluate, "--graph-optimization", "basic"),
        "Unknown provider 'abacus'": (*evaluate, *ORT, "--providers", "abacus"),
        "no option 'sesion.x'": (*evaluate, *ORT, "--backend-option", "sesion.x=1"),
        "takes KEY=VALUE": (*evaluate, *ORT, "--backend-option", "fast"),
        "choose with --providers": (*evaluate, *ORT, "--device", "GPU"),
        "has no ONNX form": ("evaluate", quantized.bundle, *ORT),
        "--tune is for --backend openvino": ("benchmark", bundle, *ORT, "--tune"),
        "neither side": ("compare", quantized.bundle, quantized.bundle, *ORT),
        "Leave out --finetune": (*quantize, bundle, "--weights-only"),
        "without --embed-preprocessing": (*quantize, embedded),
    }
    for message, arguments in refusals.items():
        outcome = cli(*arguments, "--data", images)
        assert outcome.status == 2 and message in outcome.err, message


@pytest.mark.parametrize(("kind", "counted"), [("detector", "objects"), ("segmenter", "pixels")])
def test_other_tasks_are_quantized_and_their_answers_compared(request, kind, counted):
    pictures = np.stack([tiny.patches((n, n, n + 12, n + 9), n % 2, (32, 32)) for n in range(16)])
    result = ovdeploy.quantize(request.getfixturevalue(kind), pictures, format="onnx", drop=0.1, output="out.ov")
    assert (result.float_layers, result.changes.compared) == ((), result.samples)
    assert counted in result.changes.counted
