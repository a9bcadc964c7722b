"""The same samples in every form that data comes in."""

import contextlib
import dataclasses
import json
import threading
import tracemalloc
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import ovdeploy
import tiny
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.data.sources import open_data

PIXELS, LABELS = tiny.pictures(11, seed=7)
TENSORS = tiny.tensors(PIXELS)
PAIRS = TensorDataset(torch.tensor(TENSORS), torch.tensor(LABELS))


def read(source, bundle, *, labelled=True, **options):
    return list(open_data(source, Encoder.of(bundle), options, labelled=labelled))


def assert_is_the_data(samples, rows=range(11)):
    got = sorted((int(sample.target), sample.inputs["x"].tobytes()) for sample in samples)
    assert got == sorted((LABELS[row], TENSORS[row].tobytes()) for row in rows)


@dataclasses.dataclass
class Item:
    image: torch.Tensor
    label: torch.Tensor


class Named(NamedTuple):
    index: int
    label: torch.Tensor
    pixels: torch.Tensor


def reusing_a_buffer():
    buffer = np.empty_like(TENSORS[:1])
    for row, label in zip(TENSORS, LABELS, strict=True):
        buffer[0] = row
        yield buffer, np.array([label])


LOADERS = {
    "dataset": lambda: PAIRS,
    "short last batch": lambda: DataLoader(PAIRS, batch_size=4),
    "batches of one": lambda: DataLoader(PAIRS, batch_size=1),
    "dicts": lambda: DataLoader([{"pixel_values": x, "labels": y, "id": "a"} for x, y in PAIRS], batch_size=3),
    "dataclasses": lambda: [Item(x, y) for x, y in DataLoader(PAIRS, batch_size=5)],
    "named tuples": lambda: DataLoader([Named(0, y, x) for x, y in PAIRS], batch_size=4),
    "one dataclass": lambda: Item(*PAIRS.tensors),
    "one named tuple": lambda: Named(None, LABELS, PIXELS),
    "a list of labels": lambda: (PIXELS, LABELS.tolist()),
    "generator": reusing_a_buffer,
    "pillow and names": lambda: [(Image.fromarray(p), tiny.CLASSES[n]) for p, n in zip(PIXELS, LABELS, strict=True)],
    "arrays": lambda: (PIXELS, LABELS),
    "inputs by name": lambda: [({"x": x}, y) for x, y in PAIRS],
}


@pytest.mark.parametrize("form", LOADERS)
def test_python_objects(bundle, form):
    assert_is_the_data(read(LOADERS[form](), bundle))


def test_a_factory_in_a_file_is_called_and_never_recorded(bundle, model):
    Path("feed.py").write_text("import tiny\ndef make(): return tiny.pictures(11, seed=7)")
    assert_is_the_data(read("feed.py:make", bundle))
    assert ovdeploy.export(model, input_shape=tiny.SHAPE, data="feed.py:make").manifest.data is None


def test_a_one_shot_generator_is_enough_to_quantize_and_a_spent_one_is_named(bundle):
    generator = reusing_a_buffer()
    assert ovdeploy.quantize(bundle, generator, output="out.ov").achieved == 1
    with pytest.raises(ovdeploy.InputError, match="read only once"):
        ovdeploy.evaluate(bundle, generator)


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": TENSORS, "y": LABELS},
        {"images": PIXELS, "labels": np.array(tiny.CLASSES)[LABELS]},
        {"arr_0": TENSORS.astype(np.float64), "arr_1": LABELS.astype(np.float32)},
        {"X": np.asfortranarray(TENSORS), "Y": LABELS},
        {"x_train": PIXELS[:2], "y_train": LABELS[:2], "x_test": PIXELS.transpose(0, 3, 1, 2), "y_test": LABELS},
    ],
    ids=lambda arrays: "-".join(arrays),
)
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(bundle, arrays, save):
    Path("data").mkdir()
    save("data/all.npz", **arrays)
    assert_is_the_data(read("data", bundle))


def test_npy_has_no_labels_and_pickled_arrays_are_refused(bundle):
    np.save("x.npy", PIXELS)
    assert [sample.target for sample in read("x.npy", bundle)] == [None] * 11
    np.savez("objects.npz", x=np.array([{}, {}]))
    np.savez("uneven.npz", x=PIXELS, y=LABELS[:5])
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:999])
    for name, message in {"objects.npz": "pickled", "uneven.npz": r"\[11, 5\] rows", "cut.npy": "shorter"}.items():
        with pytest.raises(ovdeploy.InputError, match=message):
            read(name, bundle)


