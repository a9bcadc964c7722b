import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

import ovdeploy
import tiny

TINY = ("--arch", tiny.ARCH, "--input-shape", "1,3,16,16")


def test_the_two_commands_work_as_typed_on_a_torchvision_checkpoint(cli, images):
    network = torchvision.models.resnet18(num_classes=3).eval()
    pixels, labels = tiny.pictures(24, seed=1)
    tiny.write_folder(Path("data"), pixels, labels)
    transform = torchvision.models.ResNet18_Weights.DEFAULT.transforms()
    inputs = transform(torch.tensor(pixels).permute(0, 3, 1, 2))
    head, network.fc = network.fc, torch.nn.Identity()
    with torch.no_grad():
        features = network(inputs)
        centres = torch.stack([features[labels == label].mean(0) for label in range(3)])
        head.weight.copy_(centres - centres.mean(0))
        head.bias.copy_(-(head.weight * (centres + centres.mean(0))).sum(1) / 2)
    network.fc = head
    torch.save(network.state_dict(), "model.pth")

    exported = cli("export", "model.pth")
    assert exported.status == 0
    assert "Assuming the architecture is torchvision:resnet18" in exported.err
    assert "centre crop 224×224; mean 0.485,0.456,0.406" in exported.err
    result = cli("quantize", "--drop", "0.01")
    assert result.status == 4
    assert "the budget is not confirmed, as the drop could be up to" in " ".join(result.out.split()[:30])
    assert "model.ov, the only float bundle" in result.err
    assert "./data" in result.err
    for word in ("baseline", "result", "95% interval", "size", "speed-up", "in float"):
        assert word in result.out
    assert sorted(path.name for path in Path().iterdir()) == [
        "data",
        "model.int8.html",
        "model.int8.ov",
        "model.ov",
        "model.pth",
    ]
    assert result.out.endswith("Report: model.int8.html\n")


def test_each_verb_prints_one_json_object_with_the_promised_keys(cli, checkpoint, images):
    exported = cli("export", checkpoint, *TINY, "--data", images, "--json").json
    assert (exported["schema_version"], exported["bundle"], exported["route"]) == (1, "tiny.ov", "legacy")
    assert 0 <= exported["parity"]["max_abs_error"] < 1e-4
    result = cli("quantize", "--drop", "2%", "--json").json
    assert result.keys() >= {"met", "metric", "baseline", "achieved", "drop", "drop_interval", "speedup"}
    assert (result["bundle"], result["float_layers"], result["allowed_drop"]) == ("tiny.int8.ov", [], 0.02)
    score = cli("evaluate", "tiny.int8.ov", "--json").json
    assert (score["metric"], score["value"], score["samples"]) == ("top1", 1.0, 240)
    predictions = cli("predict", "tiny.int8.ov", images / "green", "--json").json["predictions"]
    assert [prediction["label"] for prediction in predictions] == ["green"] * 80
    assert cli("inspect", "tiny.int8.ov", "--json").json["precision"] == "int8"
    assert "top1 100.00% to 100.00%" in cli("inspect", "tiny.int8.ov").out
    for mode in ("latency", "throughput"):
        rows = cli("benchmark", "tiny.ov", "tiny.int8.ov", "--mode", mode, "--seconds", "0.1", "--json").json["results"]
        # On a CPU with BF16, a row of OpenVINO's default comes first.
        assert [(row["model"], row["device"], row["mode"]) for row in rows[-2:]] == [
            ("tiny.ov", "CPU", mode),
            ("tiny.int8.ov", "CPU", mode),
        ]
        assert all(0 < r["latency_ms"]["p50"] <= r["latency_ms"]["p99"] and r["throughput"] > 0 for r in rows)


def test_a_miss_is_exit_3_with_the_numbers_and_no_bundle(cli, stubborn_bundle, images):
    outcome = cli("quantize", stubborn_bundle, "--data", images, "--max-trials", "1", "-o", "out.ov", "--json")
    assert (outcome.status, outcome.json["met"], outcome.json["bundle"]) == (3, False, None)
    assert outcome.json["drop"] > 0.2
    assert "Try " in outcome.err
    assert not list(Path().iterdir())


