"""Random small models that tracing may get wrong. Each is refused, or agrees with torch on new inputs."""

import contextlib
from collections import Counter

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import ovdeploy
from small_models import Model, assert_agrees, exported

# Each takes a number, and features of the shape [batch, steps, 4].
ON_SIZES = {
    "none": lambda n, x: x,
    "pad": lambda n, x: F.pad(x, (0, 0, 0, -x.shape[1] % n), value=1.0) if x.shape[1] % n else x,
    "cut": lambda n, x: x[:, : 3 * n] if x.size(1) > 3 * n else x,
    "minimum": lambda n, x: x[:, : min(x.size(1), 2 * n)],
    "remainder": lambda n, x: x + 1 if x.shape[1] % n == n // 2 else x,
    "small": lambda n, x: x * 2 if x.shape[1] < n % 5 else x,
    "scale": lambda n, x: x * (x.shape[1] // n + 1),
    "rounded": lambda n, x: x * (int(x.shape[1] / (4 * n)) + 1),
}
ON_LENGTHS = {
    "mask": lambda x, lengths: (x * (torch.arange(x.size(1)) < lengths[:, None])[..., None]).sum(1),
    "last": lambda x, lengths: x[torch.arange(x.size(0)), lengths.clamp(max=x.size(1)) - 1],
    "half": lambda x, lengths: x.sum(1) / (lengths // 2 + 1)[:, None],
    "longest": lambda x, lengths: x[:, : lengths.max()].sum(1),
    "read": lambda x, lengths: x.sum(1) if lengths.min() > 2 else x[:, 0],
}
ON_IDS = {
    "plain": lambda n, ids: ids,
    "shifted": lambda n, ids: ids + n % 7 - 2,
    "hashed": lambda n, ids: (ids * (n * 37) + 5) % 40,
    "bucketed": lambda n, ids: ids // n % 40,
    "clamped": lambda n, ids: ids.clamp(0, 39),
    "squared": lambda n, ids: ids * ids % n,
}


def inputs(batch, steps, low, high):
    return torch.randint(low, high, (batch, steps)), torch.randint(1, steps + 1, (batch,))


def test_each_is_refused_or_right():
    outcomes = Counter()

    @settings(derandomize=True, max_examples=24, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.randoms(use_true_random=True))
    def one(random):
        on_sizes, on_lengths, on_ids = (random.choice([*table.values()]) for table in (ON_SIZES, ON_LENGTHS, ON_IDS))
        n, steps = random.randint(2, 40), random.randint(4, 24)
        torch.manual_seed(random.getrandbits(32))
        model = Model(
            lambda m, ids, lengths: on_lengths(on_sizes(n, m.table(on_ids(n, ids))), lengths), table=nn.Embedding(40, 4)
        )
        example = torch.randint(2, 30, (1, steps)), torch.tensor([steps])
        try:
            # The other routes take seconds each.
            predictor = exported(model, *example, input_shape=["?,?", "?"], route="legacy")
        except ovdeploy.ParityError:
            outcomes["refused"] += 1
            return
        outcomes["exported"] += 1
        for _ in range(30):
            shape = random.randint(1, 5), random.randint(1, 200)
            assert_agrees(predictor, model, *inputs(*shape, 2, 30))
            wild = inputs(*shape, random.choice((0, -50)), random.choice((41, 10**4, 10**7, 2**31)))
            # Where torch refuses these and the export does not, its IndexError fails the test.
            with contextlib.suppress(ovdeploy.InputError):
                assert_agrees(predictor, model, *wild)

    one()
    assert min(outcomes["exported"], outcomes["refused"]) >= 5
