"""From each family's head to boxes in the photo's own pixels."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import openvino as ov
import pytest
import torch
from openvino import opset8
from PIL import Image
from torch import nn
from torchvision.ops import batched_nms

import ovdeploy
import tiny_heads
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.manifest import Manifest
from ovdeploy.modalities.image import Geometry
from ovdeploy.signature import Signature, TensorSpec
from ovdeploy.tasks.base import Task
from ovdeploy.tasks.boxes import MAX_OBJECTS, Detections, suppress
from ovdeploy.tasks.decoders import Decoder
from ovdeploy.tasks.samples import Sample
from tiny_heads import FAMILIES, LABELS, Head, photo

OBJECTS = [(0, (16, 32, 96, 160)), (1, (112, 96, 176, 240))]
SHAPE = (1, 3, *tiny_heads.SIZE)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("heads"), {}

    def get(family):
        if family not in made:
            options = {"input_shape": SHAPE, "labels": LABELS, "output": folder / f"{family}.ov"}
            made[family] = ovdeploy.export(Head(family), decoder=family, fixed_batch=family == "ssd", **options)
        return made[family]

    return get


def assert_finds(prediction, objects=OBJECTS):
    found = sorted(zip(prediction.labels, prediction.boxes, strict=True), reverse=True)
    assert [label for label, _ in found] == [LABELS[colour] for colour, _ in objects]
    np.testing.assert_allclose([box for _, box in found], [box for _, box in objects], atol=4.1)
    assert prediction.scores == pytest.approx([0.9] * len(objects), abs=0.01)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_decoder_brings_its_preprocessing_and_gives_the_photos_pixels(exported, family):
    predictor = ovdeploy.Predictor(exported(family))
    for size in [(256, 192), (250, 380)]:
        assert_finds(predictor.predict(photo(OBJECTS, size)))
    exif = Image.Exif()
    exif[0x112] = 6
    photo(OBJECTS).transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    assert_finds(predictor.predict("turned.png"))
    assert predictor.predict(photo([])).boxes == ()
    assert json.loads((exported(family).path / "manifest.json").read_text())["format_version"] == 2


@pytest.mark.parametrize("family", ["yolov5", "yolov8", "yolox", "end-to-end", "ssd"])
def test_the_family_is_told_from_the_outputs_and_said(exported, family):
    source = exported(family).path / "model.onnx"
    Path("plain.onnx").write_bytes(source.read_bytes())
    bundle = ovdeploy.export("plain.onnx", labels=LABELS)
    assert f"of the {family} family" in bundle.manifest.steps[0]["assumptions"][0]
    assert_finds(ovdeploy.Predictor(bundle).predict(photo(OBJECTS)))


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.levels = nn.ModuleList(nn.Conv2d(3, 24, stride, stride) for stride in (8, 16, 32))

    def forward(self, x):
        return tuple(level(x) for level in self.levels)


class Logits(Pyramid):
    def forward(self, x):
        return torch.cat([level.flatten(2) for level in super().forward(x)], 2)


@pytest.mark.parametrize("model", [Pyramid(), Logits(), Head("rt-detr")], ids=["maps", "logits", "queries"])
def test_an_unknown_head_names_the_flag_and_is_no_classifier_or_segmenter(model):
    bundle = ovdeploy.export(model, input_shape=SHAPE)
    assert bundle.manifest.task == "other" and "--decoder" in " ".join(bundle.manifest.steps[0]["assumptions"])
    with pytest.raises(ovdeploy.InputError, match="--decoder"):
        ovdeploy.Predictor(bundle).predict(photo([]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decoder": "yolov8"}, "do not fit that.*look like those of yolox"),
        ({"decoder": "yolov5"}, "do not fit that"),
        ({"decoder": "yolo"}, "yolov5"),
        ({"decoder": "yolox", "task": "segmentation"}, "Leave one of them out"),
        ({"decoder": "yolox", "nms_threshold": 45}, "from 0 to 1"),
        ({"decoder": "yolox", "labels": ["a", "b"]}, "2 labels, and the model has 3"),
        ({"decoder": lambda head: head}, r"must return boxes .* it returned \[1, 126, 8\]"),
        ({"decoder": lambda head: (head[..., :4], head[..., 5:] - 9)}, "must be from 0 to 1"),
        ({"decoder": lambda boxes, scores: None}, "failed with TypeError"),
    ],
)
def test_what_does_not_fit_is_refused_and_nothing_is_written(exported, options, message):
    Path("plain.onnx").write_bytes((exported("yolox").path / "model.onnx").read_bytes())
    with pytest.raises(ovdeploy.InputError, match=message):
        ovdeploy.export("plain.onnx", **options)
    assert [path.name for path in Path().iterdir()] == ["plain.onnx"]


@pytest.mark.parametrize("source", ["torch", "onnx"])
def test_an_own_decoder_goes_into_the_graph_after_the_models_outputs(cli, exported, source):
    Path("plain.onnx").write_bytes((exported("yolox").path / "model.onnx").read_bytes())
    bundle = ovdeploy.export(
        Head("yolox") if source == "torch" else "plain.onnx",
        input_shape=SHAPE,
        decoder=f"{tiny_heads.__file__}:decode_yolox",
        letterbox=True,
        channel_order="BGR",
        std=1 / 255,
        labels=LABELS,
    )
    assert [spec.name for spec in bundle.signature.outputs] == ["output", "decoded_boxes", "decoded_scores"]
    own, named = ovdeploy.Predictor(bundle), ovdeploy.Predictor(exported("yolox"))
    np.testing.assert_allclose(own.predict(photo(OBJECTS)).boxes, named.predict(photo(OBJECTS)).boxes, atol=1e-3)
    batch = np.random.default_rng(0).uniform(0, 255, (2, *SHAPE[1:])).astype("f")
    np.testing.assert_allclose(own(batch)["output"], named(batch), atol=1e-5)
    assert ovdeploy.compare("plain.onnx", bundle, decoder=tiny_heads.decode_yolox).match
    with pytest.raises(ovdeploy.InputError, match="in its graph already"):
        ovdeploy.export(bundle, decoder=tiny_heads.decode_yolox, output="again.ov")


class Changed(Head):
    def __init__(self, family, change):
        super().__init__(family)
        self.change = change

    def forward(self, x):
        return self.change(super().forward(x))


@pytest.mark.parametrize(
    "change",
    [lambda pair: pair[::-1], lambda pair: {"class_logits": pair[0], "pred_boxes": pair[1]}],
    ids=["boxes first", "other names"],
)
def test_four_logits_are_told_from_the_boxes(change):
    bundle = ovdeploy.export(Changed("detr", change), input_shape=SHAPE, decoder="detr", labels=LABELS)
    assert_finds(ovdeploy.Predictor(bundle).predict(photo(OBJECTS)))


@pytest.mark.parametrize(
    ("model", "decoder", "message"),
    [
        (Head("yolov8"), "yolov5", "look like those of yolov8"),
        (Head("yolov5"), "yolov8", "look like those of yolov5"),
        (Changed("yolov5", lambda head: head / 96), "yolov5", "shares of the input"),
        (Changed("yolov8", lambda head: head.mT[:, :100]), "rt-detr", "far outside"),
        (Head("yolov5"), lambda head: (head[..., :4] * torch.tensor([1, 1, 0.1, 0.1]), head[..., 5:]), "a centre"),
    ],
)
def test_a_decoder_that_fits_only_the_shapes_is_refused(model, decoder, message):
    with pytest.raises(ovdeploy.InputError, match=f"{message}.*Name another --decoder"):
        ovdeploy.export(model, input_shape=SHAPE, decoder=decoder)


def test_seven_columns_are_not_enough_for_ssd():
    with pytest.raises(ovdeploy.InputError, match="do not fit that"):
        ovdeploy.export(Changed("yolov5", lambda head: head[..., :7] + 0.5), input_shape=SHAPE, decoder="ssd")


def test_thresholds_are_set_at_export_and_at_each_call(cli):
    options = {"input_shape": SHAPE, "decoder": "yolov8", "score_threshold": 0.8, "nms_threshold": 0.99}
    bundle = ovdeploy.export(Head("yolov8"), **options)
    photo(OBJECTS).save("a.png")
    predictor = ovdeploy.Predictor(bundle)
    calls = [{}, {"threshold": 0.5}, {"threshold": 0.5, "nms_threshold": 0.5}, {"threshold": 0.95}]
    assert [len(predictor.predict("a.png", **call).boxes) for call in calls] == [2, 4, 2, 0]
    assert len(next(predictor.predict_many(["a.png"], threshold=0.5, nms_threshold=0.5)).boxes) == 2
    flags = [(), ("--threshold", "0.5"), ("--threshold", "0.5", "--nms-threshold", "0.5")]
    assert [len(cli("predict", bundle, "a.png", "--json", *f).json["predictions"][0]["boxes"]) for f in flags] == [
        2,
        4,
        2,
    ]


def test_flags_win_over_the_familys_preprocessing():
    steps = ovdeploy.export(Head("yolox"), input_shape=SHAPE, decoder="yolox", letterbox=False, channel_order="RGB")
    steps = steps.manifest.preprocessing
    assert (steps.letterbox, steps.color, steps.size, steps.std) == (None, "RGB", tiny_heads.SIZE, (1 / 255,))


def test_any_model_takes_a_letterbox():
    bundle = ovdeploy.export(nn.AvgPool2d(1), input_shape="1,3,?,?", letterbox=True, resize=8, task="other")
    (tensor,) = Encoder.of(bundle)(Image.new("RGB", (32, 16), "white")).inputs.values()
    np.testing.assert_allclose(tensor[0, :, :, 0], [[1] * 4 + [114 / 255] * 4] * 3, atol=1e-6)


def test_an_irs_detection_output_is_no_segmenter():
    image = opset8.parameter([1, 3, 32, 32], np.float32, name="image")
    level = opset8.reshape(opset8.reduce_mean(image, [1, 2, 3]), [1, 1], False) / np.array([255], "f")
    priors = np.array([[[0.1, 0.2, 0.5, 0.6, 0.5, 0.5, 0.9, 0.9], [0.1] * 8]], "f")
    attributes = {"keep_top_k": [10], "nms_threshold": 0.45, "normalized": True, "confidence_threshold": 0.1}
    scores = level * np.array([[0, 0, 0.9, 0, 0.3, 0]], "f")
    head = opset8.detection_output(level * np.zeros((1, 8), "f"), scores, opset8.constant(priors), attributes)
    ov.save_model(ov.Model([head], [image]), "ssd.xml", compress_to_fp16=False)
    assert ovdeploy.Bundle("ssd.xml").manifest.task == "detection"
    prediction = ovdeploy.Predictor(ovdeploy.export("ssd.xml")).predict(Image.new("RGB", (200, 100), "white"))
    assert prediction.indices == (2,) and prediction.boxes[0] == pytest.approx((20, 20, 100, 60), abs=1e-3)


@pytest.mark.parametrize("count", [0, 1, 40, 900])
def test_nms_equals_torchvisions(count):
    rng = np.random.default_rng(count)
    corners, sizes = rng.uniform(0, 60, (count, 2)), rng.uniform(20, 60, (count, 2))
    found = Detections(
        np.hstack([corners, corners + sizes]), rng.random(count), rng.integers(3, size=count), np.arange(count)
    )
    for threshold in (0.3, 0.8):
        wanted = batched_nms(*map(torch.tensor, (found.boxes, found.scores, found.classes)), threshold)
        best_first = found[np.argsort(-found.scores, kind="stable")]
        assert suppress(best_first, threshold).rows.tolist() == wanted.tolist()[:MAX_OBJECTS]


def test_the_distance_is_between_detections():
    signature = Signature((TensorSpec("x", (1, 3, 64, 64), "float32", 0),), (TensorSpec("y", (1, 5, 3), "float32", 0),))
    task = Task.of(Manifest(signature, "detection", decoder=Decoder("yolov8", 1, transposed=True)))
    head = np.array([[30, 30, 20, 20, 0.8], [31, 30, 20, 20, 0.79], [500, 500, 90, 90, 0]], "f")

    def distance(row, column, value):
        other = head.copy()
        other[row, column] = value
        return task.distance([{"y": head.T[None]}], [{"y": other.T[None]}])

    # The box of an anchor without an object counts for nothing, and it hardly matters which of two like boxes wins.
    assert distance(2, 0, 100) == pytest.approx(0, abs=1e-9) and distance(1, 4, 0.81) < 0.001
    assert distance(2, 4, 0.8) > 0.3
    assert 0 < distance(slice(2), 1, 31) < distance(slice(2), 1, 33) < distance(slice(2), 4, 0) == pytest.approx(1)


def test_a_detector_is_quantized_and_judged_with_and_without_labels(exported):
    scenes = [objects for objects in tiny_heads.scenes(80) if objects]
    labelled = [
        (photo(o), {"boxes": np.array([b for _, b in o]), "labels": np.array([c for c, _ in o])}) for o in scenes
    ]
    result = ovdeploy.quantize(exported("yolox"), labelled, confidence=0.5, output="q.ov")
    assert (result.metric, result.met, result.baseline) == ("map", True, 1)
    assert_finds(ovdeploy.Predictor(result.bundle).predict(photo(OBJECTS)))
    quantizers = [op for op in result.bundle.read_model().get_ops() if op.get_type_name() == "FakeQuantize"]
    assert len(quantizers) == 1
    assert ovdeploy.quantize(exported("yolox"), [image for image, _ in labelled], output="q.ov").achieved == 1
    rng = np.random.default_rng(0)
    with pytest.raises(ovdeploy.InputError, match="finds no object with a score of"):
        ovdeploy.quantize(exported("yolox"), rng.integers(0, 50, (40, 64, 96, 3), "u1"), output="q.ov")


class Distributions(nn.Module):
    """A YOLOv8 head: each edge is the mean of a distribution, which a fixed convolution takes."""

    def __init__(self):
        super().__init__()
        self.head, self.mean = nn.Conv2d(3, 4 * 8 + 2, 8, 8), nn.Conv2d(8, 1, 1, bias=False)
        self.mean.weight.data = torch.arange(8.0).reshape(1, 8, 1, 1)

    def forward(self, x):
        bins, scores = self.head(x).flatten(2).split([32, 2], 1)
        edges = self.mean(bins.unflatten(1, (4, 8)).transpose(1, 2).softmax(1))[:, 0]
        return torch.cat([8 * edges + 4, scores.sigmoid()], 1)


def test_the_box_arithmetic_stays_in_float():
    torch.manual_seed(0)
    bundle = ovdeploy.export(Distributions(), input_shape="1,3,32,32", decoder="yolov8")
    result = ovdeploy.quantize(bundle, np.random.default_rng(0).integers(0, 255, (24, 32, 32, 3), "u1"), drop=1)
    assert [layer.precision for layer in result.layers] == ["int8", "fp32"]


def test_a_dense_head_agrees_with_itself():
    rng, outputs = np.random.default_rng(0), (TensorSpec("y", (1, 5, 900), "float32", 0),)
    task = Task.of(Manifest(Signature((), outputs), "detection", decoder=Decoder("yolov8", 1, transposed=True)))
    metric, records, sample = (
        task.agreement_metric(),
        [],
        Sample({}, context=Geometry((50, 200), (100, 400), -150, 0, (400, 400))),
    )
    for _ in range(4):
        head = {"y": rng.uniform([0, 100, 5, 5, 0.3], [400, 300, 9, 9, 1], (1, 900, 5)).transpose(0, 2, 1)}
        records.append(metric.record(head, dataclasses.replace(sample, target=metric.imitate(head, sample))))
    assert metric.value(records) == 1


def test_a_misspelt_task_is_not_taken_for_detection():
    with pytest.raises(ovdeploy.InputError, match="Did you mean 'segmentation'"):
        ovdeploy.export(Head("yolov8"), input_shape=SHAPE, task="segmentaton")
    assert ovdeploy.export(Head("yolov8"), input_shape=SHAPE, task="Other").manifest.task == "other"