def test_one_hot_labels_score_and_an_unknown_class_is_an_error(bundle):
    assert ovdeploy.evaluate(bundle, {"x": TENSORS, "y": np.eye(3)[LABELS]}).value == 1
    with pytest.raises(ovdeploy.InputError, match="is 3; the model's classes are 0 to 2"):
        ovdeploy.evaluate(bundle, (TENSORS, LABELS + 1))


def test_a_messy_folder_gives_the_clean_result(bundle):
    folder = tiny.write_folder(Path("mes données/set 1"), PIXELS, LABELS, ("Blue", "GREEN", "red"))
    (folder / "red/002.png").rename(folder / "red/é 2.PNG")
    for litter in (".DS_Store", "red/._002.png", "red/Thumbs.db", "__MACOSX/red/a.png", ".ipynb_checkpoints/a.png"):
        (folder / litter).parent.mkdir(parents=True, exist_ok=True)
        (folder / litter).write_text("litter")
    assert_is_the_data(read("mes données", bundle))


def test_splits_serve_their_purpose(bundle):
    tiny.write_folder(Path("data/val"), PIXELS, LABELS)
    tiny.write_folder(Path("data/train"), PIXELS[:3], LABELS[:3])
    assert_is_the_data(read("data", bundle))
    assert len(read("data", bundle, labelled=False)) == 3


def test_some_of_the_classes_are_matched_by_name_index_or_not_at_all(bundle, model):
    rows = np.flatnonzero(LABELS > 0)
    unnamed = ovdeploy.export(model, input_shape=tiny.SHAPE)
    assert_is_the_data(read(tiny.write_folder(Path("a"), PIXELS[rows], LABELS[rows]), bundle), rows)
    assert_is_the_data(read(tiny.write_folder(Path("b"), PIXELS[rows], LABELS[rows], "012"), unnamed), rows)
    with pytest.raises(ovdeploy.InputError, match=r"has 2 classes and the model has 3.*--labels"):
        read("a", unnamed)
    # Sorted, these would put green at an index that its name contradicts.
    with pytest.raises(ovdeploy.InputError, match="navy match no single label"):
        read(tiny.write_folder(Path("c"), PIXELS, LABELS, ("navy", "green", "red")), bundle)


def test_imagenet_classes_are_matched_by_wordnet_id_or_name():
    from ovdeploy.bundle.manifest import Manifest
    from ovdeploy.checkpoints.metadata import imagenet_classes
    from ovdeploy.data.labels import match_classes

    labels, ids = imagenet_classes()
    manifest = Manifest(None, labels=labels, label_ids=ids)
    found = match_classes(["n01440764", "n03888257", "English_springer"], manifest, "data").indices
    assert found == {"n01440764": 0, "n03888257": 701, "English_springer": 217}


def test_an_unreadable_image_stops_the_run_unless_skipped(bundle):
    tiny.write_folder(Path("data"), PIXELS, LABELS)
    Path("data/red/broken.jpg").write_text("no")
    with pytest.raises(ovdeploy.InputError, match=r"broken\.jpg.*--skip-bad"):
        ovdeploy.evaluate(bundle, "data")
    result = ovdeploy.evaluate(bundle, "data", skip_bad=True)
    assert (result.samples, result.warnings) == (11, ("Skipped 1 unreadable image(s): red/broken.jpg.",))


def test_evaluation_does_not_hold_the_data(bundle):
    peaks = []
    for count in (400, 4000):
        np.savez("many.npz", x=np.resize(TENSORS, (count, *TENSORS.shape[1:])), y=np.resize(LABELS, count))
        tracemalloc.start()
        assert ovdeploy.evaluate(bundle, "many.npz").samples == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 0.15 * 3600 * TENSORS[0].nbytes


BOXES = [((8, 4, 40, 32), 0), ((64, 16, 120, 60), 1)]


def write_detection_images(folder):
    folder.mkdir(parents=True)
    for number, (box, colour) in enumerate(BOXES):
        Image.fromarray(tiny.patches(box, colour)).save(folder / f"{number}.png")


def assert_are_the_boxes(samples):
    assert [(tuple(s.target.boxes[0]), s.target.classes.tolist()) for s in samples] == [(b, [c + 1]) for b, c in BOXES]


def test_coco_categories_are_matched_by_name(detector):
    write_detection_images(Path("coco/val2017"))
    Path("coco/annotations").mkdir()
    stored = {
        "images": [{"id": 7 + n, "file_name": f"{n}.png"} for n in range(2)],
        "categories": [{"id": 40, "name": "Red"}, {"id": 5, "name": "green"}],
        "annotations": [
            {"image_id": 7 + n, "category_id": (40, 5)[colour], "bbox": [x, y, right - x, bottom - y]}
            for n, ((x, y, right, bottom), colour) in enumerate(BOXES)
        ],
    }
    Path("coco/annotations/instances_val2017.json").write_text(json.dumps(stored), encoding="utf-8-sig")
    assert_are_the_boxes(read("coco", detector))
    Path("other.json").write_text('{"images": []}')
    with pytest.raises(ovdeploy.InputError, match=r"not COCO annotations.*lacks 'annotations'"):
        read("other.json", detector)


