"""Which weights are smallest, one by one or in the groups that can be removed together."""

from __future__ import annotations

import torch

from ovdeploy.errors import InputError, choose

GRANULARITIES = ("element", "filter", "channel")


def magnitude_mask(weight: torch.Tensor, sparsity: float, granularity: str) -> torch.Tensor:
    """Ones in the weight's shape and type, with zeros at the smallest `sparsity` of it.

    A filter is a slice along axis 0 and a channel one along axis 1, each ranked by its L1 norm. The
    count is rounded to the nearest, and one is always kept unless `sparsity` is 1. Ties go in order.
    """
    granularity = choose("granularity", granularity, GRANULARITIES)
    if not 0 <= sparsity <= 1:
        raise InputError(f"A sparsity is a share from 0 to 1, such as 0.5; got {sparsity}.")
    # Sums of half-precision values would tie or overflow.
    sizes = weight.detach().abs().to(torch.promote_types(weight.dtype, torch.float32))
    if granularity != "element":
        axis = 0 if granularity == "filter" else 1
        if weight.ndim <= axis:
            raise InputError(f"A weight of shape {list(weight.shape)} has no {granularity}s; prune it by element.")
        if others := [other for other in range(weight.ndim) if other != axis]:
            sizes = sizes.sum(others, keepdim=True)
    count = min(round(sparsity * sizes.numel()), sizes.numel() - (sparsity < 1))
    flat = sizes.flatten().nan_to_num(torch.inf)
    kept = torch.ones_like(flat, dtype=torch.bool)
    if count > 0:
        # Selecting is several times faster than sorting, on layers of millions of weights.
        threshold = flat.kthvalue(count).values
        kept = flat >= threshold
        tied = (flat == threshold).nonzero().flatten()
        kept[tied[: count - int((~kept).sum())]] = False
    return kept.reshape(sizes.shape).expand(weight.shape).to(weight.dtype).contiguous()
