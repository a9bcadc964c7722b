import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import ovdeploy
import tiny
from ovdeploy import InputError, training
from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.checkpoints.reading import read_checkpoint
from ovdeploy.checkpoints.stand_ins import stand_in_for
from ovdeploy.training.saving import clean_checkpoint

SAMPLES = torch.rand(16, *tiny.SHAPE[1:], generator=torch.Generator().manual_seed(5))


def holds_a_sample(path, samples=SAMPLES):
    content = Path(path).read_bytes()
    return any(sample.flatten()[:8].numpy().tobytes() in content for sample in samples)


def header_of(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["ovdeploy"])


def as_an_earlier_release_wrote_it(path):
    header, tensors = header_of(path), load_file(path)
    del header["inputs"]["example_is_made_up"]
    header["recipe"] = {"verb": "finetune", "teacher": "alices_teacher.pth"}
    header["arguments"] = {"text_config": {"_name_or_path": "/home/alice/bert"}}
    (name,) = (name for name in tensors if name.startswith(".ovdeploy/"))
    save_file(tensors | {name: SAMPLES}, path, {"ovdeploy": json.dumps(header)})


@pytest.fixture(scope="module")
def wrapped(model):
    return training.wrap(model, [(SAMPLES, torch.zeros(16))])


def test_neither_a_checkpoint_nor_a_pickle_of_a_wrapped_model_holds_a_sample(wrapped):
    training.save_checkpoint(wrapped, "a.safetensors")
    torch.save(wrapped, "whole.pt")
    torch.save(SAMPLES, "control.pt")
    assert [holds_a_sample(name) for name in ("a.safetensors", "whole.pt", "control.pt")] == [False, False, True]
    (stored,) = read_checkpoint(Path("a.safetensors")).own.metadata.example.args
    assert stored.shape == SAMPLES.shape and stored.min() >= 0 and stored.max() <= 1 and stored.std() > 0.2
    assert abs(torch.corrcoef(torch.stack([stored.flatten(), SAMPLES.flatten()]))[0, 1]) < 0.05


def test_an_old_checkpoint_opens_and_is_cleaned_by_saving_it_again(wrapped):
    training.save_checkpoint(wrapped, "a.safetensors", training_state={"epoch": 3})
    as_an_earlier_release_wrote_it("a.safetensors")
    shutil.copy("a.safetensors", "b.safetensors")
    assert holds_a_sample("a.safetensors")
    loaded, state = training.load_checkpoint(tiny.TinyNet(), "a.safetensors")
    training.save_checkpoint(loaded, "a.safetensors", training_state=state)
    clean_checkpoint("b.safetensors")
    for name in ("a.safetensors", "b.safetensors"):
        assert not holds_a_sample(name) and b"alice" not in Path(name).read_bytes()
        loaded, state = training.load_checkpoint(tiny.TinyNet(), name)
        assert state == {"epoch": 3} and torch.equal(loaded.eval()(SAMPLES), wrapped(SAMPLES))
    assert header_of("b.safetensors")["recipe"]["verb"] == "finetune"


def test_a_training_run_keeps_neither_its_example_nor_its_teachers_name(checkpoint, images, train_images):
    for name in ("ward7.pth", "ward8.pth"):
        shutil.copy(checkpoint, name)
    job = {"data": images, "train_data": train_images, "arch": tiny.ARCH, "teacher_arch": tiny.ARCH, "drop": 1}
    job |= {"example": SAMPLES[:2], "labels": tiny.CLASSES, "precision": "fp32", "epochs": 1, "output": "out.ov"}
    ovdeploy.finetune(checkpoint, teacher="ward7.pth", save_initial="first.safetensors", **job)
    written = list(Path().rglob("*.safetensors"))
    assert {path.stem for path in written} == {"out", "first", "last", "best"}
    assert not any(holds_a_sample(path) or b"ward7" in path.read_bytes() for path in written)
    with pytest.raises(InputError, match="--teacher differs"):
        ovdeploy.finetune(checkpoint, teacher="ward8.pth", resume=True, **job)
    assert ovdeploy.finetune(checkpoint, teacher="ward7.pth", resume=True, **job).bundle


