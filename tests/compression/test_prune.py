import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import load_file
from torch.nn.utils import prune as torch_prune

import ovdeploy
import tiny
from ovdeploy import BudgetError, InputError


@pytest.fixture
def job(bundle, images, train_images):
    given = [bundle.path, "--arch", tiny.ARCH, "--data", images, "--train-data", train_images]
    return [*given, "--confidence=0.5", "-o", "out.ov"]


def test_a_pruned_model_is_smaller_and_goes_on_into_the_other_verbs(cli, job, bundle, images, train_images):
    outcome = cli("prune", *job, "--macs", "40%", "--drop", 0.02, "--epoch-size", 640, "--json")
    assert outcome.status == 0, outcome.err
    result = outcome.json
    assert result["met"] and result["macs_removed"] >= 0.4 and result["size_bytes"] < 0.7 * result["float_size_bytes"]
    assert all(after == 8 for _, after in result["widths"].values()) and "head" in result["left_alone"]
    assert ovdeploy.inspect("out.ov").totals.multiply_adds == result["macs"]
    assert ovdeploy.inspect(bundle).totals.multiply_adds == result["float_macs"]
    assert ovdeploy.quantize("out.ov", images, drop=0.02, confidence=0.5).met
    options = {"arch": tiny.ARCH, "drop": 0.02, "confidence": 0.5, "output": "tuned.ov"}
    assert ovdeploy.finetune("out.ov", images, train_data=train_images, **options).met
    assert ovdeploy.export("out.safetensors", arch=tiny.ARCH, output="again.ov").size_bytes == pytest.approx(
        result["size_bytes"], 0.02
    )


def test_with_only_a_budget_it_prunes_as_far_as_is_safe(cli, job):
    outcome = cli("prune", *job, "--step", 0.3, "--epochs", 2, "--epoch-size", 640, "--json")
    assert outcome.status == 0 and outcome.json["drop"] <= 0.01 and outcome.json["macs_removed"] > 0.3, outcome.err


def test_a_target_is_held_to_the_default_budget(cli, job):
    untrained = [*job[:5], *job[7:], "--align", 1, "--macs", 0.97, "--step", 1, "--json"]
    missed = cli("prune", *untrained)
    assert (missed.status, missed.json["allowed_drop"]) == (3, 0.01) and missed.json["drop"] > 0.1
    assert "--train-data" in missed.err and not Path("out.ov").exists()
    allowed = cli("prune", *untrained, "--drop", "100%")
    assert (allowed.status, allowed.json["drop"]) == (0, missed.json["drop"])


@pytest.mark.parametrize("target", [{"macs": 0.3}, {"ratio": 0.3}, {"sparsity": 0.3}, {"speedup": 1.2}, {"drop": 1}])
def test_without_data_nothing_is_pruned_unasked(model, target):
    with pytest.raises(InputError, match="no samples to measure it on"):
        ovdeploy.prune(model, input_shape=tiny.SHAPE, **target)
    assert not list(Path().iterdir())


def test_choices_never_see_the_samples_of_the_verdict(model, monkeypatch):
    from ovdeploy.data.dataset import shuffled

    pixels, labels = tiny.pictures(50, seed=4)
    x, batches, forward = tiny.tensors(pixels), [], tiny.TinyNet.forward

    def spying(self, batch):
        if not torch.jit.is_tracing():
            batches.append(batch.detach().clone())
        return forward(self, batch)

    monkeypatch.setattr(tiny.TinyNet, "forward", spying)
    result = ovdeploy.prune(model, (x, labels), macs=0.2, drop=1, input_shape=tiny.SHAPE)
    seen = {row.tobytes() for batch in batches for row in batch.numpy()}
    assert result.samples == 30 and {i for i, row in enumerate(x) if row.tobytes() in seen} == set(shuffled(50)[:20])


def test_bad_targets(model, images, scripted_speeds):
    for options, message in [
        ({"macs": 0.3, "ratio": 0.3}, "different targets"),
        ({"ratio": 30}, "between 0 and 1"),
        ({"macs": 0.99}, r"At most 7\d% of the model's multiply-adds"),
        ({"macs": 0.3, "ignore": "stemm"}, "Did you mean 'stem'"),
        ({"macs": 0.3, "rewind": "untrained"}, "needs --train-data"),
    ]:
        with pytest.raises(InputError, match=message):
            ovdeploy.prune(model, images, input_shape=tiny.SHAPE, **options)
    scripted_speeds(lambda _: (100, 100))
    with pytest.raises(BudgetError, match="not 50×"):
        ovdeploy.prune(model, input_shape=tiny.SHAPE, speedup=50, step=1, drop=1)
    assert not list(Path().iterdir())


def pruned_for_speed(bundle):
    return ovdeploy.prune(bundle, arch=tiny.ARCH, speedup=1.15, step=0.3, align=1, drop=1, output="out.ov")


