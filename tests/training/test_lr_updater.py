import math

import pytest
import torch
from torch.optim import lr_scheduler as schedules

from ovdeploy import InputError
from ovdeploy.training import AccuracyAwareController, AccuracyAwareLrUpdater


def optimizer_with(*rates):
    return torch.optim.SGD([{"params": [torch.nn.Parameter(torch.zeros(1))], "lr": r} for r in rates], momentum=0.9)


def rates(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


def advance(optimizer, updater, steps):
    seen = []
    for _ in range(steps):
        optimizer.step()
        updater.step()
        seen += rates(optimizer)
    return seen


def warm_then(optimizer, warmup):
    return schedules.SequentialLR(optimizer, [warmup, schedules.CosineAnnealingLR(optimizer, 20)], [5])


PLAIN = {
    "step": lambda o: schedules.StepLR(o, 4, 0.5),
    "cosine": lambda o: schedules.CosineAnnealingLR(o, 20),
    "restarts": lambda o: schedules.CosineAnnealingWarmRestarts(o, 5),
    "cyclic": lambda o: schedules.CyclicLR(o, [0.1, 0.01], [0.4, 0.04], 4),
}
WARMING = {
    "sequential": lambda o: warm_then(o, schedules.LinearLR(o, 0.1, total_iters=5)),
    "sequential constant": lambda o: warm_then(o, schedules.ConstantLR(o, 0.1, total_iters=5)),
    "sequential lambda": lambda o: warm_then(o, schedules.LambdaLR(o, lambda step: (step + 1) / 6)),
    "chained": lambda o: schedules.ChainedScheduler([schedules.LinearLR(o, 0.1), schedules.StepLR(o, 8, 0.5)], o),
    "lambda": lambda o: schedules.LambdaLR(o, lambda step: min((step + 1) / 6, (25 - step) / 20)),
    "one cycle": lambda o: schedules.OneCycleLR(o, [0.1, 0.01], total_steps=20),
}


@pytest.mark.parametrize("name", PLAIN | WARMING)
def test_halving_the_base_rates_halves_the_whole_schedule(name):
    runs = []
    for factor in (1, 0.5):
        optimizer = optimizer_with(0.1, 0.01)
        updater = AccuracyAwareLrUpdater((PLAIN | WARMING)[name](optimizer))
        advance(optimizer, updater, 2)
        updater.base_lrs = [rate * factor for rate in updater.base_lrs]
        runs.append(rates(optimizer) + advance(optimizer, updater, 12))
    assert runs[1] == pytest.approx([rate / 2 for rate in runs[0]])


@pytest.mark.parametrize("name", WARMING)
def test_switching_warmup_off_gives_the_full_rate_and_keeps_what_follows(name):
    untouched, optimizer = optimizer_with(0.1, 0.01), optimizer_with(0.1, 0.01)
    later = advance(untouched, AccuracyAwareLrUpdater(WARMING[name](untouched)), 14)[14:]
    updater = AccuracyAwareLrUpdater(WARMING[name](optimizer))
    advance(optimizer, updater, 1)
    assert rates(optimizer)[0] < 0.05
    updater.disable_warmup()
    assert rates(optimizer) == pytest.approx([0.1, 0.01])
    seen = advance(optimizer, updater, 13)
    assert seen[:4] == pytest.approx([0.1, 0.01] * 2)
    assert seen[12:] == pytest.approx(later)


def test_a_bare_optimizer():
    optimizer = optimizer_with(0.1, 0.01)
    updater = AccuracyAwareLrUpdater(optimizer)
    updater.base_lrs = [0.05, 0.002]
    assert advance(optimizer, updater, 1) == pytest.approx([0.05, 0.002]) == updater.base_lrs
    with pytest.raises(InputError, match="takes 2 rate"):
        updater.base_lrs = [0.1]
    with pytest.raises(InputError, match="not a torch scheduler"):
        AccuracyAwareLrUpdater("cosine")


def test_step_does_nothing_where_the_host_steps():
    optimizer = optimizer_with(0.1)
    assert advance(optimizer, AccuracyAwareLrUpdater(schedules.StepLR(optimizer, 1), host_steps=True), 2) == [0.1, 0.1]


class StepHook:
    """Sets the rates before each iteration, as MMCV's LrUpdaterHook does."""

    def __init__(self, optimizer):
        self.base_lr, self.regular_lr = rates(optimizer), []
        self.warmup, self.warmup_iters = "linear", 100

    def before_train_iter(self, optimizer, iteration):
        self.regular_lr = [rate * 0.1 ** (iteration // 50) for rate in self.base_lr]
        share = iteration / self.warmup_iters if self.warmup and iteration < self.warmup_iters else 1
        for group, rate in zip(optimizer.param_groups, self.regular_lr, strict=True):
            group["lr"] = rate * share


@pytest.mark.parametrize("at_once", [True, False])
def test_an_mmcv_style_hook(at_once):
    optimizer = optimizer_with(0.1, 0.01)
    hook = StepHook(optimizer)
    hook.before_train_iter(optimizer, 10)
    updater = AccuracyAwareLrUpdater(hook, optimizer=optimizer if at_once else None)
    updater.base_lrs = [0.05, 0.005]
    updater.disable_warmup()
    updater.step()
    assert rates(optimizer) == pytest.approx([0.05, 0.005] if at_once else [0.01, 0.001])
    hook.before_train_iter(optimizer, 60)
    assert rates(optimizer) == pytest.approx([0.005, 0.0005])


def test_a_plateau_returns_to_the_best_weights_at_a_lower_rate():
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    controller = AccuracyAwareController(model, AccuracyAwareLrUpdater(optimizer), aim=0.01, patience=2)
    for epoch, drop in enumerate([0.05, 0.02, 0.03, math.nan]):
        model.bias.data.fill_(epoch)
        assert controller.observe(drop) == (epoch < 2)
    assert (model.bias.item(), rates(optimizer), controller.done) == (1, [0.05], False)
    # The metric stands still, but the error falls: no plateau.
    for error in (3, 2, 1):
        controller.observe(0.03, error)
    assert rates(optimizer) == [0.05]
    assert controller.observe(0.01) and controller.done
