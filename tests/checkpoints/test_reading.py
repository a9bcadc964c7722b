import argparse
import collections
import enum
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import ovdeploy
import tiny
from ovdeploy.checkpoints.loading import load_model
from ovdeploy.checkpoints.reading import read_checkpoint

BATCH = tiny.tensors(tiny.pictures(3, seed=0)[0])


class Config(dict):
    pass


class Steps(list):
    pass


class Phase(enum.Enum):
    TRAIN = "train"


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def prefixed(weights, prefix):
    return {prefix + name: tensor for name, tensor in weights.items()}


def with_clutter(weights):
    return {
        "model": weights,
        "optimizer": torch.optim.Adam([torch.nn.Parameter(torch.ones(1))]).state_dict(),
        "args": argparse.Namespace(lr=0.1, out=Path("runs"), phase=Phase.TRAIN),
        "best": np.float64(0.9),
        "history": np.arange(4.0),
        "config": Config(depth=2),
        "steps": Steps([1, 2]),
        "counts": collections.defaultdict(list, a=[1]),
        "classes": {"a", "b"},
        "loss": torch.tensor(0.5),
        "trap": Trap(),
    }


def save_as_cuda(weights, path):
    torch.save(weights, "cpu.pth")
    with zipfile.ZipFile("cpu.pth") as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith("data.pkl"):
                assert b"X\x03\x00\x00\x00cpu" in content
                content = content.replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0")
            target.writestr(name, content)


