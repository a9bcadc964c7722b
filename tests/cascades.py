"""A classifier of three layers with an exit after each of the first two, made without torch."""

import dataclasses
from pathlib import Path

import numpy as np
import openvino as ov
from openvino import opset13

from ovdeploy.bundle.describing import describe_graph
from ovdeploy.bundle.manifest import LEAVES
from ovdeploy.bundle.publishing import save_graphs, write_manifest
from ovdeploy.graph.stages import cut_into_stages
from ovdeploy.modalities.table import TablePreprocessing
from ovdeploy.runtime.own_exits import as_cascade
from ovdeploy.symbolic import Symbol
from ovdeploy.tasks.early_exits import Exit
from ovdeploy.tasks.outputs import softmax

LABELS = ("a", "b", "c")
STAGES = ("exit_1", "exit_2", "full")
THRESHOLD = 0.8
_rng = np.random.default_rng(19)
LAYERS = _rng.standard_normal((3, 8, 8), np.float32) / 2
HEADS = _rng.standard_normal((3, 8, 3), np.float32) / 2


def rows(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, 8), np.float32)


def every_exit(x):
    logits = []
    for layer, head in zip(LAYERS, HEADS, strict=True):
        x = np.maximum(x @ layer, 0)
        logits.append(x @ head)
    return np.stack(logits)


def stages_taken(x):
    is_sure = softmax(every_exit(x)).max(2) >= THRESHOLD
    is_sure[-1] = True
    return is_sure.argmax(0)


def answers(x):
    return every_exit(x)[stages_taken(x), np.arange(len(x))]


def counts(x):
    return dict(zip(STAGES, np.bincount(stages_taken(x), minlength=3).tolist(), strict=True))


def _graph(batch):
    x = opset13.parameter([batch, 8], np.float32)
    x.output(0).set_names({"x"})
    hidden = x
    logits = []
    for number, (layer, head) in enumerate(zip(LAYERS, HEADS, strict=True)):
        hidden = opset13.relu(opset13.matmul(hidden, layer, False, False, name=f"layer{number}"))
        logits.append(opset13.matmul(hidden, head, False, False, name=f"head{number}"))
        logits[-1].output(0).set_names({f"logits{number}"})
    return ov.Model(logits, [x])


def _saved(folder, graphs, manifest):
    Path(folder).mkdir()
    save_graphs(graphs, Path(folder))
    manifest = dataclasses.replace(manifest, labels=LABELS, task_known=True, preprocessing=TablePreprocessing())
    return write_manifest(Path(folder), manifest).path


def save_cascade(folder="cascade.ov", batch=-1):
    """A stage for each exit, and one output."""
    graph = _graph(batch)
    logits = [Symbol(result.input_value(0)) for result in graph.get_results()]
    outputs = [{"logits": one.port, LEAVES: (one.apply(opset13.softmax, 1).max(1) >= THRESHOLD).port} for one in logits]
    del outputs[-1][LEAVES]
    manifest = describe_graph(graph)
    answer = dataclasses.replace(manifest.signature.outputs[0], name="logits")
    signature = dataclasses.replace(manifest.signature, outputs=(answer,))
    stages = dict(zip(STAGES, cut_into_stages(graph, signature, outputs), strict=True))
    manifest = as_cascade(dataclasses.replace(manifest, signature=signature), stages)
    shares = [float(np.mean(stages_taken(rows(200)) >= number)) for number in range(3)]
    specs = tuple(dataclasses.replace(spec, share=share) for spec, share in zip(manifest.graphs, shares, strict=True))
    graphs = {name: stage.graph for name, stage in stages.items()}
    return _saved(folder, graphs, dataclasses.replace(manifest, graphs=specs))


def save_with_own_exits(folder="exits.ov", batch=-1):
    """One graph, with an output for each exit."""
    graph = _graph(batch)
    exits = tuple(Exit(f"logits{number}", THRESHOLD if number < 2 else None, False) for number in range(3))
    return _saved(folder, {"model": graph}, dataclasses.replace(describe_graph(graph), exits=exits))
