"""A model of two graphs goes through optimize, alone and with a rewrite from outside the package."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from openvino import opset13

import ovdeploy
import two_graphs
from ovdeploy import InputError
from ovdeploy.graph.nodes import constant_values
from ovdeploy.settings.fields import setting
from ovdeploy.transforms import registry
from ovdeploy.transforms.base import Rewrite

# Only the first 16 features are ever above zero, so the others are work that both graphs can do without.
LIVE = 16
WIDTH = 4096


@dataclass(frozen=True)
class NarrowerLayers(Rewrite):
    """Keeps only the first hidden units between each graph's layers `up` and `down`."""

    name = "narrower"

    units: int = setting(0, "The number of hidden units to keep.", search=(WIDTH // 2, LIVE))

    def rewrite(self, graph, model, context):
        nodes = {node.get_friendly_name(): node for node in graph.get_ops()}
        for name, kept in (("up", np.s_[:, : self.units]), ("down", np.s_[: self.units])):
            weights = constant_values(nodes[name].input_value(1).get_node())[kept]
            nodes[name].input(1).replace_source_output(opset13.constant(np.ascontiguousarray(weights)).output(0))
        graph.validate_nodes_and_infer_types()
        return graph


def with_wide_layers(graphs):
    """Put two wide layers behind each graph's input x, which together give x again."""
    up = np.zeros((8, WIDTH), np.float32)
    up[:, :LIVE] = np.concatenate([np.eye(8), -np.eye(8)], 1)
    for graph in graphs.values():
        x = graph.input("x").get_node()
        readers = list(x.output(0).get_target_inputs())
        same = two_graphs.linear(opset13.relu(two_graphs.linear(x, up, "up")), up.T.copy(), "down")
        for reader in readers:
            reader.replace_source_output(same.output(0))
    return graphs


@pytest.fixture
def data():
    x = two_graphs.rows(1200)
    np.savez("rows.npz", x=x, labels=two_graphs.logits(x).argmax(1))
    return "rows.npz"


@pytest.fixture
def wide(monkeypatch):
    plain = two_graphs.graphs
    monkeypatch.setattr(two_graphs, "graphs", lambda **options: with_wide_layers(plain(**options)))
    return two_graphs.save_bundle()


def recorded(folder):
    return json.loads(Path(folder, "manifest.json").read_text())["steps"][-1]["transforms"]


def test_the_fixed_candidates_and_drawn_trials_all_complete(data):
    source = two_graphs.save_bundle()
    result = ovdeploy.optimize(source, data, drop=0.05, max_trials=1, allow_resize=True, output="out.ov")
    assert "--allow-resize does nothing for this model: it has several graphs." in result.warnings
    assert result.met
    assert {trial.state for trial in result.candidates} == {"complete"}
    assert {trial.title for trial in result.candidates} >= {"FP32", "plain INT8", "INT8 weights"}
    assert [trial.work for trial in result.candidates if trial.kind == "searched"] == [1]
    assert ovdeploy.evaluate("out.ov", data).value > 0.95


def test_an_outside_rewrite_and_int8_reach_each_graph_and_are_repeated(cli, monkeypatch, wide, data):
    monkeypatch.setattr(registry, "_CUTTING_WORK", list(registry._CUTTING_WORK))
    registry.register(NarrowerLayers)

    result = ovdeploy.optimize(wide, data, drop=0.1, confidence=0.5, output="out.ov")

    assert (result.met, result.method, result.float_layers) == (True, "narrower 16, INT8", ())
    assert recorded("out.ov") == [{"name": "narrower", "settings": {"units": LIVE}}, {"name": "int8", "settings": {}}]
    assert {layer.name for layer in result.layers} >= {"encoder/up", "head/up"}
    for name in ("encoder", "head"):
        assert Path("out.ov", f"{name}.bin").stat().st_size < WIDTH
    (winner,) = (trial for trial in result.candidates if trial.number == result.winner)
    assert winner.work < 0.9
    assert ovdeploy.evaluate("out.ov", data).value > 0.9

    cli("optimize", "--config", "out.toml", "-o", "again.ov")
    for name in ("encoder.xml", "encoder.bin", "head.xml", "head.bin"):
        assert Path("again.ov", name).read_bytes() == Path("out.ov", name).read_bytes()


def test_a_study_is_not_resumed_with_other_weights_in_the_first_graph(data):
    options = {"drop": 0.05, "max_trials": 0, "output": "out.ov", "study": "study"}
    ovdeploy.optimize(two_graphs.save_bundle(), data, **options)
    other = two_graphs.save_bundle("other.ov", first=two_graphs.FIRST * 1.01)
    with pytest.raises(InputError, match="model differs"):
        ovdeploy.optimize(other, data, resume=True, **(options | {"output": "other-out.ov"}))
