"""Masks and the removal of channels. `MagnitudePruning` is the policy for your own training loop."""

from ovdeploy.pruning.gradual import MagnitudePruning

__all__ = ["MagnitudePruning"]
