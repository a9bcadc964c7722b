"""Packages, run by plain OpenVINO and read by the servers' parsers."""

import dataclasses
import json
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import openvino as ov
import pytest
import tritonclient
from google.protobuf import text_format
from openvino import opset13 as ops
from openvino.utils import get_cmake_path
from PIL import Image
from tokenizers import Tokenizer

import ovdeploy
import tiny
import tiny_heads
from ovdeploy.bundle.describing import describe_graph
from ovdeploy.bundle.encoder import Encoder
from ovdeploy.bundle.publishing import save_ir, write_manifest
from ovdeploy.modalities.image import ImagePreprocessing
from ovdeploy.modalities.text import TOKEN_FIELDS
from ovdeploy.packaging import describing
from ovdeploy.packaging.graphs import save_graph
from ovdeploy.runtime.devices import core
from ovdeploy.tasks import graph_boxes, graph_decoding
from ovdeploy.tasks.base import TASKS
from ovdeploy.tasks.decoders import FAMILIES, TRACED_OUTPUTS, Decoder
from ovdeploy.tasks.early_exits import Exit

PHOTO = tiny.photos(1, (47, 71))[0]
CROPPED = ImagePreprocessing(20, crop=(16, 16))
PADDED = ImagePreprocessing((64, 96), letterbox="centre")


def run(folder, *inputs, precision="f32"):
    properties = {"INFERENCE_PRECISION_HINT": precision} if precision else {}
    outputs = core().compile_model(Path(folder) / "model.xml", "CPU", properties)(list(map(np.asarray, inputs)))
    return {port.any_name: array for port, array in outputs.items()}


def bundle_of(outputs, shape=(-1, 3, 16, 16), dtype=np.float32, **fields):
    """A bundle of a graph that `outputs` builds on its input, which is quicker than an export."""
    x = ops.parameter(shape, dtype, name="x")
    named = outputs(x)
    model = ov.Model(list(named.values()), [x])
    for port, name in zip(model.outputs, named, strict=True):
        port.set_names({name})
    Path("made.ov").mkdir()
    save_ir(model, Path("made.ov"))
    return write_manifest(Path("made.ov"), dataclasses.replace(describe_graph(model), **fields))


def packaged(bundle, is_checked):
    """The package's own check takes two thirds of the time, so one case of each kind has it."""
    if is_checked:
        return ovdeploy.package(bundle).path
    return save_graph(bundle, Path(), standalone=True).path.parent


def means(x):
    return ops.reduce_mean(x, [2, 3])


@pytest.fixture(scope="module")
def classifier(quantized, images, store):
    return ovdeploy.package(quantized.bundle, output=store / "classifier", data=images, samples=40)


@pytest.fixture(scope="module")
def packaged_detector(detector, store):
    return ovdeploy.package(detector, output=store / "packaged-detector")


def test_a_classifier_takes_pixels_and_is_scored_beside_its_bundle(classifier, quantized, images):
    wanted, got = ovdeploy.Predictor(quantized.bundle).predict(PHOTO), run(classifier.path, PHOTO[None])
    assert got["labels"].tolist() == [list(wanted.indices)]
    assert got["scores"][0] == pytest.approx(wanted.scores, abs=0.01)
    assert (classifier.path / "labels.txt").read_text().splitlines() == list(tiny.CLASSES)
    accuracy = classifier.accuracy
    assert accuracy.bundle == ovdeploy.evaluate(quantized.bundle, images, samples=40).value
    assert (accuracy.metric, accuracy.samples, accuracy.drop) == ("top1", 40, 0) and classifier.pixel_error < 0.05
    assert json.loads((classifier.path / "ovdeploy-package.json").read_text())["accuracy"]["package"] > 0.9


