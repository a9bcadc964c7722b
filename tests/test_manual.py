"""The manual's commands and the samples, run as a reader would."""

import dataclasses
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import openvino as ov
import pytest
import torch
import torchvision
import transformers
from openvino import opset13 as ops
from PIL import Image

import line_readers
import tiny
import tiny_text
from graphs import FIXTURES
from ovdeploy.bundle.describing import describe_graph
from ovdeploy.bundle.publishing import save_ir, write_manifest
from ovdeploy.modalities.image import ImagePreprocessing

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def commands(page):
    return [shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines()]


# Each of these runs in one of the tests below.
INSTALL, DEMO, EXPORT, QUANTIZE, INSTALL_SLIM = commands("README.md")


def printed_fields(text):
    return re.findall(r"(?m)^  ([a-z-]+)  ", text)


def run_sample(name, *arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "samples" / name), run_name="__main__")


@pytest.mark.parametrize(("command", "has_verbs"), [(INSTALL, True), (INSTALL_SLIM, False)], ids=["full", "slim"])
def test_the_readme_installs(command, has_verbs):
    clone, target = Path("clone"), Path("installed").resolve()
    for name in ("ovdeploy", "cli", "slim"):
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__", "build", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    # This environment has the dependencies already, and tests use no network.
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", target]
    subprocess.run([sys.executable, "-m", *command, *offline], cwd=clone, check=True)
    assert list(target.glob("*/ovdeploy*")) and (target / "ovdeploy/runtime/predictor.py").exists()
    assert (target / "ovdeploy/demo/digits.py").exists() == has_verbs


def test_the_demo_of_the_readme_and_getting_started(cli, monkeypatch):
    steps = commands("docs/getting-started.md")
    assert len(steps) > 6 and steps[0] == DEMO
    printed = []
    for program, *arguments in steps:
        if program == "cd":
            monkeypatch.chdir(*arguments)
        else:
            outcome = cli(*arguments)
            assert outcome.status == 0, outcome.err
            printed.append(outcome.out)
    assert Path("model.int8.html").exists()
    shown = blocks("README.md", "text")[0]
    assert shown.splitlines()[0] in printed[0]
    assert set() < set(printed_fields(shown)) <= set(printed_fields(printed[0]))


def test_the_main_job_of_the_readme(cli, capfd):
    pixels, labels = tiny.pictures(48, seed=0)
    tiny.write_folder(Path("data"), pixels, labels)
    model = torchvision.models.squeezenet1_0(num_classes=3).eval()
    # Enough of a classifier to be judged: each class's filter follows its images' features.
    preprocess = torchvision.models.SqueezeNet1_0_Weights.DEFAULT.transforms()
    with torch.no_grad():
        features = model.features(torch.stack([preprocess(Image.fromarray(p)) for p in pixels[:9]])).mean((2, 3))
        centres = features.reshape(3, 3, -1).mean(0)
        model.classifier[1].weight.copy_((centres - centres.mean(0))[:, :, None, None])
        model.classifier[1].bias.copy_(((centres - centres.mean(0)) * (centres + centres.mean(0))).sum(1) / -2)
        model.classifier[1].bias += features.square().sum(1).mean()
    torch.save(model.state_dict(), "model.pth")
    # So few images cannot confirm the budget.
    assert [cli(*arguments).status for _, *arguments in (EXPORT, QUANTIZE)] == [0, 4]
    Image.fromarray(pixels[2]).save("cat.jpg", quality=100, subsampling=0)
    exec(blocks("README.md", "python")[0], {})
    assert capfd.readouterr().out.strip() == "red"


def test_the_image_sample(capsys, monkeypatch):
    run_sample("from_python.py", monkeypatch=monkeypatch)
    assert re.search(r"top1 9\d\.\d+% to 9\d\.\d+%\ndigit 7", capsys.readouterr().out)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["own_loop.py", "with_lightning.py"])
def test_the_training_samples(name, capsys, monkeypatch):
    run_sample(name, monkeypatch=monkeypatch)
    assert "int8, top1 9" in capsys.readouterr().out


