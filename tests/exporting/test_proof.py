"""Exports that would be silently wrong are caught, or handled."""

import copy
import logging
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import openvino as ov
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ovdeploy
import tiny
from ovdeploy.exporting import tracing
from ovdeploy.exporting.shapes import parse_shape

X = torch.rand(1, 4)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_a_batch_size_written_into_a_view_gives_a_fixed_batch():
    linear = nn.Linear(4, 2)
    bundle = ovdeploy.export(nn.Sequential(Function(lambda x: x.view(1, -1)), linear), X)
    assert bundle.signature.inputs[0].shape == (1, 4)
    rows = torch.rand(3, 4)
    np.testing.assert_allclose(ovdeploy.Predictor(bundle)(rows), linear(rows).detach(), atol=1e-6)


def test_a_batch_size_that_one_route_freezes_is_freed_by_the_next():
    frozen = Function(lambda x: x.view(x.shape[0] if torch.compiler.is_exporting() else len(x), -1) * 2)
    bundle = ovdeploy.export(frozen, X)
    assert (bundle.manifest.steps[0]["route"], bundle.signature.inputs[0].shape) == ("dynamo", (None, 4))


def test_a_batch_size_that_every_route_freezes_is_fixed_with_a_warning():
    bundle = ovdeploy.export(Function(lambda x: x.view(int(x.shape[0]), -1) * 2), X, route="legacy")
    assert "batch size is fixed at 1" in bundle.manifest.steps[0]["warnings"][0]
    np.testing.assert_array_equal(ovdeploy.Predictor(bundle)(np.ones((3, 4), np.float32)), np.full((3, 4), 2))


def test_a_frozen_length_on_an_axis_asked_to_be_free_is_a_mismatch():
    with pytest.raises(ovdeploy.ParityError, match=r"torch to ONNX: on an input of shape \[1, 384\]"):
        ovdeploy.export(Function(lambda x: x / int(x.shape[1])), input_shape="1,?", route="legacy")


def test_an_axis_that_the_model_cannot_vary_is_refused():
    with pytest.raises(ovdeploy.InputError, match="Axis 1 of 'input' should be free"):
        ovdeploy.export(nn.Linear(4, 2), X, input_shape="?,?")


