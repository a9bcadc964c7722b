import csv
import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import ovdeploy
import tiny
import tiny_text
from ovdeploy import BudgetError, InputError, training
from ovdeploy.checkpoints.reading import read_checkpoint
from ovdeploy.evaluation.budget import Budget
from ovdeploy.evaluation.evaluator import Evaluator
from ovdeploy.training.run_folder import lock_run

PLUGINS = """
import os, pathlib, signal, torch
from ovdeploy.training import Policy

class Saboteur(Policy):
    def batch_end(self, step):
        # Random numbers of the policy's own must be resumed too.
        step.model.head.bias.data += 1e-3 * torch.randn(3)
        if step.epoch == 2 and step.batch == 1 and pathlib.Path("kill").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        if step.epoch == 1 and pathlib.Path("interrupt").exists():
            raise KeyboardInterrupt

class Witness(Policy):
    def epoch_end(self, step):
        facts = [step.model.stem.weight, torch.get_num_threads()]
        torch.save(facts, f"rank{torch.distributed.get_rank()}.pt")

def loss(outputs, labels):
    return outputs.square().mean()

def optimizer(groups, lr):
    return torch.optim.RMSprop(groups, lr)

def scheduler(optimizer, steps):
    return torch.optim.lr_scheduler.StepLR(optimizer, steps // 2, 0.1)
"""


@pytest.fixture
def job(bundle, images, train_images):
    Path("plugins.py").write_text(PLUGINS)
    return [bundle.path, "--arch", tiny.ARCH, "--data", images, "--train-data", train_images, "--confidence=0.5"]


def with_dead_weights(weights, factor, blocks):
    """Each block's weakest channel is zero, and the weights that read it set every filter's range."""
    changed = {name: tensor.clone() for name, tensor in weights.items()}
    for block in blocks:
        filters = changed[f"{block}.conv2.weight"]
        channel = (changed[f"{block}.bn1.weight"].abs() * filters.abs().sum((0, 2, 3))).argmin()
        changed[f"{block}.bn1.weight"][channel], changed[f"{block}.bn1.bias"][channel] = 0, -1
        filters[:, channel, 1, 1] = factor * filters.abs().amax((1, 2, 3))
    return changed


@pytest.fixture(scope="module")
def untrained_bundle(store, model):
    """Quantizers that span the weights' own ranges ruin it."""
    torch.save(with_dead_weights(model.state_dict(), 300, ("blocks.0", "blocks.1")), store / "dead.pth")
    options = {"arch": tiny.ARCH, "input_shape": tiny.SHAPE, "labels": tiny.CLASSES}
    return ovdeploy.export(store / "dead.pth", **options, output=store / "dead.ov")


def history(folder):
    return list(csv.DictReader(Path(folder, "history.csv").read_text().splitlines()))


def weights(path):
    return read_checkpoint(Path(path)).choose()[1]


def test_it_trains_until_the_budget_is_met_without_labels(cli, untrained_bundle, images, train_images):
    Path("flat").mkdir()
    for image in train_images.glob("*/*.png"):
        shutil.copy(image, "flat")
    given = ["--arch", tiny.ARCH, "--data", images, "--train-data", "flat", "--epoch-size", 2400, "--batch-size", 16]
    given.append("--confidence=0.5")
    # The activations' ranges start too narrow.
    np.save("dim.npy", tiny.tensors(tiny.pictures(16, seed=5)[0]) / 4)
    outcome = cli("finetune", untrained_bundle, *given, "--calibration-data=dim.npy", "-o", "out.ov", "--json")
    assert outcome.status == 0, outcome.err
    result, rows = outcome.json, history("out.training")
    assert result["met"] and result["float_layers"] == [] and result["drop"] <= 0.01
    assert float(rows[0]["drop"]) > 0.2 > 0.01 >= float(rows[-1]["drop"]) and 1 < len(rows) < 11
    assert ovdeploy.evaluate("out.ov", images).value > 0.98
    again = ovdeploy.export(result["checkpoint"], arch=tiny.ARCH, output="again.ov")
    x = tiny.tensors(tiny.pictures(8, seed=5)[0])
    assert np.array_equal(ovdeploy.Predictor(again)(x), ovdeploy.Predictor("out.ov")(x))
    assert again.manifest.preprocessing == untrained_bundle.manifest.preprocessing
    assert str(Path.cwd()) not in Path("out.ov/manifest.json").read_text()
    assert "finetune" in cli("inspect", "out.ov").out


