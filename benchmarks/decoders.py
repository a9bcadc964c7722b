"""Each decoder's boxes against those of its family's own post-processing. peer_detectors.py says what to install.

python benchmarks/decoders.py DATA_FOLDER
"""

from __future__ import annotations

import argparse
import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import torch
from openvino import opset8
from PIL import Image

import ovdeploy
from cases import unpacked
from ovdeploy.bundle.encoder import Encoder
from peer_detectors import PEERS, as_rows, livened, ultralytics_checkpoint

NMS, BOXES = 0.65, 20
# A title, a bundle, and the family's rows of box, score and class for a photo and a threshold.
Case = tuple[str, ovdeploy.Bundle, Callable[[Path, float], np.ndarray]]


def tensor_of(bundle: ovdeploy.Bundle, photo: Path) -> np.ndarray:
    """Both sides get the same pixels, as libraries resample differently."""
    return next(iter(Encoder.of(bundle)(photo).inputs.values()))


def by_ultralytics(name: str, form: str, photos: Sequence[Path]) -> Iterator[Case]:
    import ultralytics

    kind = ultralytics.RTDETR if "rtdetr" in name else ultralytics.YOLO
    checkpoint = ultralytics_checkpoint(name, photos, 640)
    options = {"nms": False} if "26" in name else {}
    plain = {"simplify": False} if form == "onnx" else {}
    source = checkpoint if form == "pt" else kind(checkpoint).export(format=form, imgsz=640, **plain, **options)
    theirs, bundle = kind(checkpoint), ovdeploy.export(source, output=f"{name}-{form}.ov")
    is_stretched = not bundle.manifest.preprocessing.letterbox

    def rows(photo: Path, least: float) -> np.ndarray:
        image = Image.open(photo).convert("RGB")
        given = image.resize((640, 640), Image.Resampling.BILINEAR) if is_stretched else image
        found = theirs(given, conf=least, iou=NMS, imgsz=640, rect=False, **options)[0].boxes
        boxes = found.xyxy.numpy() * np.tile(np.divide(image.size, given.size), 2)
        return as_rows(boxes.clip(0, image.size * 2), found.conf, found.cls)

    yield f"{name}, random, from {form}", bundle, rows


def yolov5(photos: Sequence[Path], _: Path) -> Iterator[Case]:
    from yolov5.models.yolo import Model
    from yolov5.utils.general import non_max_suppression, scale_boxes

    torch.manual_seed(0)
    model = livened(Model(str(PEERS / "yolov5" / "models" / "yolov5n.yaml")), photos)
    for layer in model.model[-1].m:
        layer.weight.data = 3 * (layer.weight.data - layer.weight.data.mean(1, keepdim=True))
        layer.bias.data.view(3, -1)[:, 4:] = -2
    bundle = ovdeploy.export(model, decoder="yolov5", output="yolov5.ov")

    def rows(photo: Path, least: float) -> np.ndarray:
        with torch.no_grad():
            found = non_max_suppression(model(torch.tensor(tensor_of(bundle, photo))), least, NMS)[0]
        return as_rows(scale_boxes((640, 640), found[:, :4], Image.open(photo).size[::-1]), found[:, 4], found[:, 5])

    yield "yolov5n, random", bundle, rows