def test_the_text_sample(text_bundle, capsys, monkeypatch):
    rows = (f'"{text}";{label}' for text, label in zip(tiny_text.TEXTS, tiny_text.LABELS, strict=True))
    Path("reviews.csv").write_text("\r\n".join(["text;label", *rows]), encoding="utf-8-sig")
    run_sample("text.py", text_bundle, "reviews.csv", "a great film", "the plot was dull", monkeypatch=monkeypatch)
    assert re.search("a great film: positive.*\nthe plot was dull: negative", capsys.readouterr().out)


def test_the_detector_training_sample_resumes(capsys, monkeypatch):
    Path("images").mkdir()
    boxes = [(4 * n, 2 * n, 4 * n + 40, 2 * n + 24) for n in range(8)]
    for number, box in enumerate(boxes):
        Image.fromarray(tiny.patches(box, number % 2)).save(f"images/{number}.png")
    rows = [{"image_id": n, "category_id": n % 2, "bbox": [4 * n, 2 * n, 40, 24], "area": 960} for n in range(8)]
    images = [{"id": n, "file_name": f"{n}.png"} for n in range(8)]
    Path("a.json").write_text(json.dumps({"images": images, "annotations": rows}))
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    sizes = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "encoder_layers": 1, "decoder_layers": 1}
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=4, num_labels=2, **sizes)
    transformers.DetrForObjectDetection(config).save_pretrained("detr")
    transformers.DetrImageProcessor().save_pretrained("detr")
    for epochs in (1, 3):
        run_sample(
            "detector_training.py",
            "a.json",
            "a.json",
            "--model=detr",
            "--size=32",
            f"--epochs={epochs}",
            monkeypatch=monkeypatch,
        )
    printed = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"epoch \d: loss (.*)", printed)]
    assert len(losses) == 3 and losses[2] < losses[0] and printed.count("trained: int8, mAP") == 2


def test_the_page_sample(capsys, monkeypatch):
    # The detector marks what is red, which is the middle of each word.
    x = ops.parameter([1, 3, -1, -1], np.float32, name="x")
    model = ov.Model([ops.subtract(ops.gather(x, [0], 1), np.float32(0.5))], [x])
    Path("det.ov").mkdir()
    save_ir(model, Path("det.ov"))
    described = dataclasses.replace(describe_graph(model), task="segmentation", preprocessing=ImagePreprocessing())
    write_manifest(Path("det.ov"), described)
    page = np.zeros((70, 90, 3), np.uint8)
    for word, left, top in (("77", 50, 3), ("aB", 5, 6), ("-中", 20, 40)):
        page[top : top + 16, left : left + 24, 2] = np.asarray(line_readers.line(word))[..., 2]
        page[top + 4 : top + 12, left + 4 : left + 20, 0] = 255
    Image.fromarray(page).save("page.png")
    run_sample("read_page.py", "det.ov", FIXTURES / "bundle-v2-lines.ov", "page.png", monkeypatch=monkeypatch)
    assert capsys.readouterr().out == "aB 77\n-中\n"


def test_the_detection_sample(detector, capsys, monkeypatch):
    boxes = [(4 * n, 2 * n, 4 * n + 40, 2 * n + 24) for n in range(12)]
    for number, box in enumerate(boxes):
        Image.fromarray(tiny.patches(box, number % 2)).save(f"{number}.png")
    stored = {
        "images": [{"id": n, "file_name": f"{n}.png"} for n in range(12)],
        "categories": [{"id": 1, "name": "red"}, {"id": 2, "name": "green"}],
        "annotations": [{"image_id": n, "category_id": 1 + n % 2, "bbox": [4 * n, 2 * n, 40, 24]} for n in range(12)],
    }
    Path("instances.json").write_text(json.dumps(stored))
    run_sample("detection.py", detector, "instances.json", shutil.copy("3.png", "street.png"), monkeypatch=monkeypatch)
    assert "green (80%) at [12, 6, 52, 30]" in capsys.readouterr().out
