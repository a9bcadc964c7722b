"""Hands freed memory back to the system between the steps of a long search."""

from ovdeploy.runtime.heap import release_memory

__all__ = ["LARGE_MODEL_BYTES", "release_memory"]

# A model this large is worth some time to keep its memory down.
LARGE_MODEL_BYTES = 100e6
