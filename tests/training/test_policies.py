import copy

import pytest
import torch
from torch.nn import functional

import tiny
from ovdeploy import InputError, journal, training
from ovdeploy.checkpoints.nncf_internals import quantizers, range_parameters
from ovdeploy.pruning import MagnitudePruning
from ovdeploy.training import Compression, Distillation, FrozenBatchNorm, Policy, Quantization

PIXELS, LABELS = tiny.pictures(24, seed=3)
X, Y = torch.tensor(tiny.tensors(PIXELS)), torch.tensor(LABELS)
HOOKS = ["epoch_begin", "batch_begin", "before_backward", "before_step", "batch_end", "epoch_end"]


def train(model, compression, epochs, rate=1e-3):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate)
    for epoch in epochs:
        compression.epoch_begin(epoch)
        compression.batch_begin()
        loss = compression.before_backward(functional.cross_entropy(model(X), Y))
        optimizer.zero_grad()
        loss.backward()
        compression.before_step()
        optimizer.step()
        compression.batch_end()
        compression.epoch_end()


class Spy(Policy):
    def __init__(self, **schedule):
        super().__init__(**schedule)
        self.calls = []
        for hook in HOOKS:
            setattr(
                self, hook, lambda step, *loss, hook=hook: self.calls.append((step.epoch, hook)) or (loss or [0])[0]
            )


def test_the_six_hooks_run_in_the_scheduled_epochs():
    model, spy = tiny.TinyNet(), Spy(start_epoch=1, end_epoch=5, frequency=2)
    train(model, Compression(model, [spy]), range(7))
    assert spy.calls == [(epoch, hook) for epoch in (1, 3) for hook in HOOKS]
    with pytest.raises(InputError, match="end after it starts"):
        Policy(start_epoch=2, end_epoch=2)


def distilled(student, teacher, x, **settings):
    compression = Compression(student, [Distillation(teacher, **settings)])
    compression.epoch_begin()
    compression.batch_begin()
    student(x)
    return compression.before_backward(torch.tensor(2.0)).item()


def test_the_distillation_loss(model):
    student = tiny.TinyNet().eval()
    ours, theirs = (student(X) / 3).softmax(1), (model(X) / 3).softmax(1)
    divergence = (theirs * (theirs / ours).log()).sum(1).mean().item()
    assert distilled(student, model, X, temperature=3, weight=0.5, label_weight=0.25) == pytest.approx(
        0.5 + 4.5 * divergence, 1e-4
    )
    error = ((student(X) - model(X)).square().mean() / model(X).var(correction=0)).item()
    assert distilled(student, model, X, kind="values", label_weight=0) == pytest.approx(error, 1e-4)
    assert distilled(student, model, X, start_epoch=1) == 2
    with pytest.raises(InputError, match=r"teacher gives \[24, 5\]"):
        distilled(student, tiny.TinyNet(classes=5), X)


def test_a_pruned_layer_is_distilled_by_the_similarities_of_its_rows():
    teacher = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 6), torch.nn.Linear(6, 2))
    student = torch.nn.Sequential(teacher[0], torch.nn.Linear(4, 5), torch.nn.Linear(5, 2))
    x = torch.randn(7, 3)
    ours, theirs = (rows @ rows.T for rows in (student[:2](x), teacher[:2](x)))
    error = ((ours - theirs).square().sum() / theirs.square().sum()).item()
    assert distilled(student, teacher, x, layers=["0", "1"], label_weight=0) == pytest.approx(error / 2, 1e-3)