@pytest.fixture
def bad_files(checkpoint):
    Path("empty.pth").touch()
    Path("cut.pth").write_bytes(checkpoint.read_bytes()[:2000])
    Path("notes.pth").write_text("these are not weights")
    Path("nothing").mkdir()
    torch.save({"epoch": 3}, "epoch.pth")
    np.savez("small.npz", x=np.zeros((9, 3, 8, 8), np.float32), y=np.zeros(9, int))
    shutil.copy(checkpoint, "tiny.pth")
    return sorted(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["export", "absent.pth"], "absent.pth does not exist"),
        (["export", "empty.pth"], "empty.pth is empty"),
        (["export", "cut.pth"], "cut.pth is cut short"),
        (["export", "notes.pth"], "cannot be read as a PyTorch checkpoint"),
        (["export", "epoch.pth"], "holds no model weights; it has the keys epoch"),
        (["export", "nothing"], "is a folder"),
        (["export", "tiny.pth", "--arch", "torchvision:resnet18"], "missing from the checkpoint (conv1.weight"),
        (["export", "tiny.pth", "--arch", "torchvision:resnet81"], "Did you mean"),
        (["export", "tiny.pth", "--arch", "resnet18"], "must be torchvision:NAME"),
        (["export", "tiny.pth", "--arch", "absent.py:net"], "absent.py does not exist"),
        (["export", "tiny.pth", *TINY, "--arch-arg", "classes=5"], "head.weight is [3, 16], not [5, 16]"),
        (["export", "tiny.pth", "--arch", tiny.ARCH], "--input-shape"),
        (["export", "tiny.pth", "--arch", tiny.ARCH, "--input-shape", "1,4,16,16"], "does not run on x [1, 4, 16, 16]"),
        (["export", "tiny.pth", "--arch", tiny.ARCH, "--input-shape", "1,3,wide"], "is not a shape"),
        (["export", "tiny.pth", *TINY, "--mean", "0.5,0.5"], "one for each channel"),
        (["export", "tiny.pth", *TINY, "--mean", "124,116,104", "--std", "58,57,57"], "Divide by 255"),
        (["export", "tiny.pth", *TINY, "--mean", "104,117,123", "--std", "1"], "Divide by 255"),
        (["export", "tiny.pth", *TINY, "--std", "255"], "Divide by 255"),
        (["export", "tiny.pth", *TINY, "--crop", "12"], "does not give the model's input shape"),
        (["export", "tiny.pth", *TINY, "--resize", "8"], "would be black"),
        (["export", "tiny.pth", *TINY, "--data", "nothing"], "holds no images"),
        (["export", "tiny.pth", *TINY, "-o", "notes.pth"], "is a file"),
        (["quantize"], "no float bundle"),
        (["quantize", "BUNDLE"], "never calibrates on noise"),
        (["quantize", "BUNDLE", "--data", "nothing"], "holds no images"),
        (["quantize", "BUNDLE", "--data", "small.npz"], "has shape [1, 3, 8, 8]"),
        (["quantize", "BUNDLE", "--drop", "-0.01"], "must be zero or more"),
        (["quantize", "BUNDLE", "--drop", "little"], "takes a number"),
        (["quantize", "BUNDLE", "--dorp", "1"], "--dorp"),
        (["evaluate", "absent.ov", "--data", "nothing"], "absent.ov does not exist"),
        (["predict", "BUNDLE", "notes.pth"], "notes.pth is not an image"),
        (["benchmark", "BUNDLE", "--mode", "fast"], "choose from latency, throughput"),
    ],
)
def test_bad_input_is_one_message_exit_2_and_no_output(cli, bundle, bad_files, arguments, message):
    outcome = cli(*(bundle if argument == "BUNDLE" else argument for argument in arguments))
    assert (outcome.status, outcome.out, outcome.err.count("Error:")) == (2, "", 1)
    assert message in outcome.err
    assert "Traceback" not in outcome.err
    assert sorted(Path().iterdir()) == bad_files


def test_an_error_is_json_too(cli):
    assert "does not exist" in cli("inspect", "absent.ov", "--json").json["error"]
    assert "--nonsense" in cli("inspect", "--nonsense", "--json").json["error"]


def test_several_float_bundles_are_listed_and_quantized_ones_do_not_count(cli, bundle, quantized):
    for source, name in ((bundle, "a.ov"), (quantized.bundle, "a.int8.ov")):
        shutil.copytree(source.path, name)
    assert cli("inspect", "--json").json["model"] == "a.ov"
    shutil.copytree(bundle.path, "b.ov")
    assert "has several: a.ov, b.ov" in cli("quantize").err


def test_labels_stay_text_in_the_terminal(cli, model, images):
    ovdeploy.export(model, input_shape=tiny.SHAPE, labels=["[/bold]", ":smile:", "\x1b[2Jred"])
    printed = cli("predict", "model.ov", images / "red" / "002.png").out
    assert all(text in printed for text in ("[/bold]", ":smile:", r"\x1b[2Jred"))
    assert "\x1b" not in printed


