"""Tiny transformers of many families, with random weights, as graphs that came through ONNX."""

import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import openvino as ov
import timm
import torch
import transformers as hf

SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 48}
TEXT = {**SIZES, "vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
IMAGE = {**SIZES, "image_size": 32, "patch_size": 8}
SEQUENCE_TO_SEQUENCE = {
    "d_model": 32,
    **{f"{part}_{size}": n for part in ("encoder", "decoder") for size, n in [("layers", 1), ("ffn_dim", 48)]},
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
}


def texts(batch, length):
    ids = np.random.default_rng(0).integers(3, 50, (batch, length))
    mask = np.ones_like(ids)
    mask[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def text_pairs(batch, length):
    return {**texts(batch, length), "decoder_input_ids": texts(batch, length - 3)["input_ids"]}


def floats(name, shape):
    return lambda batch, length: {name: np.random.default_rng(0).normal(size=(batch, *shape(length))).astype("f4")}


images = floats("pixel_values", lambda _: (3, 32, 32))


@dataclass(frozen=True)
class Family:
    build: Callable[[], torch.nn.Module]
    inputs: Callable[[int, int], dict] = texts
    has_free_length: bool = True


def text_model(config, **settings):
    return Family(lambda: hf.AutoModel.from_config(config(**TEXT, **settings)))


def image_model(config, **settings):
    return Family(lambda: hf.AutoModel.from_config(config(**settings)), images, has_free_length=False)


FAMILIES = {
    "bert": text_model(hf.BertConfig),
    "bert-eager": text_model(hf.BertConfig, attn_implementation="eager"),
    "albert": text_model(hf.AlbertConfig, embedding_size=16),
    "mpnet": text_model(hf.MPNetConfig),
    "modernbert": text_model(hf.ModernBertConfig, local_attention=4, cls_token_id=1, sep_token_id=2),
    "deberta": text_model(
        hf.DebertaV2Config,
        relative_attention=True,
        position_buckets=8,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
        norm_rel_ebd="layer_norm",
    ),
    "gpt2": text_model(hf.GPT2Config, n_inner=48, use_cache=False),
    "llama": text_model(hf.LlamaConfig, num_key_value_heads=2, use_cache=False),
    "distilbert": Family(
        lambda: hf.DistilBertModel(hf.DistilBertConfig(vocab_size=50, dim=32, n_heads=4, n_layers=2, hidden_dim=48))
    ),
    "t5": Family(
        lambda: hf.T5EncoderModel(
            hf.T5Config(
                vocab_size=50, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, feed_forward_proj="gated-gelu"
            )
        )
    ),
    "bart": Family(
        lambda: hf.BartModel(hf.BartConfig(vocab_size=50, use_cache=False, **SEQUENCE_TO_SEQUENCE)), text_pairs
    ),
    "vit": image_model(hf.ViTConfig, **IMAGE),
    "dinov2": image_model(hf.Dinov2Config, **IMAGE),
    "swin": image_model(hf.SwinConfig, image_size=32, embed_dim=16, depths=[2], num_heads=[4], window_size=4),
    "convnext": image_model(hf.ConvNextConfig, hidden_sizes=[8, 16], depths=[1, 1], num_stages=2),
    "timm": Family(
        lambda: timm.models.VisionTransformer(32, 8, embed_dim=32, depth=2, num_heads=4, num_classes=9, qk_norm=True),
        floats("x", lambda _: (3, 32, 32)),
        has_free_length=False,
    ),
    "wav2vec2": Family(
        lambda: hf.Wav2Vec2Model(
            hf.Wav2Vec2Config(**SIZES, conv_dim=[8, 8], conv_stride=[5, 2], conv_kernel=[10, 3], mask_time_prob=0)
        ),
        floats("input_values", lambda length: (20 * length,)),
    ),
    "whisper": Family(
        lambda: hf.WhisperModel(
            hf.WhisperConfig(num_mel_bins=8, max_source_positions=10, **SEQUENCE_TO_SEQUENCE)
        ).get_encoder(),
        floats("input_features", lambda _: (8, 20)),
        has_free_length=False,
    ),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, inner, names):
        super().__init__()
        self.inner, self.names = inner, names

    def forward(self, *inputs):
        result = self.inner(**dict(zip(self.names, inputs, strict=True)))
        return result if isinstance(result, torch.Tensor) else result[0]


def module_of(name):
    """Return the family's model, with weights so large that every unit and every bias matters."""
    torch.manual_seed(0)
    family = FAMILIES[name]
    module = FirstOutput(family.build(), list(family.inputs(2, 9))).eval()
    with torch.no_grad():
        for weights in module.parameters():
            weights.add_(0.15 * torch.randn_like(weights))
    return module


@cache
def graph_of(name):
    family = FAMILIES[name]
    example = family.inputs(2, 9)
    free = (0, 1) if family.has_free_length else (0,)
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            module_of(name),
            tuple(map(torch.from_numpy, example.values())),
            file,
            input_names=list(example),
            dynamic_axes={name: {axis: f"{name}_{axis}" for axis in free} for name in example},
            opset_version=18,
            dynamo=False,
        )
    return ov.convert_model(file)
