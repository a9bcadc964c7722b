"""Runs a torch model as the reference of an export's check: with fixed noise, or with nudged weights."""

from __future__ import annotations

import numpy as np
import torch

from ovdeploy.exporting.flattening import FlatModule
from ovdeploy.exporting.probing import Run, run_example
from ovdeploy.exporting.reference import nudged
from ovdeploy.signature import Tensors


def first_outputs(flat: FlatModule, example: Tensors) -> Tensors:
    """Return the model's outputs for the example. If they depend on random numbers, `flat` fixes those from now on."""
    state = torch.get_rng_state()
    outputs = run_example(flat.run, example)
    if torch.equal(state, torch.get_rng_state()):
        return outputs
    # Some models draw a number that only training reads.
    again = run_example(flat.run, example)
    flat.fixes_noise = any(array.tobytes() != again[name].tobytes() for name, array in outputs.items())
    return run_example(flat.run, example) if flat.fixes_noise else outputs


def with_nudged_weights(flat: FlatModule, seed: int) -> Run:
    """Return a function that runs the model with each weight moved by a rounding error, and then puts them back."""

    def run(inputs: Tensors) -> Tensors:
        rng = np.random.default_rng(seed)
        own = [(weight, weight.data) for weight in flat.parameters() if weight.ndim > 1]
        try:
            for weight, values in own:
                weight.data = torch.from_numpy(nudged(values.numpy(), rng))
            return flat.run(inputs)
        finally:
            for weight, values in own:
                weight.data = values

    return run