class WithMore(torch.nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape = shape

    def forward(self, x):
        return {"scores": x, "more": torch.ones(self.shape)} if self.shape else x


@pytest.mark.parametrize(("taught", "reason"), [(None, "nothing in its place"), ((4, 5), "numbers of rows")])
def test_an_output_that_cannot_be_distilled_is_named(taught, reason):
    with journal.recording() as messages:
        distilled(WithMore((3, 5)), WithMore(taught), torch.randn(3, 2))
    (warning,) = messages.warnings
    assert "leaves out more" in warning and reason in warning


def test_outputs_of_unrelated_shapes_stop_distillation():
    with pytest.raises(InputError, match=r"more: it is \[3, 5\] in the model, and \[3, 2, 2\] in the teacher"):
        distilled(WithMore((3, 5)), WithMore((3, 2, 2)), torch.randn(3, 2))


def test_a_single_logit_is_distilled_as_two_classes():
    student, teacher = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)
    x = torch.randn(9, 2)
    ours, theirs = student(x).sigmoid(), teacher(x).sigmoid()
    expected = functional.binary_cross_entropy(ours, theirs.detach()) - functional.binary_cross_entropy(
        theirs, theirs.detach()
    )
    assert distilled(student, teacher, x, temperature=1, label_weight=0) == pytest.approx(expected.item(), 1e-3)


def test_quantizers_start_late_and_their_ranges_freeze(model):
    wrapped = training.wrap(model, [X])
    compression, moved = Compression(wrapped, [Quantization(start_epoch=1, end_epoch=2)]), []
    for epoch in range(3):
        before = [p.clone() for quantizer in quantizers(wrapped).values() for p in range_parameters(quantizer)]
        train(wrapped, compression, [epoch])
        after = [p for quantizer in quantizers(wrapped).values() for p in range_parameters(quantizer)]
        moved.append(not all(map(torch.equal, before, after)))
        assert len(after) == len(before) > 0
    assert moved == [False, True, False]


def test_batch_norm_adapts_until_it_is_frozen():
    model, moved = tiny.TinyNet().train(), []
    compression = Compression(model, [FrozenBatchNorm(start_epoch=1, end_epoch=2)])
    for epoch in range(3):
        before = model.blocks[0].bn1.running_mean.clone()
        train(model, compression, [epoch])
        moved.append(not torch.equal(before, model.blocks[0].bn1.running_mean))
    assert moved == [True, False, True]


@pytest.mark.parametrize(("granularity", "others"), [("element", ()), ("filter", (1, 2, 3)), ("channel", (0, 2, 3))])
def test_magnitude_pruning_rises_and_holds(model, granularity, others):
    model, shares = copy.deepcopy(model), []
    compression = Compression(model, [MagnitudePruning(0.5, granularity=granularity, start_epoch=1, end_epoch=3)])
    for epoch in range(5):
        train(model, compression, [epoch])
        weight = model.blocks[0].conv1.weight.abs()
        shares.append(((weight.sum(others) if others else weight) == 0).float().mean().item())
    assert shares == [0, 0.4375, 0.5, 0.5, 0.5]


@pytest.mark.filterwarnings("ignore")
def test_lightning_trains_as_the_own_loop_does_and_lowers_its_real_rate(model):
    import lightning

    from ovdeploy.training.lightning import CompressionCallback

    class Task(lightning.LightningModule):
        def __init__(self, drops):
            super().__init__()
            self.model, self.drops, self.rates = copy.deepcopy(model), iter(drops), []

        def training_step(self, batch, _):
            self.rates.append(self.optimizers().param_groups[0]["lr"])
            self.log("drop", next(self.drops), on_epoch=True, on_step=False)
            return functional.cross_entropy(self.model(X), Y)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 1e-3)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.1)]

    def fit(task, epochs, policies, **control):
        callback = CompressionCallback(Compression(task.model, policies), **control)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
        lightning.Trainer(max_epochs=epochs, callbacks=[callback], **quiet).fit(task, torch.utils.data.DataLoader([0]))

    teacher, spy, task, own = tiny.TinyNet(), Spy(), Task([0, 0]), copy.deepcopy(model)
    fit(task, 2, [Distillation(teacher), spy])
    train(own, Compression(own, [Distillation(teacher)]), range(2))
    torch.testing.assert_close(task.model.state_dict(), own.state_dict())
    assert spy.calls == [(epoch, hook) for epoch in (0, 1) for hook in HOOKS]
    task = Task([0.05, 0.06, 0.04, 0.005, 0.0])
    fit(task, 9, [], monitor="drop", aim=0.01, patience=1)
    assert task.rates == pytest.approx([1e-3, 1e-3, 5e-4, 5e-5])