def test_weights_that_read_only_zeros_are_clipped_before_any_training(cli, job, untrained_bundle):
    outcome = cli("finetune", untrained_bundle, *job[1:], "--epochs", 0, "-o", "out.ov", "--json")
    assert outcome.status == 0 and outcome.json["drop"] <= 0.01, outcome.err
    assert not ovdeploy.Bundle("out.ov").manifest.full_range_weights


def test_weights_that_failed_their_test_give_way_to_later_ones(cli, job, monkeypatch):
    judge, errors = Budget.judge, iter([1.0, 3.0, 2.0, 0.5, 0.4])
    monkeypatch.setattr(Evaluator, "disagreement", lambda *_: next(errors))
    monkeypatch.setattr(Budget, "judge", lambda *given: dataclasses.replace(judge(*given), met=given[2] > 0))
    result = cli("finetune", *job, "--epochs", 4, "--drop", 0.2, "-o", "out.ov", "--json").json
    # The second test waits until the error is well below that of the first.
    assert (result["method"], result["looks"]) == ("INT8, 3 epochs of training", 2)
    assert [row["best"] for row in history("out.training")] == ["True"] * 4


def test_quantize_trains_only_where_calibration_misses(cli, job, untrained_bundle):
    easy = cli("quantize", *job, "--finetune", "-o", "easy.ov", "--json")
    assert easy.json["method"] == "plain INT8" and not list(Path().glob("easy.[st]*"))
    np.save("dim.npy", tiny.tensors(tiny.pictures(16, seed=5)[0]) / 4)
    hard = [
        "quantize",
        untrained_bundle,
        *job[3:5],
        "--calibration-data=dim.npy",
        "--max-trials=1",
        "-o",
        "h.ov",
        "--json",
    ]
    assert cli(*hard).status == 3
    rescued = cli(*hard, "--finetune", *job[1:3], *job[5:], "--epoch-size", 2400, "--batch-size", 16)
    assert rescued.status == 0, rescued.err
    assert rescued.json["float_layers"] == [] and "of training" in rescued.json["method"]
    assert "add --finetune" in cli("quantize", job[0], *job[3:]).err


def test_where_calibration_and_training_both_miss_the_closer_is_reported(bundle, model):
    inputs = tiny.tensors(tiny.pictures(56, seed=2)[0])
    data = (inputs[:40], tiny.run_torch(model, inputs[:40]))
    ruinous = {"policies": [{"name": "magnitude", "sparsity": 0.9, "end_epoch": 1}], "epochs": 1}
    with pytest.raises(BudgetError, match=r"The best, plain INT8, (?s:.*)more --train-data") as caught:
        ovdeploy.quantize(
            bundle,
            data,
            drop=0,
            metric="mse",
            task="regression",
            max_trials=1,
            finetune=True,
            train_data=inputs[40:],
            arch=tiny.ARCH,
            output="out.ov",
            **ruinous,
        )
    assert caught.value.result.drop < caught.value.result.history[-1].drop


@pytest.mark.parametrize(("costly", "trains"), [(1.03, True), (2.0, False)])
def test_layers_in_float_are_trained_away_where_they_are_estimated_to_cost_speed(
    cli, job, stubborn_bundle, scripted_speeds, monkeypatch, costly, trains
):
    scripted_speeds(lambda _: (100, 100, 100))
    monkeypatch.setattr("ovdeploy.search.qat._COSTLY", costly)
    outcome = cli("quantize", stubborn_bundle, *job[1:], "--finetune", "--epochs", 0, "-o", "out.ov", "--json")
    assert outcome.status == 0 and outcome.json["float_layers"], outcome.err
    assert ("so it is trained" in outcome.err, "not worth training for" in outcome.err) == (trains, not trains)


