import pytest
import torch
from torch import nn

import ovdeploy
import tiny_text
from ovdeploy import InputError, training
from ovdeploy.checkpoints.metadata import Arguments
from ovdeploy.pruning.groups import cut
from ovdeploy.pruning.heads import find_heads
from ovdeploy.pruning.pruner import Probes, Pruned, Pruner
from resnet20 import resnet20
from tiny_transformers import FAMILIES, module_of


def call_of(family, batch=2, length=9):
    return Arguments(tuple(map(torch.from_numpy, FAMILIES[family].inputs(batch, length).values())), {})


@pytest.mark.parametrize("family", ["bert-eager", "modernbert", "deberta", "timm", "swin", "wav2vec2"])
@torch.no_grad()
def test_a_removed_head_does_what_a_zeroed_one_does_also_from_a_checkpoint(family):
    module, zeroed = module_of(family), module_of(family)
    found = find_heads(module, call_of(family))
    assert [heads.count(module) for heads in found] == [4, 4]
    removal = {found[0].makers[0]: [2], found[1].makers[0]: [0, 1, 3]}
    cut(module, [heads.group(module) for heads in found], removal)
    for heads in found:
        zeroed.get_submodule(heads.reader).weight.unflatten(1, (4, -1))[:, removal[heads.makers[0]]] = 0
    loaded = training.load_checkpoint(module_of(family), training.save_checkpoint(module, "cut.safetensors"))[0]
    other = call_of(family, 3, 12).args
    assert [heads.count(loaded) for heads in found] == [3, 1]
    torch.testing.assert_close(loaded(*other), zeroed(*other), atol=1e-4, rtol=1e-4)


def test_heads_that_share_a_position_bias_are_left_alone():
    assert find_heads(module_of("mpnet"), call_of("mpnet")) == []


def test_the_head_that_matters_least_goes_first():
    module, call = module_of("timm").requires_grad_(False), call_of("timm")
    module.inner.blocks[1].attn.qkv.weight.unflatten(0, (3, 4, 8))[2, 1] = 0
    module.inner.blocks[1].attn.qkv.bias.unflatten(0, (3, 4, 8))[2, 1] = 0
    pruned = Pruner(module, call).step(Pruned(module), 1, Probes([call], "logits"))
    assert pruned.steps[0][1] == {"inner.blocks.1.attn.qkv": [1]} and pruned.channels_removed == 8
    torch.testing.assert_close(pruned.module(*call.args), module(*call.args))


def test_the_block_that_matters_least_goes_first_and_stays_gone_in_a_checkpoint():
    module, call = resnet20().eval(), Arguments((torch.randn(2, 3, 32, 32),), {})
    nn.init.zeros_(module.layer2[2].bn2.weight)
    pruner = Pruner(module, call, ignore=["layer1.1.conv2"])
    assert list(pruner.blocks) == ["layer1.0", "layer1.2", "layer2.1", "layer2.2", "layer3.1", "layer3.2"]
    pruned = pruner.without_a_block(Pruned(module), Probes([call], "logits"))
    assert pruned.blocks == ("layer2.2",) and pruner.saved(pruned) == 2 * 2 * 32 * 32 * 9 * 16 * 16
    loaded = training.load_checkpoint(resnet20(), training.save_checkpoint(pruned.module, "cut.safetensors"))[0]
    assert not list(loaded.layer2[2].parameters())
    torch.testing.assert_close(loaded.eval()(*call.args), module(*call.args))


def test_a_text_model_loses_a_block_and_then_heads_and_its_checkpoint_exports(text_folder):
    import transformers

    deeper = transformers.AutoModelForSequenceClassification.from_pretrained(text_folder, n_layers=2, n_heads=4)
    deeper.save_pretrained("deeper")
    transformers.AutoTokenizer.from_pretrained(text_folder).save_pretrained("deeper")
    data = list(zip(tiny_text.TEXTS, tiny_text.LABELS, strict=True))
    with pytest.raises(InputError, match="--blocks is 3, but the model has 2"):
        ovdeploy.prune("deeper", data, blocks=3, drop=1)
    first = ovdeploy.prune("deeper", data, train_data=["a good plot", "dull film"], epochs=1, blocks=1, drop=1)
    assert len(first.removed_blocks) == 1 and first.macs_removed > 0.4
    second = ovdeploy.prune(first.checkpoint, data, macs=0.6, step=1, drop=1, output="second.ov")
    assert any(name.endswith("q_lin") for name in second.widths)
    again = ovdeploy.export(second.checkpoint, output="again.ov")
    scores = [ovdeploy.Predictor(bundle).predict("the film was great").scores for bundle in (again, second.bundle)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)
