"""Lists every declared setting, for the code that meets settings by name: settings files, recipes and manifests."""

from __future__ import annotations

from ovdeploy.settings import (
    analysis,
    benchmarking,
    budget,
    data,
    deployment,
    export,
    files,
    pruning,
    quantization,
    runtime,
    search,
    training,
)
from ovdeploy.settings.fields import Holds, settings_of

GROUPS = (
    analysis.EvaluateSettings,
    analysis.CompareSettings,
    analysis.InspectSettings,
    analysis.SensitivitySettings,
    benchmarking.BenchmarkSettings,
    budget.BudgetSettings,
    budget.Scoring,
    budget.LimitSettings,
    data.DataSources,
    data.ReadingSettings,
    deployment.PredictSettings,
    deployment.ServeSettings,
    deployment.RequestLimits,
    deployment.PackageSettings,
    export.LoadingSettings,
    export.InputSettings,
    export.ImageSettings,
    export.DetectorSettings,
    export.ConversionSettings,
    files.Models,
    files.Outputs,
    pruning.Target,
    pruning.PruningSchedule,
    pruning.ChannelSettings,
    quantization.QuantizeSettings,
    quantization.ScopeSettings,
    runtime.RuntimeSettings,
    runtime.ModeSettings,
    runtime.BackendSettings,
    search.SearchSettings,
    training.TrainingSettings,
    training.LauncherSettings,
    training.FinetuneSettings,
)
# Verbs may declare one key with different defaults or checks, such as `precision`. They agree on what it holds.
SETTINGS = tuple(declared for group in GROUPS for declared in settings_of(group).values())


def keys_holding(*kinds: Holds) -> frozenset[str]:
    """Return the settings-file keys of all settings whose values are of one of these `kinds`, such as `Holds.PATH`."""
    return frozenset(declared.key for declared in SETTINGS if declared.holds in kinds)