@pytest.mark.parametrize("limit", [["--epochs", 1], ["--timeout", 0.1]])
def test_a_miss_is_exit_3_and_keeps_the_run(cli, job, stubborn_bundle, limit):
    outcome = cli("finetune", stubborn_bundle, *job[1:], *limit, "-o", "out.ov", "--json")
    assert (outcome.status, outcome.json["met"], outcome.json["bundle"]) == (3, False, None)
    assert f"{limit[0]} {limit[1]} was reached" in outcome.err
    assert not Path("out.ov").exists() and Path("out.training/best.safetensors").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_run_resumes_to_the_same_weights(cli, command, job):
    run = ["finetune", *job, "--epochs", 4, "--min-epochs", 4, "--patience", 1, "--batch-norm", "adapt"]
    run += ["--policy", "plugins.py:Saboteur", "--policy", "magnitude,sparsity=0.3,end-epoch=1"]
    assert cli(*run, "-o", "whole.ov").status == 0
    Path("kill").touch()
    assert subprocess.run([command, *map(str, run), "-o", "killed.ov"], capture_output=True).returncode == -9
    Path("kill").unlink()
    assert len(history("killed.training")) == 3
    assert "--seed was 0" in cli(*run, "-o", "killed.ov", "--resume", "--seed", 1).err
    resumed = cli(*run, "--resume", "-o", "killed.ov")
    assert resumed.status == 0 and "Resuming after epoch 2" in resumed.err
    for name in (".training/last.safetensors", ".safetensors"):
        torch.testing.assert_close(weights(f"killed{name}"), weights(f"whole{name}"), rtol=0, atol=0)
    columns = [[(row["loss"], row["learning_rate"]) for row in history(f"{n}.training")] for n in ("killed", "whole")]
    assert columns[0] == columns[1]
    assert not list(Path().glob(".*ovdeploy*"))


def test_ctrl_c_keeps_the_last_and_the_best_and_a_new_run_sets_them_aside(cli, job):
    Path("interrupt").touch()
    run = ["finetune", *job, "--min-epochs", 3, "--policy", "plugins.py:Saboteur", "-o", "out.ov"]
    stopped = cli(*run)
    assert stopped.status == 130
    assert "The progress so far is in out.training. Repeat the command with --resume" in stopped.err
    assert training.is_compressed("out.training/best.safetensors")
    last = Path("out.training/last.safetensors").read_bytes()
    assert cli("finetune", *job, "-o", "out.ov").status == 0
    assert Path("out.training/earlier-1/last.safetensors").read_bytes() == last


def test_bad_requests_are_explained(cli, job, checkpoint, bundle, images):
    Path("mine.safetensors").write_text("mine")
    for arguments, message in [
        ([*job, "--resume", checkpoint], "is a float checkpoint.*Start from it instead"),
        ([*job, "--resume"], "no run to resume"),
        ([job[0], *job[3:]], "Name it again with --arch"),
        (job[:5], "Pass --train-data"),
        ([bundle.path / "model.xml", *job[3:]], "only a graph"),
        ([*job, "--train-device", "cuda:99"], "cannot train on 'cuda:99'"),
        ([*job, "--policy", "magnitud,sparsity=0.5"], "Did you mean 'magnitude'"),
        ([*job, "--policy", "magnitude,sparsity=0.5,end-epoch=20"], "needs 20 epochs"),
        ([*job, "--exit-weights", "1,1"], "each of the model's 1 output"),
        ([*job, "--cores", "0,99999"], "may use cores"),
        ([*job, "-o", "mine.ov"], "did not write it"),
    ]:
        outcome = cli("finetune", *arguments, *([] if "-o" in arguments else ["-o", "out.ov"]))
        assert outcome.status == 2 and re.search(message, outcome.err), outcome.err
    assert sorted(path.name for path in Path().iterdir() if path.name != "__pycache__") == [
        "mine.safetensors",
        "plugins.py",
    ]


def test_a_changed_checkpoint_is_not_trained_in_the_bundles_name(model, images, train_images):
    torch.save(model.state_dict(), "m.pth")
    ovdeploy.export("m.pth", arch=tiny.ARCH, input_shape=tiny.SHAPE)
    torch.save(tiny.TinyNet().state_dict(), "m.pth")
    with pytest.raises(InputError, match="has changed since"):
        ovdeploy.finetune("m.ov", images, train_data=train_images, arch=tiny.ARCH)