@pytest.mark.parametrize("rates", [(700, 700, 700), (20, 700, 90), (50, 100, 150)], ids=["fast", "noisy", "noisy slow"])
def test_the_step_that_reaches_a_speedup_does_not_depend_on_the_machines_load(bundle, scripted_speeds, rates):
    scripted_speeds(lambda timed: (100, 100, 100) if timed.path == bundle.path else rates)
    assert pruned_for_speed(bundle).macs_removed == pytest.approx(0.6, abs=0.05)


def test_a_steady_timing_that_is_clearly_short_of_the_speedup_takes_another_step(bundle, scripted_speeds):
    def rates(timed):
        if timed.path == bundle.path:
            return 100, 100, 100
        return (110, 110, 110) if timed.size_bytes > 0.45 * bundle.size_bytes else (200, 200, 200)

    scripted_speeds(rates)
    result = pruned_for_speed(bundle)
    assert result.macs_removed > 0.8 and result.speedup == pytest.approx(2)


def test_scattered_zeros_are_said_to_bring_no_speed(cli, job):
    outcome = cli("prune", *job, "--sparsity", 0.5, "--drop", 1, "--epochs", 3, "--json")
    assert outcome.json["sparsity"] == pytest.approx(0.5, abs=0.01) and outcome.json["macs_removed"] == 0
    assert "Unstructured sparsity makes the model no faster" in outcome.err
    channels = ["--sparsity", 0.5, "--granularity", "channel", "--thin"]
    thinned = cli("prune", *job, *channels, "--drop", 1, "--epochs", 1, "--json")
    assert thinned.json["macs_removed"] > 0.6 and thinned.json["sparsity"] < 0.01


def test_thin_takes_a_checkpoint_of_torchs_pruning(cli, model):
    masked = copy.deepcopy(model)
    torch_prune.ln_structured(masked.blocks[0].conv2, "weight", 0.5, 2, 1)
    torch.save(masked.state_dict(), "masked.pth")
    outcome = cli("prune", "masked.pth", "--arch", tiny.ARCH, "--input-shape", "1,3,16,16", "--thin", "--json")
    assert outcome.json["widths"] == {"blocks.0.conv1": [16, 8]}
    x = tiny.tensors(tiny.pictures(4, seed=6)[0])
    np.testing.assert_allclose(ovdeploy.Predictor("masked.pruned.ov")(x), tiny.run_torch(masked, x), atol=1e-4)
    assert ovdeploy.prune(masked, thin=True, input_shape=tiny.SHAPE).widths == {"blocks.0.conv1": (16, 8)}


def test_a_lottery_ticket_has_the_trained_masks_and_the_initial_weights(cli, job, model):
    ticket = ["prune", *job, "--drop", 1, "--epochs", 0]
    assert cli(*ticket, "--macs", 0.2, "--rewind", "untrained", "--save-initial", "start.safetensors").status == 0
    start, narrow = load_file("start.safetensors"), load_file("out.safetensors")
    assert all(torch.isin(narrow[name], start[name]).all() for name in model.state_dict())
    assert cli(*ticket, "--sparsity", 0.5, "--rewind", "start.safetensors").status == 0
    is_large = model.stem.weight.abs() > model.stem.weight.abs().median()
    assert torch.equal(load_file("out.safetensors")["stem.weight"], start["stem.weight"] * is_large)


def test_library_models_prune_restore_in_a_new_process_and_export_with_parity():
    import timm

    # Shallow, with every kind of connection that the full models have.
    sizes = {
        "torchvision:resnet18": {},
        "torchvision:mobilenet_v2": {"inverted_residual_setting": [[1, 16, 1, 1], [6, 24, 2, 2], [6, 32, 2, 2]]},
        "timm:densenet121": {"block_config": [3, 3]},
        "timm:vit_tiny_patch16_224": {"img_size": 32, "depth": 2, "embed_dim": 48},
    }
    builders = {"torchvision": torchvision.models.get_model, "timm": timm.create_model}
    x = torch.randn(8, 3, 32, 32)
    np.save("x.npy", x.numpy())
    for number, (arch, arguments) in enumerate(sizes.items()):
        library, _, name = arch.partition(":")
        model = builders[library](name, num_classes=5, **arguments)
        # Real statistics, without which a random network's outputs vanish.
        torch.optim.swa_utils.update_bn([x], model)
        torch.save(model.state_dict(), f"{number}.pth")
        options = {"arch": arch, "arch_args": arguments, "input_shape": (1, 3, 32, 32)}
        result = ovdeploy.prune(f"{number}.pth", macs=0.2, step=1, drop=1, **options)
        assert result.macs_removed >= 0.2 and result.parameters < result.float_parameters
        assert "vit" not in arch or {name.partition(".mlp.")[2] for name in result.widths} == {"fc1"}
    script = "import ovdeploy\nfor n in range(4): ovdeploy.export(f'{n}.pruned.safetensors', output=f'{n}.again.ov')"
    subprocess.run([sys.executable, "-c", script], check=True)
    for number in range(4):
        first, second = (ovdeploy.Predictor(f"{number}.{name}.ov")(x) for name in ("pruned", "again"))
        np.testing.assert_allclose(first, second, atol=1e-5)