@pytest.mark.parametrize(
    ("outputs", "fields"),
    [
        (lambda x: {"y": ops.squeeze(ops.reduce_mean(x, [1, 2, 3]), [0])}, {"shape": (1, 3, 16, 16)}),
        (lambda x: {"y": means(x), "scores": ops.relu(x)}, {"shape": (4, 3, 16, 16)}),
        (
            lambda x: {"early": means(x), "late": ops.negative(means(x))},
            {"exits": (Exit("early", 0.9, False), Exit("late", None, False))},
        ),
        (lambda x: {"y": ops.subtract(means(x), np.float32([0, 9, -1]))}, {"task": "multi-label"}),
        (lambda x: {"y": means(x)}, {"task": "regression"}),
    ],
    ids=["one squeezed score", "a fixed batch", "exits", "multi-label", "regression"],
)
def test_scores_and_values_are_those_of_predict(outputs, fields):
    bundle = bundle_of(outputs, **{"task": "classification", "preprocessing": CROPPED, **fields})
    folder = packaged(bundle, "exits" not in fields)
    wanted, got = ovdeploy.Predictor(bundle).predict(PHOTO), run(folder, PHOTO[None])
    count = got["count"][0] if "count" in got else None
    assert got.get("values", got.get("scores"))[0, :count] == pytest.approx(wanted.scores, abs=1e-3)
    assert "values" in got or got["labels"][0, :count].tolist() == list(wanted.indices)
    assert ("model_scores" in got) == (bundle.signature.fixed_batch == 4)


@pytest.mark.parametrize("spec", [CROPPED, PADDED, ImagePreprocessing((16, 16), interpolation="nearest")], ids=str)
def test_a_mask_is_in_the_images_own_pixels(spec):
    halved = lambda x: {"y": ops.avg_pool(x, [2, 2], [0, 0], [0, 0], [2, 2], True)}  # noqa: E731
    bundle = bundle_of(halved, (-1, 3, *spec.size), task="segmentation", preprocessing=spec)
    wanted, got = ovdeploy.Predictor(bundle).predict(PHOTO).mask, run(packaged(bundle, spec is CROPPED), PHOTO[None])
    # With "nearest", the middle row and column lie exactly between two of the model's.
    assert np.mean(got["mask"][0] == wanted) > (0.98 if spec.interpolation == "nearest" else 0.999) and (
        -1 in wanted
    ) == (spec is CROPPED)


def test_an_output_image_is_8_bit_rgb(enlarger):
    got = run(ovdeploy.package(enlarger, output="out").path, PHOTO[None])["values"]
    np.testing.assert_array_equal(got[0], PHOTO.repeat(2, 0).repeat(2, 1))


def test_depths_come_from_12_bit_pixels():
    spec = ImagePreprocessing((16, 24), color="L", pixel_range=(0, 4095))
    fields = {"task": "image-to-image", "output_range": "depth", "preprocessing": spec}
    bundle, pixels = bundle_of(lambda x: {"y": ops.exp(x)}, (1, 1, 16, 24), **fields), PHOTO[..., :1] * np.uint16(16)
    got = run(ovdeploy.package(bundle).path, pixels[None].astype(np.float32))["values"]
    np.testing.assert_allclose(got[0], ovdeploy.Predictor(bundle).predict(pixels).values, atol=1e-4)


