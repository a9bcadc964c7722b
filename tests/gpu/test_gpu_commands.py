"""Every command that takes --device. No test rests on a time, since PoCL's say nothing of a GPU."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import httpx
import pytest
import torch
from numpy.testing import assert_allclose

import graphs
import ovdeploy
import tiny
import tiny_text
from ovdeploy.runtime import devices
from served_models import png
from small_models import Model

LAYERS = {"stem", "blocks.0.conv1", "blocks.0.conv2", "blocks.1.conv1", "blocks.1.conv2", "head"}
BRIEFLY = ("--seconds", 0.05)


@pytest.fixture
def run(cli, gpu):
    def on_gpu(*arguments, device=gpu):
        outcome = cli(*arguments, "--device", device, "--json")
        assert outcome.status == 0, outcome.err
        return outcome.json

    return on_gpu


@pytest.fixture
def has_int8(gpu):
    if "INT8" not in devices.capabilities(gpu):
        pytest.skip("this GPU has no INT8")


def test_doctor(cli, gpu):
    outcome = cli("doctor", "--json")
    (facts,) = (one for one in outcome.json["devices"] if one["device"] == gpu)
    assert (outcome.status, "Intel" in facts["name"], "FP32" in facts["precisions"]) == (0, True, True)
    assert facts["integrated"] == ("iGPU" in facts["name"])
    assert not any("sees none" in one["detail"] for one in outcome.json["findings"] if one["topic"] == "GPU")


def test_benchmark_times_every_layer_beside_the_cpu(run, gpu, bundle):
    on_cpu, on_gpu = run("benchmark", bundle, "--profile", *BRIEFLY, device=f"cpu,{gpu}")["results"]
    assert (on_cpu["device"], on_gpu["device"], on_gpu["device_name"]) == ("CPU", gpu, devices.device_name(gpu))
    assert (on_gpu["kernel_precision"], on_gpu["inference_precision"]) == ("fp32", "f32")
    assert on_gpu["load_cached_ms"] is not None
    assert {row["module"] for row in on_gpu["profile"]} >= LAYERS
    assert not any("Result" in row["kernels"] for row in on_gpu["profile"])
    assert sum(row["share"] for row in on_gpu["profile"]) == pytest.approx(1)


def test_benchmark_tunes_the_streams_and_a_predictor_takes_them(run, gpu):
    model = graphs.save_bundle(graphs.linear())
    result = run("benchmark", model, "--mode", "throughput", "--tune", *BRIEFLY)
    (tuning,), (row,) = result["tunings"], result["results"]
    assert {1, 2, 4} <= {one["streams"] for one in tuning["candidates"]}
    assert row["load_cached_ms"] is not None
    assert ovdeploy.Predictor(model, device=gpu, mode="throughput").settings["streams"] == row["streams"]


def test_predict_names_the_check_for_a_verdict_from_the_cpu_and_it_runs(cli, gpu, quantized, images):
    outcome = cli("predict", quantized.bundle, *sorted(images.glob("red/*"))[:5], "--device", "AUTO", "--json")
    assert (outcome.json["device"], {row["label"] for row in outcome.json["predictions"]}) == (gpu, {"red"})
    assert f"Running on {gpu}" in outcome.err
    (command,) = re.findall(r"runs on a GPU at f32\. Check it with: ovdeploy (.*f32)", " ".join(outcome.err.split()))
    # Each test here has a cache folder of its own, without the record of the bundle's data.
    assert f"{command} --data LABELLED_DATA" in " ".join(outcome.err.split())
    check = cli(*shlex.split(command), "--data", images, "--json")
    assert (check.json["device"], check.json["warnings"]) == (gpu, [])
    assert check.json["value"] == pytest.approx(ovdeploy.evaluate(quantized.bundle, images).value, abs=0.02)


def test_evaluate_runs_texts_of_any_length(run, text_bundle):
    rows = (f'"{text}",{label}' for text, label in zip(tiny_text.TEXTS, tiny_text.LABELS, strict=True))
    Path("texts.csv").write_text("\n".join(["text,label", *rows][:25]))
    assert run("evaluate", text_bundle, "--data", "texts.csv")["value"] == 1


def test_serve_answers_and_ends_properly_at_its_first_start_and_its_second(command, gpu):
    for _ in range(2):
        arguments = [command, "serve", graphs.COLOURS, "--device", gpu, "--port", "0", "--json"]
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8") as process:
            try:
                lines = []
                while lines[-1:] != ["}\n"]:
                    lines.append(process.stdout.readline())
                    assert lines[-1], process.stderr.read()
                with httpx.Client(base_url=json.loads("".join(lines))["url"], trust_env=False, timeout=120) as http:
                    replies = [http.post("/predict", content=png(index)).json() for index in range(3)]
                process.terminate()
                log = process.communicate(timeout=60)[1]
            finally:
                process.kill()
        assert [reply["predictions"][0]["label"] for reply in replies] == ["red", "green", "blue"]
        assert ({reply["device"] for reply in replies}, process.returncode, log.count("Check it with")) == ({gpu}, 0, 1)


def test_quantize_takes_its_verdict_there(run, gpu, bundle, images, has_int8, caplog):
    result = run("quantize", bundle, "--data", images, "--confidence", 0.5, "-o", "int8.ov")
    assert (result["met"], result["device"], result["float_layers"]) == (True, gpu, [])
    assert {layer["name"]: layer["precision"] for layer in result["layers"]} == dict.fromkeys(LAYERS, "int8")
    ovdeploy.Predictor("int8.ov", device=gpu)
    assert "Check it with" not in caplog.text
    ovdeploy.Predictor("int8.ov")
    assert "measured on a GPU at f32" in caplog.text


def test_quantize_stores_weights_alone(run, bundle, images):
    result = run("quantize", bundle, "--data", images, "--confidence", 0.5, "--weights-only", "-o", "weights.ov")
    assert (result["met"], result["float_layers"]) == (True, [])


def test_inspect_shows_the_precision_of_each_layer(cli, gpu, quantized, has_int8):
    outcome = cli("inspect", quantized.bundle, "--device", gpu)
    assert f"6 in INT8, as compiled for {gpu}" in outcome.out


def test_sensitivity(run, gpu, bundle, images, has_int8):
    assert run("sensitivity", bundle, "--data", images, "--samples", 12)["device"] == gpu


@pytest.mark.parametrize(
    "job",
    [
        ("finetune", "--epochs", 1),
        ("prune", "--epochs", 1, "--ratio", 0.25, "--step", 1),
        ("optimize", "--max-trials", 2),
    ],
    ids=lambda job: job[0],
)
def test_the_longer_jobs(run, gpu, bundle, images, train_images, has_int8, job):
    data = ("--data", images, "--train-data", train_images, "--drop", "20%")
    result = run(job[0], bundle, *job[1:], *data, "--arch", tiny.ARCH, "-o", "out.ov")
    assert (result["met"], result["device"]) == (True, gpu)


def test_a_gru_runs_although_the_plugin_may_refuse_it_at_a_fixed_batch(run, gpu):
    model, rows = (
        Model(lambda model, x: model.memory(x)[0], memory=torch.nn.GRU(4, 4, batch_first=True)),
        torch.ones(1, 2, 4),
    )
    source = ovdeploy.export(model, rows, output="gru.ov")
    assert_allclose(ovdeploy.Predictor(source, device=gpu)(rows.numpy()), model(rows).detach(), atol=1e-3)
    (row,) = run("benchmark", source, "--profile", *BRIEFLY)["results"]
    assert "memory" in {part["module"] for part in row["profile"]}


def test_a_bidirectional_layer_has_its_precision(gpu):
    model = Model(lambda model, x: model.memory(x)[0], memory=torch.nn.LSTM(4, 4, batch_first=True, bidirectional=True))
    source = ovdeploy.export(model, torch.ones(1, 2, 4), fixed_batch=True, output="lstm.ov")
    assert [layer.precision for layer in ovdeploy.inspect(source, device=gpu).layers] == ["fp32"]
