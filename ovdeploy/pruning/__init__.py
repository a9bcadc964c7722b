"""Masks and the removal of channels. `MagnitudePruning` is the policy for your own training loop."""

from ovdeploy.training.magnitude import MagnitudePruning

__all__ = ["MagnitudePruning"]