def yolox(_: Sequence[Path], data: Path) -> Iterator[Case]:
    from yolox.models.yolo_head import YoloxHead
    from yolox.utils.boxes import postprocess

    head = YoloxHead(80, width=0.25)
    head.hw = [(416 // stride,) * 2 for stride in head.strides]
    bundle = ovdeploy.export(data / "yolox_nano.onnx", decoder="yolox", output="yolox.ov")
    model = ov.compile_model(data / "yolox_nano.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def rows(photo: Path, least: float) -> np.ndarray:
        raw, size = torch.tensor(model(tensor_of(bundle, photo))[0]), Image.open(photo).size
        (found,) = postprocess(head.decode_outputs(raw, raw.dtype), 80, least, NMS)
        found = np.zeros((0, 7)) if found is None else found.numpy()
        return as_rows((found[:, :4] * max(size) / 416).clip(0, size * 2), found[:, 4] * found[:, 5], found[:, 6])

    yield "YOLOX-nano, real", bundle, rows


def by_transformers(photos: Sequence[Path], _: Path) -> Iterator[Case]:
    import transformers

    torch.manual_seed(0)
    backbone = transformers.RTDetrResNetConfig(depths=[1] * 4, out_indices=[2, 3, 4])
    config = transformers.RTDetrConfig(backbone_config=backbone, num_labels=5, decoder_layers=2, num_queries=50)
    config.freeze_backbone_batch_norms = False
    made = livened(transformers.RTDetrForObjectDetection(config), photos)
    for layer in made.class_embed if hasattr(made, "class_embed") else made.model.decoder.class_embed:
        layer.bias.data[:] = -2
    made.save_pretrained("rt-detr")
    transformers.RTDetrImageProcessor(size={"height": 320, "width": 320}).save_pretrained("rt-detr")
    for title, name in (
        ("DETR-ResNet-50, real", "facebook/detr-resnet-50"),
        ("RT-DETR of transformers, random", "rt-detr"),
    ):
        model = transformers.AutoModelForObjectDetection.from_pretrained(name).eval()
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        bundle = ovdeploy.export(f"hf:{name}", resize=(320, 320), output=f"{Path(name).name}.ov")

        def rows(
            photo: Path, least: float, model: Any = model, processor: Any = processor, bundle: Any = bundle
        ) -> np.ndarray:
            with torch.no_grad():
                outputs, size = model(torch.tensor(tensor_of(bundle, photo))), Image.open(photo).size
            (found,) = processor.post_process_object_detection(outputs, threshold=least, target_sizes=[size[::-1]])
            return as_rows(found["boxes"].numpy().clip(0, size * 2), found["scores"], found["labels"])

        yield title, bundle, rows


def ssd(_: Sequence[Path], __: Path) -> Iterator[Case]:
    from model_api.models.ssd import SingleOutputParser

    rng, image = np.random.default_rng(0), opset8.parameter([1, 3, 300, 300], np.float32, name="image")

    def head(width: int) -> ov.Node:
        weights = rng.normal(0, 0.0003, (width, 3, 30, 30)).astype("f")
        cells = opset8.convolution(image - np.full(1, 114, "f"), weights, [30, 30], [0, 0], [0, 0], [1, 1])
        return opset8.reshape(opset8.transpose(cells, [0, 2, 3, 1]), [1, 100, width], False)

    centres = (np.indices((10, 10))[::-1].reshape(2, -1).T + 0.5) / 10
    priors = np.stack([np.hstack([centres - 0.15, centres + 0.15]).ravel(), np.full(400, 0.1)])[None].astype("f")
    parts = (opset8.reshape(part, [1, -1], False) for part in (head(4), opset8.softmax(head(6), 2)))
    settings = {"keep_top_k": [200], "nms_threshold": 0.45, "normalized": True, "confidence_threshold": 0.3}
    graph = ov.Model([opset8.detection_output(*parts, opset8.constant(priors), settings)], [image])
    ov.save_model(graph, "ssd.xml", compress_to_fp16=False)
    bundle, model = ovdeploy.export("ssd.xml"), ov.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def rows(photo: Path, least: float) -> np.ndarray:
        table, size = model(tensor_of(bundle, photo))[0], Image.open(photo).size
        found = SingleOutputParser({"rows": table})({"rows": table})
        listed = (np.cumsum(table[0, 0, :, 0] < 0) == 0) & (found.scores >= least)
        boxes = (found.bboxes * (size * 2)).clip(0, size * 2)
        return as_rows(boxes[listed], found.scores[listed], found.labels[listed])

    yield "a DetectionOutput IR, random", bundle, rows


def ultralytics_cases(photos: Sequence[Path], _: Path) -> Iterator[Case]:
    forms = [("yolov8n", "pt"), ("yolov8n", "onnx"), ("yolo11n", "openvino"), ("yolov10n", "pt"), ("yolo26n", "onnx")]
    for name, form in forms:
        yield from by_ultralytics(name, form, photos)


def ultralytics_rt_detr(photos: Sequence[Path], _: Path) -> Iterator[Case]:
    yield from by_ultralytics("rtdetr-l", "pt", photos)


def main() -> None:
    makers = {
        make.__name__: make for make in (yolox, by_transformers, ssd, ultralytics_cases, ultralytics_rt_detr, yolov5)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=makers, default=makers)
    arguments = parser.parse_args()
    data, worst = arguments.data.resolve(), 1.0
    photos = sorted((unpacked(data, "coco-128") / "coco-128" / "images").iterdir())
    # These need no resampling for a letterbox of 640 pixels.
    photos = [photo for photo in photos if max(Image.open(photo).size) == 640][:6]
    print("| Decoder | Model | Their boxes | Ours | The same | Largest difference, pixels |\n|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for title, bundle, rows in (case for name in arguments.only for case in makers[name](photos, data)):
            predictor, counts, largest = ovdeploy.Predictor(bundle, cache=False), np.zeros(3, int), 0.0
            for photo in photos:
                # The scores of random models lie anywhere, so the threshold is set to leave some boxes.
                least = float(np.mean(predictor.predict(photo, threshold=0.001).scores[: BOXES + 1][-2:]))
                found, theirs = predictor.predict(photo, threshold=least), rows(photo, least)
                gaps = np.abs(as_rows(found.boxes, found.scores, found.indices)[:, None] - theirs)
                pixels = np.where((gaps[..., 4] < 0.005) & (gaps[..., 5] == 0), gaps[..., :4].max(2), np.inf)
                nearest = pixels.min(0, initial=np.inf)
                counts += len(theirs), len(gaps), np.count_nonzero(nearest < 2)
                largest = max(largest, nearest[nearest < 2].max(initial=0))
            decoder = bundle.manifest.decoder.name if bundle.manifest.decoder else "detr"
            print(f"| `{decoder}` | {title} | {' | '.join(map(str, counts))} | {largest:.2f} |", flush=True)
            worst = min(worst, counts[2] / max(*counts[:2], 1))
    raise SystemExit(worst < 0.98)


if __name__ == "__main__":
    main()