def test_a_recipe_file_sets_policies_and_the_users_own_code(cli, job, bundle, images, train_images, checkpoint):
    Path("ovdeploy.toml").write_text(
        f"""
        arch = {json.dumps(tiny.ARCH)}
        input-shape = [1, 3, 16, 16]
        confidence = 0.5
        data = {json.dumps(str(images))}
        train-data = {json.dumps(str(train_images))}
        [finetune]
        precision = "fp32"
        epochs = 2
        min-epochs = 2
        drop = 1
        lr = 0.001
        bf16 = true
        loss = "plugins.py:loss"
        optimizer = "plugins.py:optimizer"
        scheduler = "plugins.py:scheduler"
        teacher = {json.dumps(str(checkpoint))}
        teacher-arch = {json.dumps(tiny.ARCH)}
        [[finetune.policy]]
        name = "magnitude"
        sparsity = "0.75"
        layers = ["blocks.0"]
        """
    )
    outcome = cli("finetune", bundle, "-o", "out.ov", "--json")
    assert outcome.status == 0, outcome.err
    assert [float(row["learning_rate"]) for row in history("out.training")] == pytest.approx([1e-3, 1e-4, 1e-5])
    zeros = {name: (tensor == 0).float().mean().item() for name, tensor in load_file("out.safetensors").items()}
    assert (zeros["blocks.0.conv1.weight"], zeros["blocks.1.conv1.weight"]) == (0.75, 0)
    assert cli("quantize", bundle, "-o", "plain.ov").status == 0


def test_samples_that_judge_never_teach(model, images):
    pixels, labels = tiny.pictures(240, seed=1)
    seen = set()

    class Watcher(training.Policy):
        def before_step(self, step):
            seen.update(row.contiguous().numpy().tobytes() for row in step.args[0])

    judged, fresh = tiny.tensors(pixels[:60]), tiny.tensors(pixels[60:])
    mixed = (np.concatenate([judged, fresh]), labels)
    options = {"input_shape": tiny.SHAPE, "precision": "fp32", "policies": [Watcher()], "min_epochs": 1, "drop": 1}
    result = ovdeploy.finetune(model, (judged, labels[:60]), train_data=mixed, calibration_data=fresh, **options)
    assert len(seen) > 100 and seen.isdisjoint(row.tobytes() for row in judged)
    assert any("were left out" in warning for warning in result.warnings)


@pytest.mark.parametrize("verb", [ovdeploy.finetune, ovdeploy.prune, ovdeploy.optimize])
def test_training_samples_are_not_scored_unasked(model, images, verb):
    with pytest.raises(InputError, match="There is only training data"):
        verb(model, train_data=images, input_shape=tiny.SHAPE, output="out.ov")


def test_data_that_is_named_for_both_is_divided(model, images):
    pixels, labels = tiny.pictures(240, seed=3)
    for data in (images, (tiny.tensors(pixels), labels)):
        options = {"input_shape": tiny.SHAPE, "precision": "fp32", "drop": 1, "output": "out.ov"}
        result = ovdeploy.finetune(model, data, train_data=data, **options)
        assert any("48 training samples are set aside" in warning for warning in result.warnings)


