"""Run where only the slim wheel is installed: it brought no more than it should, and it predicts.

python -I slim/check.py tests/fixtures/bundle-v1.ov
"""

import os
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from PIL import Image

import ovdeploy

# OpenVINO itself requires its telemetry package, and a new environment comes with pip.
ALLOWED = {"ovdeploy-runtime", "openvino", "numpy", "pillow", "openvino-telemetry", "pip", "setuptools"}

installed = {package.name.lower().replace("_", "-") for package in metadata.distributions()}
if installed - ALLOWED or "ovdeploy-runtime" not in installed:
    sys.exit(f"Wanted ovdeploy-runtime and its three dependencies; found {', '.join(sorted(installed))}.")

with tempfile.TemporaryDirectory() as cache:
    os.environ["OVDEPLOY_CACHE_DIR"] = cache
    label = ovdeploy.Predictor(sys.argv[1]).predict(Image.new("RGB", (30, 20), "red")).label
if label != "red":
    sys.exit(f"A red image was labelled {label}.")

command = subprocess.run([Path(sys.executable).with_name("ovdeploy"), "serve", "--help"], capture_output=True)
if command.returncode != 2 or b"./slim[serve]" not in command.stderr:
    sys.exit(f"Without its extra, the command should name it; it printed {command.stderr!r}.")
