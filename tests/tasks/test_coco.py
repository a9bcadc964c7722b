import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ovdeploy.evaluation.paired_scores import PairedScores
from ovdeploy.modalities.image import Geometry
from ovdeploy.tasks.boxes import Detections, instance_mask
from ovdeploy.tasks.coco import COCO_OVERLAPS, match, mean_average_precision, pooled_average_precision
from ovdeploy.tasks.metrics import Metric
from ovdeploy.tasks.samples import InstanceMask, Objects


def ellipse(box):
    ys, xs = np.indices((100, 100))
    centre, half = (box[:2] + box[2:]) / 2, (box[2:] - box[:2]) / 2
    return ((xs - centre[0]) / half[0]) ** 2 + ((ys - centre[1]) / half[1]) ** 2 <= 1


def row(image, box, label, **more):
    size = (box[2:] - box[:2]).tolist()
    shape = coco_mask.encode(np.asfortranarray(ellipse(box), np.uint8))
    placed = {"bbox": [*box[:2].tolist(), *size], "area": size[0] * size[1], "segmentation": shape}
    return {"image_id": image, "category_id": int(label), **placed, **more}


def indexed(rows):
    side, numbered = COCO(), [one | {"id": n + 1} for n, one in enumerate(rows)]
    side.dataset = {
        "images": [{"id": n, "height": 100, "width": 100} for n in range(20)],
        "categories": [{"id": n} for n in range(5)],
        "annotations": numbered,
    }
    side.createIndex()
    return side


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["bbox", "segm"])
@pytest.mark.parametrize("seed", range(3))
def test_map_equals_pycocotools_with_crowds_ties_empty_images_and_many_boxes(seed, kind):
    rng, records, truths, guesses = np.random.default_rng(seed), [], [], []
    for image in range(20):
        count = rng.integers(6)
        corners = rng.integers(0, 50, (count, 2))
        boxes = np.hstack([corners, corners + rng.integers(12, 45, (count, 2))]).astype(float)
        labels, crowd = rng.integers(3, size=count), rng.random(count) < 0.15
        sources = rng.integers(count + 1, size=400 if image == 0 else rng.integers(12))
        guessed = np.vstack([boxes, [5, 5, 40, 40]])[sources] + rng.integers(-3, 4, (len(sources), 4))
        named = np.where(
            rng.random(len(sources)) < 0.8, np.append(labels, 4)[sources], rng.integers(4, size=len(sources))
        )
        found = Detections(guessed, rng.random(len(sources)).round(1), named, sources)
        found = found[np.argsort(-found.scores, kind="stable")]
        masks = [
            [InstanceMask.of(ellipse(box)) for box in side] if kind == "segm" else None for side in (boxes, found.boxes)
        ]
        records.append(match(found, Objects(boxes, labels, crowd, masks[0]), COCO_OVERLAPS, masks[1]))
        truths += [row(image, *one[:2], iscrowd=int(one[2])) for one in zip(boxes, labels, crowd, strict=True)]
        guesses += [
            row(image, *one[:2], score=one[2]) for one in zip(found.boxes, found.classes, found.scores, strict=True)
        ]
    evaluation = COCOeval(indexed(truths), indexed(guesses), kind)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert 0.02 < evaluation.stats[0] == pytest.approx(mean_average_precision(records), abs=1e-9)


def test_a_difficult_object_counts_neither_way():
    truth = Objects(np.array([[0, 0, 9, 9], [20, 20, 29, 29.0]]), np.zeros(2, int), difficult=np.array([True, False]))
    for rows in (np.array([0, 1]), np.array([1])):
        found = Detections(truth.boxes[rows], 1 - rows / 2, truth.classes[rows], rows)
        assert mean_average_precision([match(found, truth, COCO_OVERLAPS)]) == 1


def test_an_instance_mask_goes_back_through_a_letterbox():
    plane = np.zeros((32, 32), "f")
    plane[12:20, 4:10] = 1
    found = instance_mask(plane, Geometry((64, 128), (16, 32), -8, 0, (32, 32))).within(0, 0, 64, 128)
    wanted = np.zeros((64, 128), bool)
    wanted[16:48, 16:40] = True
    assert not (found & ~wanted).any() and found.sum() > 0.98 * wanted.sum()
    assert not instance_mask(0 * plane, Geometry((64, 128), (16, 32), -8, 0, (32, 32))).pixels.size


def scores_of_a_noisier_detector(images, seed):
    """A few classes have most of the objects, as in COCO. The candidate's boxes are the float model's, shaken."""
    rng, before, after = np.random.default_rng(seed), [], []
    for _ in range(images):
        corners = rng.uniform(0, 500, (6, 2))
        truth = Objects(np.hstack([corners, corners + 50]), np.minimum(rng.zipf(1.5, 6), 40))
        boxes, scores = truth.boxes + rng.normal(0, 3, (6, 4)), np.sort(rng.random(6))[::-1]
        for records, own in ((before, boxes), (after, boxes + rng.normal(0, 0.8, (6, 4)))):
            records.append(match(Detections(own, scores, truth.classes, np.arange(6)), truth, COCO_OVERLAPS))
    return PairedScores(Metric("map", None, mean_average_precision, steadier=pooled_average_precision), before, after)


def test_the_estimate_of_a_drop_in_map_is_nearer_to_the_true_drop_than_the_measured_one():
    true_drop = scores_of_a_noisier_detector(800, seed=99).drop
    runs = [scores_of_a_noisier_detector(25, seed) for seed in range(12)]
    measured, estimated = (np.array([getattr(run, name) for run in runs]) - true_drop for name in ("drop", "estimate"))
    assert np.square(estimated).mean() < 0.7 * np.square(measured).mean()
    assert np.mean(np.abs(estimated) < 2 * np.array([run.error_of_estimate for run in runs])) > 0.8