def _head(family):
    """Random outputs in a family's form, with boxes that overlap and that reach into the padding."""
    rng = np.random.default_rng(1)
    count = len(tiny_heads.GRID)
    centred = np.hstack([rng.uniform(0, 1, (count, 2)), rng.uniform(0.2, 0.6, (count, 2))])
    shares = np.hstack([centred[:, :2] - centred[:, 2:] / 2, centred[:, :2] + centred[:, 2:] / 2])
    pixels, scores, classes = (96, 64) * 2, rng.uniform(0, 1, (count, 4)), rng.integers(0, 3, (count, 1))
    images = np.where(np.arange(count) == 100, -1, 0)[:, None]
    heads = {
        "yolov5": {"y": np.hstack([centred * pixels, scores])},
        "yolov8": {"y": np.hstack([centred * pixels, scores[:, :3]]).T},
        "yolox": {"y": np.hstack([centred * 2, scores])},
        "end-to-end": {"y": np.hstack([shares * pixels, scores[:, :1] * (scores[:, 1:2] > 0.3), classes])},
        "yolov7": {"y": np.hstack([0 * classes, shares * pixels, classes, scores[:, :1]])},
        "yolo-nas": {"y": np.hstack([0 * classes, shares * pixels, scores[:, :1], classes])},
        "paddle": {"y": np.hstack([classes + images * (classes + 1), scores[:, :1], shares * pixels])},
        "mmdet": {"dets": np.hstack([shares * pixels, scores[:, :1]]), "classes": classes[:, 0]},
        "ssd": {"y": np.hstack([images, classes, scores[:, :1], shares])[None]},
        "detr": {"first": centred, "second": 9 * scores},
        "rt-detr": {"logits": 9 * scores[:, :3] - 7, "pred_boxes": centred},
        "traced": dict(zip(TRACED_OUTPUTS, (shares * pixels, scores[:, :3]), strict=True)),
        "decoded": {"boxes": shares[:5] * pixels, "scores": scores[:5, 0], "labels": classes[:5, 0]},
    }
    heads["decoded"]["masks"] = tiny.photos(5, (64, 96))[..., 0] / 255
    return {name: array[None].astype(np.float32) for name, array in heads[family].items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_detectors_objects_are_those_of_predict(family):
    def outputs(x):
        one = ops.sign(ops.reduce_max(x, [0, 1, 2, 3]))
        return {name: ops.multiply(one, array) for name, array in _head(family).items()}

    strides = tiny_heads.STRIDES * (family == "yolox")
    decoder = Decoder(family, 3, strides, family == "yolov8", 0.4, 0.3)
    bundle = bundle_of(outputs, (1, 3, 64, 96), task="detection", preprocessing=PADDED, decoder=decoder)
    photo = tiny.photos(1, (200, 130))[0]
    got, predictor = run(packaged(bundle, family == "decoded"), photo[None]), ovdeploy.Predictor(bundle)
    wanted = predictor.predict(photo, threshold=0.001)
    assert got["labels"].tolist() == list(wanted.indices) and 0 < got["count"][0] < len(wanted.scores)
    np.testing.assert_allclose(got["boxes"], wanted.boxes, atol=0.01)
    assert got["scores"][: got["count"][0]] == pytest.approx(predictor.predict(photo).scores, abs=1e-5)
    assert wanted.masks is None or np.mean(got["masks"] == wanted.masks) > 0.999


@pytest.mark.parametrize("family", ["yolov8", "decoded"])
def test_an_image_with_no_object_gives_empty_outputs(family):
    def outputs(x):
        brightness = ops.reduce_max(x, [0, 1, 2, 3])
        return {name: ops.multiply(brightness, array) for name, array in _head(family).items()}

    decoder, spec = Decoder(family, 3, transposed=True), ImagePreprocessing((64, 96))
    bundle = bundle_of(outputs, (1, 3, 64, 96), task="detection", preprocessing=spec, decoder=decoder)
    got = run(packaged(bundle, False), 0 * PHOTO[None])
    assert (got["boxes"].shape, got["count"].tolist(), len(got.get("masks", ()))) == ((0, 4), [0], 0)


def test_boxes_keep_their_precision_whatever_the_device_would_choose(packaged_detector):
    pixels = tiny.patches((250, 125, 1001, 751), 0, (1001, 2003))[None]
    free, pinned = (run(packaged_detector.path, pixels, precision=name)["boxes"] for name in (None, "f32"))
    np.testing.assert_allclose(free, pinned, atol=0.01)
    assert (packaged_detector.path / "model.xml").read_text().count("DisablePrecisionConversion") > 50


@pytest.mark.parametrize("stage", ["pixels", "decoded"])
def test_a_package_that_differs_is_not_written(cli, detector, monkeypatch, stage):
    if stage == "pixels":
        monkeypatch.setattr("ovdeploy.modalities.image_graph.arange", lambda count: graph_decoding.arange(count) + 1)
    else:
        own = graph_boxes.to_original_pixels
        monkeypatch.setattr(graph_boxes, "to_original_pixels", lambda *a, **k: own(*a, **k) + 1)
    outcome = cli("package", detector.path, "-o", "out")
    assert outcome.status == 3 and f"output '{stage}" in outcome.err and not list(Path().iterdir())


def test_an_error_in_one_channel_is_found(monkeypatch):
    def with_another_mean(bundle, *arguments, **named):
        wrong = bundle.with_preprocessing(dataclasses.replace(CROPPED, mean=(0.2, 0.0, 0.0)))
        return save_graph(wrong, *arguments, **named)

    monkeypatch.setattr("ovdeploy.api.package.save_graph", with_another_mean)
    with pytest.raises(ovdeploy.ParityError, match="pixels"):
        ovdeploy.package(bundle_of(lambda x: {"y": means(x)}, preprocessing=CROPPED))


def test_a_speech_model_is_checked_on_a_clip():
    bundle = Path(__file__).parents[1] / "fixtures" / "bundle-v2-speech.ov"
    assert ovdeploy.package(bundle, output="out").parity.outputs[0].case == "a made-up clip"


def test_a_packaged_tokenizer_cuts_the_bundles_side_and_its_prompt_is_named(text_bundle):
    changes = {"cut_side": "left", "prompts": {"query": "film "}, "default_prompt": "query"}
    bundle = text_bundle.with_preprocessing(dataclasses.replace(text_bundle.manifest.preprocessing, **changes))
    describing.write_side_files(Path(), bundle)
    text = "dull " * 999 + "a great film"
    assert (
        Tokenizer.from_file("tokenizer.json").encode(text).ids
        == Encoder.of(bundle)(text).inputs["input_ids"][0].tolist()
    )
    assert "'film '" in " ".join(describing.left_to_the_caller(bundle, save_graph(bundle, Path(), standalone=True)))


def test_a_tokenizer_goes_alongside(cli, text_bundle):
    outcome = cli("package", text_bundle.path, "--for", "standalone", "-o", "out", "--json")
    assert "cannot go into a graph" in outcome.json["notes"][0] and "tokenizer.json" in outcome.json["notes"][0]
    texts = ["a great film", "dull " * 999]
    tokens = Tokenizer.from_file("out/tokenizer.json").encode_batch(texts)
    got = run("out", *([getattr(row, TOKEN_FIELDS[s.name]) for row in tokens] for s in text_bundle.signature.inputs))
    wanted = [prediction.scores for prediction in ovdeploy.Predictor(text_bundle).predict_many(texts)]
    np.testing.assert_allclose(got["scores"], wanted, atol=1e-4)


@pytest.mark.parametrize("task", sorted(TASKS.keys() - {"other", "detection", "image-to-image", "transcription"}))
def test_every_task_decodes_in_the_graph_or_says_how(task):
    def outputs(x):
        by_token = {"y": ops.unsqueeze(x, 1)}
        forms = {"segmentation": {"y": ops.unsqueeze(x, [2, 3])}, "question-answering": {"y": x, "z": ops.abs(x)}}
        forms["embedding"] = {"states": ops.unsqueeze(x, 1), "embedding": ops.abs(x)}
        return {"speech": by_token, "text-recognition": by_token, "token-classification": by_token, **forms}.get(
            task, {"y": ops.abs(x)}
        )

    result = ovdeploy.package(bundle_of(outputs, (-1, 2), task=task))
    if meaning := getattr(TASKS[task], "output_meaning", ""):
        assert meaning in (result.path / "README.txt").read_text(encoding="utf-8")
    else:
        assert any(output.name.startswith("decoded") for output in result.parity.outputs) and not result.notes


def test_whisper_is_refused_with_what_takes_it():
    with pytest.raises(ovdeploy.InputError, match=r"needs a model of one graph.*serve"):
        ovdeploy.package(Path(__file__).parents[1] / "fixtures/bundle-v3-whisper.ov", output="out")
    assert not Path("out").exists()


def test_model_server_gets_the_bundles_graph_and_precision(cli, bundle):
    outcome = cli("package", bundle.path, "--for", "ovms", "-o", "my models")
    config = shlex.split(outcome.out.splitlines()[-1])[2]
    assert Path(config) == Path("my models/config.json").resolve()
    [entry] = json.loads(Path(config).read_text())["model_config_list"]
    model, x = entry["config"], np.random.default_rng(0).random((2, *tiny.SHAPE[1:]), np.float32)
    # Its schema allows no other keys.
    assert model.keys() <= {"name", "base_path", "target_device", "plugin_config"} and model["name"] == "tiny"
    graph = Path(config).parent / model["base_path"] / "1" / "model.xml"
    compiled = core().compile_model(graph, model["target_device"], model["plugin_config"])
    assert model["plugin_config"]["INFERENCE_PRECISION_HINT"] == "f32"
    np.testing.assert_allclose(compiled(x)[0], ovdeploy.Predictor(bundle)(x), atol=1e-5)


@pytest.mark.parametrize("standalone_graph", [False, True])
def test_tritons_parser_reads_the_config_and_finds_the_graphs_tensors(standalone_graph):
    fields = {"task": "classification", "preprocessing": CROPPED, "inference_precision": "bf16"}
    made = bundle_of(lambda x: {'a "größe"': means(x)}, **fields).path.rename("a b.int8.ov")
    result = ovdeploy.package(made, "triton", standalone_graph=standalone_graph)
    folder = Path("a b.int8.triton/a_b.int8")
    # Triton's own schema, read without the package around it, which would need gRPC.
    schema = runpy.run_path(str(Path(tritonclient.__file__).parent / "grpc" / "model_config_pb2.py"))
    config = text_format.Parse((folder / "config.pbtxt").read_text(), schema["ModelConfig"]())
    assert (config.name, config.backend, config.max_batch_size) == (folder.name, "openvino", 0)
    parameters = {key: value.string_value for key, value in config.parameters.items()}
    assert parameters == {"PERFORMANCE_HINT": "LATENCY", "HINT_BF16": "YES"}
    model = core().read_model(folder / "1" / "model.xml")
    for tensor, port in zip([*config.input, *config.output], [*model.inputs, *model.outputs], strict=True):
        assert {tensor.name} == port.names and ov.PartialShape(list(tensor.dims)) == port.partial_shape
    assert config.input[0].data_type == schema["TYPE_UINT8" if standalone_graph else "TYPE_FP32"]
    assert f"--model-repository={folder.parent.resolve()}" in shlex.split(result.command)


def test_triton_gets_no_axis_with_an_upper_bound_and_no_key_for_f32():
    def positives(x):
        rows = ops.gather(ops.non_zero(ops.relu(ops.reduce_max(x, [1]))), 0, 0)
        head = ops.slice(x, [0], [2], [1], [0])
        return {"kept": ops.gather(x, rows, 0), "head": head}

    bundle = bundle_of(positives, ov.PartialShape([(1, 4), 3]))
    assert [str(port.partial_shape) for port in bundle.read_model().outputs] == ["[..4,3]", "[1..2,3]"]
    folder = ovdeploy.package(bundle, "triton").path / "made"
    config = (folder / "config.pbtxt").read_text()
    assert config.count("dims: [-1, 3]") == 3 and config.count("parameters") == 1
    model = core().read_model(folder / "1" / "model.xml")
    assert [port.partial_shape[0].max_length for port in (*model.inputs, *model.outputs)] == [-1] * 3
    x = np.array([[-1, -2, -3], [4, 5, 6], [np.inf, 8, 9]], np.float32)
    assert {name: rows.tolist() for name, rows in run(folder / "1", x).items()} == {
        "kept": x[1:].tolist(),
        "head": x[:2].tolist(),
    }
    assert run(folder / "1", x[:1])["kept"].shape == (0, 3)
    with pytest.raises(RuntimeError, match="axis 0 of 'x' must be from 1 to 4 long"):
        run(folder / "1", np.ones((5, 3), np.float32))


def test_triton_takes_no_scalar():
    bundle = bundle_of(lambda x: {"y": ops.relu(x)}, ())
    with pytest.raises(ovdeploy.InputError, match="without an axis"):
        ovdeploy.package(bundle, "triton")


def test_integer_convolution_weights_are_safe_with_several_streams():
    rng = np.random.default_rng(0)

    def convolved(x):
        integers = ops.convert(ops.constant(rng.integers(-99, 99, (64, 64, 1, 1), np.int8)), np.float32)
        weights = ops.multiply(integers, rng.random((64, 1, 1, 1), np.float32))
        return {"y": ops.convolution(x, weights, [1, 1], [0, 0], [0, 0], [1, 1])}

    bundle, x = bundle_of(convolved, (1, 64, 4, 4), task="other"), rng.random((1, 64, 4, 4), np.float32)
    result, wanted = ovdeploy.package(bundle, "ovms"), ovdeploy.Predictor(bundle)(x)
    graph = result.path / "made" / "1" / "model.xml"
    assert 'element_type="i8"' in graph.read_text() and not result.warnings
    for _ in range(5):
        compiled = core().compile_model(graph, "CPU", {"NUM_STREAMS": "2", "INFERENCE_PRECISION_HINT": "f32"})
        np.testing.assert_allclose(compiled(x)[0], wanted, atol=0.01)


def test_a_version_1_package_runs_and_is_known_as_ours():
    fixtures = Path(__file__).parents[1] / "fixtures"
    shutil.copytree(fixtures / "package-v1", "out")
    wanted = ovdeploy.Predictor(fixtures / "bundle-v1.ov").predict(PHOTO)
    np.testing.assert_allclose(run("out", np.asarray(PHOTO)[None])["scores"][0], wanted.scores, atol=1e-3)
    assert ovdeploy.package(fixtures / "bundle-v1.ov", "ovms", output="out").command


def test_only_an_unchanged_package_is_replaced():
    bundle = bundle_of(lambda x: {"y": means(x)})
    ovdeploy.package(bundle, "triton", output="out")
    result = ovdeploy.package(bundle, "ovms", output="out")
    assert {path.as_posix() for path in Path("out").rglob("*.*")} == {f"out/{name}" for name in result.files}
    with pytest.raises(ovdeploy.InputError, match="holds the model 'made'"):
        ovdeploy.package(shutil.copytree(bundle.path, "other.ov"), "ovms", output="out")
    for name in ("made/1/notes.txt", "config.json"):
        Path("out", name).write_text("mine")
        with pytest.raises(ovdeploy.InputError, match=name):
            ovdeploy.package(bundle, output="out")
        assert Path("out", name).read_text() == "mine"
    for output in (bundle.path, bundle.path / "inside"):
        with pytest.raises(ovdeploy.InputError, match="its own folder"):
            ovdeploy.package(bundle, output=output)


@pytest.mark.skipif(not (shutil.which("cmake") and shutil.which("c++")), reason="needs CMake and a C++ compiler")
def test_the_cpp_sample_gives_the_predictors_answers(classifier, quantized, packaged_detector, detector):
    source = Path(__file__).parents[2] / "samples" / "cpp"
    subprocess.run(["cmake", "-S", source, "-B", "build", f"-DOpenVINO_DIR={get_cmake_path()}"], check=True)
    subprocess.run(["cmake", "--build", "build"], check=True)
    cases = (classifier, quantized.bundle, PHOTO), (packaged_detector, detector, tiny.patches((8, 4, 72, 40), 1))
    for result, bundle, pixels in cases:
        Image.fromarray(pixels).save("image.ppm")
        printed = subprocess.check_output(["build/run_package", result.path, "image.ppm"], text=True)
        rows, wanted = [line.split("\t") for line in printed.splitlines()], ovdeploy.Predictor(bundle).predict(pixels)
        assert rows and tuple(row[-1] for row in rows) == wanted.labels
        assert [float(row[0]) for row in rows] == pytest.approx(wanted.scores, abs=0.01)
    assert [float(edge) for edge in rows[0][1].split()] == pytest.approx(wanted.boxes[0])
    assert subprocess.run(["build/run_package", classifier.path, source / "CMakeLists.txt"]).returncode == 2
