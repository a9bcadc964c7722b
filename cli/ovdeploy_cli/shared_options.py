"""The flags that several commands take, and the headings that they have in the help."""

import dataclasses
from typing import Annotated

import typer

from ovdeploy.settings.analysis import CompareSettings, EvaluateSettings
from ovdeploy.settings.budget import BudgetSettings, LimitSettings, Scoring
from ovdeploy.settings.data import DataSources, ReadingSettings
from ovdeploy.settings.export import ConversionSettings, DetectorSettings, ImageSettings, InputSettings, LoadingSettings
from ovdeploy.settings.fields import settings_of
from ovdeploy.settings.files import Models, Outputs
from ovdeploy.settings.quantization import ScopeSettings
from ovdeploy.settings.runtime import BackendSettings, RuntimeSettings
from ovdeploy.settings.training import TrainingSettings
from ovdeploy_cli.options import Groups, option, options_of, switch

COMMON = "Common options"
OUTPUT_GROUP = "Output and settings"

MODEL_HELP = settings_of(Models)["model"].help
Model = Annotated[str | None, typer.Argument(help=MODEL_HELP)]

DATA = option(DataSources, "data")
TRAIN_DATA = option(DataSources, "train_data")
SAMPLES = option(EvaluateSettings, "samples")
DROP = option(BudgetSettings, "drop")
RELATIVE = option(BudgetSettings, "relative")
CONFIDENCE = option(BudgetSettings, "confidence")
ORIGINAL = option(Models, "original")
METRIC = option(Scoring, "metric")
LOWER_IS_BETTER = option(Scoring, "lower_is_better")
TIMEOUT = option(LimitSettings, "timeout")
ARCH = option(LoadingSettings, "arch")
INPUT_SHAPE = option(InputSettings, "input_shape")
DEVICE = option(RuntimeSettings, "device")
THREADS = option(RuntimeSettings, "threads")
INFERENCE_PRECISION = option(RuntimeSettings, "inference_precision")
OUTPUT = dataclasses.replace(option(Outputs, "output"), flags="--output -o")
CSV = option(Outputs, "csv")
PLOT = option(Outputs, "plot")
REPORT = option(Outputs, "report")

# A training flag is passed on even at its default, since a search leaves alone what the user has set.
_TRAINING = {one.name: dataclasses.replace(one, passes_default=True) for one in options_of(TrainingSettings)}
_DISTILLATION = ("distill", "teacher", "teacher_arch", "temperature", "distill_weight", "label_weight", "distill_start")
EPOCHS = _TRAINING["epochs"]

BUDGET: Groups = {"Accuracy budget": [DROP, METRIC, RELATIVE, CONFIDENCE, ORIGINAL, LOWER_IS_BETTER, TIMEOUT, DEVICE]}
QUANTIZATION = [option(DataSources, "calibration_data"), *options_of(ScopeSettings)]
TRAINING: Groups = {
    "Training": [TRAIN_DATA, *(one for one in _TRAINING.values() if one.name not in _DISTILLATION)],
    "Distillation": [_TRAINING[name] for name in _DISTILLATION],
}
BACKEND = options_of(BackendSettings)
# The two kinds of `compare` each have flags of their own.
FOR_A_VERDICT: Groups = {"With --drop": [METRIC, RELATIVE, CONFIDENCE, LOWER_IS_BETTER, DEVICE]}
FOR_OUTPUTS: Groups = {"Without --drop": [*options_of(CompareSettings, "layers", "tolerance"), THREADS, *BACKEND]}
READING: Groups = {"Reading data": options_of(ReadingSettings)}
LOADING = options_of(LoadingSettings)
EXPORT: Groups = {
    "Export: model": LOADING,
    "Export: inputs": options_of(InputSettings),
    "Export: image preprocessing": options_of(ImageSettings),
    "Export: detectors": options_of(DetectorSettings),
    "Export: conversion": options_of(ConversionSettings),
}
# What every command that compresses a model ends with.
COMPRESSION: Groups = {
    **TRAINING,
    **READING,
    **EXPORT,
    OUTPUT_GROUP: [REPORT, switch("--no-report", "Write no HTML report.")],
}


def option_names(groups: Groups) -> set[str]:
    """Return the verbs' keywords for all the flags in `groups`."""
    return {one.name for options in groups.values() for one in options}
