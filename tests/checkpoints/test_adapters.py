import json
import shutil
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ovdeploy
import tiny
from ovdeploy import InputError
from ovdeploy.checkpoints.loading import load_model

pytestmark = pytest.mark.filterwarnings("ignore")
IDS = torch.tensor([[2, 5, 6, 11, 3]])
PIXELS = torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
LORA = {"task_type": "SEQ_CLS", "target_modules": ["q_lin", "v_lin"], "r": 2, "lora_alpha": 16}


@pytest.fixture(scope="module")
def base(store, text_folder):
    """An encoder without a head, as base models are."""
    transformers.AutoModel.from_pretrained(text_folder).save_pretrained(store / "encoder")
    transformers.AutoTokenizer.from_pretrained(text_folder).save_pretrained(store / "encoder")
    return store / "encoder"


def adapted(model, config):
    model = peft.get_peft_model(model, config)
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.data += torch.randn_like(parameter) * 0.2
    model.save_pretrained("adapter")
    return model.eval()


def text_adapter(base, config=None):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    return adapted(model, config or peft.LoraConfig(**LORA))


def rewrite_config(**changes):
    file = Path("adapter/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_an_adapter_exports_with_its_own_head_and_the_bases_tokenizer(base):
    model = text_adapter(base)
    predictor = ovdeploy.Predictor(bundle := ovdeploy.export("adapter"))
    np.testing.assert_allclose(predictor(IDS, torch.ones_like(IDS)), model(IDS).logits.detach(), atol=1e-4)
    assert len(predictor.predict("a good film").scores) == 3
    assert not any("lora" in name for name in bundle.manifest.modules.values())


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(**LORA, use_dora=True, use_rslora=True),
        peft.LoraConfig(**LORA, init_lora_weights="pissa"),
        peft.IA3Config(task_type="SEQ_CLS", target_modules=["k_lin", "lin2"], feedforward_modules=["lin2"]),
    ],
    ids=["dora", "pissa", "ia3"],
)
def test_other_kinds_are_merged_from_files_and_from_memory(base, config):
    model = text_adapter(base, config)
    for source in ("adapter/adapter_model.safetensors", model):
        module = load_model(source, {}).module
        assert type(module) is transformers.DistilBertForSequenceClassification
        torch.testing.assert_close(module(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)


def test_a_base_that_has_moved_is_named_or_found_beside_the_adapter(base):
    model = text_adapter(base)
    rewrite_config(base_model_name_or_path="/training/runs/encoder")
    with pytest.raises(InputError, match=r"adapter \(LORA\).*/training/runs/encoder cannot be loaded.*--arch"):
        ovdeploy.export("adapter")
    assert [path.name for path in Path().iterdir()] == ["adapter"]
    torch.testing.assert_close(load_model("adapter", {"arch": str(base)}).module(IDS).logits, model(IDS).logits)
    shutil.copytree(base, "encoder")
    torch.testing.assert_close(load_model("adapter", {}).module(IDS).logits, model(IDS).logits)


def test_your_own_base_must_come_with_its_weights(checkpoint):
    Path("base.py").write_text(
        "import tiny, torch\ndef load():\n    model = tiny.TinyNet()\n"
        f"    model.load_state_dict(torch.load({str(checkpoint)!r}))\n    return model\n"
    )
    own = load_model(checkpoint, {"arch": tiny.ARCH}).module
    model = adapted(own, peft.LoraConfig(target_modules=["conv1"], modules_to_save=["head"]))
    torch.testing.assert_close(load_model("adapter", {"arch": "base.py:load"}).module(PIXELS), model(PIXELS))
    with pytest.raises(InputError, match=r"does not say which model it adapts.*--arch"):
        load_model("adapter", {})
    with pytest.raises(InputError, match=r"holds blocks\.0\.conv1\.weight.*random numbers"):
        load_model("adapter", {"arch": tiny.ARCH})
    torch.save(model.state_dict(), "whole.pth")
    shutil.copy("adapter/adapter_model.safetensors", "alone.safetensors")
    for file, arch in (("whole.pth", None), ("whole.pth", tiny.ARCH), ("alone.safetensors", None)):
        with pytest.raises(InputError, match=r"PEFT adapter.*adapter_config\.json.*merge_and_unload"):
            load_model(file, {"arch": arch})


@pytest.mark.parametrize(("part", "message"), [("q_lin.lora_B", "it lacks .*lora_B"), ("pre_classifier", "random")])
def test_an_adapter_that_lacks_a_part_is_refused(base, part, message):
    text_adapter(base)
    weights = load_file(file := "adapter/adapter_model.safetensors")
    save_file({name: tensor.clone() for name, tensor in weights.items() if part not in name}, file)
    with pytest.raises(InputError, match=message):
        load_model("adapter", {})


def test_what_cannot_be_merged_is_named(base, monkeypatch):
    sizes = {"num_virtual_tokens": 2, "num_layers": 1, "token_dim": 8, "num_attention_heads": 1}
    text_adapter(base, peft.PromptTuningConfig(task_type="SEQ_CLS", **sizes))
    with pytest.raises(InputError, match=r"PROMPT_TUNING.*cannot be merged.*PeftModel\.from_pretrained"):
        load_model("adapter", {})
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(InputError, match=r"PEFT adapter\. Merging it needs the peft extra"):
        load_model("adapter", {})