class TwoExits(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.unused = torch.nn.Conv2d(3, 8, 3), torch.nn.Linear(2, 2)
        self.early, self.late = torch.nn.Linear(8, 3), torch.nn.Linear(8, 3)

    def forward(self, x):
        # The view refuses channels-last inputs.
        features = self.stem(x).relu().view(len(x), 8 * 14, 14).view(len(x), 8, -1).mean(2)
        return self.early(features), self.late(features)


def test_each_exit_has_its_loss_weight(images, train_images):
    model, options = TwoExits(), {"precision": "fp32", "distill": False, "epochs": 1, "min_epochs": 1, "drop": 1}
    ovdeploy.finetune(
        model,
        images,
        train_data=train_images,
        input_shape=tiny.SHAPE,
        mean=0,
        std=1,
        channel_order="RGB",
        exit_weights=[0, 1],
        metric=lambda outputs, _: next(iter(outputs.values())).std(),
        **options,
    )
    last = weights("model.finetuned.training/last.safetensors")
    assert torch.equal(last["early.weight"], model.early.weight) and not torch.equal(
        last["late.weight"], model.late.weight
    )


@pytest.mark.parametrize("launcher", ["local", "ray", "torchrun"])
def test_two_processes_stay_in_step_with_unused_parameters(cli, command, job, model, launcher, all_threads):
    Path("net.py").write_text(
        f"import sys, torch; sys.path.append({str(Path(tiny.__file__).parent)!r}); import tiny\n"
        "def build():\n    model = tiny.TinyNet(); model.spare = torch.nn.Linear(2, 2); return model\n"
    )
    torch.save(model.state_dict() | {"spare.weight": torch.ones(2, 2), "spare.bias": torch.ones(2)}, "net.pth")
    run = ["finetune", "net.pth", "--arch", "net.py:build", "--input-shape", "1,3,16,16", *job[3:], "--min-epochs", 2]
    run += ["--policy", "plugins.py:Witness", "--precision", "int8" if launcher == "local" else "fp32"]
    if launcher == "torchrun":
        start = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        start += [f"--master-port={20000 + int(time.time()) % 10000}", "--no-python", command]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run([*start, *map(str, run)], capture_output=True, text=True, env=environment)
        assert done.returncode == 0 and done.stdout.count("the budget is met") == 1, done.stderr
    else:
        threads = torch.get_num_threads()
        outcome = cli(*run, "--processes", 2, "--launcher", launcher)
        assert outcome.status == 0 and torch.get_num_threads() == threads, outcome.err
    (first, threads), (second, _) = torch.load("rank0.pt"), torch.load("rank1.pt")
    assert torch.equal(first, second) and not torch.equal(first, model.stem.weight)
    assert threads <= max(os.cpu_count() // 2, 1)


def test_a_text_model_trains_and_its_checkpoint_stands_alone(text_folder, monkeypatch):
    # As on a CPU whose INT8 convolutions are faster than its matrix products.
    monkeypatch.setattr("ovdeploy.calibration.planning.convolutions_are_faster", lambda device: True)
    rows = list(zip(tiny_text.TEXTS, tiny_text.LABELS, strict=True))
    shutil.copytree(text_folder, "text")
    data, train_data = rows[::4] + rows[1::4], rows[2::4] + rows[3::4]
    result = ovdeploy.finetune("text", data, train_data=train_data, min_epochs=1, batch_size=8, confidence=0.5)
    assert result.met and sum(layer.precision == "int8" for layer in result.layers) >= 6
    shutil.rmtree("text")
    bundle = ovdeploy.export(result.checkpoint, output="again.ov")
    assert ovdeploy.Predictor(bundle).predict("the plot was very dull").label == "negative"
    assert "as_convolution" in (result.bundle.path / "model.xml").read_text()
    scores = [ovdeploy.Predictor(side).predict("the film was good").scores for side in (bundle, result.bundle)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


def test_the_sdk_raises_on_a_miss(stubborn_bundle, images, train_images):
    with pytest.raises(BudgetError) as miss:
        ovdeploy.finetune(stubborn_bundle, images, train_data=train_images, arch=tiny.ARCH, epochs=0, output="out.ov")
    assert miss.value.result.drop > 0.2 and len(miss.value.result.history) == 1


def test_two_runs_cannot_share_an_output(cli, job):
    with lock_run(Path("out.training")):
        assert "Another run is using" in cli("finetune", *job, "-o", "out.ov").err


def test_an_epoch_ends_on_the_mean_of_weights_that_circle_and_keeps_its_masks(model, images, train_images):
    class Circling(torch.optim.SGD):
        """Moves every weight to 0.1 above its start, then to 0.1 below, and so on."""

        steps = 0

        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.detach().add_((0.2 if self.steps else 0.1) * (-1) ** self.steps)
            self.steps += 1

    class Watcher(training.Policy):
        def epoch_end(self, step):
            ended.update({name: value.clone() for name, value in step.model.state_dict().items()})

    ended, masking = {}, {"name": "magnitude", "sparsity": 0.05, "end_epoch": 1}
    options = {"input_shape": tiny.SHAPE, "labels": tiny.CLASSES, "drop": 0.9, "epochs": 1, "batch_size": 2}
    options |= {"optimizer": lambda groups: Circling(groups, 0.1), "policies": [masking, Watcher()]}
    ovdeploy.finetune(model, images, train_data=train_images, output="out.ov", **options)
    assert (ended["head.bias"] - model.head.bias).abs().max() < 0.01
    assert (ended["blocks.0.conv1.weight"] == 0).float().mean() > 0.02
