"""The `finetune` command: its flags, its call of the SDK, and what it prints."""

from __future__ import annotations

import dataclasses
import os
from functools import partial
from typing import Any

import ovdeploy
from ovdeploy.settings.training import FinetuneSettings
from ovdeploy_cli import shared_options as shared
from ovdeploy_cli.options import Groups, option, options_of
from ovdeploy_cli.rendering import Rendered, render_verdict
from ovdeploy_cli.running import command, run_with_report

_OPTIONS: Groups = {
    shared.COMMON: [shared.DATA, shared.TRAIN_DATA, shared.DROP, shared.EPOCHS, shared.OUTPUT],
    **shared.BUDGET,
    "Quantization": [option(FinetuneSettings, "precision"), *shared.QUANTIZATION],
    "Resuming and distributed training": options_of(FinetuneSettings, "resume", "processes", "cores", "launcher"),
    **shared.COMPRESSION,
}


@command(_OPTIONS)
def finetune(model: shared.Model = None, *, resume: str | None = None, **options: Any) -> Rendered:
    """Run quantization-aware training until the exported model meets the budget.

    ovdeploy finetune model.pth --data val/ --train-data train/ --drop 1%
    ovdeploy finetune model.pth --data val/ --train-data train/ --epochs 30
    ovdeploy finetune model.pth --data val/ --train-data train/ --resume
    """
    options["resume"] = {"true": True, "false": False}.get(str(resume or False).lower(), resume)
    rendered = run_with_report(ovdeploy.finetune, model, options, partial(render_verdict, done="Fine-tuned"))
    # Under torchrun, only rank 0 prints.
    return rendered if os.environ.get("RANK", "0") == "0" else dataclasses.replace(rendered, view="")
