import pytest
import torch

from ovdeploy import InputError
from ovdeploy.settings.pruning import GRANULARITIES
from ovdeploy.training.magnitude import magnitude_mask

WEIGHT = torch.tensor([[1.0, -9, 2, 0.5], [-3, 4, 0.1, 0.2]])


@pytest.mark.parametrize(
    ("granularity", "expected"),
    [
        ("element", [[0, 1, 1, 0], [1, 1, 0, 0]]),
        ("filter", [[1, 1, 1, 1], [0, 0, 0, 0]]),
        ("channel", [[1, 1, 0, 0], [1, 1, 0, 0]]),
    ],
)
def test_the_smallest_half_goes(granularity, expected):
    mask = magnitude_mask(WEIGHT.half(), 0.5, granularity)
    assert mask.tolist() == expected
    assert mask.dtype == torch.float16


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_equal_weights_lose_the_share_asked_for_and_never_all_by_rounding(granularity):
    weight = torch.ones(4, 8, 3, 3)
    assert [magnitude_mask(weight, share, granularity).mean() for share in (0, 0.25, 1)] == [1, 0.75, 0]
    assert magnitude_mask(weight, 0.9999, granularity).any()


@pytest.mark.parametrize(
    ("weight", "sparsity", "granularity", "message"),
    [(WEIGHT, 50, "element", "0 to 1"), (WEIGHT, 0.5, "filters", "'filter'"), (WEIGHT[0], 0.5, "channel", "no chan")],
)
def test_bad_arguments(weight, sparsity, granularity, message):
    with pytest.raises(InputError, match=message):
        magnitude_mask(weight, sparsity, granularity)
