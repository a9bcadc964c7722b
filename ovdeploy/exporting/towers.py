"""Exports a model of several towers, such as CLIP, into one work folder. Each tower is converted and checked alone."""

from __future__ import annotations

import dataclasses
from typing import cast

from ovdeploy.bundle.manifest import BIN_FILE, ONNX_FILE, XML_FILE, Tower
from ovdeploy.checkpoints.model import TorchModel
from ovdeploy.errors import InputError
from ovdeploy.exporting.from_torch import export_torch
from ovdeploy.exporting.job import Exported, Job
from ovdeploy.exporting.options import ExportOptions
from ovdeploy.parity import Parity

# The options that hold for every tower. The others are about images, or about the task.
_FOR_EVERY_TOWER = ("weights_dtype", "route")


def export_towers(model: TorchModel, job: Job) -> Exported:
    """Convert the model's own module as the bundle's graph, and each of its further `towers` as an IR beside that."""
    if job.onnx_only:
        raise InputError("An ONNX file holds one graph, and this model has two towers. Leave out --format.")
    main = export_torch(model, job)
    folder = main.conversion.folder
    options = cast(ExportOptions, {name: value for name, value in job.options.items() if name in _FOR_EVERY_TOWER})
    towers = []
    modules = dict(main.conversion.modules)
    parities = [main.conversion.parity]
    files = dict(main.files)
    for name, tower in model.towers.items():
        own = export_torch(tower, dataclasses.replace(job, example=None, data=None, options=options))
        (own.conversion.folder / XML_FILE).rename(folder / f"{name}.xml")
        (own.conversion.folder / BIN_FILE).rename(folder / f"{name}.bin")
        towers.append(Tower(name, own.conversion.saved.signature, own.manifest.modality))
        modules |= {f"{name}/{node}": module for node, module in own.conversion.modules.items()}
        parities.append(own.conversion.parity)
        files |= own.files
    # ONNX Runtime could run only one of the towers.
    for file in folder.glob(f"{ONNX_FILE}*"):
        file.unlink()
    manifest = dataclasses.replace(
        main.manifest,
        towers=tuple(towers),
        matching=model.metadata.matching,
        # Such a model knows no classes, so it does not learn those of the data.
        labels=main.manifest.labels if job.options.get("labels") is not None else None,
    )
    parity = Parity(
        passed=all(one.passed for one in parities),
        max_abs_error=max(one.max_abs_error for one in parities),
        inputs_checked=sum(one.inputs_checked for one in parities),
        outputs=tuple(output for one in parities for output in one.outputs),
    )
    return Exported(dataclasses.replace(main.conversion, modules=modules, parity=parity), manifest, files)
