"""The same files give the same model, in this process and in one with other hashes and no history."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import tiny

pytestmark = pytest.mark.usefixtures("own_default")
TRAINING = ["--arch", tiny.ARCH, "--epochs", 1, "--epoch-size", 64]
COMMANDS = {
    "layers in float": ["quantize"],
    "onnx": ["quantize", "--format", "onnx"],
    "weights only": ["quantize", "--weights-only", "--drop", 1],
    "finetune": ["finetune", *TRAINING, "--min-epochs", 1, "--drop", 1],
    "prune": ["prune", *TRAINING, "--macs", 0.3, "--step", 0.2, "--drop", 1],
    "optimize": ["optimize", "--allow-resize", "--drop", 0.05, "--max-trials", 2],
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_gives_the_same_files_again(cli, command, stubborn_bundle, images, train_images, name):
    verb, *options = COMMANDS[name]
    arguments = [verb, stubborn_bundle.path, "--data", images, *options, "--confidence", 0.5, "--no-report", "--json"]
    if verb in ("finetune", "prune"):
        arguments += ["--train-data", train_images]
    here = cli(*arguments, "-o", "here.ov")
    assert here.status == 0, here.err
    environment = {**os.environ, "PYTHONHASHSEED": "7"}
    there = subprocess.run([command, *map(str, arguments), "-o", "there.ov"], capture_output=True, env=environment)
    for key in ("met", "method", "drop", "float_layers", "trials"):
        assert json.loads(there.stdout)[key] == here.json[key]
    files = [file.name for file in Path("here.ov").glob("model.*")]
    assert files
    for file in files:
        assert Path("here.ov", file).read_bytes() == Path("there.ov", file).read_bytes(), file