SAVERS = {
    "bare": torch.save,
    "cuda": save_as_cuda,
    "in a tuple": lambda weights, path: torch.save((weights, 3), path),
    "beside arrays": lambda w, path: torch.save({"w": w, "log": {"loss": np.ones(3), "names": np.array(["a"])}}, path),
    "masked": lambda w, path: torch.save(
        {n.replace("head.weight", "head.weight_orig"): t for n, t in w.items()}
        | {"head.weight_mask": torch.ones(3, 16)},
        path,
    ),
    "safetensors": save_file,
    "plain pickle": lambda weights, path: Path(path).write_bytes(pickle.dumps(weights)),
    **{
        key: lambda weights, path, key=key: torch.save({key: weights, "epoch": 1}, path)
        for key in ("state_dict", "model", "model_state_dict", "net", "model_ema", "generator")
    },
    **{
        prefix: lambda weights, path, prefix=prefix: torch.save({"state_dict": prefixed(weights, prefix)}, path)
        for prefix in ("module.", "_orig_mod.", "model.", "module._orig_mod.", "model._orig_mod.module.net.")
    },
    "with a loss module": lambda w, path: torch.save(prefixed(w, "model.") | {"criterion.weight": torch.ones(3)}, path),
    **{
        f"clutter, protocol {protocol}, zip {zipped}": lambda weights, path, protocol=protocol, zipped=zipped: (
            torch.save(with_clutter(weights), path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
        )
        for protocol in (2, 4, 5)
        for zipped in (True, False)
    },
}


def answers(path, **options):
    return tiny.run_torch(load_model(path, {"arch": tiny.ARCH, **options}).module, BATCH)


@pytest.mark.parametrize("form", SAVERS)
def test_every_saved_form_gives_the_same_model_and_runs_no_code(model, form):
    SAVERS[form](dict(model.state_dict()), "model.pth.tar")
    np.testing.assert_array_equal(answers("model.pth.tar"), tiny.run_torch(model, BATCH))
    assert not Path("ran").exists()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_weights_are_widened(model, dtype):
    narrow = tiny.TinyNet().eval()
    narrow.load_state_dict(model.state_dict())
    torch.save(narrow.to(dtype).state_dict(), "half.pt")
    np.testing.assert_array_equal(answers("half.pt"), tiny.run_torch(narrow.float(), BATCH))


@pytest.mark.parametrize("zipped", [True, False])
def test_a_whole_module_gives_up_its_tensors_and_is_unpickled_only_on_trust(model, zipped):
    torch.save({"model": model, "trap": Trap()}, "whole.pt", _use_new_zipfile_serialization=zipped)
    np.testing.assert_array_equal(answers("whole.pt"), tiny.run_torch(model, BATCH))
    assert ovdeploy.inspect("whole.pt").pickled_class == "tiny.TinyNet"
    assert not Path("ran").exists()
    np.testing.assert_array_equal(answers("whole.pt", arch=None, trust_pickle=True), tiny.run_torch(model, BATCH))
    assert Path("ran").exists()


def test_a_pickle_cannot_change_torchs_own_functions():
    Path("hostile.pt").write_bytes(b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n}X\x01\x00\x00\x00xK\x01sb.")
    with pytest.raises(ovdeploy.InputError, match="no model weights"):
        ovdeploy.inspect("hostile.pt")
    assert not hasattr(torch._utils._rebuild_tensor_v2, "x")


def test_the_plain_weights_win_over_ema_and_key_chooses(model, cli):
    other = tiny.TinyNet().eval()
    torch.save({"state_dict_ema": other.state_dict(), "state_dict": model.state_dict()}, "both.pth")
    np.testing.assert_array_equal(answers("both.pth"), tiny.run_torch(model, BATCH))
    np.testing.assert_array_equal(answers("both.pth", key="state_dict_ema"), tiny.run_torch(other, BATCH))
    printed = cli("export", "both.pth", "--arch", tiny.ARCH, "--input-shape", "1x3x16x16").err
    assert "under 'state_dict' are wanted, not those under 'state_dict_ema'" in printed


def test_what_is_ambiguous_or_left_over_is_an_error(model):
    weights = model.state_dict()
    torch.save({"left": weights, "right": weights}, "two.pth")
    torch.save(prefixed(weights, "backbone.") | {"projection.weight": torch.ones(2, 3)}, "part.pth")
    torch.save(weights | {"head.bias": torch.full((3,), torch.nan)}, "nan.pth")
    Path("lfs.pth").write_text("version https://git-lfs.github.com/spec/v1\n")
    for name, message in {
        "two": "left, right.*--key",
        "part": "projection.weight would be left over.*--key backbone",
        "nan": "NaN in head.bias",
        "lfs": "LFS",
    }.items():
        with pytest.raises(ovdeploy.InputError, match=message):
            answers(f"{name}.pth")
    np.testing.assert_array_equal(answers("part.pth", key="backbone"), tiny.run_torch(model, BATCH))


def test_inspect_needs_no_architecture(model, cli):
    torch.save(with_clutter(model.state_dict()), "run.ckpt")
    shown = cli("inspect", "run.ckpt", "--json").json
    assert (shown["key"], shown["nncf_compressed"]) == ("model", False)
    assert shown["tensors"][0] == {"name": "stem.weight", "shape": [16, 3, 3, 3], "dtype": "float32"}
    assert shown["metadata"].items() >= {"args.lr": 0.1, "best": 0.9, "config.depth": 2, "loss": 0.5}.items()
    assert "stem.weight" in cli("inspect", "run.ckpt").out


def test_an_nncf_2_checkpoint_is_explained_and_gives_its_float_weights(model, cli):
    weights = prefixed(model.state_dict(), "nncf_module.") | {
        "nncf_module.stem.pre_ops.0.op.scale": torch.ones(1),
        "external_quantizers./nncf_model_input_0|OUTPUT.scale": torch.ones(1),
    }
    meta = {"nncf_enable_compression": True, "config": "import os; os.mkdir('ran')"}
    torch.save({"state_dict": weights, "meta": meta}, "old.pth")
    with pytest.raises(ovdeploy.InputError, match=r"(?s)NNCF 2.*--float-weights.*os\.mkdir"):
        answers("old.pth")
    np.testing.assert_array_equal(answers("old.pth", float_weights=True), tiny.run_torch(model, BATCH))
    assert "os.mkdir('ran')" in cli("inspect", "old.pth").out
    assert not Path("ran").exists()


def planted_expression(content):
    text = content.decode()
    assert "Symbol(" in text
    return text.replace("Symbol(", "__import__('os').mkdir('ran') or Symbol(").encode()


def planted_guard(content):
    return json.dumps(json.loads(content) | {"guards_code": ["__import__('os').mkdir('ran') or True"]}).encode()


@pytest.mark.parametrize(
    ("entry", "plant", "is_refused"),
    [
        ("sample_inputs/model.pt", lambda _: pickle.dumps(Trap(), 2), True),
        ("models/model.json", planted_expression, True),
        ("weights_config.json", lambda content: content.replace(b'"use_pickle": false', b'"use_pickle": true'), True),
        ("models/model.json", planted_guard, False),
    ],
)
def test_a_pt2_runs_no_code(model, entry, plant, is_refused):
    program = torch.export.export(model, (torch.tensor(BATCH),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.export.save(program, "clean.pt2")
    with zipfile.ZipFile("clean.pt2") as source, zipfile.ZipFile("hostile.pt2", "w") as target:
        for name in source.namelist():
            target.writestr(name, plant(source.read(name)) if name.endswith(entry) else source.read(name))
    if is_refused:
        with pytest.raises(ovdeploy.InputError, match="--trust-pickle"):
            answers("hostile.pt2")
    else:
        np.testing.assert_allclose(answers("hostile.pt2"), tiny.run_torch(model, BATCH), atol=1e-5)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("saved", "labels"),
    [
        ({"classes": ("red", "green", "blue")}, ("red", "green", "blue")),
        ({"class_to_idx": {"2": 2, "1": 0, "10": 1}}, ("1", "10", "2")),
        ({"idx_to_class": {1: "b", 0: "c", 2: "a"}}, ("c", "b", "a")),
        ({"classes": ["without", "background"]}, None),
        ({"classes": 3}, None),
        ({"classes": [0, 1, 2]}, None),
    ],
)
def test_class_names_beside_the_weights_are_taken_if_they_fit(model, saved, labels):
    torch.save({"model": model.state_dict(), **saved}, "a.pth")
    assert load_model("a.pth", {"arch": tiny.ARCH}).metadata.labels == labels


def test_weights_of_another_size_suggest_the_factorys_arguments():
    torch.save(tiny.TinyNet(classes=5, width=8).state_dict(), "a.pth")
    with pytest.raises(ovdeploy.InputError, match=r"Try --arch-arg classes=5 --arch-arg width=8\.$"):
        load_model("a.pth", {"arch": tiny.ARCH})


def test_tensors_do_not_keep_their_file_mapped():
    save_file({"weight": torch.ones(4)}, "a.safetensors")
    weights = read_checkpoint(Path("a.safetensors")).choose()[1]
    with Path("a.safetensors").open("rb+") as file:
        file.seek(-16, os.SEEK_END)
        file.write(bytes(16))
    assert weights["weight"].tolist() == [1] * 4
