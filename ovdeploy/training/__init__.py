"""Compression for your own training loop: wrapping, policies, the accuracy-aware controller and checkpoints."""

from ovdeploy.training.controller import AccuracyAwareController
from ovdeploy.training.distillation import Distillation
from ovdeploy.training.fixed_point import fixed_point
from ovdeploy.training.lr_updater import AccuracyAwareLrUpdater
from ovdeploy.training.policies import Compression, FrozenBatchNorm, Policy, Quantization, Step
from ovdeploy.training.saving import is_compressed, load_checkpoint, nncf_config, save_checkpoint
from ovdeploy.training.wrapping import unwrap, wrap

__all__ = [
    "AccuracyAwareController",
    "AccuracyAwareLrUpdater",
    "Compression",
    "Distillation",
    "FrozenBatchNorm",
    "Policy",
    "Quantization",
    "Step",
    "fixed_point",
    "is_compressed",
    "load_checkpoint",
    "nncf_config",
    "save_checkpoint",
    "unwrap",
    "wrap",
]