class Branching(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x * 2
        return x - 1


def test_a_branch_on_a_value_is_kept_by_scripting():
    predictor = ovdeploy.Predictor(ovdeploy.export(nn.Sequential(Branching()), X))
    np.testing.assert_allclose(predictor(-X), -X - 1)
    np.testing.assert_allclose(predictor(X), X * 2)


def test_a_traced_in_branch_is_exit_3_and_names_the_module(cli):
    Path("net.py").write_text(
        "import torch\n"
        "class Gate(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x * 2 if x.numpy().max() > -3 else x\n"
        "def net(): return torch.nn.Sequential(torch.nn.BatchNorm1d(4), Gate())\n"
    )
    torch.save(nn.Sequential(nn.BatchNorm1d(4)).state_dict(), "net.pth")
    outcome = cli("export", "net.pth", "--arch", "net.py:net", "--input-shape", "1,4", "--json")
    assert (outcome.status, outcome.json["bundle"]) == (3, None)
    assert outcome.json["parity"]["max_abs_error"] > 1
    assert "module '1' (net.py, line 4)" in outcome.err
    assert not Path("net.ov").exists()


def test_dropout_that_ignores_eval_is_named():
    with pytest.raises(ovdeploy.OvdeployError, match="gives different outputs on each run"):
        ovdeploy.export(Function(nn.functional.dropout), torch.rand(2, 50), route="legacy")


def test_fp16_halves_the_weights_and_its_overflow_is_caught(model, bundle):
    half = ovdeploy.export(model, input_shape=tiny.SHAPE, weights_dtype="fp16")
    assert half.manifest.precision == "fp16"
    assert (half.path / "model.bin").stat().st_size < 0.55 * (bundle.path / "model.bin").stat().st_size
    huge = nn.Linear(4, 4)
    huge.weight.data[0, 0] = 1e6
    with pytest.raises(ovdeploy.ParityError, match=r"(?s)FP16 weights.*--weights-dtype fp32"):
        ovdeploy.export(huge, X, weights_dtype="fp16")


def test_a_fault_after_onnx_is_laid_at_that_stage(monkeypatch):
    def faulty(path, _):
        graph = ov.convert_model(path)
        port = graph.get_results()[0].input(0)
        port.replace_source_output(ov.opset13.negative(port.get_source_output()).output(0))
        return graph

    monkeypatch.setattr(tracing, "onnx_to_ir", faulty)
    with pytest.raises(ovdeploy.ParityError, match="legacy: ONNX to IR: on "):
        ovdeploy.export(nn.Linear(4, 2), X, route="legacy")


def test_when_all_routes_fail_stage_operator_and_module_are_named():
    module = nn.Sequential(nn.Linear(4, 4), nn.Sequential(Function(torch.special.bessel_j0)))
    before = logging.root.level, logging.root.filters[:]
    with pytest.raises(ovdeploy.ExportError) as caught:
        ovdeploy.export(module, X)
    assert (logging.root.level, logging.root.filters) == before
    assert "legacy: torch to ONNX, operator aten::special_bessel_j0 in module '1.0'" in str(caught.value)
    assert "direct: torch to IR, operator aten::special_bessel_j0 in module '1.0'" in str(caught.value)
    assert not list(Path().iterdir())


def test_compare_takes_any_two_forms(checkpoint, bundle, quantized, images):
    forms = [checkpoint, bundle.path / "model.onnx", bundle.path / "model.xml", bundle]
    for first, second in zip(forms, forms[1:] + forms[:1], strict=True):
        result = ovdeploy.compare(first, second, arch=tiny.ARCH, layers=True)
        assert (result.match, result.first_divergence) == (True, None)
        assert [layer.module for layer in result.layers if not layer.match] == []
    assert not ovdeploy.compare(bundle, quantized.bundle, data=images, tolerance=1e-4).match


def test_a_float_and_an_int8_model_are_compared_on_real_samples_or_the_difference_is_explained(
    cli, bundle, quantized, monkeypatch
):
    outcome = cli("compare", bundle, quantized.bundle, "--json")
    assert (outcome.status, outcome.json["parity"]["inputs_checked"]) == (0, 4)
    assert outcome.json["parity"]["outputs"][0]["case"].endswith("of the data")
    assert "Using the data that" in outcome.err

    # On another machine, which has no record of the data.
    monkeypatch.setenv("OVDEPLOY_CACHE_DIR", str(Path("other cache").resolve()))
    moved = shutil.copytree(quantized.bundle.path, "far/away.ov")
    outcome = cli("compare", bundle, moved, "--tolerance", "1e-6")
    assert outcome.status == 3
    told = " ".join(outcome.err.split())
    assert "These inputs are synthetic" in told and "top1 went from 100.00% to 100.00% on 180 samples" in told


@pytest.mark.parametrize("changed", ["stem", "blocks.0.conv2", "blocks.1.conv1", "head"])
@pytest.mark.parametrize("form", ["", "model.onnx"])
def test_compare_names_the_first_module_that_diverges(cli, model, bundle, changed, form):
    other = copy.deepcopy(model)
    other.get_submodule(changed).weight.data *= 1.5
    torch.save(other.state_dict(), "other.pth")
    outcome = cli("compare", "other.pth", bundle.path / form, "--arch", tiny.ARCH, "--layers")
    assert outcome.status == 3
    assert f"They first diverge in {changed}." in outcome.out


SEEDED = settings(derandomize=True, max_examples=200, database=None, deadline=None)


@SEEDED
@given(
    st.lists(st.none() | st.integers(1, 60), min_size=1, max_size=5),
    st.sampled_from([",", ", ", "x", "X", "×", " x ", " "]),
    st.sampled_from(["{}", "[{}]", "({})", " {} ", "in={}", "in=[{}]:int64"]),
    st.sampled_from(["?", "-1"]),
)
def test_a_shape_reads_the_same_however_it_is_typed(sizes, separator, form, free):
    assert parse_shape(form.format(separator.join(str(size or free) for size in sizes))).shape == tuple(sizes)


@SEEDED
@given(st.text("0123456789,x?-[]=: ²a", max_size=30))
def test_any_text_is_a_usable_shape_or_a_clear_error(text):
    try:
        shape = parse_shape(text).shape
    except ovdeploy.InputError:
        return
    assert all(size is None or size > 0 for size in shape)


def test_an_enormous_shape_is_refused_at_once():
    with pytest.raises(ovdeploy.InputError, match="more than 1,073,741,824 elements"):
        parse_shape("1,3,100000,100000")


def test_a_dependency_that_logs_to_the_root_logger_does_no_harm():
    # In a process of its own, because pytest gives the root logger handlers.
    program = (
        "import logging\nfrom ovdeploy import journal\njournal.log.setLevel(logging.DEBUG)\n"
        "with journal.quiet(): logging.warning('hello')\nprint(logging.root.handlers)"
    )
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (finished.stdout, finished.stderr) == ("[]\n", "")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layer", [nn.BatchNorm1d(4), nn.Dropout()])
def test_a_program_saved_in_training_mode_is_refused(layer):
    torch.jit.trace(layer.train(), torch.rand(2, 4)).save("traced.pt")
    torch.export.save(torch.export.export(layer, (torch.rand(2, 4),)), "program.pt2")
    torch.jit.script(layer).save("scripted.pt")
    for name in ("traced.pt", "program.pt2"):
        with pytest.raises(ovdeploy.InputError, match="saved in training mode"):
            ovdeploy.export(name, input_shape="2,4")
    assert ovdeploy.export("scripted.pt", input_shape="2,4").signature.batched


def test_a_branch_on_a_far_off_size_is_caught():
    with pytest.raises(ovdeploy.ParityError, match="384"):
        cut = Function(lambda x: (x[:, :128] if x.shape[1] > 128 else x).sum(1))
        ovdeploy.export(cut, input_shape="1,?", route="legacy")


def test_softmax_suits_the_output():
    single = nn.Linear(4, 1)
    for source in (single, ovdeploy.export(single, X, output="plain.ov")):
        answer = ovdeploy.Predictor(ovdeploy.export(source, X, softmax=True, output="out.ov"))(X)
        np.testing.assert_allclose(answer, single(X).sigmoid().detach(), atol=1e-6)
    with pytest.raises(ovdeploy.InputError, match="probabilities already"):
        ovdeploy.export(nn.Softmax(1), X, softmax=True)


def test_bundles_that_prepare_images_differently_do_not_match(model, cli):
    for name, mean in (("one.ov", 0.5), ("same.ov", (0.5, 0.5, 0.5)), ("other.ov", 0.1)):
        ovdeploy.export(model, input_shape=tiny.SHAPE, mean=mean, output=name)
    assert ovdeploy.compare("one.ov", "same.ov").match
    outcome = cli("compare", "one.ov", "other.ov")
    assert outcome.status == 3 and "mean 0.1" in outcome.out
