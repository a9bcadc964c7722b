"""Exports and verifies a zoo of models, and times each against the bare libraries in the same run.

python benchmarks/export_zoo.py [NAME ...]
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torchvision

import ovdeploy
from ovdeploy import journal
from ovdeploy.checkpoints.loading import load_model
from ovdeploy.runtime.examples import example_inputs

TORCHVISION = (
    *("alexnet", "convnext_tiny", "densenet121", "efficientnet_b0", "efficientnet_v2_s", "googlenet", "inception_v3"),
    *("maxvit_t", "mnasnet0_5", "mobilenet_v2", "mobilenet_v3_small", "regnet_y_400mf", "resnet18", "resnext50_32x4d"),
    *("shufflenet_v2_x0_5", "squeezenet1_1", "swin_t", "swin_v2_t", "vgg11", "vit_b_32", "wide_resnet50_2"),
    *("lraspp_mobilenet_v3_large", "ssdlite320_mobilenet_v3_large"),
)
HUB = {
    "hf:microsoft/resnet-50": {},
    "hf:google/vit-base-patch16-224": {},
    "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english": {},
    "hf:facebook/detr-resnet-50": {"resize": 320},
}


class Lstm(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(1000, 64)
        self.lstm = torch.nn.LSTM(64, 128, 2, batch_first=True)
        self.head = torch.nn.Linear(128, 4)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.embedding(ids))[0][:, -1])


def lively_checkpoint(name: str, path: Path) -> None:
    """Random weights with outputs that depend on the input: as initialised, several families give zeros."""
    options: dict[str, Any] = {"weights_backbone": None} if name.startswith(("lraspp", "ssd")) else {}
    options |= {"init_weights": False, "aux_logits": False} if name in ("googlenet", "inception_v3") else {}
    model = torchvision.models.get_model(name, **options).eval()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train().momentum = 1.0
        elif isinstance(module, torch.nn.Linear) and not module.weight.any():
            module.reset_parameters()
    with torch.no_grad():
        model(torch.rand(4, 3, 224, 224) if name.startswith("ssd") else torch.randn(4, 3, 224, 224))
    torch.save(model.state_dict(), path)


def zoo(folder: Path, wanted: Callable[[str], bool]) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    for name in filter(wanted, TORCHVISION):
        lively_checkpoint(name, folder / "model.pth")
        yield name, folder / "model.pth", {"arch": f"torchvision:{name}"} if name.startswith("ssd") else {}
    if wanted("lstm"):
        yield "lstm", Lstm().eval(), {"example": torch.randint(1000, (2, 20)), "input_shape": "?,?"}
    yield from ((name, name, HUB[name]) for name in filter(wanted, HUB))


def bare_seconds(source: Any, options: dict[str, Any], bundle: ovdeploy.Bundle, folder: Path) -> float | None:
    """A default torch.onnx.export and convert_model of the loaded module: fixed shapes, no check, no saving."""
    import openvino

    module = load_model(source, options).module
    inputs = tuple(map(torch.tensor, example_inputs(bundle.signature).values()))
    started = time.perf_counter()
    try:
        with journal.quiet():
            torch.onnx.export(module, inputs, folder / "bare.onnx", verbose=False)
            openvino.convert_model(folder / "bare.onnx")
    except Exception:
        return None
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the models whose name holds one of these")
    names = parser.parse_args().names
    torch.manual_seed(0)
    print("| Model | Route | Batch | Largest error | Seconds | Bare libraries |\n|---|---|---|---|---|---|")
    pairs = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # Neither side should pay for imports.
        bare_seconds(Lstm(), {}, ovdeploy.export(Lstm(), input_shape="1,4:int64", output=folder / "out.ov"), folder)
        for name, source, options in zoo(folder, lambda name: not names or any(part in name for part in names)):
            started = time.perf_counter()
            bundle = ovdeploy.export(source, output=folder / "out.ov", **options)
            ours, step = time.perf_counter() - started, bundle.manifest.steps[0]
            bare = bare_seconds(source, options, bundle, folder)
            batch, error = bundle.signature.inputs[0].shape[0] or "free", step["parity"]["max_abs_error"]
            theirs = "fails" if bare is None else f"{bare:.1f}"
            print(f"| {name} | {step['route']} | {batch} | {error:.0e} | {ours:.1f} | {theirs} |", flush=True)
            pairs += [] if bare is None else [(ours, bare)]
    ours, bare = (statistics.median(side) for side in zip(*pairs, strict=True))
    print(
        f"\nMedian where both work: {ours:.1f} s against {bare:.1f} s, a ratio of {ours / bare:.2f} (target: at most 1)"
    )


if __name__ == "__main__":
    main()