def test_yolo_folders(detector):
    write_detection_images(Path("yolo/images/val"))
    Path("yolo/labels/val").mkdir(parents=True)
    Path("yolo/data.yaml").write_text("names: [red, green]")
    for number, ((x, y, right, bottom), colour) in enumerate(BOXES):
        line = f"{colour} {(x + right) / 256} {(y + bottom) / 128} {(right - x) / 128} {(bottom - y) / 64}\r\n\r\n"
        Path(f"yolo/labels/val/{number}.txt").write_text(line)
    for named in ("yolo", "yolo/images/val"):
        assert_are_the_boxes(read(named, detector))
    Path("yolo/labels/val/1.txt").write_text("1 64 16 120 60")
    with pytest.raises(ovdeploy.InputError, match=r"Line 1 of .*1\.txt"):
        read("yolo", detector)


def test_an_image_folder_object_with_some_of_the_classes_is_matched_by_name(bundle):
    rows = np.flatnonzero(LABELS != 1)
    folder = ImageFolder(tiny.write_folder(Path("data"), PIXELS[rows], LABELS[rows]), ToTensor())
    assert_is_the_data(read(DataLoader(folder, batch_size=3), bundle), rows)


def test_splits_under_other_names_and_beside_a_stray_image_are_not_classes(bundle):
    for split, count in (("seg_train", 3), ("seg_test", 11), ("seg_pred", 2)):
        tiny.write_folder(Path("data", split), PIXELS[:count], LABELS[:count])
    Image.fromarray(PIXELS[0]).save("data/preview.png")
    assert_is_the_data(read("data", bundle))


def test_a_list_of_paths_and_classes_with_spaces_between(bundle):
    tiny.write_folder(Path("my data"), PIXELS, LABELS)
    Path("val.txt").write_text("".join(f"my data/{tiny.CLASSES[c]}/{n:03}.png {c}\n" for n, c in enumerate(LABELS)))
    assert_is_the_data(read("val.txt", bundle))


def test_photos_are_decoded_on_threads_once_and_in_order(bundle, monkeypatch):
    monkeypatch.setattr("ovdeploy.runtime.devices.usable_cpus", lambda: 4)
    Path("photos").mkdir()
    files = [Path("photos", f"{n:02}.png") for n in range(20)]
    for n, file in enumerate(files):
        Image.fromarray(np.random.default_rng(n).integers(0, 256, (80, 80, 3), np.uint8)).save(file)
    encoder, threads = Encoder.of(bundle), []

    def noting_its_thread(sample):
        threads.append(threading.current_thread())
        return sample

    with contextlib.ExitStack() as scope:
        stored = open_data("photos", encoder, {}).mapped(noting_its_thread).stored(scope)
        for _ in range(2):
            assert [s.inputs["x"].tobytes() for s in stored] == [encoder(file).inputs["x"].tobytes() for file in files]
    assert len(threads) == 20 and threading.current_thread() not in threads
    for file in files[7:9]:
        file.write_bytes(b"")
    with pytest.raises(ovdeploy.InputError, match=r"07\.png"):
        read("photos", bundle)
    assert [Path(sample.name) for sample in read("photos", bundle, skip_bad=True)] == files[:7] + files[9:]


@pytest.mark.parametrize(
    "names", [("bullet_train", "cat", "test_tube"), ("blood test", "train", "zebra"), ("a_train", "b_test", "c_val")]
)
def test_classes_may_have_a_splits_word_in_their_names(bundle, names):
    unnamed = Encoder(dataclasses.replace(bundle.manifest, labels=None))
    tiny.write_folder(Path("data"), PIXELS, LABELS, names)
    for split, count in (("train_augmented", 3), ("test_clean", 11)):
        tiny.write_folder(Path("split", split), PIXELS[:count], LABELS[:count], names)
    for folder in ("data", "split"):
        assert_is_the_data(open_data(folder, unnamed, {}))
    assert len(open_data("data", unnamed, {}, labelled=False)) == 11


def test_an_image_folder_object_whose_known_names_are_in_another_order_is_refused(bundle):
    folder = ImageFolder(tiny.write_folder(Path("data"), PIXELS, LABELS, ("green", "red", "teal")), ToTensor())
    with pytest.raises(ovdeploy.InputError, match="teal match no single label"):
        read(folder, bundle)
