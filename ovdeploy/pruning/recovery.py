"""Trains a pruned graph to answer as the float graph does. It needs no labels, and no torch model."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

import openvino as ov
import torch

from ovdeploy import journal
from ovdeploy.graph.layers import LinearLayer, find_linear_layers
from ovdeploy.graph.linear_weights import store
from ovdeploy.graph.units import find_unit_layers
from ovdeploy.signature import Tensors
from ovdeploy.tasks.divergence import Divergence
from ovdeploy.training.distillation import squared_error
from ovdeploy.training.graph_module import GraphModule

# A step takes batches until it has so many calls.
CALLS_PER_STEP = 24
# Least squares has left the weights near their best, and a higher rate undoes that.
_LEARNING_RATE = 2e-5
_WARM_UP_SHARE = 0.1

Compile = Callable[[ov.Model], ov.CompiledModel]


def distilled(
    pruned: ov.Model,
    teacher: ov.Model,
    trained: Collection[str],
    batches: Sequence[Tensors],
    checked: Sequence[Tensors],
    steps: int,
    divergence: Divergence,
    compile_model: Compile,
    check_limits: Callable[[], None],
) -> ov.Model:
    """Return a copy of the pruned graph that was trained to match the teacher, or the graph itself if that is closer.

    Args:
        pruned: The pruned graph.
        teacher: The float graph that it came from.
        trained: The friendly names of the products whose weights and biases may change.
        batches: The inputs to train on, in random order. They are gone through again if the steps need more.
        checked: Other inputs, which show whether training has helped.
        steps: How many times the weights are updated.
        divergence: Says which changes in the outputs matter.
        compile_model: Compiles a graph.
        check_limits: Raises if the time has run out.
    """
    student = pruned.clone()
    layers = [layer for layer in find_linear_layers(student) if layer.product.get_friendly_name() in trained]
    if not layers or not batches:
        return pruned
    trainer = _GraphTrainer(student, teacher, layers, divergence, compile_model)
    groups = _in_steps(batches)
    for step in journal.track(range(steps), "Distilling into the pruned model"):
        check_limits()
        rising, falling = (step + 1) / (_WARM_UP_SHARE * steps), (steps - step) / ((1 - _WARM_UP_SHARE) * steps)
        trainer.step(next(groups), _LEARNING_RATE * min(rising, falling, 1))
    trainer.write_weights()
    del trainer

    wanted, before, after = (_outputs(graph, checked, compile_model) for graph in (teacher, pruned, student))
    errors = [divergence.between(wanted, outputs) for outputs in (before, after)]
    if errors[1] >= errors[0]:
        journal.note("Distillation brought the pruned model no closer to the float one, so it is left as it was fitted")
        return pruned
    journal.note(f"Distillation cut the pruned model's error by {1 - errors[1] / errors[0]:.0%}")
    return student


class _GraphTrainer:
    """Updates some of a graph's linear layers, so that its outputs and its last features match a teacher's."""

    def __init__(
        self,
        student: ov.Model,
        teacher: ov.Model,
        layers: Sequence[LinearLayer],
        divergence: Divergence,
        compile_model: Compile,
    ) -> None:
        self._student = student
        self._divergence = divergence
        self._names = [output.get_any_name() for output in student.outputs]
        self._module = GraphModule(student, [layer.product for layer in layers], compile_model)
        self._ports = [port for layer in layers for port in (layer.product.input(1), layer.bias) if port is not None]
        self._weights = [self._module.parameter(port.get_source_output()) for port in self._ports]
        self._optimizer = torch.optim.Adam(dict.fromkeys(self._weights), betas=(0.9, 0.99), fused=True)

        # A few scores teach little, so what the last heads or neurons are made from must match too.
        products = {layer.product.get_friendly_name() for layer in layers}
        makers = [layer.up[0] for layer in find_unit_layers(student)]
        last = [layer for layer in makers if layer.product.get_friendly_name() in products][-1:]
        self._features = [layer.input for layer in last]
        copy = teacher.clone()
        nodes = {node.get_friendly_name(): node for node in copy.get_ops()}
        taught = [nodes[layer.product.get_friendly_name()].input_value(0) for layer in last]
        self._teacher = compile_model(ov.Model([*copy.outputs, *taught], copy.get_parameters())).create_infer_request()

    def step(self, batches: Sequence[Tensors], rate: float) -> None:
        """Update the weights once, from the mean gradient over these batches' calls."""
        total = sum(map(_calls_in, batches))
        with torch.enable_grad():
            for batch in batches:
                (self._loss(batch) / total).backward()
        if torch.nn.utils.clip_grad_norm_(dict.fromkeys(self._weights), 1.0).isfinite():
            self._optimizer.param_groups[0]["lr"] = rate
            self._optimizer.step()
        self._optimizer.zero_grad()

    def write_weights(self) -> None:
        """Put the trained weights into the graph. No step may follow."""
        for port, weights in zip(self._ports, self._weights, strict=True):
            store(port, weights.detach().numpy())
        self._student.validate_nodes_and_infer_types()

    def _loss(self, batch: Tensors) -> torch.Tensor:
        """Return a number with the gradient of the batch's divergence and its features' error, summed over calls."""
        taught = self._teacher.infer(list(batch.values())).to_tuple()
        outputs, features = self._module(batch, self._features)
        ours = dict(zip(self._names, outputs, strict=True))
        wanted = dict(zip(self._names, taught, strict=False))
        slopes = self._divergence.gradients(wanted, {name: one.detach().numpy() for name, one in ours.items()})
        terms = [(ours[name] * torch.from_numpy(slope)).sum() for name, slope in slopes.items()]
        for own, theirs in zip(features, taught[len(outputs) :], strict=True):
            terms.append(_calls_in(batch) * squared_error(own, torch.from_numpy(theirs)))
        return torch.stack(terms).sum()


def _calls_in(batch: Tensors) -> int:
    return len(next(iter(batch.values())))


def _in_steps(batches: Sequence[Tensors]) -> Iterator[list[Tensors]]:
    """Yield the batches of each step, without end."""
    group: list[Tensors] = []
    for batch in itertools.cycle(batches):
        group.append(batch)
        if sum(map(_calls_in, group)) >= CALLS_PER_STEP:
            yield group
            group = []


def _outputs(graph: ov.Model, batches: Sequence[Tensors], compile_model: Compile) -> list[Tensors]:
    names = [output.get_any_name() for output in graph.outputs]
    request = compile_model(graph).create_infer_request()
    return [dict(zip(names, request.infer(list(batch.values())).to_tuple(), strict=True)) for batch in batches]
