"""torchvision's detectors, on a tiny backbone with random weights."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.ssdlite import SSDLiteHead
from torchvision.ops import MultiScaleRoIAlign

import ovdeploy
from ovdeploy.evaluation.parity import compare_outputs
from ovdeploy.parity import Parity

SIZE = 64


def build(kind):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Conv2d(8, 8, 2, 2))
    backbone.out_channels, anchors = 8, AnchorGenerator(((16, 32),), ((0.5, 1.0),))
    if kind == "ssdlite":
        head = SSDLiteHead([8], [4], 3, nn.BatchNorm2d)
        model = detection.ssd.SSD(
            backbone, DefaultBoxGenerator([[2]]), (SIZE, SIZE), 3, head=head, detections_per_img=6
        )
        scored = head.classification_head
    elif kind == "retinanet":
        model = detection.RetinaNet(backbone, 3, SIZE, SIZE, anchor_generator=anchors, detections_per_img=6)
        scored = model.head.classification_head
    else:
        parts = {
            "box_roi_pool": MultiScaleRoIAlign(["0"], 3, 2),
            "box_head": TwoMLPHead(72, 16),
            "box_predictor": FastRCNNPredictor(16, 3),
        }
        if kind == "MaskRCNN":
            parts["mask_roi_pool"] = MultiScaleRoIAlign(["0"], 4, 2)
            parts |= {"mask_head": MaskRCNNHeads(8, (8,), 1), "mask_predictor": MaskRCNNPredictor(8, 8, 3)}
        limits = {"min_size": SIZE, "max_size": SIZE, "rpn_post_nms_top_n_test": 20, "box_detections_per_img": 6}
        model = getattr(detection, kind)(backbone, rpn_anchor_generator=anchors, **limits, **parts)
        scored = model.roi_heads.box_predictor
    for layer in scored.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return model.eval()


def picture(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((SIZE, SIZE), Image.Resampling.BICUBIC)


def by_torch(model, image):
    with torch.no_grad():
        (found,) = model([torch.tensor(np.asarray(image)).permute(2, 0, 1) / 255])
    return {name: values.numpy() for name, values in found.items()}


@pytest.mark.parametrize("kind", ["FasterRCNN", "retinanet", "ssdlite"])
def test_a_detector_exports_and_predicts_torchs_objects(kind):
    model = build(kind)
    bundle = ovdeploy.export(model, [torch.rand(3, SIZE, SIZE)])
    wanted, found = by_torch(model, picture(1)), ovdeploy.Predictor(bundle).predict(picture(1), threshold=0)
    assert found.indices == tuple(wanted["labels"]) and len(found.indices) == 6 and found.masks is None
    np.testing.assert_allclose(found.boxes, wanted["boxes"], atol=0.01)


def test_mask_rcnn_gives_torchs_masks_and_is_scored_by_them(cli):
    model, rows = build("MaskRCNN"), []
    bundle = ovdeploy.export(model, [torch.rand(3, SIZE, SIZE)], score_threshold=0.1)
    predictor = ovdeploy.Predictor(bundle)
    for number in range(24):
        picture(number).save(f"{number}.png")
        wanted = by_torch(model, picture(number))
        masks = wanted["masks"][:, 0] > 0.5
        if number < 3:
            assert masks.any() and np.mean(predictor.predict(f"{number}.png", threshold=0).masks != masks) < 1e-3
        for box, label, mask in zip(wanted["boxes"].tolist(), wanted["labels"].tolist(), masks, strict=True):
            code = coco_mask.encode(np.asfortranarray(mask, np.uint8))
            shape = {"segmentation": code | {"counts": code["counts"].decode()}}
            shape["bbox"] = [*box[:2], box[2] - box[0], box[3] - box[1]]
            rows += [{"image_id": number, "category_id": label, **shape}] * bool(mask.any())
    images = [{"id": number, "file_name": f"{number}.png"} for number in range(24)]

    def score(rows, **options):
        Path("a.json").write_text(json.dumps({"images": images, "annotations": rows}), encoding="utf-8")
        return ovdeploy.evaluate(bundle, "a.json", **options)

    result = score(rows)
    assert result.metric == "mask-map" and result.value > 0.8
    assert ovdeploy.quantize(bundle, "a.json", drop=1, output="q.ov").metric == "mask-map"
    corners = [row | {"segmentation": [[0, 0, 9, 0, 0, 9]]} for row in rows]
    assert score(corners, metric="map").value > 0.8
    with pytest.raises(ovdeploy.InputError, match=r"scores 0\.\d% mask-map"):
        score(corners)
    assert predictor.predict(picture(0).resize((200, 100))).masks.shape[1:] == (100, 200)
    assert cli("predict", bundle, "0.png", "--draw", "drawn").status == 0


def test_rounding_may_reorder_an_end_to_end_heads_rows_but_not_change_them():
    rng = np.random.default_rng(0)
    table = np.dstack(
        [rng.uniform(0, 600, (2, 50, 4)), np.tile(np.linspace(0.9, 0.89, 50), (2, 1)), rng.integers(9, size=(2, 50))]
    )

    def passes(other):
        return Parity.of([compare_outputs({"y": table}, {"y": other}, "", 1e-3)]).passed

    assert passes(table[:, [1, 0, *range(2, 50)]])
    assert not any(passes(table + change) for change in (np.eye(6)[0] * 3, np.eye(6)[4] * 0.05, np.eye(6)[5]))
    assert not passes(table[::-1])