def test_a_checkpoint_replaces_no_file_of_the_users(model):
    save_file(model.state_dict(), "model.safetensors")
    torch.save(model.state_dict(), "model.pth")
    for path in (Path("model.safetensors"), Path("model.pth")):
        before = path.read_bytes()
        with pytest.raises(InputError, match="did not write it"):
            training.save_checkpoint(model, path)
        assert path.read_bytes() == before


class Categories(nn.Module):
    def __init__(self):
        super().__init__()
        self.ward, self.town, self.head = nn.Embedding(2, 4), nn.Embedding(900, 4), nn.Linear(4, 3)

    def forward(self, ids):
        return self.head(self.ward(ids[:, 0]) + self.town(ids[:, 1]))


@pytest.mark.parametrize("rows", [1, 16])
def test_columns_that_index_tables_of_different_lengths_still_export(rows):
    module = Categories()
    ids = torch.stack([torch.arange(rows) % 2, torch.arange(rows) + 700], dim=1)
    training.save_checkpoint(module, "a.safetensors", example=ids)
    assert (read_checkpoint(Path("a.safetensors")).own.metadata.example.args[0] < 700).all()
    bundle = ovdeploy.export("a.safetensors", arch=f"{__file__}:Categories")
    torch.testing.assert_close(torch.tensor(ovdeploy.Predictor(bundle)(ids.numpy())), module(ids).detach())


@pytest.mark.parametrize("seed", range(10))
def test_a_stand_in_keeps_each_tensors_kind_and_none_of_its_content(seed):
    torch.manual_seed(seed)
    lengths = torch.cat([torch.randint(1, 20, (11,)), torch.tensor([20])])[torch.randperm(12)]
    is_padding = torch.arange(20) >= lengths[:, None]
    given = {
        "ids": torch.randint(1, 5000, (12, 20)),
        "attention_mask": (~is_padding).long(),
        "is_padding": is_padding,
        "causal": nn.Transformer.generate_square_subsequent_mask(20),
        "lengths": lengths,
        "offsets": torch.tensor([0, 3, 4, 11, 20]),
        "features": torch.randn(12, 2) * torch.tensor([0.01, 1000]) + torch.tensor([1, 50000]),
        "pixels": torch.randint(0, 256, (12, 8, 8), dtype=torch.uint8),
        "age": torch.tensor([47.3]),
    }
    made = stand_in_for(Arguments((), given | {"mode": "eval"})).kwargs
    assert made["mode"] == "eval" and torch.equal(made["causal"], given["causal"])
    for name, tensor in given.items():
        assert (made[name].shape, made[name].dtype) == (tensor.shape, tensor.dtype)
        assert name == "causal" or not torch.equal(made[name], tensor)
    assert made["ids"].min() >= 1 and made["ids"].max() < 5000 and (made["ids"] == given["ids"]).sum() < 5
    assert made["attention_mask"].sum(1).tolist() == [20] * 11 + [10]
    assert torch.equal(made["is_padding"], made["attention_mask"] == 0)
    assert made["lengths"][0] == 20 and (made["lengths"].diff() <= 0).all() and made["lengths"][-1] > 0
    assert made["offsets"].tolist() == [0, 5, 10, 15, 20]
    assert made["features"].mean(0).tolist() == pytest.approx([1, 50000], rel=0.05)


@pytest.mark.parametrize("more", [["patient_12.png"], {"name": "alice"}, "scans/12.png", Path("a")])
def test_a_call_with_texts_or_objects_is_not_stored(model, more):
    training.save_checkpoint(model, "a.safetensors", example=(SAMPLES, more))
    assert header_of("a.safetensors")["inputs"]["example"] is None
