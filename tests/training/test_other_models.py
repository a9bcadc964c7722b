"""Models and data that are not a plain classifier on an image folder."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

import ovdeploy
import tiny
from ovdeploy import BudgetError, InputError, training

X = torch.randn(120, 6, generator=torch.Generator().manual_seed(0))
FLOAT = {"precision": "fp32", "epochs": 1, "min_epochs": 1, "drop": 1e6, "output": "out.ov"}


def tuned(model, x=X, y=None, **options):
    data, training_samples = (x[part] if y is None else (x[part], y[part]) for part in (slice(40), slice(40, None)))
    return ovdeploy.finetune(model, data, **{"train_data": training_samples, "example": x[:1]} | FLOAT | options)


def closeness(outputs, targets):
    return -np.abs(outputs.ravel() - targets.ravel()).mean()


@pytest.mark.parametrize("task", ["regression", "tags", "one logit"])
def test_the_loss_fits_the_labels_whatever_the_metric(task):
    model = nn.Linear(6, 3 if task == "tags" else 1)
    y = {"regression": X[:, 0].sigmoid(), "tags": (X[:, :3] > 0).float(), "one logit": (X[:, 0] > 0).long()}[task]
    model.weight.data += torch.eye(6)[: len(model.weight)]
    y[40] = torch.tensor([0, 1, 0]) if task == "tags" else y[40]
    result = tuned(model, y=y, metric=closeness, distill=False, batch_size=80, bf16=False)
    loss = functional.mse_loss if task == "regression" else functional.binary_cross_entropy_with_logits
    assert result.history[1].loss == pytest.approx(loss(model(X[40:]).squeeze(), y[40:].float()).item(), 1e-4)


def test_a_teacher_may_give_logits_where_the_model_gives_probabilities():
    teacher = nn.Linear(6, 3)
    model = nn.Sequential(teacher, nn.Softmax(1))
    assert tuned(model, teacher=teacher, batch_size=80).history[1].loss == pytest.approx(0, abs=1e-5)
    with pytest.raises(InputError, match="teacher cannot run"):
        tuned(model, teacher=nn.Linear(7, 3))


class Awkward(nn.Module):
    """Writes into its input, views across the batch, and has a biased convolution before BatchNorm."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(8, 3))
        self.conv.requires_grad_(False)

    def forward(self, x):
        x -= 0.5
        features = self.norm(self.conv(x)).relu()
        return self.head(features.view(features.shape[0] * 8, -1).mean(1).view(-1, 8))


def test_an_awkward_model():
    model, x = Awkward().eval(), torch.tensor(tiny.tensors(tiny.pictures(120, seed=0)[0]))
    before, expected = x.clone(), model(x.clone())
    torch.testing.assert_close(training.wrap(model, [x])(x.clone()), expected, atol=0.01, rtol=0)
    result = tuned(model, x, precision="int8")
    assert torch.equal(x, before) and torch.equal(model(x.clone()), expected) and result.float_layers == ()
    last = training.load_checkpoint(Awkward(), "out.training/last.safetensors")[0]
    assert torch.equal(last.conv.weight, model.conv.weight) and not torch.equal(last.head.bias, model.head.bias)


def test_tied_weights_are_left_alone():
    model = nn.Sequential(*(nn.Linear(size, 32) for size in (6, 32, 32, 32, 32)), nn.Linear(32, 2))
    model[2].weight = model[1].weight
    result = ovdeploy.prune(model, macs=0.05, drop=1, example=X[:1])
    assert result.widths.keys() <= {"3", "4"} and "tied" in result.left_alone["1"]


def test_masked_weights_stay_zero_and_an_unfinished_schedule_is_a_miss():
    model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 3))
    model[0].weight.data[:, :3] = 0
    tuned(model, teacher=nn.Linear(6, 3))
    assert (load_file("out.training/last.safetensors")["0.weight"] == 0).float().mean() == 0.5
    with pytest.raises(BudgetError, match="before the target sparsity"):
        ovdeploy.prune(model, X[:40], train_data=X[40:], example=X[:1], sparsity=0.8, timeout=0.01)


def test_a_checkpoint_that_is_read_or_is_the_users_is_never_replaced(model, images, train_images):
    training.save_checkpoint(model, "mine.safetensors", example=torch.zeros(tiny.SHAPE))
    Path("precious.pth").write_text("mine")
    given = {"data": images, "train_data": train_images, "arch": tiny.ARCH, "precision": "fp32"}
    for options in ({"output": "mine.ov"}, {"save_initial": "precious.pth"}):
        with pytest.raises(InputError, match="did not write it"):
            ovdeploy.finetune("mine.safetensors", **given, **options)
    ovdeploy.finetune("mine.safetensors", **given, output="out.ov")
    with pytest.raises(InputError, match="would replace it"):
        ovdeploy.finetune("out.safetensors", **given, output="out.ov")


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return X[40 + index] + torch.randn(6)


def test_a_datasets_own_augmentation_is_fresh_and_a_shuffling_loader_resumes():
    seen = set()

    class Watcher(training.Policy):
        def before_step(self, step):
            seen.update(step.args[0][:, 0].tolist())

    model = nn.Linear(6, 3)
    tuned(model, train_data=Noisy(), policies=[Watcher()], epochs=3, min_epochs=3)
    assert len(seen) == 96
    loader = torch.utils.data.DataLoader(X[40:], 16, shuffle=True)
    tuned(model, train_data=loader)
    assert len(tuned(model, train_data=loader, resume=True, epochs=2, min_epochs=2).history) == 3
