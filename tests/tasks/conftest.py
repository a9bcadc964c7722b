import numpy as np
import pytest


@pytest.fixture(autouse=True)
def _same_numbers_in_any_order(request, monkeypatch):
    if hasattr(request.module, "RNG"):
        monkeypatch.setattr(request.module, "RNG", np.random.default_rng(0))