def test_dependencies_write_to_the_log_and_verbose_shows_it(cli, bundle, images):
    arguments = ("quantize", bundle, "--data", images, "-o", "out.ov", "--json")
    outcome = cli(*arguments)
    assert "Statistics collection" in Path(outcome.json["log"]).read_text(encoding="utf-8")
    assert "Statistics collection" not in outcome.err
    assert "Statistics collection" in cli(*arguments, "--verbose").err


def test_help_and_version_load_no_heavy_library(cli):
    assert cli("--version").out == f"ovdeploy {ovdeploy.__version__}\n"
    program = (
        "import sys; from ovdeploy_cli.main import run; run(['quantize', '--help']);"
        "print(sorted({'torch', 'openvino', 'numpy', 'nncf'} & sys.modules.keys()))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "--drop" in printed
    assert printed.endswith("[]\n")


@pytest.mark.parametrize(("preset", "seen"), [(None, "1"), ("0", "0")])
def test_telemetry_is_off_unless_the_user_chose(monkeypatch, preset, seen):
    monkeypatch.delenv("OPENVINO_TELEMETRY_OPTOUT")
    if preset:
        monkeypatch.setenv("OPENVINO_TELEMETRY_OPTOUT", preset)
    program = "import os, sys, ovdeploy; print(os.environ['OPENVINO_TELEMETRY_OPTOUT'], 'openvino' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == [seen, "False"]


def test_a_missing_extra_is_one_line_with_the_install_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    outcome = cli("export", "timm:resnet18")
    assert outcome.status == 2
    assert outcome.err.startswith('Error: A timm model needs the timm extra: run pip install ".[timm]"')


@pytest.mark.skipif(os.name == "nt", reason="sends POSIX signals")
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)])
def test_an_interrupt_leaves_the_earlier_bundle_whole(command, bundle, images, bundle_copy, sent, status):
    arguments = [command, "quantize", bundle, "--data", images, "-o", bundle_copy]
    # A shell that starts the tests in the background makes them ignore SIGINT.
    process = subprocess.Popen(
        arguments, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    while process.poll() is None and not list(Path().glob(".copy.ov*/started")):
        time.sleep(0.01)
    process.send_signal(sent)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == status
    assert ovdeploy.inspect(bundle_copy).precision == "fp32"


@pytest.mark.parametrize("verb", ["quantize", "prune", "package"])
def test_a_kill_half_way_leaves_the_earlier_result_and_the_next_run_clears_up(
    command, cli, bundle, images, train_images, verb
):
    training = [
        "--arch",
        tiny.ARCH,
        "--train-data",
        train_images,
        "--macs",
        "0.2",
        "--epochs",
        "1",
        "--epoch-size",
        "64",
    ]
    flags = {"quantize": ["--drop", "0.9"], "prune": ["--drop", "0.9", *training], "package": ["--drop", "0.9"]}[verb]
    arguments = [verb, bundle.path, "--data", images, *flags, "-o", "out"]
    ovdeploy.package(bundle, output="out") if verb == "package" else shutil.copytree(bundle.path, "out")
    earlier = {path: path.read_bytes() for path in Path("out").iterdir()}
    with subprocess.Popen([command, *arguments], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(Path().glob(".out.ovdeploy-*/*/model.xml")):
            time.sleep(0.002)
        process.kill()
    assert process.returncode and {path: path.read_bytes() for path in Path("out").iterdir()} == earlier
    assert {path.name for path in Path().glob("[!.]*")} <= {"out", "out.training"}
    assert cli(*arguments).status == 0 and not list(Path().glob(".out.ovdeploy-*"))


def test_the_demo_runs_and_leaves_its_files(cli):
    outcome = cli("demo", "--json")
    assert outcome.status == 0
    assert "The budget is met" in Path(outcome.json["report"]).read_text(encoding="utf-8")
    result = outcome.json["quantize"]
    assert result["met"]
    assert result["achieved"] > 0.95
    assert [prediction["label"] for prediction in outcome.json["predict"]["predictions"]] == ["3", "7", "9"]
    assert {"model.pth", "model.ov", "model.int8.ov", "data"} <= {p.name for p in Path("ovdeploy-demo").iterdir()}


def test_the_demo_keeps_out_of_a_foreign_folder(cli):
    Path("mine").mkdir()
    Path("mine/model.pth").write_text("precious")
    assert cli("demo", "-o", "mine").status == 2
    assert Path("mine/model.pth").read_text() == "precious"
