"""Makes random numbers repeatable within a block, without disturbing the caller's sequences."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


@contextlib.contextmanager
def seeded(*keys: int) -> Iterator[None]:
    """Seed Python, NumPy and torch from `keys` for the block, and restore their random states afterwards."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
