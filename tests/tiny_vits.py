"""Tiny vision transformers, as three libraries and a user write them."""

import torch
from torch import nn

SIZE, PATCH = 32, 4
SHAPE = (1, 3, SIZE, SIZE)


def from_timm(**more):
    from timm.models import VisionTransformer

    return VisionTransformer(SIZE, PATCH, num_classes=3, embed_dim=32, depth=3, num_heads=2, mlp_ratio=1, **more)


def from_torchvision():
    from torchvision.models import VisionTransformer

    model = VisionTransformer(SIZE, PATCH, 3, 2, 32, 32, num_classes=3)
    nn.init.normal_(model.heads.head.weight)
    return model


def from_transformers():
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 32, "intermediate_size": 32, "image_size": SIZE, "patch_size": PATCH}
    return ViTForImageClassification(
        ViTConfig(num_hidden_layers=3, num_attention_heads=2, initializer_range=0.1, **sizes)
    )


class Pooled(nn.Module):
    """No class token, attention written out with the heads in the batch, and as many tokens as channels."""

    def __init__(self, *, per_token=False, relative=False):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 64, PATCH, PATCH), nn.Linear(64, 3)
        self.pos_embed = nn.Parameter(torch.randn(1, 64, 64) / 10)
        self.attentions = nn.ModuleList(nn.MultiheadAttention(64, 2, batch_first=True) for _ in range(3))
        self.per_token, self.bias = per_token, torch.randn(64, 64) if relative else None

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2) + self.pos_embed
        for attention in self.attentions:
            normed = nn.functional.layer_norm(x, [64])
            x = x + attention(normed, normed, normed, attn_mask=self.bias)[0]
        return self.head(x if self.per_token else x.mean(1))


def without_positions(model):
    """Patches with the same pixels then stay the same token through every block."""
    for name, parameter in model.named_parameters():
        if "pos_embed" in name or "position_embed" in name:
            parameter.data.zero_()
    return model
