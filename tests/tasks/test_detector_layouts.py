"""Detectors whose shapes do not tell how to read them: the order of a list, the kind of logits, and size inputs."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import ovdeploy

RED = Image.new("RGB", (192, 128), "red")
BOX = (10.5, 12.5, 40.5, 50.5)
PLAIN = {"mean": 0, "std": 1}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def saved(function, inputs=None, outputs=None, free_batch=False):
    inputs = inputs or {"x": torch.rand(1, 3, 64, 96)}
    axes = {name: {0: "batch"} for name in inputs} if free_batch else None
    names = {"input_names": list(inputs), "output_names": outputs, "dynamic_axes": axes}
    torch.onnx.export(Function(function), tuple(inputs.values()), "m.onnx", dynamo=False, **names)
    return "m.onnx"


def listing(family, least=0.5):
    """A detector that finds an object of class 2 in each image. By default it finds one only in red images."""

    def forward(x):
        is_red = (x[:, 0] - x[:, 1]).mean((1, 2)).clamp(-0.4, 1)[:, None]
        one = torch.ones_like(is_red)
        image, box, score, label = one.cumsum(0) - 1, one * torch.tensor(BOX), 0.4 + 0.5 * is_red, 2 * one
        kept = score[:, 0] > least
        orders = {
            "yolov7": [image, box, label, score],
            "yolo-nas": [image, box, score, label],
            "paddle": [label, score, box],
            "mmdet": [box, score],
        }
        rows = torch.cat(orders[family], 1)[kept]
        return (rows, label[kept][:, 0].long()) if family == "mmdet" else rows

    return forward


def assert_finds(prediction, box=BOX):
    assert prediction.indices == (2,) and prediction.score == pytest.approx(0.9, abs=1e-3)
    assert prediction.boxes[0] == pytest.approx([2 * side for side in box], abs=0.01)


@pytest.mark.parametrize("family", ["yolov7", "yolo-nas", "paddle", "mmdet"])
def test_a_list_is_read_in_its_familys_order_and_images_do_not_share_it(family):
    bundle = ovdeploy.export(saved(listing(family), free_batch=True), decoder=family, **PLAIN)
    red, green, again = ovdeploy.Predictor(bundle).predict_many([RED, Image.new("RGB", RED.size, "lime"), RED])
    assert_finds(red)
    assert_finds(again)
    assert green.boxes == ()


@pytest.mark.parametrize(("family", "named"), [("yolov7", "yolo-nas"), ("paddle", "end-to-end")])
def test_another_order_is_refused_at_export_or_when_the_first_rows_show_it(family, named):
    with pytest.raises(ovdeploy.InputError, match=f"look like those of {family}"):
        ovdeploy.export(saved(listing(family, least=0)), decoder=named)
    with pytest.raises(ovdeploy.InputError, match=f"--decoder {family}"):
        ovdeploy.Predictor(ovdeploy.export(saved(listing(family)), decoder=named)).predict(RED)


@pytest.mark.parametrize(("family", "least"), [("mmdet", 0), ("yolov7", 0.5)], ids=["one row", "no row"])
def test_a_list_is_no_classifier_and_asks_for_the_flag(family, least):
    bundle = ovdeploy.export(saved(listing(family, least)))
    assert bundle.manifest.task == "other"
    with pytest.raises(ovdeploy.InputError, match="--decoder"):
        ovdeploy.Predictor(bundle).predict(RED)


def six_objects(x):
    """Their boxes, scores and classes, for one image."""
    scores = torch.linspace(0.9, 0.4, 6) + x.mean() / 1e4
    return torch.tensor([BOX, (50.5, 8.5, 70.5, 30.5)] * 3) + scores[:, None], scores, scores.long()


@pytest.mark.parametrize(
    "arranged",
    [
        lambda boxes, scores, classes: (scores[None], boxes[None], classes[None]),
        lambda boxes, scores, classes: (classes[None].float(), scores[None], boxes[None]),
        lambda boxes, scores, classes: (boxes, classes, scores),
    ],
    ids=["as TensorFlow", "classes first", "as torchvision"],
)
def test_a_list_in_several_outputs_is_no_classifier(arranged):
    bundle = ovdeploy.export(saved(lambda x: arranged(*six_objects(x))))
    assert bundle.manifest.task == "other"
    with pytest.raises(ovdeploy.InputError, match="--decoder"):
        ovdeploy.Predictor(bundle).predict(RED)


@pytest.mark.parametrize(("factor", "has_sizes", "told"), [(100, False, "percentages"), (1, True, "gave a size")])
def test_named_outputs_are_checked_by_their_values(factor, has_sizes, told):
    def forward(x):
        boxes, scores, classes = six_objects(x)
        return torch.cat([boxes[:, :2], boxes[:, 2:] - int(has_sizes) * boxes[:, :2]], 1), factor * scores, classes

    with pytest.raises(ovdeploy.InputError, match=told):
        ovdeploy.export(saved(forward, outputs=["boxes", "scores", "labels"]))


def test_five_class_scores_with_their_best_class_stay_a_classifier():
    def forward(x):
        scores = x.mean((2, 3)) @ torch.arange(15.0).reshape(3, 5)
        return scores, scores.argmax(1)

    assert ovdeploy.export(saved(forward)).manifest.task == "classification"


def test_a_toolbox_needs_its_preprocessing_and_named_boxes_need_four_corners():
    with pytest.raises(ovdeploy.InputError, match="Give --mean and --std"):
        ovdeploy.export(saved(listing("paddle")), decoder="paddle")
    file = saved(
        lambda x: (x[0, 0, :4, :5], x[0, 0, 0, :4], x[0, 1, 0, :4].long()), None, ["boxes", "scores", "labels"]
    )
    with pytest.raises(ovdeploy.InputError, match="not four corners"):
        ovdeploy.export(file)


def test_named_boxes_in_shares_of_the_input_are_refused():
    def forward(x):
        scores = x[0, 0, 0, :6].sigmoid()
        return torch.stack([0 * scores, 0 * scores, scores, scores], 1), scores, scores.long()

    with pytest.raises(ovdeploy.InputError, match="shares of the input"):
        ovdeploy.export(saved(forward, outputs=["boxes", "scores", "labels"]))


def queries(found, nothing):
    def forward(x):
        boxes = torch.tensor([0.5, 0.5, 0.25, 0.5]).expand(1, 4, 4)
        return torch.tensor([[found, nothing, nothing, nothing]]) + x.mean() / 1e4, boxes + x.mean() / 1e6

    return saved(forward, outputs=["logits", "pred_boxes"])


@pytest.mark.parametrize(
    ("found", "nothing", "other"),
    [([-7, -7, 2.197], [-4, -7, -7], "detr"), ([-9, -9, 2.197, 0], [-3, -2, -4, 6], "rt-detr")],
    ids=["sigmoids", "softmax"],
)
def test_the_logits_show_how_they_become_scores(found, nothing, other):
    file = queries(found, nothing)
    assert_finds(ovdeploy.Predictor(ovdeploy.export(file)).predict(RED), (36, 16, 60, 48))
    with pytest.raises(ovdeploy.InputError, match=f"are decoded as {other}"):
        ovdeploy.export(file, decoder=other, output="other.ov")


def test_logits_that_could_be_either_need_the_flag():
    with pytest.raises(ovdeploy.InputError, match=r"--decoder detr .* --decoder rt-detr"):
        ovdeploy.export(queries([-7, -7, 2.197], [-7, -7, -4.0]))


def sized(change):
    def forward(x, size):
        shares = torch.tensor([0.25, 0.25, 0.75, 0.5]) + x.mean((1, 2, 3))[:, None, None] / 1e6
        return shares[..., 0].long() + 2, shares * change(size).repeat(1, 2)[:, None], shares[..., 2] + 0.15

    inputs = {"images": torch.rand(1, 3, 64, 96), "orig_target_sizes": torch.tensor([[64, 96]])}
    return saved(forward, inputs, ["labels", "boxes", "scores"], free_batch=True)


@pytest.mark.parametrize("change", [lambda size: size, lambda size: size.flip(1)], ids=["width first", "height first"])
def test_a_size_input_is_fed_in_the_order_that_the_boxes_show(change):
    bundle = ovdeploy.export(sized(change))
    for prediction in ovdeploy.Predictor(bundle).predict_many([RED, RED]):
        assert_finds(prediction, (24, 16, 72, 32))
    assert ovdeploy.compare("m.onnx", bundle).match


def test_an_input_that_is_no_size_is_kept_and_named():
    predictor = ovdeploy.Predictor(ovdeploy.export(sized(lambda size: size + 50)))
    assert predictor(np.zeros((1, 3, 64, 96), "f"), np.array([[50, 50]]))["boxes"][0, 0].tolist() == [25, 25, 75, 50]
    with pytest.raises(ovdeploy.InputError, match="orig_target_sizes"):
        predictor.predict(RED)


def test_paddles_shape_and_scale_are_fed():
    def forward(shape, x, scale):
        box = torch.tensor([[0.25, 0.25, 0.75, 0.5]]) * (shape / scale).flip(1).repeat(1, 2) + x.mean() / 1e6
        return torch.cat([torch.tensor([[2, 0.9]]), box], 1), torch.ones_like(box[:, 0]).int()

    inputs = {"im_shape": torch.ones(1, 2), "image": torch.rand(1, 3, 64, 96), "scale_factor": torch.ones(1, 2)}
    bundle = ovdeploy.export(saved(forward, inputs), decoder="paddle", **PLAIN)
    assert_finds(ovdeploy.Predictor(bundle).predict(RED), (24, 16, 72, 32))
